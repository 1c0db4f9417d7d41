"""A file's columns into a row's `choices` and `gold`. The rest of the row is its prompt, and holds no answer.

A preference pair is two choices, of which the first is right. Where its answers bring the prompt with them, the prompt
is what they share.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from artifactstore.slices import cells, messages
from artifactstore.slices.columns import LAYOUTS, PAIRS, SHAPES
from artifactstore.slices.gold import READINGS, Gold, read_gold, readings_as_told, readings_that_fit
from artifactstore.slices.prompts import Prompts, as_chat
from artifactstore.slices.recipe import QUESTION_KEYS
from artifactstore.slices.split import SourceRow
from artifactstore.slices.stored import unanswered
from artifactstore.slices.texts import PREFERENCES, answered, shared_length
from artifactstore.slices.where import find_column, folded
from manifests.errors import BadInputError, suggest
from manifests.rows import Choice, Row

ROWS_FOR_GOLD = 10_000  # that are looked at to learn how `gold` is written

_PROMPTS = {*(shape[0] for shape in SHAPES[:-1]), *LAYOUTS}  # columns from which a row is made unasked
_LIKE_A_PROMPT = ("question", "query", "input", "context", "problem", "sentence")
_LIKE_GOLD = ("answer", "label", "answerKey", "target", "correct", "solution")
_ITEM = r"""None|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_LIST = re.compile(rf"\[(?:\s*+(?:{_ITEM}),?)++\s*\]")  # by pandas, or without commas by numpy
_LAST_SPACE = re.compile(r"(?<!\s)\s++\S*+\Z")

Values = dict[str, Any]


class _Answers(NamedTuple):
    gold: int | str
    choices: tuple[Choice, ...] | None = None
    is_pair: bool = False
    listed: Sequence[str] = ()  # the texts that the choices stand for, if they are only labels


