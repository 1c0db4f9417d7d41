"""What a recipe's `template` and `chat` do to a row. A rendered prompt always takes the place of the row's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from artifactstore.slices.columns import SHAPES, conversation
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.template import Template
from artifactstore.slices.where import find_column
from manifests.errors import BadInputError
from manifests.rows import Row

_RENDERED = "(template)"  # an empty column, which stands in for the prompt where the template alone makes it


class Prompts:
    def __init__(self, recipe: RowsRecipe, folder: Path) -> None:
        self.recipe = self.recipe_to_read = recipe  # for making rows of records, and for finding those in a file
        self._template = Template(recipe.template, folder) if recipe.template else None
        if self._template is None:
            return
        variables = self._template.variables
        if "prompt" not in variables and not any(getattr(recipe, shape[0]) for shape in SHAPES[:-1]):
            self.recipe = replace(recipe, prompt=_RENDERED)
            # A table's header is known by a column of its content.
            recipe = replace(recipe, prompt=next((name for name in variables if name not in ("id", "round")), "id"))
        self.recipe_to_read = replace(recipe, keep=(*recipe.keep, *variables))

    def record(self, values: dict[str, Any]) -> dict[str, Any]:
        return values | {_RENDERED: ""} if self.recipe.prompt == _RENDERED else values

    def finish(self, row: Row, values: Mapping[str, Any]) -> Row:
        if template := self._template:
            respelt = {name: values[column] for name in template.variables if (column := find_column(name, values))}
            known = {"id": row.id, "round": 0, **values} | respelt | prompt_variable(row)
            row = with_prompt(row, template.render(known))
        return _as_chat(row) if self.recipe.chat else row


def prompt_variable(row: Row) -> dict[str, str]:
    """A row's prompt, if it has one as text. That of a chat row is its last user message."""
    turn = _last_user_turn(row)
    prompt = row.messages[turn]["content"] if row.messages and turn is not None else row.text or row.prompt
    return {"prompt": prompt} if prompt else {}


def _as_chat(row: Row) -> Row:
    """A row's text or prompt as a user's turn, and its completion as the assistant's."""
    if row.tokens is not None or row.moves is not None:
        raise BadInputError("`chat` applies only to rows of text", hint="Remove it.")
    messages = conversation(None, row.messages, row.text, row.prompt, row.completion)
    return Row(row.id, row.group, messages=messages, columns=row.columns)


def with_prompt(row: Row, prompt: str) -> Row:
    if row.messages is None:
        return Row(row.id, row.group, prompt=prompt, completion=row.completion, columns=row.columns)
    messages, turn = list(row.messages), _last_user_turn(row)
    if turn is None:  # it goes before any answer
        turn = len(messages) - bool(messages and messages[-1]["role"] == "assistant")
        messages.insert(turn, {"role": "user"})
    messages[turn] = messages[turn] | {"content": prompt}
    return replace(row, messages=tuple(messages))


def _last_user_turn(row: Row) -> int | None:
    return max((number for number, turn in enumerate(row.messages or ()) if turn["role"] == "user"), default=None)
