"""One file on its way to the Hub."""

from collections.abc import Iterable
from typing import NamedTuple

from artifactstore.store.disk import read_file
from artifactstore.store.hashing import hash_file
from manifests.digest import Digest, digest_of
from manifests.errors import IntegrityError


class Parcel(NamedTuple):
    path: str  # in the repo
    size: int
    digest: Digest
    source: str | bytes  # a blob's file, or a record itself
    owner: str  # what it is part of, in words

    def read(self) -> bytes:
        content = self.source if isinstance(self.source, bytes) else read_file(self.source)
        self.require(digest_of(content))
        return content

    def require_intact(self) -> None:
        if isinstance(self.source, str):
            self.require(hash_file(self.source))

    def require(self, found: Digest) -> None:
        if found != self.digest:
            raise IntegrityError(
                f"This store's copy of {self.path.rpartition('/')[2]} in {self.owner} is damaged",
                hint="Run `artstore verify`, and add the file again from a good copy.",
            )


def size_of(parcels: Iterable[Parcel]) -> int:
    return sum(parcel.size for parcel in parcels)
