"""A file's columns into rows: which column plays which role, and how several make up one row.

Each row's own columns decide, so a row means the same wherever in a file it stands.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import compress, groupby
from typing import Any

from artifactstore.slices import cells, messages
from artifactstore.slices.cells import is_empty, kept, label
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.texts import PREFERENCES
from artifactstore.slices.where import find_column, folded
from manifests.errors import BadInputError, suggest
from manifests.rows import Row

# The columns that make up each kind of row, and that a recipe can name.
SHAPES = (("text",), ("prompt", "completion"), ("messages",), ("tokens", "answer_start"), ("moves",), ("system",))
CONTENT = tuple(role for shape in SHAPES for role in shape)
RATINGS = ("WhiteElo", "BlackElo")  # kept with a game, without being asked for

# Trainers' own layouts, by the column that gives each away. They are looked for when a row has none of the above.
LAYOUTS = {
    "input_ids": {"tokens": "input_ids"},
    "conversations": {"messages": "conversations"},
    "segments": {"segments": "segments"},
    "instruction": {"instruction": "instruction"},
    "preferred_output": {"request": "input"},
}
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_MEDIA = ("images", "videos", "audios")
_OF_CHAT = ("tools", "functions", "chat_template_kwargs", *_MEDIA)
# Columns that go with another, and that a row may lack.
_OPTIONAL = {
    "prompt": ("completion",),
    "tokens": ("answer_start", "attention_mask", "labels", *_MASKS),
    "instruction": ("input", "output", "history"),
}
PAIRS = (PREFERENCES, ("preferred_output", "non_preferred_output"))
_IGNORED_LABEL = -100
_MOST_LAYOUTS = 256


def content_names(recipe: RowsRecipe) -> set[str]:
    """Folded names, one of which the source's columns must have."""
    named = {folded(name) for role in CONTENT if (name := getattr(recipe, role))}
    return named or {*(shape[0] for shape in SHAPES), *LAYOUTS, PREFERENCES[0], *map(folded, recipe.answer_columns)}


def used_names(recipe: RowsRecipe, present: Iterable[str]) -> set[str]:
    """The folded names of all the columns that the recipe may read, in a file that has those `present`."""
    named = [*(getattr(recipe, role) or role for role in (*CONTENT, "id", "group")), *recipe.keep, *recipe.where]
    named += [*RATINGS, *PREFERENCES, *recipe.by_columns, *recipe.answer_columns]
    is_text = recipe.text or content_names(recipe) & set(map(folded, present)) == {"text"}
    if recipe.chat or not is_text:
        named += [recipe.tools, *LAYOUTS, *_OF_CHAT, *PAIRS[1], *(name for of in _OPTIONAL.values() for name in of)]
    return {folded(name) for name in named if isinstance(name, str)}


class LateCompletionError(Exception):
    """A file has completions, though the rows that were already read have none."""


class FileColumns:
    """Makes one file's rows. If it is `answered`, a prompt without a completion has an empty one, as in a table."""

    def __init__(self, recipe: RowsRecipe, typed: bool, *, answered: bool) -> None:
        self.has_ids: bool | None = None
        self._answered: bool | None = answered or None
        self._columns_for = lru_cache(_MOST_LAYOUTS)(partial(Columns, recipe, typed=typed))
        self._names: Collection[str] | None = None

    def row(self, number: int, values: Mapping[str, Any]) -> Row:
        if values.keys() != self._names:
            self._columns = self._settled(values)
        return self._columns.row(number, values)

    def _settled(self, values: Mapping[str, Any]) -> "Columns":
        try:
            self._names = values.keys()
            columns = self._columns_for(tuple(values))
        except _SeveralShapesError as error:  # a table has the columns of all its kinds of rows
            self._names = None
            unused = [name for name in error.columns if is_empty(values[name])]
            if len(unused) != len(error.columns) - 1:
                raise
            values = {name: value for name, value in values.items() if name not in unused}
            columns = self._columns_for(tuple(values))
        if self.has_ids not in (None, bool(columns.id)):
            raise BadInputError(
                "some rows have an `id` and others have none", hint="Give each an id, or set `id = false`."
            )
        self.has_ids = bool(columns.id)
        if "prompt" in columns.content:
            if self._answered is False and "completion" in columns.content:
                raise LateCompletionError
            self._answered = self._answered or "completion" in columns.content
            if self._answered and "completion" not in columns.content:
                return self._columns_for((*values, "completion"))
        return columns


