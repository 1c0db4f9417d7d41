"""The one way that a file gets into a store: written privately, flushed, linked to its name, its folders flushed.

A crash can therefore leave a stray temporary file, but never a partial one under a final name, and since `link()`
refuses a name that is taken, nothing is overwritten. Paths are strings here: these loops run once for each file.

NFS answers a `stat`, and says "does not exist", from a cache that may be a minute old. Opening a file or a folder asks
the server. So a file is there only if it opens, and is not there only if it still does not once its folder was opened.
"""

import errno
import fcntl
import os
import stat
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from manifests.artifact import folders_of
from manifests.errors import BadInputError, IntegrityError, StoreBusyError

BLOCK = 1 << 18  # small enough to stay in the processor's cache between a read, a hash and a write
BIG_BATCH = 64  # from this many files, flushing the whole file system once beats flushing each
FLUSH_AHEAD_FILES = 1_000  # from this many, writing them takes longer than the pause between two flushes
FLUSH_AHEAD_PAUSE = 0.1
STALE_LIMIT = 90.0  # by default, NFS caches for up to a minute
_FOR_READING = os.O_RDONLY | os.O_NONBLOCK  # or a stray pipe would hang its reader
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV}
VERIFY_HINT = "`artstore verify` says how to repair it."


class Disk:
    """A store's folder. What is made in it takes its permissions and group from that folder, whatever the umask."""

    def __init__(self, root: str) -> None:
        found = os.stat(root)
        self.root = root
        self.file_mode = found.st_mode & 0o444
        self.log_mode = found.st_mode & 0o666
        self._shared_with = found.st_gid if found.st_mode & stat.S_IWGRP else None
        self._folder_mode = found.st_mode & 0o777 | (0 if self._shared_with is None else stat.S_ISGID)

    @contextmanager
    def new_file(self, path: str) -> Iterator[int]:
        """A descriptor for writing a private file, which nobody can open for writing afterwards."""
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.file_mode)
        try:
            os.fchmod(descriptor, self.file_mode)
            yield descriptor
        finally:
            os.close(descriptor)

    def stage(self, staging: str, data: bytes) -> str:
        """Write `data` to a new file in the private folder `staging`."""
        path = unique_path(staging)
        with self.new_file(path) as descriptor:
            write_all(descriptor, data)
        return path

    def publish(self, staging: str, staged: Mapping[str, str], *, flush: bool = True) -> set[str]:
        """Give files in `staging` their names (name: file), and return the names that were still free."""
        if flush:
            self._flush(staged.values())
        for folder in {name.rpartition("/")[0] for name in staged}:
            self.make_folders(staging, folder)
        created = {name for name, file in staged.items() if self._link(staging, file, name)}
        if flush:
            self.flush_names(staged)
        return created

    @contextmanager
    def flushing_ahead(self, files: int) -> Iterator[None]:
        """While many files are staged, another thread writes them back, so that `publish` has little to wait for."""
        if files < FLUSH_AHEAD_FILES or sys.platform != "linux":
            yield
            return
        from concurrent.futures import ThreadPoolExecutor

        def flush_until_done() -> None:
            while not done.wait(FLUSH_AHEAD_PAUSE):
                with self._needing_flushes():
                    flush_file_system(self.root)

        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            flushes = pool.submit(flush_until_done)
            try:
                yield
            finally:
                done.set()
        flushes.result()  # the kernel reports a failed write only once, so `publish` would not hear of it

    def replace(self, staging: str, name: str, data: bytes) -> None:
        """For the store's format, which is the one record that changes, and for repairs."""
        self._flush([file := self.stage(staging, data)])
        os.rename(file, f"{self.root}/{name}")
        self.flush_names([name])

    def flush_names(self, names: Iterable[str]) -> None:
        """Make names durable, with every folder above them, since whoever made those may have died before flushing."""
        self._flush([f"{self.root}/{folder}" for folder in ("", *folders_of(names))])

    def make_private_folder(self, path: str) -> None:
        os.mkdir(path)
        if self._shared_with is not None and os.stat(path).st_gid != self._shared_with:
            try:
                os.chown(path, -1, self._shared_with)
            except OSError as error:
                # The store's owner need not belong to its group, and a container may not know the group at all.
                if error.errno not in (errno.EPERM, errno.EINVAL):
                    raise
        os.chmod(path, self._folder_mode)

    def make_folders(self, staging: str, folder: str) -> None:
        """Make a folder and those above it. Each appears with its permissions set, or a kill could lock others out."""
        path = f"{self.root}/{folder}"
        for _ in _tries(path):
            if not folder or exists(path):
                return
            self.make_folders(staging, folder.rpartition("/")[0])
            self.make_private_folder(draft := unique_path(staging))
            try:
                os.rename(draft, path)
                return
            except OSError as error:
                os.rmdir(draft)
                # A rival made it, or its rename replaced the parent while that was still empty.
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOENT, errno.ESTALE):
                    raise

    def _link(self, staging: str, file: str, name: str) -> bool:
        path = f"{self.root}/{name}"
        for _ in _tries(path):
            try:
                os.link(file, path)
                created = True
            except FileExistsError:
                created = fresh_stat(file).st_nlink > 1  # NFS says "exists" when it repeats a link that did succeed
            except OSError as error:
                if error.errno in _UNSUPPORTED:
                    raise unfit(self.root, "has no hard links") from None
                if error.errno not in (errno.ENOENT, errno.ESTALE) or not exists(file):
                    raise
                self.make_folders(staging, name.rpartition("/")[0])  # it was replaced or collected while empty
                continue
            os.unlink(file)
            break
        return created

    def _flush(self, paths: Collection[str]) -> None:
        with self._needing_flushes():
            flush_batch(self.root, paths)

    @contextmanager
    def _needing_flushes(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise unfit(self.root, "cannot flush files and folders to disk") from None
            raise


def _tries(path: str) -> Iterator[None]:
    """For a step that a rival or a stale cache can undo. It ends only in an error, once no cache could be that old."""
    yield
    deadline, pause = time.monotonic() + STALE_LIMIT, 0.0
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause + 0.001, 1.0)
        yield
    raise StoreBusyError(
        f"{path} exists and cannot be reached, as if the file server's answers disagreed",
        hint="Check the mount, then run the command again.",
    )


