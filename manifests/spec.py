"""A spec: everything that decides an evaluation's numbers and cost, as digests and explicit values.

It holds no row, no path of a machine, no time and no random value, so the same inputs give the same spec anywhere.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec

from manifests.codec import Record, decode, encode, fingerprint
from manifests.digest import Digest, digest_of

Positive = Annotated[int, msgspec.Meta(ge=1)]
Seconds = Annotated[float, msgspec.Meta(gt=0)]
DeviceChoice = Literal["any", "cpu", "cuda"]


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A piece of a spec. An unknown field is refused, because the approver would not be shown it."""


class EvaluatorSource(Part, frozen=True):
    name: str
    modules: dict[str, Digest]  # the evaluator's module and all that it imports of its own package and the engine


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

    @property
    def artifacts(self) -> tuple[Digest, ...]:
        return (self.checkpoint, self.adapter) if self.adapter else (self.checkpoint,)


class Model(Part, frozen=True):
    name: str
    weights: Weights
    description: str
    parameters: int
    trained_on: tuple[Digest, ...] = ()


class HeldOut(Part, frozen=True):
    """What comparing a slice with the models' known training slices found."""

    training: tuple[Digest, ...]
    equal_rows: int
    action: Literal["refuse", "drop", "allow"]
    rows_with_shared_runs: int
    run_length: int


class Slice(Part, frozen=True):
    name: str
    artifact: Digest
    rows: int
    role: Literal["test"] | None = None
    left_out: dict[str, int] = {}  # rows of the source that are not in the slice, by reason
    held_out: HeldOut | None = None  # None: not checked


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
        return f"{self.model} on {self.slice}" if self.models else self.slice


class Limits(Part, frozen=True):
    budget: Seconds  # device time, summed over workers and restarts
    attempts: Positive
    device: DeviceChoice
    gpus: Positive
    max_dropped: int
    stall: Seconds


class Spec(Record, frozen=True, forbid_unknown_fields=True):
    evaluator: EvaluatorSource
    baseline: str | None
    models: tuple[Model, ...]
    slices: tuple[Slice, ...]
    cells: tuple[Cell, ...]
    params: dict[str, Any]
    limits: Limits
    gate: dict[str, float]
    evidence: dict[str, Digest]
    notes: tuple[str, ...]  # what the evaluator wants the approver to know
    output_bytes: int  # the size of the result's arrays
    memory_bytes: int  # the least that a worker needs to hold one cell's models

    def cell_keys(self) -> list[Digest]:
        """Each cell's whole request, without labels or limits, so that specs asking the same share their chunks."""
        shared = fingerprint([self.evaluator.modules, self.params])
        weights = {model.name: fingerprint(model.weights) for model in self.models}
        return [
            fingerprint([shared, [weights[name] for name in cell.models], cell.tokens.artifact, cell.chunk_rows])
            for cell in self.cells
        ]


@dataclass(frozen=True)
class SpecDocument:
    """A spec with the canonical bytes that it was read from, which are what is hashed and approved."""

    data: bytes
    digest: Digest
    spec: Spec

    @classmethod
    def from_canonical(cls, data: bytes, where: object) -> Self:
        return cls(data, digest_of(data), decode(data, Spec, where))

    @classmethod
    def from_json(cls, text: bytes, where: object) -> Self:
        """Read a copy that may have been re-indented. The parsed JSON is hashed, never the re-encoded type."""
        return cls.from_canonical(encode(decode(text, dict[str, Any], where)), where)
