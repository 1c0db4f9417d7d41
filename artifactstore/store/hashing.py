"""Reading files once: hashing them, copying them on the way, and spreading the large ones over the cores."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from artifactstore.progress import Advance, track
from manifests.digest import Digest, from_hex

BLOCK = 1 << 18  # small enough to stay in the processor's cache between the read, the hash and the write
LARGE = 1 << 20  # below this, threads lose more to the interpreter's lock than they gain
MAX_THREADS = 16

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def hash_open(descriptor: int, advance: Advance | None = None, sink: Callable[[bytes], None] | None = None) -> Digest:
    """Hash what is left of an open file, and hand each block to `sink`."""
    hasher = hashlib.sha256()
    while block := os.read(descriptor, BLOCK):
        hasher.update(block)
        if sink:
            sink(block)
        if advance:
            advance(len(block))
    return from_hex(hasher.hexdigest())


def hash_file(path: str, advance: Advance | None = None, sink: Callable[[bytes], None] | None = None) -> Digest:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return hash_open(descriptor, advance, sink)
    finally:
        os.close(descriptor)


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
        pool = ThreadPoolExecutor(min(2 * (os.cpu_count() or 1), MAX_THREADS))
        try:
            futures = {index: pool.submit(work, items[index], advance_unless_stopped) for index in large}
            done = {index: work(item, advance) for index, item in enumerate(items) if index not in futures}
            return [done[index] if index in done else futures[index].result() for index in range(len(items))]
        finally:
            stopped = True
            pool.shutdown(cancel_futures=True)
