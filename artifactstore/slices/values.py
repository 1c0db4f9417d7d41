"""A cell's value in the one form that its role has, whichever file format it came from."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from artifactstore.slices.where import folded
from manifests.errors import BadInputError

_TokenIds = tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**31)], ...]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def label(value: Any, column: str) -> str:
    """An id or a group, as text."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or value == "" or isinstance(value, list | dict):
        raise _wrong(column, value, "a name or a number")
    return _text(str(value), column).strip()


def kept(value: Any, typed: bool) -> Any:
    return _plain(value if typed or value is None else _typed(value))


def _wrong(column: str, value: Any, wanted: str, hint: str = "") -> BadInputError:
    return BadInputError(
        f"`{column}` must be {wanted}, and is {value!r:.80}", hint=hint or "Correct the row, or name another column."
    )


def _plain(value: Any) -> Any:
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


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise _wrong(column, value, "text without half of a surrogate pair") from None
        return value
    if value is None or value != value:  # pandas writes an empty cell as null or NaN
        return ""
    if type(value) is int:
        return str(value)
    is_chat = isinstance(value, list) and value and isinstance(value[0], dict)
    raise _wrong(column, value, "text", f'For chat rows, set `messages = "{column}"`.' if is_chat else "")


def _parsed(value: Any) -> Any:
    """A list, which a table holds as JSON in a cell."""
    if not isinstance(value, str):
        return [] if value is None else value
    try:
        return json.loads(value or "[]")
    except (ValueError, RecursionError):
        return value


def _messages(value: Any, column: str) -> tuple[dict[str, Any], ...]:
    turns = _parsed(value)
    if isinstance(turns, list):
        turns = [_from_sharegpt(turn) if isinstance(turn, dict) else {} for turn in turns]
    if not isinstance(turns, list) or not all(turn.get("role") for turn in turns):
        raise _wrong(column, value, 'a list like [{"role": "user", "content": "…"}]')
    return tuple(_message(turn, column) for turn in turns)


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    if "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    return {"role": _SHAREGPT_ROLES.get(str(turn["from"]), turn["from"]), "content": turn["value"]}


def _message(turn: dict[str, Any], column: str) -> dict[str, Any]:
    # Parquet gives every message each key that any message has, as null.
    message = {key: value for key, value in _plain(turn).items() if value is not None}
    if "content" not in turn and "tool_calls" not in turn:
        raise _wrong(column, turn, "a list of messages that each have `content`")
    content = turn.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), "text") for part in content)
    return message | {"role": folded(_text(turn["role"], "role")), "content": _text(content, "content")}


def _tokens(value: Any, column: str) -> tuple[int, ...]:
    try:
        ids: tuple[int, ...] = msgspec.convert(_parsed(value), _TokenIds)
    except msgspec.ValidationError:
        raise _wrong(column, value, "a list of token ids, each from 0 to 2^31") from None
    return ids


def _position(value: Any, column: str) -> int | None:
    if value is None or value == "":
        return None
    if not label(value, column).isdecimal():
        raise _wrong(column, value, "a whole number")
    return int(label(value, column))


def _moves(value: Any, column: str) -> tuple[str, ...]:
    moves = _parsed(value)
    try:
        return msgspec.convert(moves.split() if isinstance(moves, str) else moves, tuple[str, ...])
    except msgspec.ValidationError:
        raise _wrong(column, value, 'a list of UCI moves like ["e2e4", "e7e5"]') from None


def _text_or_messages(value: Any, column: str) -> str | tuple[dict[str, Any], ...]:
    return _messages(value, column) if isinstance(value, list) else _text(value, column)


READ: dict[str, Callable[[Any, str], Any]] = {
    "text": _text,
    "prompt": _text_or_messages,
    "completion": _text_or_messages,
    "system": _text,
    "messages": _messages,
    "tokens": _tokens,
    "answer_start": _position,
    "attention_mask": _tokens,
    "moves": _moves,
}
