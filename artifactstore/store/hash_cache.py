"""A disposable memory of what files hashed to, so that unchanged ones need not be read again.

A file is recognised by its stamp, which includes the inode's change time. No program can set that back, so a rewrite
that keeps the size and the modification time is still seen.
"""

import os
import time

from artifactstore.store.cache import Cache
from manifests.digest import Digest

WORTH_BYTES = 1 << 22
WORTH_FILES = 100
SECOND = 10**9
FINE_TICK = SECOND // 50  # file times come from a clock that may step only a hundred times a second
COARSE_TICK = 2 * SECOND  # where the file system keeps whole seconds

Stamp = tuple[int, int, int, int, int]  # size, change time, modification time, inode, device

# By a source's path or a manifest's digest. A failing disk changes bytes and leaves stamps alone, so any sight of
# damage forgets it all.
STAMPS = Cache("stamps", dict[Stamp, Digest])


def stamp_of(found: os.stat_result) -> Stamp:
    return found.st_size, found.st_ctime_ns, found.st_mtime_ns, found.st_ino, found.st_dev


def stamp_at(path: str) -> Stamp | None:
    try:
        return stamp_of(os.stat(path))
    except FileNotFoundError:
        return None


def is_settled(stamp: Stamp, taken: int) -> bool:
    """Whether any write after the time `taken` would change the stamp. One in the tick of the last write would not."""
    changed = stamp[1]
    return changed + (FINE_TICK if changed % SECOND else COARSE_TICK) <= taken


def let_settle() -> None:
    time.sleep(FINE_TICK / SECOND)


def is_worth_caching(sizes: list[int]) -> bool:
    return len(sizes) >= WORTH_FILES or sum(sizes) >= WORTH_BYTES
