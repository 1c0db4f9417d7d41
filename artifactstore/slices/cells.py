"""One cell into the one form that its role has, whichever file format it came from."""

import ast
import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Any

import msgspec

from artifactstore.slices.where import folded
from manifests.errors import BadInputError

_TokenIds = tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], ...]


def wrong(column: str, value: Any, wanted: str, hint: str = "") -> BadInputError:
    return BadInputError(
        f"`{column}` must be {wanted}, and is {value!r:.80}", hint=hint or "Correct the row, or name another column."
    )


def no_column(wanted: str, names: Iterable[str], hint: str) -> BadInputError:
    found = f"the columns are {listed:.300}" if (listed := ", ".join(names)) else "the row has kept no other columns"
    return BadInputError(f"no column is named {wanted}; {found}", hint)


def is_empty(value: Any) -> bool:
    """pandas writes an empty cell as null or NaN."""
    return value is None or value == "" or value != value


def label(value: Any, column: str) -> str:
    """An id or a group, as text."""
    if type(value) is str and value and value.isascii():
        return value.strip()
    if type(value) is int:
        return str(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if is_empty(value) or isinstance(value, list | dict):
        raise wrong(column, value, "a name or a number")
    return as_text(str(value), column).strip()


def kept(value: Any, typed: bool) -> Any:
    return plain(value if typed or value is None else _typed(value))


def plain(value: Any) -> Any:
    """A value as it will be read back from JSON, where a date is text and NaN is null."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise BadInputError(f"a value has no JSON form ({error})", hint="Correct the row.") from None


def _typed(cell: str) -> Any:
    """What a table's cell stands for: a number, a truth value, a list, nothing, or else its text."""
    try:
        value = msgspec.json.decode(cell.lower() if folded(cell) in ("true", "false") else cell or "null")
    except (msgspec.DecodeError, RecursionError):
        return cell
    return cell if isinstance(value, str) else value


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise wrong(column, value, "text without half of a surrogate pair") from None
        return value
    if is_empty(value):
        return ""
    if type(value) in (int, float, Decimal):
        return str(value)
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
    hint = f'For chat rows, set `messages = "{column}"`.' if is_chat else "Write it in quotes, or name another column."
    raise wrong(column, value, "text", hint)


def parsed(value: Any) -> Any:
    """A list or an object, which a table holds in a cell as JSON, or as pandas writes it. An empty cell is []."""
    if not isinstance(value, str):
        return [] if value is None or value != value else value
    try:
        return json.loads(value or "[]")
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(value) if value.lstrip().startswith(("[{'", "[['", "{'")) else value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value


def as_objects(value: Any, column: str, wanted: str) -> list[dict[str, Any]]:
    """A list of objects. A table may hold each as JSON, so that they need not have the same keys."""
    found = parsed(value)
    if isinstance(found, list):
        objects = [parsed(each) if isinstance(each, str) else each for each in found]
        if all(isinstance(each, dict) for each in objects):
            return objects
    raise wrong(column, value, wanted)


def as_tokens(value: Any, column: str) -> tuple[int, ...]:
    try:
        ids: tuple[int, ...] = msgspec.convert(parsed(value), _TokenIds)
    except msgspec.ValidationError:
        raise wrong(column, value, "a list of token ids, each from 0 to 2^31") from None
    return ids


def as_integers(value: Any, column: str) -> list[int]:
    """Labels or a mask. A single value is the label of a whole row, and says nothing about its tokens."""
    numbers = parsed(value)
    if not isinstance(numbers, list) and not str(numbers).startswith("["):
        return []
    try:
        return msgspec.convert(numbers, list[int | bool])
    except msgspec.ValidationError:
        raise wrong(column, value, "a list with a whole number for each token") from None


def as_position(value: Any, column: str) -> int | None:
    if is_empty(value):
        return None
    if not (digits := label(value, column)).isdecimal():
        raise wrong(column, value, "a whole number")
    return int(digits)


def as_moves(value: Any, column: str) -> tuple[str, ...]:
    moves = parsed(value)
    try:
        return msgspec.convert(moves.split() if isinstance(moves, str) else moves, tuple[str, ...])
    except msgspec.ValidationError:
        raise wrong(column, value, 'a list of UCI moves like ["e2e4", "e7e5"]') from None
