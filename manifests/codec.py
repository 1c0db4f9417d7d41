"""Records to and from JSON. Whatever is hashed or signed is RFC 8785 canonical, so equal values have equal bytes.

Each kind of record numbers its formats by itself. A number goes up when an older artstore would misread the record, so
a field that can be ignored is simply added. What was stored is hashed as it was stored, and never as a type writes it
today, since one new field would then move every old digest.
"""

from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar

import msgspec
import rfc8785

from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError, IntegrityError, NewerFormatError

T = TypeVar("T")

DEEPEST = 64  # far more than any real file, and far less than makes a library run out of stack


class Record(msgspec.Struct, frozen=True):
    """Something stored as a file of its own. Each kind has a last field `format`, whose default is its newest."""


class Mark(Record, frozen=True):
    """A record that says all by being there, such as a revocation."""

    format: Literal[1] = 1


def encode(value: Any) -> bytes:
    try:
        return rfc8785.dumps(msgspec.to_builtins(value))
    except rfc8785.CanonicalizationError as error:
        raise BadInputError(
            f"A value has no exact JSON form: {error}", "Use finite numbers, integers below 2^53 and text in UTF-8."
        ) from None
    except RecursionError:
        raise BadInputError("A value is nested too deeply", hint="Flatten it.") from None


def indented(value: Any) -> bytes:
    """For a file that people open. NaN becomes null."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def is_too_deep(parsed: Any) -> bool:
    level = [parsed]
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [value for values in inner for value in values if isinstance(value, dict | list)]):
            return False
    return True


def fingerprint(value: Any) -> Digest:
    return digest_of(encode(value))


def decode(data: bytes, kind: type[T], where: object) -> T:
    """Parse stored bytes as `kind`. `where` names them in an error."""
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise IntegrityError(f"{where} is damaged: it is nested too deeply", "Restore it from a good copy.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            require_known_format(msgspec.json.decode(data), kind, where)
        raise IntegrityError(f"{where} is damaged: {error}", hint="Restore it from a good copy.") from None


@cache
def _newest_format(kind: type[Record]) -> int:
    return int(next(field.default for field in msgspec.structs.fields(kind) if field.name == "format"))


def require_known_format(parsed: Any, kind: type, where: object) -> None:
    found = parsed.get("format") if isinstance(parsed, dict) else None
    if type(found) is int and isinstance(kind, type) and issubclass(kind, Record):
        known = _newest_format(kind)
        if found > known:
            raise NewerFormatError(
                f"{where} is from a newer artstore: it is in format {found}, and this one reads up to {known}",
                hint="Upgrade artstore.",
            )
