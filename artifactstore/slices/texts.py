"""The texts that a row holds: which are targets, and how they are compared with training data."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec.structs import replace

from manifests.rows import Choice, Row

PREFERENCES = ("chosen", "rejected")
SYSTEM_ROLES = ("system", "developer")
REASONING = ("reasoning_content", "thinking", "reasoning")  # transformers takes these for one field


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def reasoning(turn: dict[str, Any]) -> str:
    return next((turn[key] for key in REASONING if isinstance(turn.get(key), str) and turn[key]), "")


def is_target(turn: dict[str, Any]) -> bool:
    return bool(turn["role"] == "assistant" and turn.get("weight", 1))


def says_something(turn: dict[str, Any]) -> bool:
    return bool(turn["content"] or turn.get("tool_calls") or reasoning(turn))


def is_call(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def wrapped(function: dict[str, Any]) -> dict[str, Any]:
    """A call or a tool in the form that most templates take."""
    if "function" in function or "name" not in function:
        return function
    outer = {key: function[key] for key in ("id", "type") if key in function}
    return outer | {"type": "function", "function": {key: function[key] for key in function if key not in outer}}


def arguments_of(call: dict[str, Any]) -> Any:
    """OpenAI writes them as JSON in a string."""
    arguments = call.get("function", call).get("arguments")
    try:
        return json.loads(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    except (ValueError, RecursionError):
        return arguments


def call_text(call: dict[str, Any]) -> str:
    """What a call says, whatever its id, its layout and the order of its arguments."""
    said = {"name": call.get("function", call).get("name"), "arguments": arguments_of(call)}
    return json.dumps(said, ensure_ascii=False, sort_keys=True)


def _said(turn: dict[str, Any]) -> str:
    if len(turn) == 2:
        return str(turn["content"])
    return "".join([reasoning(turn), turn["content"], *map(call_text, filter(is_call, turn.get("tool_calls") or ()))])


def answers(row: Row) -> list[str]:
    """The texts that are targets."""
    if row.messages:
        return [text for turn in row.messages if is_target(turn) and (text := _said(turn))]
    if row.text and row.targets is not None:
        return [row.text[start:end] for start, end in row.targets]
    return [answer] if (answer := row.text or row.completion) else []


def with_calls_as_text(row: Row) -> Row:
    """So that rows which make the same calls are equal, however each file spells them."""
    if not any("tool_calls" in turn for turn in row.messages or ()):
        return row
    turns = ({"role": turn["role"], "content": _said(turn | dict.fromkeys(REASONING))} for turn in row.messages or ())
    return replace(row, messages=tuple(turns))


def choice_text(choice: Choice) -> str:
    return choice if isinstance(choice, str) else "".join(map(_said, choice))


def prefill(row: Row) -> str | None:
    """How the answer starts, if a chat's prompt ends with a turn of the assistant's."""
    last = row.messages[-1] if row.messages else None
    is_open = last and last["role"] == "assistant" and not is_target(last) and "tool_calls" not in last
    return last["content"] if last and is_open else None


def continuation(row: Row, answer: str) -> str:
    """With a space before it, unless it starts the text or a turn, or white space stands between already."""
    before = prefill(row) if row.messages else row.prompt
    return f" {answer}" if before and not before[-1].isspace() and not answer[:1].isspace() else answer


def answered(row: Row, answer: Choice) -> Row:
    """A row that has only a prompt, as an ordinary row with this answer."""
    row = replace(row, choices=None, gold=None)
    if not isinstance(answer, str):
        return replace(row, messages=(*(row.messages or ()), *answer))
    if row.messages is None:
        return replace(row, completion=continuation(row, answer))
    started = prefill(row)
    turn = {"content": (started or "") + continuation(row, answer), "role": "assistant"}
    return replace(row, messages=(*row.messages[: None if started is None else -1], turn))


def readings(row: Row) -> list[Row]:
    """A row, and for a preference pair or a row with choices also the row with each of its answers."""
    if row.choices:
        return [row, *(answered(row, choice) for choice in row.choices)]
    if not row.columns:
        return [row]
    return [row, *(_answered(row, answer) for name in PREFERENCES if (answer := row.columns.get(name)))]


def _answered(row: Row, answer: Any) -> Row:
    asked = row.messages or ({"role": "user", "content": row.prompt or ""},)
    if not (isinstance(answer, list) and all(isinstance(turn, dict) for turn in answer)):
        answer = [answer if isinstance(answer, dict) else {"content": answer}]
    turns = tuple(map(_turn, answer))
    # An answer that starts with a question is the whole conversation.
    is_whole = len(turns) > 1 and turns[0]["role"] != "assistant"
    messages = turns if is_whole else (*asked, turns[0] | {"role": "assistant"}, *turns[1:])
    return replace(row, text=None, prompt=None, completion=None, messages=messages, columns={})


def _turn(kept: dict[str, Any]) -> dict[str, Any]:
    """A turn of a kept column, which may be in any layout."""
    role = kept.get("role") or kept.get("from")
    calls = kept.get("tool_calls")
    return {
        "role": "assistant" if role == "gpt" else role,
        "content": "".join(_strings(kept.get("content") or kept.get("value"))),
        REASONING[0]: reasoning(kept),
    } | ({"tool_calls": calls} if isinstance(calls, list) else {})


def every_text(row: Row) -> list[str]:
    """All that a model can have read of a training row: its words, then any further fields and kept columns."""
    turns = row.messages or ()
    words = "".join([row.text or "", row.prompt or "", row.completion or "", *map(_said, turns)])
    fields = [value for turn in turns for key, value in turn.items() if key not in ("role", "content", *REASONING)]
    pairs = [text for each in readings(row)[1:] for text in answers(each)]
    pairs += [choice_text(each) for each in (row.gold, row.shots) if isinstance(each, str | tuple)]
    return [text for text in dict.fromkeys((words, *_strings([fields, row.columns]), *pairs)) if text]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([each for key, each in value.items() if key not in ("role", "type")])
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)
