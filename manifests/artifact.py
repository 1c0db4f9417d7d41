"""Artifacts: a manifest says which bytes, and notes beside it say what they are and where they came from."""

from typing import Annotated, Any, Literal

import msgspec

from manifests.codec import Record
from manifests.digest import Digest

Kind = Literal["checkpoint", "adapter", "slice", "tokens", "result", "files"]


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    size: Annotated[int, msgspec.Meta(ge=0)]
    digest: Digest


class Manifest(Record, frozen=True, forbid_unknown_fields=True):
    """Paths, sizes and digests, sorted by path, so that equal content has an equal digest however it arrived."""

    files: tuple[Entry, ...]

    def to_bytes(self) -> bytes:
        # With ASCII keys and no floats this is RFC 8785, and a hundred times as fast as the general encoder.
        return msgspec.json.encode(self, order="sorted")

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)


class Note(Record, frozen=True):
    """One immutable statement about an artifact. The same bytes may arrive several ways, and so have several."""

    artifact: Digest
    kind: Kind
    parents: tuple[Digest, ...] = ()
    origin: str | None = None  # an hf:// address pinned to a commit; never a path of this machine
    facts: dict[str, Any] = {}
