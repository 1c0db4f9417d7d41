"""A slice's rows, in the one form that every file format is read into."""

from typing import Any

import msgspec

ROWS_FILE = "rows.jsonl"

Choice = str | tuple[dict[str, Any], ...]  # text, or turns of a chat


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of a slice. It holds text, a prompt (with or without a completion), messages, token ids or moves."""

    id: str
    group: str | None = None
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: tuple[dict[str, Any], ...] | None = None
    tokens: tuple[int, ...] | None = None
    answer_start: int | None = None  # with `tokens`: the first target, when the ids before it are a prompt
    moves: tuple[str, ...] | None = None  # a chess game from the usual start, in UCI
    # Where the row names them itself: half-open ranges of its `tokens`, or of the characters of its `text`.
    targets: tuple[tuple[int, int], ...] | None = None
    tools: tuple[dict[str, Any], ...] | None = None  # these two go to the chat template with `messages`
    chat_template_kwargs: dict[str, Any] | None = None
    choices: tuple[Choice, ...] | None = None  # each goes on from the prompt or the messages, which hold no answer
    gold: int | str | None = None  # the right one of the choices, from 0, or without any the right answer
    shots: str | tuple[dict[str, Any], ...] | None = None  # answered examples, which a model reads before the prompt
    columns: dict[str, Any] = {}  # other columns that the recipe or the evaluator asked to keep
    by: dict[str, str] = {}  # its value in each column that results are broken down by. No model reads it
