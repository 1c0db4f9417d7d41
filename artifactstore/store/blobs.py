"""Blobs, named by the SHA-256 of their bytes. No module above the store knows whether one is a plain file or packed.

Read one with `open_blob` or `read_blob`, and give it to a library that needs a path with `materialised`. A blob that is
already there is checked before it is relied on, and a damaged one is set aside once a good copy is at hand.
Where a blob has both files, as after a crash, the plain one counts. A packed blob whose base is missing is missing.
"""

import errno
import fcntl
import hashlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from artifactstore.progress import Advance
from artifactstore.store import cache
from artifactstore.store.cache import STAMPS, Stamp, stamp_of
from artifactstore.store.disk import blocks_of, exists, fresh_stat, list_folder, open_fresh, unique_path, write_all
from artifactstore.store.hashing import LARGE, Sink, hash_blocks, hash_file, spread
from artifactstore.store.packed import DecodedStream, PackedFile, read_footer, undecodable
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.digest import Digest, digest_of, short, to_hex
from manifests.errors import IntegrityError

BLOBS = "blobs"
PACKED = "packed"
DAMAGED = "damaged"
SETTING_BYTES = 4096
FICLONE = 0x40049409
REPAIR_HINT = "Add a good copy of the file again, or see `artstore verify` for all that is affected and other repairs."
_NO_FILE = (FileNotFoundError, NotADirectoryError)
_UNDECODABLE: Stamp = (-1, 0, 0, 0, 0)


def blob_name(digest: Digest) -> str:
    digits = to_hex(digest)
    return f"{BLOBS}/{digits[:2]}/{digits}"


def packed_name(digest: Digest) -> str:
    return f"{PACKED}/{to_hex(digest)}"


class PlainFile:
    """What a `PackedFile` offers, for a blob that is not packed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def read_at(self, offset: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, offset)


class OpenBlob(ExitStack):
    """A blob's file and those of all its bases. They stay as they are, whatever is packed or freed meanwhile."""

    def __init__(self, volume: Volume, digest: Digest, packed: str | None = None) -> None:
        """`FileNotFoundError` if one is missing. `packed` is a file to read in place of the blob's own."""
        super().__init__()
        self._volume = volume
        self._sources: dict[Digest, PlainFile | PackedFile] = {}
        self._descriptors: list[int] = []
        self.callback(self._forget)
        try:
            try:
                self.source = self._open(digest, (), packed)
            except FileNotFoundError:  # it may have been unpacked or coded anew between two looks
                self._forget()
                self.source = self._open(digest, (), packed)
        except BaseException:
            self.close()
            raise

    def blocks(self) -> Iterable[bytes | memoryview]:
        if isinstance(self.source, PlainFile):
            return blocks_of(self.source.descriptor)
        return self.enter_context(closing(self.source.blocks()))

    def stream(self) -> BinaryIO:
        """The bytes from their start, as a file that takes over the closing of this."""
        if isinstance(self.source, PackedFile):
            stream: BinaryIO = io.BufferedReader(DecodedStream(self.source, partial(_close_all, [*self._descriptors])))
        else:
            os.lseek(self.source.descriptor, 0, os.SEEK_SET)
            stream = open(self.source.descriptor, "rb")  # noqa: SIM115 (the caller closes it)
        self._descriptors.clear()
        return stream

    def stamp(self) -> Stamp:
        """It moves whenever that of any of the files does."""
        own, *others = (stamp_of(os.fstat(descriptor)) for descriptor in self._descriptors)
        if isinstance(self.source, PlainFile):
            return own
        together = int.from_bytes(hashlib.sha256(repr((own, others)).encode()).digest()[:7])
        return self.source.size, max(stamp[1] for stamp in (own, *others)), together, own[3], own[4]

    def _open(self, digest: Digest, above: tuple[Digest, ...], packed: str | None = None) -> PlainFile | PackedFile:
        if digest in above:
            raise undecodable(digest, "it is its own base")
        if digest not in self._sources and not packed:
            with suppress(FileNotFoundError):
                self._sources[digest] = PlainFile(self._descriptor(_file(self._volume, digest)))
        if digest not in self._sources:
            descriptor = self._descriptor(packed or self._volume.path(packed_name(digest)))
            footer = read_footer(descriptor, digest)
            bases = [self._open(base, (*above, digest)) for base in footer.bases]
            self._sources[digest] = PackedFile(descriptor, footer, bases)
        return self._sources[digest]

    def _descriptor(self, file: str) -> int:
        self._descriptors.append(open_fresh(file))
        return self._descriptors[-1]

    def _forget(self) -> None:
        self._sources.clear()
        _close_all(self._descriptors)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


@contextmanager
def _opened(volume: Volume, digest: Digest, what: str) -> Iterator[OpenBlob]:
    """Whatever is wrong with the blob becomes the one error for that."""
    try:
        blob = OpenBlob(volume, digest)
    except (*_NO_FILE, IsADirectoryError, IntegrityError):
        raise broken(volume, digest, what) from None
    try:
        with blob:
            yield blob
    except (IsADirectoryError, IntegrityError):
        raise broken(volume, digest, what) from None