class _SeveralShapesError(BadInputError):
    columns: Sequence[str] = ()


class Columns:
    """Which column plays which role, in the rows that have these `names`."""

    def __init__(self, recipe: RowsRecipe, names: Collection[str], typed: bool) -> None:
        self.content = _roles(recipe, names)
        self.id = _require(recipe.id, names) if isinstance(recipe.id, str) else None
        if recipe.id in (None, True):
            self.id = find_column("id", names)
        self.group = _require(recipe.group, names) if recipe.group else None
        self.kept = {name: find_column(name, names) or name for name in recipe.keep}
        if recipe.pad is not None and "tokens" not in self.content:
            raise BadInputError("`pad` applies only to rows of token ids", hint="Remove it.")
        self.ratings = {name: find_column(name, names) or name for name in RATINGS if "moves" in self.content}
        self.pairs = {
            name: column
            for pair in PAIRS
            for name, spelt in zip(PREFERENCES, pair, strict=True)
            if (column := find_column(spelt, names)) and not self.content.keys() & {"text", "tokens", "completion"}
        }
        self.of_chat = _found([*_OF_CHAT, *([] if recipe.system else ["system"])], names)
        if isinstance(recipe.tools, str):
            self.of_chat["tools"] = find_column(recipe.tools, names) or recipe.tools
        elif recipe.tools is False:
            self.of_chat = {role: name for role, name in self.of_chat.items() if role not in ("tools", "functions")}
        self.recipe = recipe
        self.typed = typed
        self._cells = [(role, column, _reader(role, typed)) for role, column in self.content.items()]
        self._is_chat = not self.content.keys().isdisjoint({"messages", "system", "instruction", "request"})

    def row(self, number: int, values: Mapping[str, Any]) -> Row:
        fields = {}
        for role, column, read in self._cells:
            fields[role] = read(values.get(column, ""), column)
        name = label(values[self.id], self.id) if self.id else str(number)
        group = label(values[self.group], self.group) if self.group else None
        if "tokens" in fields:
            fields = _token_fields(self.recipe.pad, **fields)
        elif self._is_chat or tuple in (type(fields.get("prompt")), type(fields.get("completion"))):
            fields = self._chat_fields(fields, values)
        elif "segments" in fields:
            fields = fields["segments"]
        elif self.recipe.chat:
            fields |= self._for_template(values)
        if self.kept or self.pairs or self.ratings:
            fields["columns"] = self._kept(values, fields.get("messages"))
        return Row(name, group, **fields)

    def _kept(self, values: Mapping[str, Any], turns: messages.Messages | None) -> dict[str, Any]:
        is_answered = turns and turns[-1]["role"] == "assistant"
        columns = self.kept if is_answered else self.kept | self.pairs  # or a pair would lose what it teaches
        found = {name: kept(values.get(column), self.typed) for name, column in columns.items()}
        return found | _ratings(values, self.ratings)

    def _chat_fields(self, fields: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        if fields.keys() == {"messages"} and not self.of_chat:
            return fields
        if "request" in fields:
            request, system = fields["request"], fields.get("system")
            inner = Columns(RowsRecipe("", messages="messages", id=False), request, typed=True).row(0, request)
            return {"messages": messages.conversation(system, inner.messages), "tools": inner.tools}
        if "instruction" in fields:
            asked = "\n".join(filter(None, (fields["instruction"], fields.get("input"))))
            turns = messages.conversation(
                fields.get("system"), fields.get("history"), asked, None, fields.get("output")
            )
        else:
            turns = messages.conversation(**fields)
        if (column := self.of_chat.get("system")) and turns and turns[0]["role"] != "system":
            turns = messages.conversation(cells.as_text(values[column], column), turns)
        return {"messages": turns, **self._for_template(values)}

    def _for_template(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What a chat template is given beside the turns."""
        given = {role: (values.get(column), column) for role, column in self.of_chat.items()}
        if medium := next((role for role in _MEDIA if role in given and cells.parsed(given[role][0])), None):
            raise BadInputError(f"the row has `{medium}`, and only text is read", hint="Leave such rows out.")
        fields: dict[str, Any] = {}
        # ShareGPT's tools are bare functions, as OpenAI's once were.
        is_sharegpt = folded(self.content.get("messages", "")) == "conversations"
        for role in ("functions", "tools"):
            read = messages.as_functions if is_sharegpt or role == "functions" else messages.as_tools
            if role in given and (tools := read(*given[role])):
                fields["tools"] = tools
        if "chat_template_kwargs" in given:
            fields["chat_template_kwargs"] = messages.as_template_arguments(*given["chat_template_kwargs"]) or None
        return fields


def _ratings(values: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, int]:
    """Those that are known. PGN writes an unknown one as "?", "-", "" or "0"."""
    written = {name: str(values.get(column)).strip().removesuffix(".0") for name, column in columns.items()}
    return {name: int(text) for name, text in written.items() if text.isdecimal() and len(text) <= 4 and int(text)}


def _roles(recipe: RowsRecipe, names: Collection[str]) -> dict[str, str]:
    """The column of each role that a row has."""
    named = {role: _require(name, names) for role in CONTENT if (name := getattr(recipe, role))}
    shapes = [{shape[0]: named.get(shape[0], shape[0])} for shape in SHAPES[:-1] if named.keys() & shape]
    shapes = shapes or _unnamed_shapes(recipe, names)
    if len(shapes) > 1:
        (first, column), (second, other) = (next(iter(shape.items())) for shape in shapes[:2])
        error = _SeveralShapesError(
            f"a row could be read as `{column}` or as `{other}`",
            hint=f'Name just one: `{first} = "{column}"` or `{second} = "{other}"`.',
        )
        error.columns = [name for shape in shapes for name in shape.values() if name in names]
        raise error
    roles = {role: _require(name, names) for shape in shapes for role, name in shape.items()}
    if recipe.system and (main := next((role for role in ("tokens", "moves", "segments") if role in roles), None)):
        raise BadInputError(f"`system` cannot be put before `{main}`", hint="Remove `system`.")
    return roles | _found([name for role in roles for name in _OPTIONAL.get(role, ())], names) | named


def _unnamed_shapes(recipe: RowsRecipe, names: Collection[str]) -> list[dict[str, str]]:
    shapes = [{role: column} for role, column in _found([shape[0] for shape in SHAPES[:4]], names).items()]
    layouts = [LAYOUTS[name] for name in _found(LAYOUTS, names)]
    if LAYOUTS["input_ids"] in layouts and _found(("labels", *_MASKS), names):
        return [*shapes, LAYOUTS["input_ids"]]  # reading the text beside them would pass over the labels
    if found := shapes or layouts[:1] or [{role: column} for role, column in _found(["moves"], names).items()]:
        return found
    if recipe.system:
        return []
    system = find_column("system", names)
    if len(_found(PREFERENCES, names)) == 2 and not system:
        return []
    # A system prompt is a row by itself only if nothing beside it may be the question.
    known = {
        folded(str(name)) for name in ("system", "id", "name", recipe.id, recipe.group, *recipe.keep, *recipe.where)
    }
    if system and (getattr(recipe, "cross", None) or set(map(folded, names)) <= known | set(PREFERENCES)):
        return [{"system": system}]
    raise cells.no_column(
        "text, prompt, messages or tokens",
        names,
        hint='Say which to read, such as `text = "page"`, or `prompt = "question"` and `completion = "answer"`.'
        + (' For system prompts alone, set `system = "system"`.' if system else ""),
    )


def _found(wanted: Iterable[str], names: Collection[str]) -> dict[str, str]:
    return {name: column for name in wanted if (column := find_column(name, names))}


def _require(name: str, names: Collection[str]) -> str:
    if (column := find_column(name, names)) is None:
        raise BadInputError(f"there is no column `{name}`", hint=suggest(name, names))
    return column


# Rows that name their own targets


def _token_fields(
    pad: int | None,
    tokens: tuple[int, ...],
    answer_start: int | None = None,
    attention_mask: Sequence[int] = (),
    **masks: Sequence[int],
) -> dict[str, Any]:
    """The ids without their padding, and which of them are targets."""
    if (answer_start or 0) > len(tokens):
        raise BadInputError("`answer_start` lies past the end of the tokens", hint="It counts tokens from 0.")
    if pad is None and not (attention_mask or masks):
        return {"tokens": tokens, "answer_start": answer_start}
    for name, mask in (("attention_mask", attention_mask), *masks.items()):
        if mask and len(mask) != len(tokens):
            raise BadInputError(f"`{name}` and the tokens differ in length", hint="Correct the row.")
    scored = _scored(tokens, attention_mask, masks) if any(masks.values()) else []
    if attention_mask:
        answer_start = answer_start and sum(map(bool, attention_mask[:answer_start]))
        tokens, scored = tuple(compress(tokens, attention_mask)), list(compress(scored, attention_mask))
    end = len(tokens)
    while end and tokens[end - 1] == pad and not (scored and scored[end - 1] and not all(scored)):
        end -= 1
    start = answer_start and min(answer_start, end)
    if all(scored):
        return {"tokens": tokens[:end], "answer_start": start}
    spans = _spans((1, is_scored and place >= (start or 0)) for place, is_scored in enumerate(scored[:end]))
    start = spans[0][0] if spans else end
    is_suffix = spans in ((), ((start, end),))
    return {"tokens": tokens[:end], "answer_start": start or None, "targets": None if is_suffix else spans}


def _scored(tokens: Sequence[int], attended: Sequence[int], masks: Mapping[str, Sequence[int]]) -> list[bool]:
    """As in TRL, `labels` decide alone, and otherwise every mask must agree."""
    if not (labels := masks.get("labels")):
        return [all(marks) for marks in zip(*filter(None, masks.values()), strict=True)]
    for place, (token, wanted) in enumerate(zip(tokens, labels, strict=True)):
        if wanted not in (token, _IGNORED_LABEL) and (not attended or attended[place]):
            raise BadInputError(
                f"`labels` has {wanted} at position {place}, where the token is {token}",
                hint=f"Labels must not be shifted: each is its own token, or {_IGNORED_LABEL}.",
            )
    return [wanted != _IGNORED_LABEL for wanted in labels]


def _spans(pieces: Iterable[tuple[int, bool]]) -> tuple[tuple[int, int], ...]:
    """The ranges that are scored, given each piece's length and whether it is."""
    spans, start = [], 0
    for is_scored, run in groupby(pieces, key=lambda piece: piece[1]):
        end = start + sum(length for length, _ in run)
        spans += [(start, end)] if is_scored and end > start else []
        start = end
    return tuple(spans)


def _segments(value: Any, column: str) -> dict[str, Any]:
    """axolotl's text without a template, of which the pieces labelled true are targets."""
    wanted = 'a list like [{"label": true, "text": "…"}]'
    segments = cells.as_objects(value, column, wanted)
    if not all(segment.get("label") in (True, False) and "text" in segment for segment in segments):
        raise cells.wrong(column, value, wanted)
    pieces = [(cells.as_text(segment["text"], "text"), bool(segment["label"])) for segment in segments]
    spans = _spans((len(text), is_scored) for text, is_scored in pieces)
    return {"text": "".join(text for text, _ in pieces), "targets": spans}


def _request(value: Any, column: str) -> dict[str, Any]:
    if not isinstance(request := cells.parsed(value), dict):
        raise cells.wrong(column, value, 'an object like {"messages": […]}')
    return request


def _reader(role: str, typed: bool) -> Callable[[Any, str], Any]:
    if role in ("prompt", "completion"):
        return messages.as_text_or_messages if typed else messages.cell_as_text_or_messages
    return _READERS.get(role, cells.as_text)


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "messages": messages.as_messages,
    "history": messages.as_history,
    "request": _request,
    "segments": _segments,
    "tokens": cells.as_tokens,
    "answer_start": cells.as_position,
    **dict.fromkeys(("attention_mask", "labels", *_MASKS), cells.as_integers),
    "moves": cells.as_moves,
}
