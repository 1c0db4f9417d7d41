"""What is in use, and so may not be removed: a file named by its digest, in the lease of the process that uses it.

A pin is made while `rm` and gc are kept away, so either they see it, or they had finished before its holder looked.
It ends with its lease, whether the holder ends, is killed, or falls silent on another machine.
"""

import errno
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from artifactstore.store.disk import list_folder
from artifactstore.store.locks import DRAIN_LIMIT, Lease
from artifactstore.store.volume import Volume
from manifests.digest import Digest, from_hex, to_hex
from manifests.errors import DISK_FULL

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, *DISK_FULL)
_DIGITS = 64

T = TypeVar("T")


def pin(scratch: Path, digests: Iterable[Digest]) -> None:
    """Keep artifacts or specs for as long as this scratch folder lasts. It needs `writing`."""
    for digest in digests:
        (scratch.parent / to_hex(digest)).touch()


@contextmanager
def using(volume: Volume, find: Callable[[], T], needs: Callable[[T], Iterable[Digest]]) -> Iterator[T]:
    """What `find` gives, with all that it needs pinned. A store that is read-only or full is read without pins."""
    with ExitStack() as held:
        with ExitStack() as lock:
            try:
                scratch = held.enter_context(volume.scratch())
                lock.enter_context(volume.writing())
            except OSError as error:
                if error.errno not in _UNWRITABLE:
                    raise
                scratch = None
            found = find()
            if scratch:
                pin(scratch, needs(found))
        yield found


def keeping(volume: Volume, digest: Digest) -> AbstractContextManager[Digest]:
    """The same for one artifact or spec. Its user must then see that it is still there."""
    return using(volume, lambda: digest, lambda found: [found])


def in_use(volume: Volume) -> dict[Digest, list[Lease]]:
    """The artifacts and specs that are pinned, each with the leases that hold it."""
    pins = defaultdict(list)
    for lease in Lease.all(volume.disk):
        if lease.role == "scratch" and os.access(lease.folder, os.R_OK) and not lease.known_dead():
            for name in list_folder(lease.folder):
                if len(name) == _DIGITS:
                    pins[from_hex(name)].append(lease)
    return dict(pins)


def slow_writers(volume: Volume) -> list[Lease]:
    """Those still at work after a short wait, such as an `add` that has recorded nothing yet."""
    writers, deadline = (
        [each for each in Lease.all(volume.disk) if each.role == "writer"],
        time.monotonic() + DRAIN_LIMIT,
    )
    while True:
        writers = [each for each in writers if os.path.isdir(each.folder) and not each.abandoned(volume.disk)]
        if not writers or time.monotonic() > deadline:
            return writers
        time.sleep(0.01)
