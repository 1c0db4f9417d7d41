"""A folder as a remote, on any mount that can rename a file. It needs no hard links, locks or permissions.

A file is copied under a private name, flushed, read back and only then renamed. So what a killed push leaves has no
name in the layout, and the one file that a rename can replace is another writer's copy of the same bytes.
"""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import get_args

from artifactstore.progress import Advance, track
from artifactstore.remote.layout import RECORDS, RecordKind
from artifactstore.remote.plain import OWN, TRIES, PlainRemote, holds
from artifactstore.remote.transfer import (
    READ_BACK,
    NotFoundError,
    RemoteFile,
    Upload,
    batches,
    in_parallel,
    size_of,
    stop_if_abandoned,
)
from artifactstore.store.cache import stamp_of
from artifactstore.store.disk import (
    BLOCK,
    drop_cached,
    flush_batch,
    fresh_stat,
    open_fresh,
    unique_path,
    write_all,
)
from artifactstore.store.refs import identify
from artifactstore.store.volume import Volume, is_store
from manifests.artifact import folders_of
from manifests.errors import DISK_FULL, ArtstoreError, BadInputError

ABANDONED_AFTER = 86_400.0  # seconds for which nobody has written to a file that is on its way in
# What systems leave in a folder that its owner would call empty.
_LITTER = (".DS_Store", ".Spotlight-", ".Trash", ".fseventsd", "$RECYCLE.BIN", "System Volume Info", "lost+found")
_REFUSED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)


