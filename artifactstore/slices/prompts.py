"""What a recipe's `template` and `chat` do to a row. A rendered prompt always takes the place of the row's own.

A template runs in a sandbox, and a name that has no value is an error, never a blank.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from artifactstore.slices.columns import SHAPES
from artifactstore.slices.messages import conversation
from artifactstore.slices.readers.reader import LONGEST_ROW
from artifactstore.slices.recipe import RowsRecipe, is_inline_template
from artifactstore.slices.where import find_column, folded, value_in
from manifests.errors import BadInputError
from manifests.rows import Row

_RENDERED = "(template)"  # an empty column, which stands in for the prompt where the template alone makes it

_LARGEST_POWER = 4096  # bits


class Prompts:
    def __init__(self, recipe: RowsRecipe, folder: Path) -> None:
        self.recipe = self.recipe_to_read = recipe  # for making rows, and for finding their columns in a file
        self._template = Template(recipe.template, folder) if recipe.template else None
        self.changes_rows = bool(recipe.template or recipe.chat)
        if self._template is None:
            return
        variables = self._template.variables
        if "prompt" not in variables and not any(getattr(recipe, shape[0]) for shape in SHAPES[:-1]):
            self.recipe = replace(recipe, prompt=_RENDERED)
            # A table's header is known by a column of its content.
            recipe = replace(recipe, prompt=next((name for name in variables if name not in ("id", "round")), "id"))
        self.recipe_to_read = replace(recipe, keep=(*recipe.keep, *variables))

    def with_placeholder(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {_RENDERED: ""} if self.recipe.prompt == _RENDERED else values

    def bare(self, row: Row, values: Mapping[str, Any]) -> Row | None:
        """The row as it is without the template. If only that gives it a prompt, the one column that it reads."""
        if self.recipe.prompt != _RENDERED or self._template is None:
            return row
        names = [name for name in self._template.variables if name not in ("id", "round")]
        answers = set(map(folded, self.recipe.answer_columns))
        names = [name for name in names if folded(name) not in answers]
        if own := next(filter(None, (find_column(role, values) for role in ("prompt", "text"))), None):
            names = [own]
        if len(names) != 1:
            return None
        return with_prompt(row, str(_blank_if_null(value_in(values, names[0]))))

    def finish(self, row: Row, values: Mapping[str, Any]) -> Row:
        if template := self._template:
            respelt = {name: values[column] for name in template.variables if (column := find_column(name, values))}
            known = {"id": row.id, "round": 0, **values} | respelt | prompt_variable(row)
            row = with_prompt(row, template.render(known))
        return as_chat(row) if self.recipe.chat else row


def prompt_variable(row: Row) -> dict[str, str]:
    """A row's prompt, if it has one as text. That of a chat row is its last user message."""
    turn = _last_user_turn(row)
    prompt = row.messages[turn]["content"] if row.messages and turn is not None else row.text or row.prompt
    return {"prompt": prompt} if prompt else {}


def as_chat(row: Row) -> Row:
    """A row's text or prompt as a user's turn, and its completion as the assistant's."""
    if row.tokens is not None or row.moves is not None or row.targets is not None:
        raise BadInputError("`chat` applies only to rows of text that is not in segments", hint="Remove it.")
    messages = conversation(None, row.messages, row.text, row.prompt, row.completion)
    return replace(row, text=None, prompt=None, completion=None, messages=messages)


def with_prompt(row: Row, prompt: str) -> Row:
    if row.messages is None:
        return replace(row, text=None, prompt=prompt, tokens=None, answer_start=None, moves=None, targets=None)
    messages, turn = list(row.messages), _last_user_turn(row)
    if turn is None:  # it goes before any answer
        turn = len(messages) - bool(messages and messages[-1]["role"] == "assistant")
        messages.insert(turn, {"role": "user"})
    messages[turn] = messages[turn] | {"content": prompt}
    return replace(row, messages=tuple(messages))


def _last_user_turn(row: Row) -> int | None:
    return max((number for number, turn in enumerate(row.messages or ()) if turn["role"] == "user"), default=None)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's own sandbox would let one product or power fill the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            too_large = isinstance(left, int) and left.bit_length() * right > _LARGEST_POWER
        else:
            pairs = ((left, right), (right, left))
            too_large = any(
                isinstance(one, str | list | tuple) and len(one) * times > LONGEST_ROW for one, times in pairs
            )
        if too_large:
            raise OverflowError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


def _blank_if_null(value: Any) -> Any:
    """An empty cell is "" in a table and null in JSON, and neither should put "None" in a prompt."""
    return "" if value is None else value


class Template:
    def __init__(self, setting: str, folder: Path) -> None:
        """`setting` is the template itself, or else a file, whose last newline is no part of it."""
        inline = is_inline_template(setting)
        self._name = "the template" if inline else setting
        sandbox = _Sandbox(undefined=StrictUndefined, keep_trailing_newline=inline, finalize=_blank_if_null)
        try:
            parsed = sandbox.parse(setting if inline else (folder / setting).read_text("utf-8-sig"))
            self.variables = sorted(meta.find_undeclared_variables(parsed))
            self._template = sandbox.from_string(parsed)
        except (OSError, ValueError, RecursionError) as error:
            raise BadInputError(
                f"The template {setting:.80} cannot be read: {getattr(error, 'strerror', error)}",
                hint='`template` is a UTF-8 Jinja file, or the template itself, such as "Solve {{ question }}".',
            ) from None
        except TemplateSyntaxError as error:
            raise BadInputError(f"Line {error.lineno} of {self._name}: {error.message}", "Correct the Jinja.") from None

    def render(self, values: Mapping[str, Any]) -> str:
        parts, size = [], 0
        try:
            for part in self._template.generate(values):
                parts.append(part)
                if (size := size + len(part)) > LONGEST_ROW:
                    raise OverflowError(f"a prompt may have at most {LONGEST_ROW:,} characters")
            prompt = "".join(parts)
            prompt.encode()  # half of a surrogate pair could not be stored
        except UndefinedError as error:
            known = ", ".join(values)
            raise BadInputError(
                f"{self._name} fails: {error.message}",
                hint=f"It can use: {known:.300}. A column of an earlier round must have been listed in its `keep`.",
            ) from None
        except Exception as error:  # a template can raise anything
            raise BadInputError(f"{self._name} fails: {error!s:.300}", hint="Correct the template.") from None
        if not prompt.strip():
            raise BadInputError(f"{self._name} gives an empty prompt", hint="Correct the template or the row.")
        return prompt
