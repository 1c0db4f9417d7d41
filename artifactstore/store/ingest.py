"""A source's files into blobs. Each is read once, and the bytes that are hashed are the bytes that are stored."""

import os
import time
from contextlib import suppress

from artifactstore.progress import Advance
from artifactstore.store import hash_cache
from artifactstore.store.blobs import blob_stamp, fault_of, flush_blobs, publish_blobs
from artifactstore.store.disk import blocks_of, flush_batch, read_file
from artifactstore.store.hash_cache import STAMPS, Stamp
from artifactstore.store.hashing import LARGE, spread
from artifactstore.store.scan import Snapshot
from artifactstore.store.streams import stage_stream
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Manifest
from manifests.digest import Digest, digest_of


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
        self.known = STAMPS.recall(volume, self.topic) or {}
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
                flush_batch(self.snapshot.folder, list(map(self.snapshot.file, paths)))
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
        file = self.snapshot.file(path)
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
        with open(file, "rb", buffering=0) as source:
            digest, copy = stage_stream(self.volume.disk, self.staging, blocks_of(source.fileno()), advance)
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
        STAMPS.remember(self.volume, {self.topic: blobs | sources, digest_of(manifest.to_bytes()): blobs})
