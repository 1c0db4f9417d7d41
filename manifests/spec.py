"""A spec: everything that decides an evaluation's numbers and cost, as digests and explicit values.

It holds no row, no path of a machine, no time and no random value, so the same inputs give the same spec anywhere.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec

from manifests.codec import Record, decode, encode, fingerprint, is_too_deep
from manifests.digest import Digest, digest_of
from manifests.errors import IntegrityError

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]
DeviceChoice = Literal["any", "cpu", "cuda"]
Precision = Literal["float32", "tf32", "bfloat16", "float16", "bf16-mixed"]
Gate = dict[str, float | Literal["all", "any"] | dict[str, float]]  # rules, `require`, and a table for a slice's rules

BY_TASK = "task"  # the column by which a slice of several tasks is broken down

_FIRST_FIELDS = ("checkpoint", "adapter", "scale", "loader")  # of `Weights`


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A piece of a spec. An unknown field is refused, because the approver would not be shown it."""


class EvaluatorSource(Part, frozen=True):
    name: str
    modules: dict[str, Digest]  # every file of its source, which is what an approval covers
    computing: Digest | None = None  # of only the code that `compute` reaches; format 1 has none
    libraries: tuple[str, ...] = ()  # that this code imports, whose versions a run pins


class Loader(Part, frozen=True):
    """A user's own architecture: Python source, and the function in it that builds the model."""

    function: str
    source: str


class Weights(Part, frozen=True):
    """All that decides what a model computes, and no label."""

    checkpoint: Digest
    adapter: Digest | None = None
    scale: float | None = None  # in place of the adapter's own
    loader: Loader | None = None
    dtype: Precision | None = None  # in place of the parameter
    chat_template: str | None = None  # its source, in place of the one that the models share
    system: str | None = None  # the system prompt of every chat row

    @property
    def artifacts(self) -> tuple[Digest, ...]:
        return (self.checkpoint, self.adapter) if self.adapter else (self.checkpoint,)

    @property
    def digest(self) -> Digest:
        """Chunks' keys and samples' authors hold this, so a field that is added later counts only where it is set."""
        fields = msgspec.to_builtins(self)
        return fingerprint(
            {name: value for name, value in fields.items() if name in _FIRST_FIELDS or value is not None}
        )


class Quantisation(Part, frozen=True):
    scheme: str
    measured: str  # what is really run, in words
    complete: bool = True  # False: what serves the model quantises more than that


class Model(Part, frozen=True):
    name: str
    weights: Weights
    description: str
    parameters: int
    trained_on: tuple[Digest, ...] = ()
    step: int | None = None  # of training, where its source says so. Like the name, it is only a label
    quantisation: Quantisation | None = None


class HeldOut(Part, frozen=True):
    """What comparing a slice with the models' known training slices found."""

    training: tuple[Digest, ...]
    equal_rows: int
    action: Literal["refuse", "drop", "allow"]
    rows_with_shared_runs: int
    run_length: int
    # Further rows that differ only by a template, or whose targets mostly stand there. None: not checked.
    copied_rows: int | None = None
    uncompared: tuple[Digest, ...] = ()  # training slices with another kind of row, searched only for shared runs

    @property
    def overlapping_rows(self) -> int:
        return self.equal_rows + (self.copied_rows or 0)


class Task(Part, frozen=True):
    """The task, group or tag of lm-eval whose requests a slice holds, and all else that decided them."""

    name: str
    version: str  # of lm-eval
    files: dict[str, Digest]  # those that define it, by their paths among lm-eval's tasks
    data: dict[str, Digest]  # a stored copy of each dataset repo that it reads
    shots: int | None  # None: each task's own number
    first: int | None
    chat: bool
    seeds: dict[str, int]
    parts: dict[str, int] = {}  # the tasks that it stands for, each with the shots that it got
    metrics: tuple[str, ...] = ()  # those that have an interval


class Slice(Part, frozen=True):
    name: str
    artifact: Digest
    rows: int
    role: Literal["test"] | None = None
    left_out: dict[str, int] = {}  # rows of the source that are not in the slice, by reason
    held_out: HeldOut | None = None  # None: not checked
    by: tuple[str, ...] = ()  # the columns for each of whose values the figures are given again
    keep: tuple[str, ...] = ()  # the columns that go into rows.parquet with those
    task: Task | None = None


class Tokens(Part, frozen=True):
    """A stored token table, with its exact counts."""

    artifact: Digest
    vocabulary: Digest  # equal for two tables when equal ids mean the same
    rows: int
    tokens: int
    targets: int
    longest: int
    left_out: dict[str, int] = {}  # rows of the slice that are not in the table, by reason
    has_bytes: bool = False  # every row has source text, so figures per byte exist
    target_ids: Digest | None = None  # of the targets without their context, where models are given different ones


