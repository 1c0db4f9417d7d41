"""A file's columns into rows: which column plays which role, and how several make up one row."""

from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any

from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.values import READ, kept, label
from artifactstore.slices.where import find_column, folded
from manifests.errors import BadInputError, suggest
from manifests.rows import Row

# The columns that make up each kind of row. The last two are looked for only when there is nothing else.
SHAPES = (("text",), ("prompt", "completion"), ("messages",), ("tokens", "answer_start"), ("moves",), ("system",))
CONTENT = tuple(role for shape in SHAPES for role in shape)
RATINGS = ("WhiteElo", "BlackElo")  # kept with a game, without being asked for

Messages = tuple[dict[str, Any], ...]


def content_names(recipe: RowsRecipe) -> set[str]:
    """Folded names, one of which the source's columns must have."""
    named = {folded(name) for role in CONTENT if (name := getattr(recipe, role))}
    return named or {shape[0] for shape in SHAPES}


def used_names(recipe: RowsRecipe) -> set[str]:
    """The folded names of all the columns that the recipe may read."""
    named = [*(getattr(recipe, role) or role for role in (*CONTENT, "id", "group")), *recipe.keep, *recipe.where]
    named += ["attention_mask", *RATINGS]
    return {folded(name) for name in named if isinstance(name, str)}


class Columns:
    """Which column plays which role, settled by the first record of a file."""

    def __init__(self, recipe: RowsRecipe, names: Collection[str], typed: bool) -> None:
        self.content = {role: _require(name, names) for role, name in _roles(recipe, names).items()}
        self.id = _require(recipe.id, names) if isinstance(recipe.id, str) else None
        if recipe.id in (None, True):
            self.id = find_column("id", names)
        self.group = _require(recipe.group, names) if recipe.group else None
        self.kept = {name: find_column(name, names) or name for name in recipe.keep}
        if "tokens" in self.content and (mask := find_column("attention_mask", names)):
            self.content["attention_mask"] = mask
        self.ratings = {name: find_column(name, names) or name for name in RATINGS if "moves" in self.content}
        self.pad = recipe.pad
        self.typed = typed

    def row(self, number: int, values: Mapping[str, Any]) -> Row:
        try:
            fields = {role: READ[role](values[column], column) for role, column in self.content.items()}
            name = label(values[self.id], self.id) if self.id else str(number)
            group = label(values[self.group], self.group) if self.group else None
        except KeyError as error:
            raise _missing(error.args[0], values) from None
        if "tokens" in fields:
            fields = _without_padding(self.pad, **fields)
        elif "system" in fields or tuple in (type(fields.get("prompt")), type(fields.get("completion"))):
            fields = {"messages": conversation(**fields)}
        if self.kept:
            fields["columns"] = {name: kept(values.get(column), self.typed) for name, column in self.kept.items()}
        if self.ratings:
            fields["columns"] = fields.get("columns", {}) | _ratings(values, self.ratings)
        return Row(name, group, **fields)


def conversation(
    system: str | None = None,
    messages: Messages | None = None,
    text: str | None = None,
    prompt: str | Messages | None = None,
    completion: str | Messages | None = None,
) -> Messages:
    """Whichever of these parts there are, as the turns of one conversation."""
    parts = [("system", system), ("", messages), ("user", text), ("user", prompt), ("assistant", completion)]
    turns: list[dict[str, Any]] = []
    for role, part in parts:
        if part:
            turns += [{"content": part, "role": role}] if isinstance(part, str) else part
    return tuple(turns)


def _ratings(values: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, int]:
    """Those that are known. PGN writes an unknown one as "?", "-", "" or "0"."""
    written = {name: str(values.get(column)).strip().removesuffix(".0") for name, column in columns.items()}
    return {name: int(text) for name, text in written.items() if text.isdecimal() and len(text) <= 4 and int(text)}


def _without_padding(
    pad: int | None,
    tokens: tuple[int, ...],
    answer_start: int | None = None,
    attention_mask: tuple[int, ...] | None = None,
) -> dict[str, Any]:
    if (answer_start or 0) > len(tokens):
        raise BadInputError("`answer_start` lies past the end of the tokens", hint="It counts tokens from 0.")
    if attention_mask:
        if len(attention_mask) != len(tokens):
            raise BadInputError("`attention_mask` and the tokens differ in length", hint="Correct the row.")
        answer_start = answer_start and sum(map(bool, attention_mask[:answer_start]))
        tokens = tuple(compress(tokens, attention_mask))
    end = len(tokens)
    while end and tokens[end - 1] == pad:
        end -= 1
    return {"tokens": tokens[:end], "answer_start": answer_start and min(answer_start, end)}


def _roles(recipe: RowsRecipe, names: Collection[str]) -> dict[str, str]:
    shapes = [shape for shape in SHAPES[:-1] if any(getattr(recipe, role) for role in shape)]
    for candidates in (SHAPES[:-2], SHAPES[-2:]):
        shapes = shapes or [shape for shape in candidates if find_column(getattr(recipe, shape[0]) or shape[0], names)]
    if not shapes and not recipe.system:
        raise BadInputError(
            f"no column is named text, prompt, messages or tokens; the columns are {', '.join(names)!s:.300}",
            hint='Say which to read, such as `text = "page"`, or `prompt = "question"` and `completion = "answer"`.',
        )
    if len(shapes) > 1:
        first, second = shapes[0][0], shapes[1][0]
        raise BadInputError(
            f"a row could be read as `{first}` or as `{second}`", hint=f'Name just one, such as `{first} = "{first}"`.'
        )
    main, *optional = shapes[0] if shapes else SHAPES[-1]
    roles = [main, *(role for role in optional if getattr(recipe, role) or find_column(role, names))]
    if recipe.system and main in ("tokens", "moves"):
        raise BadInputError(f"`system` cannot be put before `{main}`", hint="Remove `system`.")
    return {role: getattr(recipe, role) or role for role in (*roles, *(["system"] if recipe.system else []))}


def _require(name: str, names: Collection[str]) -> str:
    if (column := find_column(name, names)) is None:
        raise _missing(name, names)
    return column


def _missing(name: str, names: Collection[str]) -> BadInputError:
    return BadInputError(f"there is no column `{name}`", hint=suggest(name, names))
