"""What a folder and a bucket share: they hold plain files, and have neither versions nor commits.

A commit would show its files all at once. Here files go up in waves, each whole before the next begins, so that a
record never shows before what it names. Two writers can meet only at a path whose name fixes its bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import get_args

from artifactstore.progress import Advance, track
from artifactstore.remote.layout import RecordKind, RecordPath
from artifactstore.remote.transfer import READ_BACK, RemoteFile, Upload, in_parallel, size_of
from artifactstore.store.hashing import hash_blocks
from manifests.errors import IntegrityError

OWN = ".artstore-push"  # beside the layout: files on their way in, and what was found out about the server
TRIES = 3  # of a file that does not arrive as it was sent

Seen = tuple[str, int, str]  # a file's path, size and tag


class PlainRemote(ABC):
    prefix = ""

    def __init__(self) -> None:
        self._arrived: dict[Seen, str] = {}  # checked on their way in, and how
        self._confirmed: dict[Seen, str] = {}

    @abstractmethod
    def address(self, version: str = "") -> str: ...

    @abstractmethod
    def look_up(self, version: str, paths: Sequence[str]) -> dict[str, RemoteFile]: ...

    @abstractmethod
    def _send(self, uploads: Sequence[Upload], advance: Advance) -> None:
        """Add these files in any order. Each gets its name only once it is known to have arrived whole."""

    def upload(self, version: str, uploads: Sequence[Upload]) -> str:
        with track("Uploading", size_of(uploads), "bytes") as advance:
            for _, wave in groupby(sorted(uploads, key=self._wave), key=self._wave):
                self._send(list(wave), advance)
        return version

    def confirm(self, version: str, uploads: Sequence[Upload], *, deep: bool) -> dict[str, str]:
        there = self.look_up(version, [upload.path for upload in uploads])
        pairs = [(upload, there[upload.path]) for upload in uploads if upload.path in there]
        read_back = {seen: how for seen, how in self._confirmed.items() if how == READ_BACK}
        known = read_back if deep else self._arrived | self._confirmed
        new = [(upload, file) for upload, file in pairs if _seen(file) not in known]
        with track("Verifying", size_of(upload for upload, _ in new), "bytes") as advance:
            ways = in_parallel(lambda pair: self._check(*pair, advance, deep=deep), new)
        self._confirmed |= (found := {_seen(file): how for (_, file), how in zip(new, ways, strict=True)})
        known |= found
        return {upload.path: known[_seen(file)] for upload, file in pairs}

    def _check(self, upload: Upload, file: RemoteFile, advance: Advance, *, deep: bool) -> str:
        """How a file that is there was confirmed."""
        if not holds(file, upload, advance):
            raise upload.conflict(
                self.address(),
                "what was read back",
                hint="Nothing there is ever overwritten. Keep this store, delete that one file, and push again.",
            )
        return READ_BACK

    def _never_arrived(self, upload: Upload) -> IntegrityError:
        return IntegrityError(
            f"{upload.name} in {upload.owner} was sent {TRIES} times, and never reached {self.address()} unchanged",
            hint="The bad copies were not kept. Keep this store, and check that disk or server and the way to it.",
        )

    def _wave(self, upload: Upload) -> int:
        record = RecordPath.parse(upload.path.removeprefix(self.prefix))
        return get_args(RecordKind).index(record.kind) if record else -1


def holds(file: RemoteFile, upload: Upload, advance: Advance) -> bool:
    return file.size == upload.size and hash_blocks(file.read(), advance) == upload.digest


def _seen(file: RemoteFile) -> Seen:
    return file.path, file.size, file.tag
