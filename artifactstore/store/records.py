"""Small typed records at fixed paths of a store, alone or as a numbered log. Each is written once."""

from typing import Any, TypeVar

from artifactstore.store import disk
from artifactstore.store.volume import Volume
from manifests.codec import decode, encode

T = TypeVar("T")


def create(store: Volume, path: str, record: Any, *, flush: bool = True) -> bool:
    """Write a record unless its path is taken. Of any number of writers, exactly one gets True."""
    return path in store.publish({path: encode(record)}, flush=flush)


def read(store: Volume, path: str, kind: type[T]) -> T | None:
    file = store.path(path)
    try:
        return decode(disk.read_file(file), kind, file)
    except FileNotFoundError:
        return None


def exists(store: Volume, path: str) -> bool:
    return disk.exists(store.path(path))


def names(store: Volume, folder: str) -> list[str]:
    """What a folder holds, without the hidden files that file managers and NFS leave about."""
    return [name for name in disk.list_folder(store.path(folder)) if not name.startswith(".")]


def read_log(store: Volume, folder: str, kind: type[T]) -> list[T]:
    log: list[T] = []
    while (record := read(store, f"{folder}/{len(log)}", kind)) is not None:
        log.append(record)
    return log


def append(store: Volume, folder: str, record: Any) -> None:
    number = len(names(store, folder))
    while not create(store, f"{folder}/{number}", record):
        number += 1
