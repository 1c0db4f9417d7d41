"""Reading files once: hashing them, copying them on the way, and spreading the large ones over the cores."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from artifactstore.machine import cores
from artifactstore.progress import Advance, track
from artifactstore.store.disk import Disk, blocks_of, drop_cached, unique_path, write_all
from manifests.digest import Digest, from_hex

LARGE = 1 << 20  # below this, threads lose more to the interpreter's lock than they gain
MAX_THREADS = 16

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Sink = Callable[[bytes | memoryview], None]

WRITE_BEHIND = 1 << 23


def hash_blocks(
    blocks: Iterable[bytes | memoryview], advance: Advance | None = None, sink: Sink | None = None
) -> Digest:
    """Each block is also handed to `sink`."""
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
        if sink:
            sink(block)
        if advance:
            advance(len(block))
    return from_hex(hasher.hexdigest())


def hash_file(path: str, advance: Advance | None = None) -> Digest:
    with open(path, "rb", buffering=0) as file:
        return hash_blocks(blocks_of(file.fileno()), advance)


def spread(
    label: str, items: Sequence[Item], size_of: Callable[[Item], int], work: Callable[[Item, Advance], Outcome]
) -> list[Outcome]:
    """Do `work` on each item, with progress in bytes: large items in threads, small ones meanwhile in this one."""
    sizes = [size_of(item) for item in items]
    large = sorted((index for index, size in enumerate(sizes) if size >= LARGE), key=lambda index: -sizes[index])
    with track(label, sum(sizes), "bytes") as advance:
        if not large:
            return [work(item, advance) for item in items]
        from concurrent.futures import CancelledError, ThreadPoolExecutor

        def advance_unless_stopped(amount: int) -> None:
            if stopped:
                raise CancelledError
            advance(amount)

        stopped = False
        # More threads than cores, since some are always waiting for the disk.
        pool = ThreadPoolExecutor(min(2 * cores(), MAX_THREADS))
        try:
            futures = {index: pool.submit(work, items[index], advance_unless_stopped) for index in large}
            done = {index: work(item, advance) for index, item in enumerate(items) if index not in futures}
            return [done[index] if index in done else futures[index].result() for index in range(len(items))]
        finally:
            stopped = True
            pool.shutdown(cancel_futures=True)


def stage_stream(
    disk: Disk, staging: str, blocks: Iterable[bytes | memoryview], advance: Advance
) -> tuple[Digest, str]:
    """The content's digest, and its new file in `staging`."""
    file = unique_path(staging)
    with disk.new_file(file) as descriptor:
        return hash_blocks(blocks, advance, EagerWriter(descriptor).write), file


class EagerWriter:
    """Starts the disk on each stretch as soon as it is written, so that little is left for the flush at the end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.written = self.started = 0

    def write(self, block: bytes | memoryview) -> None:
        write_all(self.descriptor, block)
        self.written += len(block)
        if self.written - self.started >= WRITE_BEHIND:
            drop_cached(self.descriptor, self.started, self.written - self.started)
            self.started = self.written
