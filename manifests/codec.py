"""Records to and from JSON. Whatever is hashed or signed is RFC 8785 canonical, so equal values have equal bytes."""

from typing import Any, Literal, TypeVar

import msgspec
import rfc8785

from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError, IntegrityError

FORMAT = 1

T = TypeVar("T")


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """Something stored as a file of its own, and so marked with the format that it was written in."""

    format: Literal[1] = 1


def encode(value: Any) -> bytes:
    try:
        return rfc8785.dumps(msgspec.to_builtins(value))
    except rfc8785.CanonicalizationError as error:
        raise BadInputError(
            f"A value has no exact JSON form: {error}", hint="Use finite numbers, and integers below 2^53."
        ) from None


def fingerprint(value: Any) -> Digest:
    return digest_of(encode(value))


def decode(data: bytes, kind: type[T], where: object) -> T:
    """Parse stored bytes as `kind`. `where` names them in an error."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if (found := _format_of(data)) > FORMAT:
            raise BadInputError(
                f"{where} is in format {found}, and this artstore reads up to format {FORMAT}", hint="Upgrade artstore."
            ) from None
        raise IntegrityError(f"{where} is damaged: {error}", hint="Restore it from a good copy.") from None


class _Versioned(msgspec.Struct):
    format: int


def _format_of(data: bytes) -> int:
    try:
        return msgspec.json.decode(data, type=_Versioned).format
    except (msgspec.DecodeError, UnicodeDecodeError):
        return FORMAT
