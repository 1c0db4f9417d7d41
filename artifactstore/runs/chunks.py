"""Finished chunks. A cell's key and the environment name them, so any spec that asks the same finds them."""

from contextlib import suppress

from artifactstore.store import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import chunk_folder
from manifests.codec import fingerprint
from manifests.digest import Digest
from manifests.errors import IntegrityError
from manifests.run import ChunkRecord, Environment


class Chunks:
    def __init__(self, store: ArtifactStore, environment: Environment) -> None:
        self._store, self._environment = store, fingerprint(environment)

    def finished(self, cell_key: Digest) -> set[int]:
        return set(map(int, records.names(self._store, chunk_folder(cell_key, self._environment))))

    def writers(self, cell_key: Digest) -> list[str]:
        """The attempt behind each finished chunk."""
        paths = (self._path(cell_key, number) for number in self.finished(cell_key))
        return [record.attempt for path in paths if (record := records.read(self._store, path, ChunkRecord))]

    def has(self, cell_key: Digest, number: int) -> bool:
        return records.exists(self._store, self._path(cell_key, number))

    def save(self, cell_key: Digest, number: int, data: bytes, attempt: str) -> None:
        """The first writer wins, since rounding varies with the batch."""
        with self._store.writing():
            record = ChunkRecord(self._store.put(data), attempt)
            records.create(self._store, self._path(cell_key, number), record)

    def read(self, cell_key: Digest, number: int) -> bytes | None:
        """A damaged chunk is a miss: it is forgotten, and so computed again."""
        path = self._path(cell_key, number)
        with suppress(IntegrityError):
            record = records.read(self._store, path, ChunkRecord)
            return self._store.read(record.blob) if record else None
        (self._store.root / path).unlink(missing_ok=True)
        return None

    def _path(self, cell_key: Digest, number: int) -> str:
        return f"{chunk_folder(cell_key, self._environment)}/{number}"
