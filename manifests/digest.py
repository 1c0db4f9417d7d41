"""SHA-256 digests, written as `sha256:` and 64 hex digits."""

import hashlib
from typing import Annotated, NewType

import msgspec

PREFIX = "sha256:"

# Digests become file names, so decoding checks their form. The length is there because `$` also allows a newline.
Digest = NewType("Digest", Annotated[str, msgspec.Meta(pattern="^sha256:[0-9a-f]{64}$", max_length=71)])


def digest_of(data: bytes) -> Digest:
    return from_hex(hashlib.sha256(data).hexdigest())


def from_hex(digits: str) -> Digest:
    return Digest(PREFIX + digits)


def to_hex(digest: Digest) -> str:
    return digest.removeprefix(PREFIX)


def short(digest: Digest) -> str:
    """The prefix shown to people, which any command accepts as a ref."""
    return to_hex(digest)[:12]
