"""Files on their way to or from a remote of any kind.

What goes up is checked against its digest as it is read. What comes down is checked while it is staged, before it
enters the store. A few transfers run at a time, and a failure or an interrupt ends the wait even while one hangs.
"""

import hashlib
import io
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self, TypeVar

from artifactstore.progress import track
from artifactstore.store.blobs import blob_size, broken, materialised, open_blob, publish_blobs
from artifactstore.store.disk import BLOCK
from artifactstore.store.hashing import hash_blocks, stage_stream
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.digest import Digest, digest_of, from_hex
from manifests.errors import BadInputError, IntegrityError

CONNECTIONS = 8
# What has arrived is stored this often, so that a transfer that is cut off goes on from there.
FILES_A_BATCH = 500
BYTES_A_BATCH = 8 * 2**30

AGAIN = "Run the command again; what is finished is kept."
READ_BACK = "read back"  # the way of confirming a file that every remote has

T = TypeVar("T")
R = TypeVar("R")

_abandoned: ContextVar[tuple[threading.Event, ...]] = ContextVar("abandoned", default=())


class NotFoundError(BadInputError):
    """What an address names does not exist, or may not be seen."""


class RemoteFile(NamedTuple):
    path: str
    size: int
    read: Callable[[], Iterable[bytes]]  # from the remote itself and no cache, unchecked, and no more than `size`
    tag: str = ""  # changes when the bytes do, where the remote has no versions to tell that by


class Fetched(NamedTuple):
    entries: list[Entry]
    origin: str | None  # pinned, so that it always means these files; None where no address does


class Upload(NamedTuple):
    """A blob or a record, and the path that it should have."""

    store: Volume
    path: str
    size: int
    digest: Digest
    owner: str  # what it is part of, in words
    record: bytes | None = None
    within: tuple[Digest, str] | None = None  # the artifact that it is a file of, and its path there

    @classmethod
    def of_blob(cls, store: Volume, path: str, size: int | None, digest: Digest, owner: str) -> Self:
        """`size` is what a manifest says, if one does."""
        found = blob_size(store, digest)
        if found is None or size not in (None, found):
            raise broken(store, digest, f"A file of {owner}")
        return cls(store, path, found, digest, owner)

    @property
    def name(self) -> str:
        """What its owner calls it."""
        return self.within[1] if self.within else self.path

    def open(self) -> BinaryIO:
        """The bytes, not yet checked."""
        if self.record is not None:
            return io.BytesIO(self.record)
        return open_blob(self.store, self.digest, f"A file of {self.owner}")

    def read(self) -> bytes:
        with self.open() as file:
            content = file.read()
        self.require(digest_of(content))
        return content

    def blocks(self, size: int = BLOCK) -> Iterator[bytes]:
        """All of this size but the last, and checked before the last is given."""
        hasher, left = hashlib.sha256(), self.size
        with self.open() as file:
            while True:
                stop_if_abandoned()
                block = file.read(wanted := min(size, left))
                while len(block) < wanted and (more := file.read(wanted - len(block))):
                    block += more
                hasher.update(block)
                if len(block) < wanted or not (left := left - wanted):
                    break
                yield block
        self.require(from_hex(hasher.hexdigest()))
        yield block

    def file_or_bytes(self, held: ExitStack) -> str | bytes:
        """For a library that does its own reading, before `held` ends. Not yet checked."""
        if self.record is not None:
            return self.record
        return held.enter_context(materialised(self.store, Entry(f"A file of {self.owner}", self.size, self.digest)))

    def require_intact(self) -> None:
        with self.open() as file:
            self.require(hash_blocks(iter(partial(file.read, BLOCK), b"")))

    def require(self, found: Digest) -> None:
        if found != self.digest:
            raise IntegrityError(
                f"This store's copy of {self.path.rpartition('/')[2]} in {self.owner} is damaged",
                hint="Run `artstore verify`, and add the file again from a good copy.",
            )

    def conflict(self, remote: str, evidence: str, hint: str = "") -> IntegrityError:
        return IntegrityError(
            f"{remote} holds other bytes at {self.path} ({self.owner}), going by {evidence}",
            hint=hint or "Nothing there is ever overwritten. Keep this store, and push to another address.",
        )


class Download(NamedTuple):
    file: RemoteFile
    is_right: Callable[[Path, Digest], bool]  # given the staged file and its digest
    local_copy: Path | None = None  # tried first, and checked in the same way

    def sources(self) -> Iterator[Iterable[bytes]]:
        if self.local_copy and self.local_copy.is_file():
            with self.local_copy.open("rb", buffering=0) as copy:
                yield iter(partial(copy.read, BLOCK), b"")
        yield self.file.read()


def size_of(files: Iterable[Upload | RemoteFile]) -> int:
    return sum(file.size for file in files)


def download(store: Volume, remote: str, downloads: Sequence[Download]) -> list[Digest]:
    """Store each file as a blob. `remote` names where they are from in an error."""

    def receive(wanted: Download) -> tuple[Digest, str]:
        for blocks in wanted.sources():
            digest, staged = stage_stream(store.disk, staging, blocks, advance)
            if wanted.is_right(Path(staged), digest):
                return digest, staged
        raise IntegrityError(
            f"{wanted.file.path} in {remote} does not match its hash",
            hint="It was not stored. Try again; if it fails again, that copy is damaged or was changed.",
        )

    digests: list[Digest] = []
    with store.writing() as staging, track("Downloading", size_of(each.file for each in downloads), "bytes") as advance:
        for batch in batches(downloads, lambda each: each.file.size):
            received = in_parallel(receive, batch)
            publish_blobs(store, staging, dict(received))
            digests += [digest for digest, _ in received]
    return digests


def batches(files: Sequence[T], size_of_one: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for number, each in enumerate(files, 1):
        batch.append(each)
        size += size_of_one(each)
        if len(batch) == FILES_A_BATCH or size >= BYTES_A_BATCH or number == len(files):
            yield batch
            batch, size = [], 0


def in_parallel(action: Callable[[T], R], items: Sequence[T], at_once: int = CONNECTIONS) -> list[R]:
    if len(items) < 2:
        return [action(item) for item in items]
    futures: list[Future[R]] = [Future() for _ in items]
    numbers, abandoned = iter(range(len(items))), threading.Event()

    def work() -> None:
        _abandoned.set((*_abandoned.get(), abandoned))  # an action may have parallel parts of its own
        for number in numbers:
            try:
                stop_if_abandoned()
                futures[number].set_result(action(items[number]))
            except BaseException as error:
                futures[number].set_exception(error)
                return

    try:
        # An executor's threads would be waited for when the program exits.
        for _ in items[:at_once]:
            threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
        for future in as_completed(futures):
            future.result()
    finally:
        abandoned.set()
    return [future.result() for future in futures]


def stop_if_abandoned() -> None:
    """For long actions to call now and then."""
    if any(each.is_set() for each in _abandoned.get()):
        raise CancelledError