def unfit(root: str, lack: str) -> BadInputError:
    return BadInputError(
        f"{root} is on a file system that {lack}, so a crash or a second writer could damage a store there",
        hint="Put the store on a local disk, NFS or Lustre, with --store or ARTSTORE_DIR.",
    )


def unique_path(folder: str) -> str:
    return f"{folder}/{os.urandom(8).hex()}"


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    while (written := os.write(descriptor, data)) < len(data):
        data = memoryview(data)[written:]


def drop_cached(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Have the next read come from the disk. Pages that are still dirty stay, and start to be written back."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def blocks_of(descriptor: int) -> Iterator[bytes]:
    """What is left of an open file."""
    return iter(partial(os.read, descriptor, BLOCK), b"")


def open_fresh(path: str) -> int:
    """A descriptor for reading. Unlike `os.open`, this sees a file that another machine has just made."""
    try:
        return os.open(path, _FOR_READING)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
    refresh(os.path.dirname(path))
    return os.open(path, _FOR_READING)


def refresh(folder: str) -> None:
    """Have NFS forget what it remembers of the names in a folder, and in those above it if it cannot find that."""
    try:
        os.scandir(folder).close()
    except FileNotFoundError:
        if (parent := os.path.dirname(folder)) != folder:
            refresh(parent)
            with suppress(FileNotFoundError):
                os.scandir(folder).close()
    except PermissionError:  # a folder that may be entered and not read
        pass


def fresh_stat(path: str) -> os.stat_result:
    descriptor = open_fresh(path)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def read_file(path: str) -> bytes:
    descriptor = open_fresh(path)  # `open` makes twice the system calls
    try:
        return b"".join(blocks_of(descriptor))
    finally:
        os.close(descriptor)


def read_record(path: str) -> bytes:
    """An I/O error may pass, so it is not taken for damage, which commands work around and repairs overwrite."""
    try:
        return read_file(path)
    except (IsADirectoryError, NotADirectoryError) as error:
        raise _unsound(error, path) from None


def damaged(path: str, problem: str) -> IntegrityError:
    return IntegrityError(f"{path} {problem}", hint=VERIFY_HINT)


def _unsound(error: OSError, path: str) -> IntegrityError:
    return damaged(path, f"cannot be read: {error.strerror}")


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, this does not take a path that cannot be looked at for one that is not there."""
    try:
        os.close(open_fresh(path))
    except FileNotFoundError:
        return False
    except NotADirectoryError as error:
        raise _unsound(error, path) from None
    return True


def list_folder(path: str) -> list[str]:
    """A store's folders are made when first needed, so one that is not there is empty."""
    try:
        with suppress(FileNotFoundError):
            return os.listdir(path)
        refresh(os.path.dirname(path))
        return os.listdir(path)
    except FileNotFoundError:
        return []
    except NotADirectoryError as error:
        raise _unsound(error, path) from None


def flush_batch(top: str, paths: Collection[str]) -> None:
    """Flush files or folders that lie under `top`."""
    if len(paths) >= BIG_BATCH and sys.platform == "linux":
        flush_file_system(top)
    else:
        flush_each(paths)


def flush_each(paths: Collection[str]) -> None:
    for number, path in enumerate(paths, start=1):
        descriptor = open_fresh(path)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin" and number == len(paths):  # its fsync stops at the drive's cache
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)


def flush_file_system(root: str) -> None:
    import ctypes

    descriptor = os.open(root, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), root)
    finally:
        os.close(descriptor)
