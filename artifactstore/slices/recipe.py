"""A slice as a recipe describes it: where its rows are, which columns mean what, and which rows to take."""

import codecs
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from manifests.errors import BadInputError
from manifests.spec import Positive

Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Several = Annotated[tuple[str, ...], msgspec.Meta(min_length=2)]

CORRECTION_KEYS = ("no_feedback", "history")
QUESTION_KEYS = ("choices", "choice_labels", "gold", "gold_as", "chosen", "rejected")
TASK_KEYS = ("task", "source", "shots", "first", "chat", "expect", "role", "overlap")
RESULT_KEYS = ("slice", "answers", "verdicts", *CORRECTION_KEYS)


class _Keys(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the recipe."""


class Split(_Keys, frozen=True):
    """One part of the rows. Training takes whatever the two fractions leave."""

    part: Literal["train", "validation", "test"]
    validation: Fraction = 0.0
    test: Fraction = 0.0
    seed: int = 0  # apart from the sample's, so that drawing another sample never moves a row across the split
    version: Literal[1, 2] | None = None  # 1 hashes the finished row. None is 2, unless the store holds a part of 1

    def __post_init__(self) -> None:
        share = self.validation + self.test if self.part == "train" else getattr(self, self.part)
        if not share:
            missing = "validation" if self.part == "train" else self.part
            raise ValueError(f"The split needs a fraction, such as `{missing} = 0.1`")
        if self.validation + self.test >= 1:
            raise ValueError("`validation` and `test` must add up to less than 1")


class Expect(_Keys, frozen=True):
    rows: Natural | None = None
    targets: Natural | None = None


class RowsRecipe(_Keys, frozen=True):
    """The rows of one source."""

    source: str

    # How to read the files.
    format: str | None = None
    encoding: str | None = None
    quoting: bool = True
    unit: Literal["line", "paragraph", "file"] | None = None
    damaged: Literal["error", "skip"] = "error"
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"] | None = None
    offsets: str | None = None
    block: Positive | None = None
    pad: Natural | None = None  # a token id to take off the end of each row

    # Column names.
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    system: str | None = None
    messages: str | None = None
    tokens: str | None = None
    answer_start: str | None = None
    moves: str | None = None
    tools: str | bool | None = None  # false: pass over a column named `tools`
    id: str | bool | None = None  # false: number the rows, even if there is a column named `id`
    group: str | None = None
    keep: tuple[str, ...] = ()
    by: str | tuple[str, ...] = ()

    # Questions with a right answer.
    choices: str | Several | None = None
    choice_labels: Several = ()  # scored in place of the choices' own words
    gold: str | None = None
    gold_as: Literal["index", "from-1", "letter", "text"] | None = None
    chosen: str | None = None
    rejected: str | None = None

    # Making prompts.
    template: str | None = None
    chat: bool = False

    # For a result of `generate`.
    slice: str | None = None
    answers: str | None = None  # "own", "baseline" or a model of that result
    verdicts: str | None = None
    no_feedback: Literal["skip", "fresh"] = "skip"
    history: bool = False

    # Which rows, in the order that these apply.
    where: dict[str, Any] = {}
    split: Split | None = None
    sample: Positive | None = None
    seed: int = 0
    first: Positive | None = None

    @property
    def by_columns(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else self.by

    @property
    def has_choices(self) -> bool:
        return bool(self.choices or self.choice_labels or self.chosen or self.rejected)

    @property
    def answer_columns(self) -> list[str]:
        """Those that `choices` and `gold` may be read from. A name with dots may be a field within a column."""
        choices = self.choices if isinstance(self.choices, tuple) else (self.choices,)
        names = (*choices, self.gold or ("gold" if self.has_choices else None), self.chosen, self.rejected)
        return [form for name in names if name for form in (name, name.split(".")[0])]

    def __post_init__(self) -> None:
        if (self.chosen or self.rejected) and (self.choices not in (None, "choices") or self.choice_labels):
            raise ValueError("Give `choices`, or `chosen` and `rejected`, not both")
        if (self.chosen or self.rejected) and (self.gold not in (None, "gold") or self.gold_as):
            raise ValueError("`gold` has no effect on a pair, whose right answer is `chosen`")
        if self.offsets and self.block:
            raise ValueError("Give `offsets` or `block`, not both")
        if self.seed and not self.sample:
            raise ValueError("`seed` has no effect without `sample`. A split takes a `seed` of its own")
        try:
            codecs.encode("", self.encoding or "utf-8").decode(self.encoding or "utf-8")
        except (LookupError, TypeError, AttributeError):
            raise ValueError(f'`encoding` "{self.encoding}" is unknown; try "latin-1", "cp1252" or "utf-16"') from None


class Shots(RowsRecipe, frozen=True, kw_only=True):
    """Answered examples to put before each row. The keys that it leaves out are those of the slice's own rows."""

    n: Positive
    header: str = ""  # before the first
    separator: str = "\n\n"  # after each, unless it is chat


class SliceRecipe(RowsRecipe, frozen=True):
    source: str = ""  # which a task may do without
    task: Annotated[str, msgspec.Meta(min_length=1)] | None = None  # a task, group or tag of lm-eval
    shots: Shots | Natural | None = None  # a task has its own source of them
    cross: str | RowsRecipe | None = None  # probes, each of which is put after every row of `source`
    expect: Expect = Expect()
    role: Literal["test"] | None = None
    overlap: Literal["refuse", "drop", "allow"] = "refuse"  # for rows that are also in a model's training slices

    @property
    def probes(self) -> RowsRecipe | None:
        return RowsRecipe(self.cross) if isinstance(self.cross, str) else self.cross

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.probes and (both := set(self.by_columns) & set(self.probes.by_columns)):
            raise ValueError(f"`by` names `{min(both)}` for both the contexts and the probes. Keep one of the two")
        if not self.task and not self.source:
            raise ValueError("Missing key `source`")
        if not self.task and isinstance(self.shots, int):
            raise ValueError("A number of `shots` needs a `task`. Otherwise give their `source` too (--shots-from)")
        if self.task and isinstance(self.shots, Shots):
            raise ValueError("A `task` has its own source of `shots`, so give only their number")
        for field in msgspec.structs.fields(self) if self.task else ():
            if field.name not in TASK_KEYS and getattr(self, field.name) not in (field.default, {}):
                raise ValueError(f"`{field.name}` does not apply to a `task`, which takes {', '.join(TASK_KEYS[1:])}")


def with_column_keys(recipe: SliceRecipe, keys: Iterable[str]) -> SliceRecipe:
    """Each of these keys that the recipe leaves out names the column of its own name, among the probes if any."""
    rows = recipe.probes or recipe
    if recipe.task or not (unset := {key: key for key in keys if getattr(rows, key) is None}):
        return recipe
    return replace(recipe, cross=replace(rows, **unset)) if recipe.cross else replace(recipe, **unset)


def is_inline_template(setting: object) -> bool:
    """As opposed to the name of a file that holds one."""
    return isinstance(setting, str) and ("{{" in setting or "{%" in setting)


def refuse_keys(recipe: RowsRecipe, keys: Iterable[str], kind: str) -> None:
    """Refuse keys that would have no effect on this kind of source. A column may be named after its own key."""
    default = RowsRecipe(recipe.source)
    for key in keys:
        if getattr(recipe, key) not in (getattr(default, key), key):
            raise BadInputError(f"`{key}` does not apply to {recipe.source}, which is {kind}", "Remove it.")
