"""A file or folder into blobs: which files it holds, and then each read once, so what is hashed is what is stored.

A link is followed only within the source, or into the blobs of a Hub cache.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from artifactstore.globs import excluding
from artifactstore.progress import Advance
from artifactstore.store import cache
from artifactstore.store.blobs import blob_name, blob_stamp, fault_of, flush_blobs, presence_test, publish_blobs
from artifactstore.store.cache import STAMPS, Stamp, stamp_at, stamp_of
from artifactstore.store.disk import blocks_of, flush_batch, read_file
from artifactstore.store.hashing import LARGE, spread, stage_stream
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Manifest
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError

Select = Callable[[Sequence[str]], Sequence[str]]

GIT = ".git"  # a clone's whole history, and often its credentials


@dataclass(frozen=True)
class Listing:
    """A source's files as they were at one time."""

    source: Path
    folder: str  # what the paths are relative to
    stamps: dict[str, Stamp]  # by path, sorted
    taken: int
    is_whole_folder: bool
    exclude: Sequence[str]
    left_out: Counter[str]  # files and folders, by the pattern that excluded them

    def file(self, path: str) -> str:
        return f"{self.folder}/{path}"

    def require_unchanged(self, store: Path) -> None:
        changed = [path for path, stamp in self.stamps.items() if stamp_at(self.file(path)) != stamp]
        if self.is_whole_folder:
            present = _walk(self.folder, str(store), self.exclude, Counter())
            changed += [path for path in present if path not in self.stamps]
        if changed:
            raise self.changed(changed[0])

    def changed(self, path: str) -> BadInputError:
        return BadInputError(
            f"{self.file(path)} changed while it was being read",
            hint="Wait until whatever writes there has finished, then run the command again.",
        )


def scan(source: Path, store: Path, select: Select | None = None, exclude: Sequence[str] = ()) -> Listing:
    """List a file or a folder, without the store if that lies inside it, nor what matches a pattern in `exclude`."""
    taken = time.time_ns()
    if not source.exists():
        raise BadInputError(f"{source} does not exist", hint="Check the path.")
    is_folder = source.is_dir()
    folder = os.path.realpath(source if is_folder else source.parent)
    left_out: Counter[str] = Counter()
    paths: Sequence[str] = sorted(_walk(folder, str(store), exclude, left_out)) if is_folder else [source.name]
    if select:
        paths = sorted(set(select(paths)))
    stamps = {path: _stamp(folder, path, any_link=not is_folder) for path in paths}
    return Listing(source, folder, stamps, taken, is_folder and not select, exclude, left_out)


def _walk(top: str, store: str, exclude: Sequence[str], left_out: Counter[str]) -> Iterator[str]:
    excluded_by = excluding(exclude)
    pending: list[tuple[str, tuple[str, ...]]] = [("", (top,))]  # a prefix, and the real folders that led to it
    while pending:
        prefix, trail = pending.pop()
        with os.scandir(trail[-1]) as entries:
            for entry in entries:
                if pattern := excluded_by(prefix + entry.name):
                    left_out[pattern] += 1
                elif not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                    yield prefix + entry.name
                elif (real := os.path.realpath(entry)) in trail or not _is_inside(real, top):
                    yield prefix + entry.name  # a link that is refused, unless it is not selected
                elif real != store:
                    pending.append((f"{prefix}{entry.name}/", (*trail, real)))


def _stamp(folder: str, path: str, *, any_link: bool) -> Stamp:
    file = f"{folder}/{path}"
    if not path.isascii() and path.encode(errors="replace").decode() != path:
        raise BadInputError(f"The name of {file} is not UTF-8", hint="Rename the file.")
    found = os.lstat(file)
    if stat.S_ISLNK(found.st_mode):
        if not any_link:
            _require_harmless_link(file, folder)
        found = os.stat(file)
    if not stat.S_ISREG(found.st_mode):
        raise BadInputError(f"{file} is a pipe, a socket or a device, not a file", hint="Move it out of the way.")
    return stamp_of(found)


def _require_harmless_link(link: str, folder: str) -> None:
    target = os.path.realpath(link)
    if not os.path.exists(link):
        fault = "which does not exist"
    elif not _is_inside(target, folder) and not _leads_to_hub_blob(link, Path(target)):
        fault = f"which is outside {folder}"
    elif os.path.isdir(target):
        fault = "which makes a loop"
    else:
        return
    raise BadInputError(f"{link} is a link to {target}, {fault}", hint="Remove the link, or put a copy in its place.")


