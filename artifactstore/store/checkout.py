"""`get`: an artifact's files as the user's own copies, which appear only once every one has been checked."""

import fcntl
import functools
import os
import shutil
import sys
from pathlib import Path

from artifactstore.progress import Advance
from artifactstore.store.blobs import blob_file, broken
from artifactstore.store.disk import blocks_of, write_all
from artifactstore.store.hashing import LARGE, hash_blocks, spread
from artifactstore.store.paths import laid_out
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Manifest
from manifests.errors import BadInputError

FICLONE = 0x40049409


def check_out(volume: Volume, manifest: Manifest, destination: Path) -> None:
    if destination.resolve().is_relative_to(volume.root):
        raise BadInputError(f"{destination} is inside the store", hint="Name a folder outside it.")
    _require_vacant(destination)
    # An empty folder that is already there may be a mount point or someone's working folder, so it is filled in place.
    in_place = destination.is_dir()
    draft = (destination if in_place else destination.parent) / f".artstore-get-{os.urandom(6).hex()}"
    draft.mkdir(parents=True)
    try:
        with laid_out(manifest, str(draft)):
            spread("Copying", manifest.files, lambda entry: entry.size, functools.partial(_copy, volume, str(draft)))
        _require_vacant(destination, apart_from=draft.name)
        if in_place:
            for name in os.listdir(draft):
                os.rename(draft / name, destination / name)
        else:
            os.rename(draft, destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _require_vacant(destination: Path, apart_from: str = "") -> None:
    if os.path.lexists(destination) and (not destination.is_dir() or set(os.listdir(destination)) - {apart_from}):
        raise BadInputError(f"{destination} already exists, and `get` never overwrites", hint="Name a new folder.")


def _copy(volume: Volume, folder: str, entry: Entry, advance: Advance) -> None:
    try:
        blob = os.open(blob_file(volume, entry.digest), os.O_RDONLY)
    except FileNotFoundError:
        raise broken(volume, entry.digest, entry.path) from None
    try:
        copy = os.open(f"{folder}/{entry.path}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if entry.size >= LARGE and _reflink(blob, copy):
                found = hash_blocks(blocks_of(copy), advance)
            else:
                found = hash_blocks(blocks_of(blob), advance, functools.partial(write_all, copy))
        finally:
            os.close(copy)
    finally:
        os.close(blob)
    if found != entry.digest:
        raise broken(volume, entry.digest, entry.path)


def _reflink(source: int, target: int) -> bool:
    """Share the source's blocks until either file is written to, where the file system can."""
    try:
        return sys.platform == "linux" and fcntl.ioctl(target, FICLONE, source) == 0
    except OSError:
        return False
