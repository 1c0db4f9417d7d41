"""What a push has confirmed at a remote, as the store keeps it. `prune` calls these its verified backups."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

import msgspec

from artifactstore.store import records
from artifactstore.store.disk import damaged, read_record
from artifactstore.store.volume import Volume
from manifests.codec import Record, decode
from manifests.digest import Digest, digest_of, short
from manifests.errors import UNREADABLE

RECEIPTS = "receipts"
RECEIPT_NAME = r"[0-9TZ-]+-[0-9a-f]{12}\.json"


class ConfirmedFile(msgspec.Struct, frozen=True):
    path: str
    size: int
    digest: Digest
    confirmed_by: str


class PushedArtifact(msgspec.Struct, frozen=True):
    digest: Digest
    label: str
    subfolder: str


class Receipt(Record, frozen=True):
    address: str  # pinned
    commit: str | None  # the remote's version; a folder or a bucket has none
    verified: str
    uploaded_files: int
    uploaded_bytes: int
    artifacts: list[PushedArtifact]
    files: list[ConfirmedFile]
    left_to_origins: dict[Digest, str]  # artifacts of a backup that can be fetched again, and from where
    format: Literal[1] = 1

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self)

    @property
    def path(self) -> str:
        """Where the store keeps it."""
        return f"{RECEIPTS}/{self.verified.replace(':', '')}-{short(digest_of(self.to_bytes()))}.json"


def read_checked(store: Volume, path: str) -> bytes:
    if not path.endswith(f"-{short(digest_of(data := read_record(store.path(path))))}.json"):
        raise damaged(store.path(path), "does not match the digest in its name")
    return data


def stored_receipts(store: Volume) -> Iterator[Receipt]:
    """Oldest first, without any that is damaged or newer."""
    for name in sorted(records.names(store, RECEIPTS, RECEIPT_NAME)):
        with suppress(FileNotFoundError, *UNREADABLE):
            yield decode(read_checked(store, f"{RECEIPTS}/{name}"), Receipt, name)
