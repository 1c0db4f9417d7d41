"""`shots`: answered examples before every row's prompt.

Every row gets the source's first n that differ, so that the engine reads them once. A row that is itself among them
gets the next one in its place. They are stored beside the prompt, since they are no part of what the row says.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from artifactstore.slices.columns import CONTENT
from artifactstore.slices.messages import conversation
from artifactstore.slices.recipe import QUESTION_KEYS, RowsRecipe, Shots
from artifactstore.slices.stored import content_key, unanswered
from artifactstore.slices.texts import SYSTEM_ROLES, answered, choice_text
from artifactstore.text import count
from manifests.errors import BadInputError
from manifests.rows import Choice, Row

_OF_FILES = ("format", "encoding", "quoting")
_OF_COLUMNS = (*CONTENT, *QUESTION_KEYS, "tools")
_OF_PROMPTS = ("template", "chat")


def shots_recipe(shots: Shots, of: RowsRecipe, *, is_stored: bool) -> Shots:
    """The shots are read as the rows `of` the slice are, but for the keys that they set themselves."""
    keys: Sequence[str] = _OF_PROMPTS
    if not is_stored or shots.source == of.source:  # another stored slice has its columns settled
        same_ending = shots.source.rpartition(".")[2] == of.source.rpartition(".")[2]
        keys = (*keys, *_OF_COLUMNS, *(_OF_FILES if same_ending else ()), *["id"] * (shots.source == of.source))
    default = RowsRecipe(shots.source)
    return replace(shots, **{key: getattr(of, key) for key in keys if getattr(shots, key) == getattr(default, key)})


class _Question(NamedTuple):
    """What a row asks, whatever it answers."""

    prompt: bytes
    choices: bytes

    @classmethod
    def of(cls, row: Row) -> Self:
        choices = "\0".join(sorted(map(choice_text, row.choices or ())))
        return cls(content_key(unanswered(row)), content_key(Row("", text=choices)))

    def is_like(self, other: Self) -> bool:
        return self.prompt == other.prompt and (self.choices == other.choices or not (self.choices and other.choices))


class Examples:
    """The source's first n distinct rows, and one to spare."""

    def __init__(self, rows: Iterable[Row], shots: Shots, *, same_source: bool) -> None:
        self._shots, self._same_source = shots, same_source
        self._pool: dict[_Question, Row] = {}
        self._written = cache(self._write)
        for row in rows:
            self._pool.setdefault(_Question.of(row), _with_its_answer(row, shots))
            if len(self._pool) > shots.n:
                break

    def before(self, row: Row, probe: Row | None = None) -> Row:
        """The row with its shots. A crossed row must not be shown the answer to its `probe` either."""
        _require_prompt(row, "row")
        shots, asked = self._shots, probe or row
        own = {_Question.of(each) for each in (row, probe) if each}
        others = [
            question
            for question, example in self._pool.items()
            if not (any(map(question.is_like, own)) or (self._same_source and example.id == asked.id))
        ]
        if len(others) < shots.n:
            itself = f" besides row {asked.id} itself" if len(others) < len(self._pool) else ""
            raise BadInputError(
                f"`shots` asks for {shots.n:,}, and {shots.source} has {count(len(others), 'distinct row')}{itself}",
                hint="Lower `n`, or give more rows.",
            )
        return replace(row, shots=self._written(tuple(others[: shots.n]), row.messages is not None))

    def _write(self, questions: tuple[_Question, ...], is_chat: bool) -> Choice:
        return (_as_turns if is_chat else _as_text)([self._pool[each] for each in questions], self._shots)


def _require_prompt(row: Row, what: str) -> None:
    if row.prompt is None and row.messages is None:
        raise BadInputError(
            f"`shots` needs rows with a prompt or messages, and {what} {row.id} has neither",
            hint="Name the `prompt` column, and the answer's as `completion` or `gold`.",
        )


def _with_its_answer(example: Row, shots: Shots) -> Row:
    _require_prompt(example, f"in {shots.source}, row")
    if not (example.messages or example.choices or (example.prompt or "").strip()):
        raise BadInputError(
            f"Row {example.id} of {shots.source} has an empty prompt, so it cannot be a shot",
            hint="Write the question, or leave the row out.",
        )
    if unanswered(example) != example and example.completion != "":
        return example
    if example.gold is None:
        raise BadInputError(
            f"Row {example.id} of {shots.source} has no answer, so it cannot be a shot",
            hint="Name its column as `completion` or `gold`.",
        )
    return answered(example, example.gold if isinstance(example.gold, str) else (example.choices or ())[example.gold])


def _as_text(examples: Sequence[Row], shots: Shots) -> str:
    if any(each.messages is not None for each in examples):
        raise BadInputError(f"The shots in {shots.source} are chat, and the slice is not", hint="Set `chat = true`.")
    return shots.header + "".join(f"{each.prompt}{each.completion}{shots.separator}" for each in examples)


def _as_turns(examples: Sequence[Row], shots: Shots) -> tuple[dict[str, Any], ...]:
    """They are context, and leave the system message to the row."""
    chats = (conversation(None, each.messages, None, each.prompt, each.completion) for each in examples)
    first, *rest = (turn for chat in chats for turn in chat if not _is_system(turn))
    return conversation(prompt=(first | {"content": shots.header + first["content"]}, *rest))


def _is_system(turn: dict[str, Any]) -> bool:
    return turn["role"] in SYSTEM_ROLES


def as_read(row: Row) -> Row:
    """The row with its shots in its prompt. In a chat they follow the system message."""
    if row.shots is None:
        return row
    if isinstance(row.shots, str):
        if row.messages is not None:
            raise BadInputError("its shots are plain text, and it is chat", hint="Give `shots` again beside `chat`.")
        return replace(row, prompt=row.shots + (row.prompt or ""), shots=None)
    turns = row.messages or ()
    system = tuple(takewhile(_is_system, turns))
    return replace(row, messages=(*system, *row.shots, *turns[len(system) :]), shots=None)