class Cell(Part, frozen=True):
    """Some models on one slice. The first model, if there is any, is the one that the cell reports on."""

    models: tuple[str, ...]
    slice: str
    tokens: Tokens
    chunk_rows: Positive

    @property
    def chunks(self) -> int:
        return -(-self.tokens.rows // self.chunk_rows)

    @property
    def model(self) -> str | None:
        return self.models[0] if self.models else None

    @property
    def label(self) -> str:
        return cell_label(self.model, self.slice)


def cell_label(model: str | None, slice_name: str) -> str:
    return f"{model} on {slice_name}" if model else slice_name


class Limits(Part, frozen=True):
    budget: Seconds  # device time, summed over workers and restarts
    attempts: Positive
    device: DeviceChoice
    gpus: Positive
    max_dropped: int
    stall: Seconds

    @property
    def needs_gpu(self) -> bool:
        return self.device == "cuda" or self.gpus > 1


class Rule(NamedTuple):
    """One line of a gate, such as `max_delta_nll = 0`."""

    name: str
    limit: float
    slice: str | None = None  # None: every slice

    @property
    def metric(self) -> str:
        return self.name.partition("_")[2]

    def __str__(self) -> str:
        return f"{self.name} = {self.limit:g}" + (f" on {self.slice}" if self.slice else "")


class Spec(Record, frozen=True, forbid_unknown_fields=True):
    evaluator: EvaluatorSource
    baseline: str | None
    models: tuple[Model, ...]
    slices: tuple[Slice, ...]
    cells: tuple[Cell, ...]
    params: dict[str, Any]
    limits: Limits
    gate: Gate
    evidence: dict[str, Digest]
    notes: tuple[str, ...]  # what the evaluator wants the approver to know
    output_bytes: int  # the size of the result's arrays
    memory_bytes: int  # the least that a worker needs to hold one cell's models
    caveats: tuple[str, ...] = ()  # what bears on the verdict, which the approver and every reader of it are told
    cell_keys: tuple[Digest, ...] = ()  # under which each cell's chunks lie; format 1 derives them
    title: str = ""  # the question in the author's words, for listings and the report
    format: Literal[1, 2] = 2

    @property
    def can_use_gpu(self) -> bool:
        return self.limits.needs_gpu or (self.limits.device == "any" and bool(self.models))

    @property
    def dtypes(self) -> dict[str, str]:
        """What each model runs in, if the evaluator has such a parameter."""
        shared = self.params.get("dtype")
        return {model.name: model.weights.dtype or str(shared) for model in self.models if shared}

    @property
    def rules(self) -> list[Rule]:
        general = [Rule(name, limit) for name, limit in self.gate.items() if isinstance(limit, int | float)]
        tables = {name: table for name, table in self.gate.items() if isinstance(table, dict)}
        return general + [Rule(*each, name) for name, table in tables.items() for each in table.items()]

    def slice_named(self, name: str) -> Slice:
        return next(each for each in self.slices if each.name == name)

    def rules_on(self, slice_name: str) -> list[Rule]:
        return [rule for rule in self.rules if rule.slice in (None, slice_name)]

    @property
    def any_candidate_will_do(self) -> bool:
        return self.gate.get("require") == "any"


@dataclass(frozen=True)
class SpecDocument:
    """A spec with the canonical bytes that it was read from, which are what is hashed and approved."""

    data: bytes
    digest: Digest
    spec: Spec

    @classmethod
    def from_canonical(cls, data: bytes, where: object) -> Self:
        spec = decode(data, Spec, where)
        if spec.format == 1:
            spec = msgspec.structs.replace(spec, cell_keys=_format_1_keys(msgspec.json.decode(data)))
        if len(spec.cell_keys) != len(spec.cells):
            raise IntegrityError(f"{where} is damaged: its cells and their keys differ in number")
        return cls(data, digest_of(data), spec)

    @classmethod
    def from_json(cls, text: bytes, where: object) -> Self:
        """Read a copy that may have been re-indented. The parsed JSON is hashed, never the re-encoded type."""
        if is_too_deep(parsed := decode(text, dict[str, Any], where)):
            raise IntegrityError(f"{where} is damaged: it is nested too deeply")
        return cls.from_canonical(encode(parsed), where)


def _format_1_keys(spec: dict[str, Any]) -> tuple[Digest, ...]:
    """From the JSON as it was stored, so that no change to a type can part old specs from their chunks."""
    shared = fingerprint([spec["evaluator"]["modules"], spec["params"]])
    weights = {model["name"]: fingerprint(model["weights"]) for model in spec["models"]}
    return tuple(
        fingerprint(
            [shared, [weights.get(name) for name in cell["models"]], cell["tokens"]["artifact"], cell["chunk_rows"]]
        )
        for cell in spec["cells"]
    )
