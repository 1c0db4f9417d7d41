"""A source's files into blobs. Each is read once, and the bytes that are hashed are the bytes that are stored."""

import os
import sys
import time
from contextlib import suppress

from artifactstore.progress import Advance
from artifactstore.store import hash_cache
from artifactstore.store.blobs import blob_stamp, fault_of, flush_blobs, publish_blobs
from artifactstore.store.disk import flush_batch, read_file, unique_path, write_all
from artifactstore.store.hash_cache import Stamp
from artifactstore.store.hashing import LARGE, hash_file, spread
from artifactstore.store.scan import Snapshot
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Manifest
from manifests.digest import Digest, digest_of

WRITE_BEHIND = 1 << 23


def ingest(volume: Volume, snapshot: Snapshot) -> Manifest:
    """Store the files, and return their manifest once every blob is on disk."""
    with volume.writing() as staging:
        return _Ingest(volume, staging, snapshot).run()


class _Ingest:
    def __init__(self, volume: Volume, staging: str, snapshot: Snapshot) -> None:
        self.volume = volume
        self.staging = staging
        self.snapshot = snapshot
        self.topic = os.path.realpath(snapshot.source)
        self.known = hash_cache.recall(volume, self.topic)
        self.is_worth_caching = hash_cache.is_worth_caching([stamp[0] for stamp in snapshot.stamps.values()])
        self.sound: dict[Digest, Stamp] = {}  # blobs that were there, and have been checked
        self.staged: dict[Digest, str] = {}

    def run(self) -> Manifest:
        stamps = self.snapshot.stamps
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
                flush_batch(self.snapshot.folder, [f"{self.snapshot.folder}/{path}" for path in paths])
        try:
            digests = spread("Adding", paths, self._size, self._read)
        finally:  # so that a file that vanished is reported as the change that it is
            self.snapshot.require_unchanged(self.volume.root)
        if self.staged:
            publish_blobs(self.volume, self.staging, self.staged)
        flush_blobs(self.volume, self.sound)
        return dict(zip(paths, digests, strict=True))

    def _size(self, path: str) -> int:
        return self.snapshot.stamps[path][0]

    def _recognise(self, stamp: Stamp) -> Digest | None:
        """The digest of a file, if neither it nor its blob has changed since they were hashed."""
        digest = self.known.get(stamp)
        if digest and (blob := blob_stamp(self.volume, digest)) and self.known.get(blob) == digest:
            self.sound[digest] = blob
            return digest
        return None

    def _read(self, path: str, advance: Advance) -> Digest:
        file = f"{self.snapshot.folder}/{path}"
        if self._size(path) >= LARGE:
            return self._stream(file, advance)
        digest = digest_of(data := read_file(file))
        if len(data) != self._size(path):
            raise self.snapshot.changed(path)
        if self._is_wanted(digest):
            self.staged[digest] = self.volume.disk.stage(self.staging, data)
        advance(len(data))
        return digest

    def _stream(self, file: str, advance: Advance) -> Digest:
        copy = unique_path(self.staging)
        with self.volume.disk.new_file(copy) as descriptor:
            digest = hash_file(file, advance, _EagerWriter(descriptor).write)
        if not self._is_wanted(digest) or self.staged.setdefault(digest, copy) != copy:
            os.unlink(copy)
        return digest

    def _is_wanted(self, digest: Digest) -> bool:
        if digest in self.staged or digest in self.sound:
            return False
        blob = blob_stamp(self.volume, digest)
        if blob is None or (self.known.get(blob) != digest and fault_of(self.volume, digest)):
            return True
        self.sound[digest] = blob
        return False

    def _remember(self, manifest: Manifest) -> None:
        stamps = self.sound | {digest: blob_stamp(self.volume, digest) for digest in self.staged}
        hash_cache.let_settle()
        now = time.time_ns()
        blobs = {stamp: digest for digest, stamp in stamps.items() if stamp and hash_cache.is_settled(stamp, now)}
        sources = {
            stamp: entry.digest
            for entry, stamp in zip(manifest.files, self.snapshot.stamps.values(), strict=True)
            if hash_cache.is_settled(stamp, self.snapshot.taken)
        }
        hash_cache.remember(self.volume, self.topic, blobs | sources)
        hash_cache.remember(self.volume, digest_of(manifest.to_bytes()), blobs)


class _EagerWriter:
    """Starts the disk on each stretch as soon as it is written, so that little is left for the flush at the end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.written = self.started = 0

    def write(self, block: bytes) -> None:
        write_all(self.descriptor, block)
        self.written += len(block)
        if sys.platform == "linux" and self.written - self.started >= WRITE_BEHIND:
            # On pages that are still dirty, this advice begins the write-back and evicts nothing.
            os.posix_fadvise(self.descriptor, self.started, self.written - self.started, os.POSIX_FADV_DONTNEED)
            self.started = self.written
