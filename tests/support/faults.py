"""Faults between the store and its disk: an error or a kill at any one step, and power cuts replayed from a trace."""

import builtins
import os
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from artifactstore.store import disk

CHANGES = ("open", "write", "fchmod", "chmod", "link", "unlink", "rename", "mkdir", "rmdir")
READS = ("read", "pread", "stat", "lstat", "listdir", "scandir")


@contextmanager
def steps(before=lambda name: None, flushed=lambda inode: None, *, reads=False):
    """Call `before` ahead of each I/O step. Flushes go to `flushed` (None for all) and not to the disk, for speed."""
    inside = False

    def watched(name, call):
        def step(*arguments, **options):
            nonlocal inside
            if inside:
                return call(*arguments, **options)
            inside = True
            try:
                before(name)
                return call(*arguments, **options)
            finally:
                inside = False

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES + (READS if reads else ()):
            patch.setattr(os, name, watched(name, getattr(os, name)))
        if reads:
            patch.setattr(disk, "open", watched("open", builtins.open), raising=False)
        patch.setattr(os, "fsync", watched("fsync", lambda descriptor: flushed(os.fstat(descriptor).st_ino)))
        patch.setattr(disk, "flush_file_system", watched("syncfs", lambda root: flushed(None)))
        yield


def at_step(number, fault):
    """A `before` that calls `fault` at one step."""
    remaining = iter(range(number, -1, -1))
    return lambda name: fault() if next(remaining, None) == 0 else None


class Trace:
    """A folder as the running system sees it and as its disk does, which has only what was flushed.

    A state maps each inode to a file's bytes or to a folder's entries. Flushing a file does not save its name.
    """

    def __init__(self, root):
        self.root = root
        self._held = {}  # keeps each inode open, so that its number is not used again
        self._seen = {}
        self.on_disk = self._look()
        self.moments = []

    def note(self, step=None):
        moment = (self._look(), self.on_disk)
        if self.moments[-1:] != [moment]:
            self.moments.append(moment)

    def flushed(self, inode):
        seen = self._look()
        self.on_disk = seen if inode is None else self.on_disk | {inode: seen.get(inode)}

    def after_power_cut(self, moment, survives=lambda: False):
        """The files that are left, by path, if each change that was not flushed is kept only when it `survives`."""
        seen, on_disk = moment

        def walk(inode, path):
            if isinstance(seen[inode], bytes):
                yield path, seen[inode] if survives() else on_disk.get(inode, b"")
                return
            now, saved = seen[inode], on_disk.get(inode, {})
            for name in sorted(now.keys() | saved.keys()):
                if child := (now if survives() else saved).get(name):
                    yield from walk(child, path / name)

        return {str(path): data for path, data in walk(os.stat(self.root).st_ino, Path())}

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _look(self):
        self._visit(str(self.root))
        return dict(self._seen)

    def _visit(self, path):
        found = os.lstat(path)
        if found.st_ino not in self._held:
            self._held[found.st_ino] = os.open(path, os.O_RDONLY)
        if stat.S_ISDIR(found.st_mode):
            self._seen[found.st_ino] = {name: self._visit(f"{path}/{name}") for name in os.listdir(path)}
        else:
            self._seen[found.st_ino] = os.pread(self._held[found.st_ino], found.st_size, 0)
        return found.st_ino
