"""A little space held back, since `rm` and gc need some to start, and a full disk is when they are wanted."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from artifactstore.store.disk import exists
from artifactstore.store.volume import Volume

RESERVE = "reserve"
RESERVE_BYTES = 4 << 20
WORTH_RESERVING = 64 << 20  # a store that has never been given this much at once is not what fills a disk

T = TypeVar("T")


def keep_reserve(volume: Volume, added: int) -> None:
    with suppress(OSError):
        if added >= WORTH_RESERVING and not exists(volume.path(RESERVE)):
            volume.publish({RESERVE: os.urandom(RESERVE_BYTES)}, flush=False)  # zeros might take no space


def with_room(volume: Volume, work: Callable[[], T]) -> T:
    """Do `work`, and if the disk is full, give up the reserve and do it again."""
    try:
        return work()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not exists(volume.path(RESERVE)):
            raise
    os.unlink(volume.path(RESERVE))
    return work()