def _leads_to_hub_blob(link: str, target: Path) -> bool:
    """A Hub cache keeps content in `REPOSITORY/blobs`, where it may be a link into the whole cache's own `blobs`."""
    blobs = Path(link).parent.joinpath(os.readlink(link)).parent.resolve()
    if blobs.name != "blobs" or not blobs.parent.name.startswith(("models--", "datasets--", "spaces--")):
        return False
    return target.is_file() and (target.parent == blobs or target.is_relative_to(blobs.parents[1] / "blobs"))


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def ingest(volume: Volume, listing: Listing) -> Manifest:
    """Store the files, and return their manifest once every blob is on disk."""
    with volume.writing() as staging:
        return _Ingest(volume, staging, listing).run()


class _Ingest:
    def __init__(self, volume: Volume, staging: str, listing: Listing) -> None:
        self.volume = volume
        self.staging = staging
        self.listing = listing
        self.topic = os.path.realpath(listing.source)
        self.known = STAMPS.recall(volume, self.topic) or {}
        self.is_worth_caching = cache.is_worth_caching([stamp[0] for stamp in listing.stamps.values()])
        self.sound: dict[Digest, Stamp] = {}  # blobs that were there, and have been checked
        self.faulty: set[Digest] = set()  # blobs that seemed to be there, and failed the check
        self.staged: dict[Digest, str] = {}
        self.may_have = presence_test(volume)

    def run(self) -> Manifest:
        stamps = self.listing.stamps
        digests = {path: digest for path, stamp in stamps.items() if (digest := self._recognise(stamp))}
        unread = [path for path in stamps if path not in digests]
        if unread:  # otherwise an earlier add flushed these very blobs before it wrote the cache
            digests |= self._store(unread)
        manifest = Manifest(tuple(Entry(path, self._size(path), digests[path]) for path in stamps))
        if unread and self.is_worth_caching:
            self._remember(manifest)
        return manifest

    def _store(self, paths: list[str]) -> dict[str, Digest]:
        if self.is_worth_caching:
            # A write through a memory map moves a file's stamp only when it is the first since the last flush.
            with suppress(OSError):
                flush_batch(self.listing.folder, list(map(self.listing.file, paths)))
        try:
            with self.volume.disk.flushing_ahead(len(paths)):
                digests = spread("Adding", paths, self._size, self._read)
        finally:  # so that a file that vanished is reported as the change that it is
            self.listing.require_unchanged(self.volume.root)
        if self.staged:
            publish_blobs(self.volume, self.staging, self.staged, self.faulty)
        flush_blobs(self.volume, self.sound)
        return dict(zip(paths, digests, strict=True))

    def _size(self, path: str) -> int:
        return self.listing.stamps[path][0]

    def _recognise(self, stamp: Stamp) -> Digest | None:
        """The digest of a file, if neither it nor its blob has changed since they were hashed."""
        digest = self.known.get(stamp)
        if digest and (blob := blob_stamp(self.volume, digest)) and self.known.get(blob) == digest:
            self.sound[digest] = blob
            return digest
        return None

    def _read(self, path: str, advance: Advance) -> Digest:
        file = self.listing.file(path)
        if self._size(path) >= LARGE:
            return self._stream(file, advance)
        digest = digest_of(data := read_file(file))
        if len(data) != self._size(path):
            raise self.listing.changed(path)
        if self._is_wanted(digest):
            self.staged[digest] = self.volume.disk.stage(self.staging, data)
        advance(len(data))
        return digest

    def _stream(self, file: str, advance: Advance) -> Digest:
        with open(file, "rb", buffering=0) as source:
            digest, copy = stage_stream(self.volume.disk, self.staging, blocks_of(source.fileno()), advance)
        if not self._is_wanted(digest) or self.staged.setdefault(digest, copy) != copy:
            os.unlink(copy)
        return digest

    def _is_wanted(self, digest: Digest) -> bool:
        if digest in self.staged or digest in self.sound:
            return False
        if not self.may_have(digest):
            return True
        blob = blob_stamp(self.volume, digest)
        if blob is None or (self.known.get(blob) != digest and fault_of(self.volume, digest)):
            self.faulty.add(digest)
            return True
        self.sound[digest] = blob
        return False

    def _remember(self, manifest: Manifest) -> None:
        stamps = self.sound | {digest: stamp_at(self.volume.path(blob_name(digest))) for digest in self.staged}
        cache.let_settle()
        now = time.time_ns()
        blobs = {stamp: digest for digest, stamp in stamps.items() if stamp and cache.is_settled(stamp, now)}
        sources = {
            stamp: entry.digest
            for entry, stamp in zip(manifest.files, self.listing.stamps.values(), strict=True)
            if cache.is_settled(stamp, self.listing.taken)
        }
        STAMPS.remember(self.volume, {self.topic: blobs | sources, digest_of(manifest.to_bytes()): blobs})