class Questions:
    def __init__(self, prompts: Prompts) -> None:
        self._recipe = recipe = prompts.recipe
        self._readings: Collection[str] = readings_as_told(recipe.gold_as) if recipe.gold_as else READINGS
        self._prompts_are_blank: bool | None = None

    @classmethod
    def of(cls, prompts: Prompts) -> Self | None:
        """None unless the recipe, or its evaluator, asks for a right answer."""
        if prompts.recipe.gold_as and not prompts.recipe.has_choices:
            raise BadInputError("`gold_as` has no effect without `choices`", hint="Remove it.")
        return cls(prompts) if prompts.recipe.answer_columns else None

    def learn_gold(self, rows: Iterable[Values]) -> None:
        """Look ahead, before any row is made. A row that is wrong is reported when its turn comes."""
        if self._recipe.has_choices and not self._recipe.gold_as:
            self._readings = readings_that_fit(self._golds(islice(rows, ROWS_FOR_GOLD)))

    def _golds(self, rows: Iterable[Values]) -> Iterator[Gold]:
        with suppress(BadInputError):
            for values in takewhile(lambda values: not self._pair(values), rows):
                yield self._choices_and_gold(values)[1]

    def from_file(self, values: Values, typed: bool, make: Callable[[Values, Values], SourceRow]) -> SourceRow:
        """`make` makes the prompt from the columns, as they are and as a template sees them."""
        has_prompt = self._has_prompt(values)
        answers, shared = self._answers(values, typed, has_prompt)
        if shared is not None:
            if not has_prompt and isinstance(shared, str):
                self._refuse_unnamed_prompt(values, required=False)
            values = self._with_prompt(values, shared, typed)
        elif not has_prompt:
            self._refuse_unnamed_prompt(values, required=True)
        # In a table a list is text, and a template would take its first character for its first choice.
        lists = {name: _parsed(values[name]) for name in self._list_columns(values) if not typed}
        made = make(values, values | lists)
        row, bare = self._finished(made.row, answers), made.bare
        if not shared and row.choices:
            self._require_prompt_like_the_others(row)
        # A split must put a pair where it does when the file is sliced for training, with no keys.
        return SourceRow(row, bare if has_prompt or not bare else answered(bare, (answers.choices or ())[-1]))

    def from_stored(self, row: Row, make: Callable[[Row], Row], source: str) -> Row:
        """Its answers are its own, or else in the columns that it kept."""
        is_asked_by_default = all(getattr(self._recipe, key) in (None, (), key) for key in QUESTION_KEYS)
        if is_asked_by_default and (row.choices if self._recipe.has_choices else row.gold is not None):
            return make(row)
        try:
            answers, shared = self._answers(row.columns, True, bool(row.text or row.prompt or row.messages))
        except BadInputError as error:
            hint = f"{error.hint} A slice has only the columns that it kept, so you may have to make it again."
            raise BadInputError(f"{source}, row {row.id:.80}: {error.message}", hint) from None
        if shared is not None:
            row = replace(row, **{"prompt": None, "messages": None, _field_for(shared): shared})
        return self._finished(make(row), answers)

    def _answers(self, values: Values, typed: bool, has_prompt: bool) -> tuple[_Answers, Choice | None]:
        """With the prompt, if the answers of a pair hold it."""
        if not self._recipe.has_choices:
            column, value = self._gold_cell(values)
            if not (text := cells.as_text(json.dumps(value) if isinstance(value, bool) else value, column)).strip():
                raise cells.wrong(column, value, "the right answer", "Correct the row, or leave it out with `where`.")
            return _Answers(text), None
        if pair := self._pair(values):
            read = messages.as_text_or_messages if typed else messages.cell_as_text_or_messages
            shared, choices = _split_off_prompt(
                *(read(values[column], column) for column in pair), has_prompt=has_prompt
            )
            return _Answers(0, choices, is_pair=True), shared
        texts, gold = self._choices_and_gold(values)
        labels = self._recipe.choice_labels[: len(texts)]
        return _Answers(gold.place(self._readings), labels or texts, listed=texts if labels else ()), None

    def _finished(self, row: Row, answers: _Answers) -> Row:
        if answers.choices is None:
            return replace(row, gold=answers.gold)
        if row.tokens is not None or row.moves is not None or row.targets is not None:
            raise BadInputError("choices follow only a prompt of text or chat", hint="Name its column as `prompt`.")
        choices, row = answers.choices, unanswered(row)
        if not all(isinstance(each, str) for each in choices) or (answers.is_pair and row.messages is not None):
            choices, row = tuple(messages.conversation(completion=each) for each in choices), as_chat(row)
        if row.messages is None:
            row = replace(row, text=None, prompt=row.text or row.prompt or "")
        else:
            row = replace(row, messages=messages.conversation(prompt=row.messages))
        _require_complete(row, answers)
        unwanted = set(PREFERENCES if answers.is_pair else ()) - set(self._recipe.keep)
        columns = {name: value for name, value in row.columns.items() if name not in unwanted}
        return replace(row, choices=choices, gold=answers.gold, columns=columns)

    # The prompt

    def _has_prompt(self, values: Values) -> bool:
        is_named = any(getattr(self._recipe, shape[0]) for shape in SHAPES[:-1])
        return is_named or not _PROMPTS.isdisjoint(map(folded, values))

    def _with_prompt(self, values: Values, prompt: Choice, typed: bool) -> Values:
        name = self._recipe.prompt or self._recipe.messages or "prompt"
        rest = {column: value for column, value in values.items() if folded(column) not in {*_PROMPTS, folded(name)}}
        return rest | {name: prompt if isinstance(prompt, str) else list(prompt) if typed else json.dumps(prompt)}

    def _require_prompt_like_the_others(self, row: Row) -> None:
        """Choices may be whole texts, with no prompt. Where only some rows have none, their question is missing."""
        is_blank = not (row.messages or (row.prompt or "").strip())
        if self._prompts_are_blank not in (None, is_blank):
            whose = "this row's prompt is" if is_blank else "the earlier rows' prompts are"
            raise BadInputError(f"{whose} empty, and others are not", hint="Write the question, or leave the row out.")
        self._prompts_are_blank = is_blank

    def _refuse_unnamed_prompt(self, values: Values, *, required: bool) -> None:
        likely = next(filter(None, (find_column(name, values) for name in _LIKE_A_PROMPT)), None)
        if likely or required:
            name = likely or "question"
            raise cells.no_column(
                "prompt or messages",
                values,
                hint=f'Set `prompt = "{name}"`, or `template = "Question: {{{{ {name} }}}}\\nAnswer:"`.',
            )

    # The choices

    def _pair(self, values: Values) -> list[str] | None:
        """The columns of a preference pair, if the row is one."""
        recipe = self._recipe
        if recipe.chosen or recipe.rejected:
            return [_column(getattr(recipe, name) or name, values) for name in PREFERENCES]
        if recipe.choices != "choices" or recipe.choice_labels or recipe.gold or find_column("choices", values):
            return None
        found = ([column for name in pair if (column := find_column(name, values))] for pair in PAIRS)
        return next((columns for columns in found if len(columns) == 2), None)

    def _list_columns(self, values: Values) -> list[str]:
        named = self._recipe.choices
        column = (
            find_column(named, values) or find_column(named.split(".")[0], values) if isinstance(named, str) else ""
        )
        return [column] if column else []

    def _choices_and_gold(self, values: Values) -> tuple[tuple[str, ...], Gold]:
        named, scored = self._recipe.choices, self._recipe.choice_labels
        if isinstance(named, tuple):
            found, labels = _without_blanks([values[_choice_column(name, values)] for name in named]), list(named)
        elif named is None or (scored and named == "choices" and not find_column(named, values)):
            found, labels, scored = list(scored), [], ()
        else:
            found, labels = _listed(named, values)
        texts = tuple(cells.as_text(each, str(named)) for each in found)
        if len(texts) < 2:
            raise cells.wrong(str(named), list(texts), "at least two choices")
        if 0 < len(scored) < len(texts):
            raise BadInputError(f"the row has {len(texts)} choices, and `choice_labels` has {len(scored)}", "Add more.")
        return texts, read_gold(*self._gold_cell(values), texts, [labels, scored])

    def _gold_cell(self, values: Values) -> tuple[str, Any]:
        name = self._recipe.gold or "gold"
        if name == "gold" and not find_column(name, values):
            likely = next(filter(None, (find_column(each, values) for each in _LIKE_GOLD)), "answer")
            raise cells.no_column(
                "gold",
                values,
                hint=f'Name the one with the right answer, such as `gold = "{likely}"`.',
            )
        value = _field(name, values)
        is_marks = self._recipe.has_choices and isinstance(value, str) and re.fullmatch(r"\[[01](,? [01])+\]", value)
        return name, list(map(int, re.findall("[01]", value))) if is_marks else value


