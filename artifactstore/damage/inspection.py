"""One look at a store: the faults found so far, each with its remedy.

A check and its remedy are written side by side, so that `verify` advises exactly what `repair` does.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from artifactstore.store import records
from artifactstore.store.blobs import damaged_name, set_aside
from artifactstore.store.disk import damaged, read_file
from artifactstore.store.volume import Volume
from manifests.errors import UNREADABLE, ArtstoreError, IntegrityError

T = TypeVar("T")

FROM_A_COPY = "Restore it from a copy of the store"
WIDEST_GAP = 1_000  # a number that lies further beyond a log's entries is somebody's own file


@dataclass(frozen=True)
class Remedy:
    advice: str
    action: Callable[[], None] | None = None
    loss: str = ""  # what the action costs; then only `--give-up` takes it


@dataclass(frozen=True)
class Fault:
    error: ArtstoreError
    remedy: Remedy


def by_repair(what: str, action: Callable[[], None]) -> Remedy:
    return Remedy(f"`artstore repair` {what}", action)


def by_giving_up(loss: str, action: Callable[[], None], first: str = FROM_A_COPY) -> Remedy:
    return Remedy(f"{first}. Failing that, `artstore repair --give-up` {loss}", action, loss)


class Inspection:
    def __init__(self, store: Volume) -> None:
        self.store = store
        self.faults: dict[str, Fault] = {}  # by path in the store
        self.blocked: tuple[str, ...] = ()  # folders in whose place a file lies, each with a slash

    def add(self, path: str, error: ArtstoreError | str, remedy: Remedy) -> None:
        file = self.store.path(path)
        if isinstance(error, str):
            error = damaged(file, error)
        elif file not in error.message:
            error = type(error)(f"{file}: {error.message}", error.hint)
        if not path.startswith(self.blocked):
            self.faults.setdefault(path, Fault(error, remedy))

    @contextmanager
    def checking(self, path: str, remedy: Remedy) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            self.add(path, error, remedy)

    def read(self, path: str, kind: type[T], remedy: Remedy, *, required: bool = True) -> T | None:
        with self.checking(path, remedy):
            return (records.require if required else records.read)(self.store, path, kind)
        return None

    def names(self, folder: str, pattern: str) -> list[str]:
        """A file in a folder's place is a fault of its own."""
        with suppress(IntegrityError):
            return sorted(records.names(self.store, folder, pattern))
        return []

    def read_log(self, folder: str, kind: type[T], remedy: Callable[[str], Remedy], least: int = 0) -> list[T | None]:
        """Every entry of a log that has at least so many, with None for each that is lost."""
        listed = sorted(map(int, self.names(folder, records.NUMBER)))
        while listed and listed[-1] > len(listed) + WIDEST_GAP:
            path = f"{folder}/{listed.pop()}"
            self.add(path, "lies far beyond the end of its log", self.moving_away(path))
        paths = [f"{folder}/{number}" for number in range(max(least, listed[-1] + 1 if listed else 0))]
        return [self.read(path, kind, remedy(path)) for path in paths]

    def rewriting(self, path: str, record: Any, what: str = "writes it again.") -> Remedy:
        return by_repair(what, partial(self.rewrite, path, record))

    def dropping(self, path: str, why: str) -> Remedy:
        return by_repair(f"drops it, {why}", partial(self.drop, path))

    def moving_away(self, path: str) -> Remedy:
        return by_repair("moves it to a hidden name in the same folder.", partial(self.move_away, path))

    def rewrite(self, path: str, record: Any) -> None:
        """In one step, since a revocation or the last entry of a log must never be absent."""
        with self.store.writing() as staging:
            if os.path.isdir(self.store.path(path)):
                set_aside(self.store, staging, path)
            with suppress(OSError):
                self.store.publish({damaged_name(path): read_file(self.store.path(path))})
            self.store.disk.make_folders(staging, path.rpartition("/")[0])
            self.store.disk.replace(staging, path, record if isinstance(record, bytes) else records.to_bytes(record))

    def drop(self, path: str) -> None:
        with self.store.writing() as staging:
            set_aside(self.store, staging, path)

    def move_away(self, path: str) -> None:
        """For what may be somebody's own file, which gc must not delete."""
        folder, name = os.path.split(self.store.path(path))
        os.rename(f"{folder}/{name}", f"{folder}/.stray-{name}-{os.urandom(4).hex()}")