def open_blob(volume: Volume, digest: Digest, what: str = "A blob") -> BinaryIO:
    """The bytes, seekable and not yet checked. `what` names them in an error."""
    with _opened(volume, digest, what) as blob:
        return blob.stream()


def plain_file(volume: Volume, digest: Digest) -> str | None:
    """The read-only file that holds the bytes, not yet checked, unless the blob is packed. A pin keeps it plain."""
    file = _file(volume, digest)
    return file if os.access(file, os.F_OK) or exists(file) or not exists(volume.path(packed_name(digest))) else None


@contextmanager
def materialised(volume: Volume, entry: Entry) -> Iterator[str]:
    """The plain file or else, while this lasts, a decoded copy."""
    if file := plain_file(volume, entry.digest):
        yield file
        return
    with volume.scratch() as folder:
        with volume.disk.new_file(copy := unique_path(str(folder))) as target:
            decode_blob(volume, entry, partial(write_all, target))
        yield copy


def blob_size(volume: Volume, digest: Digest) -> int | None:
    """None if it is not here."""
    stamp = blob_stamp(volume, digest)
    return stamp[0] if stamp else None


def copy_blob(volume: Volume, entry: Entry, target: int, advance: Advance) -> None:
    """Fill an empty, open file, and check what went into it."""
    with _opened(volume, entry.digest, entry.path) as blob:
        if entry.size >= LARGE and isinstance(blob.source, PlainFile) and _reflink(blob.source.descriptor, target):
            found = hash_blocks(blocks_of(target), advance)
        else:
            found = hash_blocks(blob.blocks(), advance, partial(write_all, target))
    if found != entry.digest:
        raise broken(volume, entry.digest, entry.path)


def decode_blob(volume: Volume, entry: Entry, sink: Sink | None = None, advance: Advance | None = None) -> None:
    """Hand all the bytes to `sink`, and then raise unless they were the right ones."""
    with _opened(volume, entry.digest, entry.path) as blob:
        found = hash_blocks(blob.blocks(), advance, sink)
    if found != entry.digest:
        raise broken(volume, entry.digest, entry.path)


def decode_headers(volume: Volume, entry: Entry, target: int) -> None:
    """Fill an empty file with a safetensors file's header and its smallest tensors, which may be settings."""
    with _opened(volume, entry.digest, entry.path) as blob:
        source = blob.source
        header_end = 8 + int.from_bytes(source.read_at(0, 8), "little")
        if isinstance(source, PlainFile):  # it has just been unpacked
            return decode_blob(volume, entry, partial(write_all, target))
        for start, length in source.spans():
            if start < header_end or length <= SETTING_BYTES:
                os.lseek(target, start, os.SEEK_SET)
                write_all(target, source.read_at(start, length))
        return os.ftruncate(target, entry.size)


def open_checked(volume: Volume, entry: Entry) -> BinaryIO:
    """The bytes, once they have been hashed in full."""
    with _opened(volume, entry.digest, entry.path) as blob:
        if hash_blocks(blob.blocks()) == entry.digest:
            return blob.stream()
    raise broken(volume, entry.digest, entry.path)


def blob_stamp(volume: Volume, digest: Digest) -> Stamp | None:
    with suppress(*_NO_FILE):
        return stamp_of(fresh_stat(_file(volume, digest)))
    try:
        with OpenBlob(volume, digest) as blob:
            return blob.stamp()
    except _NO_FILE:
        return None
    except (IsADirectoryError, IntegrityError):
        return _UNDECODABLE


def presence_test(volume: Volume) -> Callable[[Digest], bool]:
    """Whether a blob may be here. It needs `writing`, during which none is packed.

    It is quick, and wrong at times on a network file system, so only for where either answer is safe.
    """
    packed = set(list_folder(volume.path(PACKED)))
    return lambda digest: to_hex(digest) in packed or os.access(_file(volume, digest), os.F_OK)


def fault_of(volume: Volume, digest: Digest, advance: Advance | None = None, packed: str | None = None) -> str | None:
    """Hash a blob in full, or the file `packed` in its place, and say whether it is "missing" or "damaged"."""
    try:
        with OpenBlob(volume, digest, packed) as blob:
            return None if hash_blocks(blob.blocks(), advance) == digest else "damaged"
    except FileNotFoundError:
        return "missing"
    except IntegrityError:
        return "damaged"
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EISDIR, errno.ENOTDIR):
            raise
        return "damaged"


def faults_of(volume: Volume, label: str, sizes: Mapping[Digest, int]) -> dict[Digest, str]:
    """Hash many blobs in full, past any cache, and give the fault of each that has one."""
    found = spread(label, list(sizes), sizes.__getitem__, partial(fault_of, volume))
    return {blob: fault for blob, fault in zip(sizes, found, strict=True) if fault}


def broken(volume: Volume, digest: Digest, what: str = "A blob") -> IntegrityError:
    """The error for a blob that has just failed a check."""
    STAMPS.forget(volume)
    fault = "is missing from the store" if blob_stamp(volume, digest) is None else "is damaged in the store"
    return IntegrityError(f"{what} {fault} (blob {short(digest)})", hint=REPAIR_HINT)


