"""What an evaluator is: a module with `Params`, `plan`, `compute` and `summarise`, and perhaps one or two more parts.

It knows nothing of approvals, deadlines, retries or publishing. Importing it must not import torch, so it imports the
engine inside the functions that need it. An `ArtstoreError` that it raises is taken to repeat and is not retried.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, NewType, Protocol, Self, runtime_checkable

import msgspec
import pyarrow as pa

from artifactstore.token_table import TokenRow, from_table
from manifests.digest import Digest
from manifests.result import AnyView, Breakdown, Comparison, Ranking, Result
from manifests.rows import Row
from manifests.spec import Cell, Spec, Task, Tokens, Weights

CHUNK_TOKENS = 32_768

Column = NewType("Column", str)
"""The type of a parameter that names a column of the slices, which is then kept in each row's `columns`."""


class BaseParams(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of an evaluator's `Params`. Describe a field with `Annotated[…, msgspec.Meta(description=…)]`."""

    # The fields that only `plan` and `summarise` read. They are in no chunk's key, and `compute` gets their defaults.
    summary_only: ClassVar[tuple[str, ...]] = ()

    @property
    def column_keys(self) -> tuple[str, ...]:
        """Keys of a slice, such as `gold`, that bind to the column of their own name only when an evaluator asks."""
        return ()

    def for_compute(self) -> Self:
        fields = (field for field in msgspec.structs.fields(self) if field.name in self.summary_only)
        return msgspec.structs.replace(self, **{field.name: _default(field) for field in fields})


def _default(field: msgspec.structs.FieldInfo) -> object:
    """None stands for one that there is not, or that a factory makes."""
    return None if field.default is msgspec.NODEFAULT else field.default


@dataclass(frozen=True)
class ModelFiles:
    """A model's stored files, as read-only folders that transformers and peft can load."""

    name: str
    weights: Weights
    checkpoint: Path
    adapter: Path | None = None
    _: KW_ONLY
    given_tokenizer: bool = False  # at `plan`: the recipe names its tokenizer


class Encoder(Protocol):
    """Turns rows into token rows."""

    @property
    def vocabulary(self) -> Digest:
        """Equal for two encoders when equal ids mean the same."""

    @property
    def key(self) -> Digest:
        """Equal for two encoders that treat every row alike, so that the models which share it are tokenised once."""

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterable[TokenRow | str]:
        """Encode a batch of numbered rows, in order. For a row that is left out, give the reason."""


class Inputs(Protocol):
    """What `plan` may look at."""

    @property
    def models(self) -> Sequence[ModelFiles]:
        """The baseline first."""

    @property
    def slices(self) -> Sequence[str]: ...

    @property
    def folder(self) -> Path:
        """The recipe's folder, for a parameter that names a file. Put the file's content in `Plan.params`."""

    @property
    def caveats(self) -> list[str]:
        """Where a helper such as `tokenise_text` adds what bears on the verdict. The spec has these and the plan's."""

    def rows(self, slice_name: str) -> Iterator[Row]: ...

    def tokenise(self, slice_name: str, encoder: Encoder, model: str | None = None) -> Tokens:
        """Store the slice's token table. `model` picks that model's own rows of a slice of sampled answers."""

    def table(self, tokens: Tokens) -> pa.Table: ...

    def task(self, slice_name: str) -> Task | None: ...

    def source_params(self, slice_name: str) -> Mapping[str, Any] | None:
        """The parameters behind the result that a slice was made from, if its lineage names just one."""


def cell(models: Sequence[str], slice_name: str, tokens: Tokens, tokens_per_row: float | None = None) -> Cell:
    """A cell whose chunks each hold about `CHUNK_TOKENS` of work; by default a row costs its own length."""
    cost = tokens_per_row or tokens.tokens / tokens.rows
    return Cell(tuple(models), slice_name, tokens, chunk_rows=max(1, int(CHUNK_TOKENS / max(cost, 1))))


@dataclass(frozen=True)
class Plan:
    cells: Sequence[Cell]
    params: BaseParams  # with every default that depends on the inputs made explicit
    gateable: Sequence[str] | Mapping[str, Sequence[str]] = ()  # the metrics with intervals, on all slices or by slice
    notes: Sequence[str] = ()  # for the approver
    output_bytes: int = 0
    memory_bytes: int = 0
    caveats: Sequence[str] = ()  # notes that bear on the verdict, and so also go wherever the result does


@dataclass(frozen=True)
class Chunk:
    """What `compute` is given."""

    table: pa.Table
    device: str  # "cpu", or "cuda" for all the GPUs that this process can see
    advance: Callable[[int], None]  # report tokens done; an evaluator that is silent for `limits.stall` is ended
    fetch_models: Callable[[], Sequence[ModelFiles]]

    @cached_property
    def rows(self) -> list[TokenRow]:
        return from_table(self.table)

    @cached_property
    def models(self) -> Sequence[ModelFiles]:
        """Waits until the files are hashed, so import what is slow first and the two overlap."""
        return self.fetch_models()


@dataclass(frozen=True)
class FinishedCell:
    cell: Cell
    outputs: Callable[[], Iterator[pa.Table]]  # streams what `compute` returned, in the slice's order


@dataclass(frozen=True)
class Finished:
    """What `summarise` is given. A dropped cell, even the baseline's, is not among `cells`."""

    spec: Spec
    cells: Sequence[FinishedCell]
    folder: Path  # files written here become part of the result: rows.parquet, and any arrays
    rows: Callable[[str], Iterable[Row]] = lambda slice_name: ()  # streams a slice's rows
    files: Callable[[Digest], Path] = dict[Digest, Path]().__getitem__  # a stored artifact, as a read-only folder


@dataclass(frozen=True)
class Summary:
    metrics: Sequence[Mapping[str, Any]]  # for each of `Finished.cells`, in order
    comparisons: Sequence[Comparison] = ()
    views: Sequence[AnyView] = ()
    notes: Sequence[str] = ()
    contains_inputs: bool = False  # the files hold input text or token ids
    caveats: Sequence[str] = ()  # notes that cast doubt on the verdict
    rankings: Sequence[Ranking] = ()
    breakdowns: Sequence[Breakdown] = ()
    interval_method: str = ""  # a name that changes whenever the same rows would get other intervals


class Evaluator(Protocol):
    Params: type[BaseParams]

    def plan(self, inputs: Inputs, params: Any) -> Plan:
        """At `prepare`: refuse whatever can be known to fail, and list the cells."""

    def compute(self, chunk: Chunk, params: Any) -> pa.Table:
        """Under the guardian: the work of one chunk, which must not depend on the models' names."""

    def summarise(self, finished: Finished, params: Any) -> Summary:
        """Under the guardian, once: stream the chunks into metrics, comparisons, files and views."""


class FileRow(NamedTuple):
    """One row of a user's file, as its reader gives it."""

    place: str  # for an error: the file and the line
    values: dict[str, Any]
    typed: bool  # false when every value is a string, whatever it stands for


class ResultSource(Protocol):
    """What `result_rows` may look at: a result that a recipe names as a slice's source."""

    @property
    def recipe(self) -> Any:
        """The slice's keys, as a `slices.recipe.RowsRecipe`. Those that choose rows are applied afterwards."""

    @property
    def folder(self) -> Path:
        """The recipe's folder."""

    @property
    def result(self) -> Result: ...

    @property
    def spec(self) -> Spec: ...

    def open(self, path: str) -> BinaryIO:
        """One of the result's files."""

    def rows(self, slice_name: str) -> Iterator[Row]:
        """The rows of a slice that the result was computed on."""

    def read(self, source: str, columns: Sequence[str]) -> Iterator[FileRow]:
        """A further source that the recipe names, in any format. A table's header is known by the first column."""


@runtime_checkable
class GivesRows(Protocol):
    """The optional fifth part of an evaluator."""

    def result_rows(self, source: ResultSource) -> Iterator[Row]:
        """At `prepare` or `slice`: turn one of this evaluator's results into a slice's rows, with distinct ids."""


class DatasetPart(NamedTuple):
    """What one task reads of a dataset repo, as `datasets.load_dataset` is told it."""

    configuration: str | None
    data_files: Any = None
    revision: str | None = None


class TaskSource(Protocol):
    """What `record_task` may use."""

    @property
    def recipe(self) -> Any:
        """The slice's keys, as a `slices.recipe.SliceRecipe`."""

    @property
    def scratch(self) -> Path:
        """An empty folder, which lasts until the rows have been read."""

    def datasets(self, wanted: Mapping[str, Sequence[DatasetPart]]) -> dict[str, Digest]:
        """Store these parts of each repo, from the slice's `source` or else from the Hub."""

    def files(self, artifact: Digest) -> Path: ...


@runtime_checkable
class RunsTasks(Protocol):
    """The optional part of an evaluator that takes slices with `task`."""

    def record_task(self, source: TaskSource) -> tuple[Task, Iterator[Row]]:
        """At `prepare`: a row for each document, with its task under `by`."""
