"""The store's disposable memory. An entry that is missing, unreadable or cannot be saved only costs time."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from artifactstore.store.disk import read_file
from artifactstore.store.leases import hold
from artifactstore.store.volume import Volume

CACHE = "cache"

T = TypeVar("T")


@dataclass(frozen=True)
class Cache(Generic[T]):
    """One kind of entry, in a folder of its own."""

    name: str
    kind: type[T]

    def recall(self, volume: Volume, key: str) -> T | None:
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode(read_file(self._file(volume, key)), type=self.kind)
        return None

    def remember(self, volume: Volume, entries: Mapping[str, T]) -> None:
        if not entries:
            return
        with suppress(OSError), hold(volume.disk, "scratch") as lease:
            volume.disk.make_folders(lease.folder, f"{CACHE}/{self.name}")
            for key, value in entries.items():
                os.rename(volume.disk.stage(lease.folder, msgspec.msgpack.encode(value)), self._file(volume, key))

    def forget(self, volume: Volume) -> None:
        shutil.rmtree(volume.path(f"{CACHE}/{self.name}"), ignore_errors=True)

    def _file(self, volume: Volume, key: str) -> str:
        return volume.path(f"{CACHE}/{self.name}/{hashlib.sha256(os.fsencode(key)).hexdigest()}")