def read_blob(volume: Volume, digest: Digest) -> bytes:
    with _opened(volume, digest, "A blob") as blob:
        if digest_of(data := b"".join(blob.blocks())) == digest:
            return data
    raise broken(volume, digest)


def put_blob(volume: Volume, data: bytes) -> Digest:
    """gc frees it unless a record names it by the end of the `writing` around this call."""
    digest = digest_of(data)
    with volume.writing() as staging:
        if fault_of(volume, digest):
            publish_blobs(volume, staging, {digest: volume.disk.stage(staging, data)})
        else:
            flush_blobs(volume, [digest])
    return digest


def absorb(volume: Volume, files: Mapping[str, Path]) -> list[Entry]:
    """Move files out of a `scratch` folder into blobs, without copying. Like `put_blob`, it needs `writing`."""

    def take(path: str, advance: Advance) -> tuple[Entry, str]:
        os.rename(files[path], staged := unique_path(staging))
        os.chmod(staged, volume.disk.file_mode)
        return Entry(path, sizes[path], hash_file(staged, advance)), staged

    sizes = {path: file.stat().st_size for path, file in sorted(files.items())}
    with volume.writing() as staging:
        taken = spread("Hashing", list(sizes), sizes.__getitem__, take)
        publish_blobs(volume, staging, {entry.digest: staged for entry, staged in taken})
    return [entry for entry, _ in taken]


def flush_blobs(volume: Volume, digests: Iterable[Digest]) -> None:
    """Before a record relies on blobs that were already there: their writer may not have flushed their names yet."""
    packed = set(list_folder(volume.path(PACKED)))
    names = [
        packed_name(digest) if to_hex(digest) in packed and not plain_file(volume, digest) else blob_name(digest)
        for digest in digests
    ]
    if names:
        volume.disk.flush_names(names)


def publish_blobs(
    volume: Volume, staging: str, staged: Mapping[Digest, str], present: Iterable[Digest] | None = None
) -> None:
    """Publish hashed files. Afterwards each digest has a sound blob, whatever held its name before.

    `present` are those that passed the `presence_test`, if the caller has made it during this `writing`.
    """
    present = filter(presence_test(volume), staged) if present is None else present
    faults = {digest: fault_of(volume, digest) for digest in present}
    packed = {digest for digest, fault in faults.items() if not fault and not plain_file(volume, digest)}
    for digest, fault in faults.items():
        if fault == "damaged":
            set_aside(volume, staging, blob_name(digest))
    volume.disk.publish(staging, {blob_name(digest): file for digest, file in staged.items() if digest not in packed})
    if packed:
        flush_blobs(volume, packed)


def set_aside(volume: Volume, staging: str, name: str) -> None:
    volume.disk.make_folders(staging, DAMAGED)
    with suppress(FileNotFoundError):  # another writer is making the same repair
        os.rename(volume.path(name), volume.path(damaged_name(name)))


def damaged_name(name: str) -> str:
    """A new name under which a damaged file is kept until the next gc."""
    return f"{DAMAGED}/{name.replace('/', '-')[-200:]}-{os.urandom(4).hex()}"


def require_sound(volume: Volume, entries: Iterable[Entry], known: Mapping[Stamp, Digest]) -> dict[Stamp, Digest]:
    """Hash the blobs whose stamps are not `known`, and return the stamps that can vouch for them next time."""
    taken = time.time_ns()
    stamps, doubtful = {}, {}
    for entry in entries:
        stamp = blob_stamp(volume, entry.digest)
        if stamp is None or stamp[0] != entry.size:
            raise broken(volume, entry.digest, entry.path)
        if known.get(stamp) != entry.digest:
            doubtful[entry.digest] = entry
        if cache.is_settled(stamp, taken):
            stamps[stamp] = entry.digest
    if doubtful:
        for blob in faults_of(volume, "Checking", {blob: entry.size for blob, entry in doubtful.items()}):
            raise broken(volume, blob, doubtful[blob].path)
    return stamps


def require_sound_cached(volume: Volume, topic: Digest, entries: tuple[Entry, ...]) -> dict[Stamp, Digest]:
    known = STAMPS.recall(volume, topic) or {}
    stamps = require_sound(volume, entries, known)
    if stamps != known and cache.is_worth_caching([entry.size for entry in entries]):
        STAMPS.remember(volume, {topic: stamps})
    return stamps


def has_blob(volume: Volume, digest: Digest) -> bool:
    """Whether a blob is here and sound. A large one is hashed only if it was touched since it last was."""
    if stamp := blob_stamp(volume, digest):
        with suppress(IntegrityError):
            require_sound_cached(volume, digest, (Entry("", stamp[0], digest),))
            return True
    return False


def _file(volume: Volume, digest: Digest) -> str:
    return volume.path(blob_name(digest))


def _reflink(source: int, target: int) -> bool:
    """Share the source's blocks until either file is written to, where the file system can."""
    try:
        return sys.platform == "linux" and fcntl.ioctl(target, FICLONE, source) == 0
    except OSError:
        return False
