"""Which files a source holds. A link is followed only within the source, or into the blobs of a Hub cache."""

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from artifactstore.store.hash_cache import Stamp, stamp_at, stamp_of
from manifests.errors import BadInputError

Select = Callable[[Sequence[str]], Sequence[str]]


@dataclass(frozen=True)
class Snapshot:
    """A source's files as they were at one time."""

    source: Path
    folder: str  # what the paths are relative to
    stamps: dict[str, Stamp]  # by path, sorted
    taken: int
    is_whole_folder: bool

    def file(self, path: str) -> str:
        return f"{self.folder}/{path}"

    def require_unchanged(self, store: Path) -> None:
        changed = [path for path, stamp in self.stamps.items() if stamp_at(self.file(path)) != stamp]
        if self.is_whole_folder:
            changed += [path for path in _walk(self.folder, str(store)) if path not in self.stamps]
        if changed:
            raise self.changed(changed[0])

    def changed(self, path: str) -> BadInputError:
        return BadInputError(
            f"{self.file(path)} changed while it was being read",
            hint="Wait until whatever writes there has finished, then run the command again.",
        )


def scan(source: Path, store: Path, select: Select | None = None) -> Snapshot:
    """List a file or a folder, without the store if that lies inside it."""
    taken = time.time_ns()
    if not source.exists():
        raise BadInputError(f"{source} does not exist", hint="Check the path.")
    is_folder = source.is_dir()
    folder = os.path.realpath(source if is_folder else source.parent)
    paths: Sequence[str] = sorted(_walk(folder, str(store))) if is_folder else [source.name]
    if select:
        paths = sorted(set(select(paths)))
    stamps = {path: _stamp(folder, path, any_link=not is_folder) for path in paths}
    return Snapshot(source, folder, stamps, taken, is_whole_folder=is_folder and not select)


def _walk(top: str, store: str) -> Iterator[str]:
    pending: list[tuple[str, tuple[str, ...]]] = [("", (top,))]  # a prefix, and the real folders that led to it
    while pending:
        prefix, trail = pending.pop()
        with os.scandir(trail[-1]) as entries:
            for entry in entries:
                if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                    yield prefix + entry.name
                elif (real := os.path.realpath(entry)) in trail or not _is_inside(real, top):
                    yield prefix + entry.name  # a link that is refused, unless it is not selected
                elif real != store:
                    pending.append((f"{prefix}{entry.name}/", (*trail, real)))


def _stamp(folder: str, path: str, *, any_link: bool) -> Stamp:
    file = f"{folder}/{path}"
    if not path.isascii() and path.encode(errors="replace").decode() != path:
        raise BadInputError(f"The name of {file} is not UTF-8", hint="Rename the file.")
    found = os.lstat(file)
    if stat.S_ISLNK(found.st_mode):
        if not any_link:
            _require_harmless_link(file, folder)
        found = os.stat(file)
    if not stat.S_ISREG(found.st_mode):
        raise BadInputError(f"{file} is a pipe, a socket or a device, not a file", hint="Move it out of the way.")
    return stamp_of(found)


def _require_harmless_link(link: str, folder: str) -> None:
    target = os.path.realpath(link)
    if not os.path.exists(link):
        fault = "which does not exist"
    elif not _is_inside(target, folder) and not _leads_to_hub_blob(link, Path(target)):
        fault = f"which is outside {folder}"
    elif os.path.isdir(target):
        fault = "which makes a loop"
    else:
        return
    raise BadInputError(f"{link} is a link to {target}, {fault}", hint="Remove the link, or put a copy in its place.")


def _leads_to_hub_blob(link: str, target: Path) -> bool:
    """A Hub cache keeps content in `REPOSITORY/blobs`, where it may be a link into the whole cache's own `blobs`."""
    blobs = Path(link).parent.joinpath(os.readlink(link)).parent.resolve()
    if blobs.name != "blobs" or not blobs.parent.name.startswith(("models--", "datasets--", "spaces--")):
        return False
    return target.is_file() and (target.parent == blobs or target.is_relative_to(blobs.parents[1] / "blobs"))


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)
