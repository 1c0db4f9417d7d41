"""One file on its way to the Hub."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from manifests.digest import Digest, digest_of, from_hex
from manifests.errors import IntegrityError


@dataclass(frozen=True)
class Parcel:
    path: str  # in the repo
    size: int
    digest: Digest
    source: Path | bytes
    owner: str  # what it is part of, in words

    def read(self) -> bytes:
        content = self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        self.require(digest_of(content))
        return content

    def require_intact(self) -> None:
        if isinstance(self.source, Path):
            with self.source.open("rb") as file:
                self.require(from_hex(hashlib.file_digest(file, "sha256").hexdigest()))

    def require(self, found: Digest) -> None:
        if found != self.digest:
            raise IntegrityError(
                f"This store's copy of {self.path.rpartition('/')[2]} in {self.owner} is damaged",
                hint="Run `artstore verify`, and add the file again from a good copy.",
            )


def size_of(parcels: Iterable[Parcel]) -> int:
    return sum(parcel.size for parcel in parcels)
