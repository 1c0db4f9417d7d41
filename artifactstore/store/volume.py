"""A store as a folder of plain files: finding it, making it, and writing to it safely beside other processes."""

import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from artifactstore.store.disk import Disk, exists, flush_each, list_folder, read_record, unfit, unique_path
from artifactstore.store.locks import LEASES, Lease, explaining_loss, hold, write_lock
from manifests.codec import Record, decode, encode
from manifests.errors import BadInputError, IntegrityError

DEFAULT_FOLDER = ".artstore"
MARKER = "store.json"
_BEFORE_MARKER = re.compile(rf"{LEASES}|\.gitignore|lost\+found|\.DS_Store|[0-9a-f]{{16}}")


class StoreFormat(Record, frozen=True):
    """`store.json`: the oldest format whose readers misread nothing in the store. docs/reference/format.md has each."""

    format: Literal[1, 2, 3] = 3


def find_root(path: Path | str | None) -> Path:
    """`path`, else ARTSTORE_DIR, else the nearest `.artstore` upward, else that in the working folder."""
    return Path(path or os.environ.get("ARTSTORE_DIR") or _nearest()).expanduser().resolve()


def is_store(root: Path) -> bool:
    """Also one that has lost its marker."""
    signs = (".gitignore", "artifacts", "blobs")
    return root.is_dir() and (exists(str(root / MARKER)) or all((root / name).exists() for name in signs))


class Volume:
    def __init__(self, path: Path | str | None = None, *, create: bool = True, damaged: bool = False) -> None:
        """With `damaged`, it opens even if its marker is, for whoever looks for damage."""
        self.root = find_root(path)
        self._mutex = threading.Lock()
        self._writers = 0
        self._write_lock = ExitStack()
        self._lease: Lease | None = None
        is_new = not is_store(self.root)
        if is_new:
            self._make_root(create)
        self.disk = Disk(str(self.root))
        if is_new:
            self._initialise()
        with suppress(*([IntegrityError] if damaged else [])):
            self.read_format()

    def read_format(self) -> int:
        """Refuses a store that a newer artstore has changed in a way that this one would misread."""
        try:
            return decode(read_record(self.path(MARKER)), StoreFormat, f"The store at {self.root}").format
        except (FileNotFoundError, IntegrityError):
            raise IntegrityError(f"{self.path(MARKER)} is missing or damaged", "Run `artstore repair`.") from None

    def raise_format(self, needed: Literal[2, 3]) -> None:
        """Before the first write that an older artstore would misread. It refuses the store from then on."""
        if self.read_format() < needed:
            with self._staging() as staging:
                self.disk.replace(staging, MARKER, encode(StoreFormat(format=needed)))

    def path(self, relative: str) -> str:
        return f"{self.disk.root}/{relative}"

    def publish(self, files: Mapping[str, bytes], *, flush: bool = True) -> set[str]:
        """Create each file whole, unless its path is taken, and return the paths that this call created.

        This never waits. A record that points to blobs or artifacts is published inside `writing`.
        """
        with self._staging() as staging:
            staged = {name: self.disk.stage(staging, data) for name, data in files.items()}
            return self.disk.publish(staging, staged, flush=flush)

    @contextmanager
    def writing(self) -> Iterator[str]:
        """Keep gc and `rm` away from a write of several steps. It may be nested, and gives a folder for staging."""
        with self._mutex:
            if self._lease is None:
                self._lease = self._write_lock.enter_context(write_lock(self.disk))
            self._writers += 1
            staging = self._lease.folder
        try:
            with explaining_loss(staging):
                yield staging
        finally:
            with self._mutex:
                self._writers -= 1
                if not self._writers:
                    self._lease = None
                    self._write_lock.close()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private, empty folder on the store's file system. gc leaves it alone until its holder has died."""
        with hold(self.disk, "scratch") as lease:
            folder = unique_path(lease.folder)
            self.disk.make_private_folder(folder)
            yield Path(folder)

    def flush_time(self) -> float:
        """How long the disk now takes to make a small write durable."""
        began = time.monotonic()
        with suppress(OSError), self._staging() as staging:  # a full disk is not a slow one
            flush_each([self.disk.stage(staging, b".")])
        return time.monotonic() - began

    def open_log(self, relative: str) -> BinaryIO:
        """Open a mutable file at its end, unbuffered. It is made if need be, and the store's group can read it."""
        if not exists(self.path(relative)):
            with self._staging() as staging:
                empty = self.disk.stage(staging, b"")
                os.chmod(empty, self.disk.log_mode)
                self.disk.publish(staging, {relative: empty}, flush=False)
        # Not in append mode, in which Linux would also append a heartbeat that is written in place.
        log = open(self.path(relative), "r+b", buffering=0)  # noqa: SIM115 (the caller closes it)
        log.seek(0, os.SEEK_END)
        return log

    @contextmanager
    def _staging(self) -> Iterator[str]:
        # Inside `writing`, files must leave from the writer's lease, so that losing the lease stops them.
        if self._lease is not None:
            with self.writing() as staging:
                yield staging
        else:
            with hold(self.disk, "scratch") as lease:
                yield lease.folder

    def _make_root(self, create: bool) -> None:
        if not create:
            raise BadInputError(
                f"There is no store at {self.root}",
                hint="`artstore add` and `artstore prepare` make one. Name another with --store or ARTSTORE_DIR.",
            )
        with suppress(FileExistsError):
            self.root.mkdir(parents=True)
        is_vacant = self.root.is_dir() and all(map(_BEFORE_MARKER.fullmatch, list_folder(str(self.root))))
        if not is_vacant and not is_store(self.root):  # another process may have made it meanwhile
            raise BadInputError(f"{self.root} is not a store, and is not empty", hint="Name a new or empty folder.")

    def _initialise(self) -> None:
        ignore = {".gitignore": b"*\n"}
        self.publish(ignore)
        if self.publish(ignore, flush=False):
            raise unfit(self.disk.root, "lets one file silently replace another")
        with suppress(PermissionError):  # a parent that may be entered but not read
            flush_each([str(self.root.parent)])
        self.publish({MARKER: encode(StoreFormat(format=1))})


def _nearest() -> Path:
    candidates = [folder / DEFAULT_FOLDER for folder in (Path.cwd(), *Path.cwd().parents)]
    return next(filter(os.path.isdir, candidates), candidates[0])
