"""Large content into a staged file, hashed on the way, so that it is read only once."""

import os
import sys
from collections.abc import Iterable

from artifactstore.progress import Advance
from artifactstore.store.disk import Disk, unique_path, write_all
from artifactstore.store.hashing import hash_blocks
from manifests.digest import Digest

WRITE_BEHIND = 1 << 23


def stage_stream(disk: Disk, staging: str, blocks: Iterable[bytes], advance: Advance) -> tuple[Digest, str]:
    """The content's digest, and its new file in `staging`."""
    file = unique_path(staging)
    with disk.new_file(file) as descriptor:
        return hash_blocks(blocks, advance, _EagerWriter(descriptor).write), file


class _EagerWriter:
    """Starts the disk on each stretch as soon as it is written, so that little is left for the flush at the end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.written = self.started = 0

    def write(self, block: bytes) -> None:
        write_all(self.descriptor, block)
        self.written += len(block)
        if sys.platform == "linux" and self.written - self.started >= WRITE_BEHIND:
            # On pages that are still dirty, this advice begins the write-back and evicts nothing.
            os.posix_fadvise(self.descriptor, self.started, self.written - self.started, os.POSIX_FADV_DONTNEED)
            self.started = self.written