def _require_complete(row: Row, answers: _Answers) -> None:
    if row.messages is not None and all(turn["role"] == "assistant" for turn in row.messages):
        raise BadInputError("the row is chat, and has no prompt", hint="Correct the row.")
    if answers.is_pair and not all(answers.choices or ()):
        raise BadInputError("an answer of the pair is empty", hint="Correct the row, or leave it out.")
    if answers.listed and answers.listed != answers.choices:
        asked = folded(row.prompt or "".join(turn["content"] for turn in row.messages or ()))
        if not any(folded(text) in asked for text in answers.listed):
            raise BadInputError(
                "`choice_labels` are scored in place of the choices, and the prompt shows none of the choices",
                hint="List them in the `template`.",
            )


def _field_for(prompt: Choice) -> str:
    return "prompt" if isinstance(prompt, str) else "messages"


def _split_off_prompt(
    chosen: Choice, rejected: Choice, *, has_prompt: bool
) -> tuple[Choice | None, tuple[Choice, ...]]:
    """The prompt that a pair's answers start with, if they do, and the answers without it."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        if has_prompt:
            return None, (chosen, rejected)
        space = _LAST_SPACE.search(chosen[: shared_length(chosen, rejected)])
        cut = space.start() if space else 0
        return chosen[:cut], (chosen[cut:], rejected[cut:])
    pair = [messages.conversation(completion=each) for each in (chosen, rejected)]
    if not all(pair) or all(each[0]["role"] == "assistant" for each in pair):
        return None, tuple(pair)
    cut = shared_length(pair[0][:-1], pair[1][:-1])
    if any(each[cut]["role"] != "assistant" for each in pair):
        raise BadInputError(
            f"the two conversations of the pair part at turn {cut + 1}, which is not the assistant's",
            hint="They must share all up to an answer. Correct the row, or leave it out.",
        )
    return pair[0][:cut], tuple(each[cut:] for each in pair)


def _listed(name: str, values: Values) -> tuple[list[Any], list[Any]]:
    """The choices in one column or field, with the labels that stand beside them."""
    if name == "choices" and not find_column(name, values):
        raise cells.no_column(
            "choices, or chosen and rejected",
            values,
            hint='Name a list as `choices = "options"`, or several columns as `choices = ["A", "B"]`.',
        )
    found = _parsed(_field(name, values))
    if isinstance(found, dict) and not any(isinstance(each, list | dict) for each in found.values()):
        return _without_blanks(list(found.values())), list(found)
    inner = found[0] if isinstance(found, list) and found else found
    if isinstance(inner, dict):
        field = "text" if "text" in inner else next(iter(inner), "text")
        raise cells.wrong(name, found, "a list of texts", f'Name one of its fields, as `choices = "{name}.{field}"`.')
    if not isinstance(found, list):
        raise cells.wrong(name, found, 'a list like ["red", "green"]', 'Or name several columns: ["A", "B"].')
    if None in found:  # padding, whereas an empty text is a choice, as it is to lm-eval
        found = _without_blanks(found)
    with suppress(BadInputError):
        labels = _field(f"{name.rpartition('.')[0]}.label", values)
        return found, labels if isinstance(labels, list) else []
    return found, []


def _without_blanks(found: list[Any]) -> list[Any]:
    """A table has as many columns as its longest row has choices."""
    filled = [not cells.is_empty(each) and bool(str(each).strip()) for each in found]
    if False in filled[: sum(filled)]:
        raise BadInputError(f"choice {filled.index(False) + 1} is empty, and a later one is not", "Correct the row.")
    return found[: sum(filled)]


def _field(name: str, values: Mapping[str, Any]) -> Any:
    """A column, or with dots a field within one. The field of a list of objects is a list."""
    if column := find_column(name, values):
        return values[column]
    outer, _, rest = name.partition(".")
    inner = _parsed(values[_column(outer if rest else name, values)])
    if isinstance(inner, dict):
        return _field(rest, inner)
    if isinstance(inner, list) and all(isinstance(each, dict) for each in inner):
        return [_field(rest, each) for each in inner]
    raise cells.wrong(outer, inner, f"an object with the field `{rest}`")


def _column(name: str, values: Mapping[str, Any]) -> str:
    if column := find_column(name, values):
        return column
    raise BadInputError(f"there is no column or field `{name}`", hint=suggest(name, values))


def _choice_column(name: str, values: Values) -> str:
    try:
        return _column(name, values)
    except BadInputError as error:
        raise BadInputError(error.message, f"{error.hint} To score these very words, use `choice_labels`.") from None


def _parsed(cell: Any) -> Any:
    found = cells.parsed(cell)
    if isinstance(found, str) and _PRINTED_LIST.fullmatch(found.strip()):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(each) for each in re.findall(_ITEM, found)]
    return found