class FolderRemote(PlainRemote):
    def __init__(self, address: str, store: Volume | None, *, to_write: bool) -> None:
        super().__init__()
        self._root, self._store, self._to_write = Path(os.path.abspath(os.path.expanduser(address))), store, to_write
        if store and to_write and not address.startswith((".", "/", "~")) and _is_ref(store, address):
            raise BadInputError(
                f"{address} is something in this store, so it is not taken for a folder",
                hint=f"End with where to push: a folder, s3://… or hf://…. For a folder of that name: ./{address}",
            )

    def address(self, version: str = "") -> str:
        return str(self._root)

    def head(self) -> str:
        with self._explaining():
            self._require_no_store()
            if not self._root.exists():
                hint = f"Check the path, and that its disk is mounted. {_OR_THE_HUB}"
                raise NotFoundError(f"There is no folder {self._root}", hint=hint)
            if not self._root.is_dir():
                raise BadInputError(f"{self._root} is not a folder", hint="Name a folder, s3://… or hf://….")
            if self._to_write and (other := self._foreign_entry()):
                raise BadInputError(
                    f"{self._root} holds other things than pushes, such as {other}",
                    hint=f"Name a new or empty folder, such as {self._root / 'artstore'}",
                )
        return ""

    def create(self) -> str:
        with self._explaining():
            # Making the folders above it too would fill the wrong disk wherever a mount is missing.
            if not self._root.parent.is_dir():
                hint = f"Mount its disk, or make that folder first. {_OR_THE_HUB}"
                raise BadInputError(f"There is no folder {self._root.parent} to make {self._root.name} in", hint=hint)
            self._root.mkdir(0o700, exist_ok=True)
            with suppress(PermissionError):  # a parent that may be entered but not read
                self._flush([str(self._root.parent)])
        return self.head()

    def is_public(self) -> bool:
        """Whether it opens to all of this machine's users what the store does not."""
        with self._explaining():
            is_wider = _open_to_all(self._root) and not (self._store and _open_to_all(self._store.root))
            return is_wider and self._keeps_permissions()

    def list_files(self, version: str, folder: str) -> list[RemoteFile]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        with self._explaining():
            walked = os.walk(self._root / folder, onerror=fail)
            paths = [f"{os.path.relpath(place, self._root)}/{name}" for place, _, names in walked for name in names]
        return list(self.look_up(version, paths).values())

    def look_up(self, version: str, paths: Sequence[str]) -> dict[str, RemoteFile]:
        with self._explaining():
            return {path: file for path in paths if (file := self._file(path))}

    def _file(self, path: str) -> RemoteFile | None:
        try:
            found = fresh_stat(f"{self._root}/{path}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        size = found.st_size if stat.S_ISREG(found.st_mode) else 0
        return RemoteFile(path, size, partial(self._read, path, size), str(stamp_of(found)))

    def _read(self, path: str, size: int) -> Iterator[bytes]:
        with self._explaining(), open(open_fresh(f"{self._root}/{path}"), "rb", buffering=0) as file:
            drop_cached(file.fileno())  # or this machine's memory would answer for the disk
            while size and (block := file.read(min(size, BLOCK))):
                stop_if_abandoned()
                size -= len(block)
                yield block

    def _send(self, uploads: Sequence[Upload], advance: Advance) -> None:
        with self._explaining():
            self._make_folders([OWN])
            self._clear_abandoned()
            for batch in batches(uploads, lambda upload: upload.size):
                for _ in range(TRIES):
                    if not (batch := self._try_to_add(batch, advance)):
                        break
                else:
                    raise self._never_arrived(batch[0])

    def _try_to_add(self, uploads: list[Upload], advance: Advance) -> list[Upload]:
        """Gives those that did not read back as they were written."""
        staged = {upload.path: unique_path(OWN) for upload in uploads}

        def has_arrived(read: Advance, upload: Upload) -> bool:
            file = self._file(staged[upload.path])
            return file is not None and holds(file, upload, read)

        mode = self._root.stat().st_mode & 0o444
        try:
            in_parallel(lambda upload: self._copy(upload, staged[upload.path], mode, advance), uploads)
            self._flush([f"{self._root}/{path}" for path in staged.values()])
            with track("Verifying", size_of(uploads), "bytes") as read:
                arrived = dict(zip(staged, in_parallel(partial(has_arrived, read), uploads), strict=True))
            self._name({path: staged[path] for path in staged if arrived[path]})
        finally:
            self._discard(staged.values())
        return [upload for upload in uploads if not arrived[upload.path]]

    def _copy(self, upload: Upload, path: str, mode: int, advance: Advance) -> None:
        try:
            with open(f"{self._root}/{path}", "xb", buffering=0) as file:
                with _if_supported():
                    os.fchmod(file.fileno(), mode)
                for block in upload.blocks():
                    write_all(file.fileno(), block)
                    advance(len(block))
        except BaseException:
            self._discard([path])  # another copy's failure may have had the batch cleared before this file was made
            raise

    def _discard(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError):
                os.unlink(f"{self._root}/{path}")

    def _name(self, staged: dict[str, str]) -> None:
        self._make_folders(folders := folders_of(staged))
        for path, private in staged.items():
            if not os.path.lexists(f"{self._root}/{path}"):
                os.rename(f"{self._root}/{private}", f"{self._root}/{path}")
                if file := self._file(path):
                    self._arrived[path, file.size, file.tag] = READ_BACK
        self._flush([f"{self._root}/{folder}" for folder in ("", *folders)])

    def _make_folders(self, folders: Sequence[str]) -> None:
        """As in a store, they take their permissions from the top folder, whatever the umask."""
        mode = self._root.stat().st_mode & (0o777 | stat.S_ISGID)
        for folder in folders:
            with suppress(FileExistsError):
                os.mkdir(path := f"{self._root}/{folder}")
                with _if_supported():
                    os.chmod(path, mode)

    def _flush(self, paths: Collection[str]) -> None:
        with _if_supported():
            flush_batch(str(self._root), paths)

    def _clear_abandoned(self) -> None:
        for file in (self._root / OWN).iterdir():
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > ABANDONED_AFTER:
                    file.unlink()

    def _require_no_store(self) -> None:
        real = self._root.resolve()
        if is_store(real) or (self._store and real.is_relative_to(self._store.root)):
            raise BadInputError(
                f"{self._root} is a store or lies in one, and a remote is a folder of its own",
                hint="To copy between stores, push from one to a new folder, and pull from that into the other.",
            )

    def _foreign_entry(self) -> str | None:
        """A copy of a repo or a bucket that was pushed to is not foreign, whatever else it holds."""
        entries = sorted(name for name in os.listdir(self._root) if not name.startswith(_LITTER))
        is_ours = OWN in entries or any((self._root / RECORDS / kind).is_dir() for kind in get_args(RecordKind))
        return entries[0] if entries and not is_ours else None

    def _keeps_permissions(self) -> bool:
        """A mount that makes them up says nothing by them."""
        self._make_folders([OWN])
        (trial := Path(unique_path(f"{self._root}/{OWN}"))).touch(0o600)
        try:
            return not trial.stat().st_mode & stat.S_IROTH
        finally:
            trial.unlink()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.filename or self._root}: {error.strerror or error}"
            if error.errno in (errno.EACCES, errno.EROFS):
                raise BadInputError(cause, hint="Check the permissions of that folder, or name another.") from None
            step = "Make room on its disk" if error.errno in DISK_FULL else "Check its disk or mount"
            raise ArtstoreError(cause, hint=f"{step}, then run the command again; what is finished is kept.") from None


_OR_THE_HUB = "A repo on the Hub is written hf://ORG/REPO."


def _is_ref(store: Volume, text: str) -> bool:
    with suppress(ArtstoreError):
        return bool(identify(store, text))
    return False


def _open_to_all(folder: Path) -> bool:
    real = folder.resolve()
    return all(each.stat().st_mode & stat.S_IXOTH for each in (real, *real.parents))


@contextmanager
def _if_supported() -> Iterator[None]:
    """Some mounts cannot set permissions, or flush a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REFUSED:
            raise
