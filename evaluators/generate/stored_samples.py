"""Reproduces samples. Each token must be the one that its seed draws, and the rest of a record must follow."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from artifactstore.plugin import Chunk, Evaluator
from artifactstore.slices.text_tokens import vocabulary_size
from artifactstore.token_table import TokenRow, to_table
from evaluators.generate.drawing import Params, as_table, draw_chunk, records_in
from evaluators.noise import Agreement, Precision, misses_within_noise
from evaluators.reproducible import UNREADABLE_FILE, Reproduction
from manifests.samples import SAMPLES_FILE, SKIPPED_FILE, Sample, Skip
from manifests.spec import Cell

_CLAIMED = "_claimed"  # a column of the drawn rows: the ids of each of their samples
_RECORDS_AT_ONCE = 4096
_BY_TOKEN = pa.list_(pa.float64())
_LOGPROBS = ("model_logprobs", "logprobs")
_OF_TOKENS = ("_misses", "_leads")


class _Place(msgspec.Struct):
    model: str
    slice: str
    row: int


class StoredSamples(Reproduction):
    file = SAMPLES_FILE

    def __init__(self, params: Params) -> None:
        super().__init__()
        # Under `top_p`, a token that rounding moves across the edge of the nucleus changes `logprobs` by a leap.
        self._logprobs = _LOGPROBS if params.top_p == 1 or not params.temperature else _LOGPROBS[:1]

    def to_check(self, folder: Path, cell: Cell, rows: list[TokenRow]) -> list[TokenRow]:
        claimed: dict[int, list[tuple[int, ...]]] = {row.row: [] for row in rows}
        try:
            for sample in _read(folder / SAMPLES_FILE, Sample, cell):
                claimed.get(sample.row, []).append(sample.completion_ids)
        except UNREADABLE_FILE:
            pass  # the comparison will say so
        return [replace(row, columns=row.columns | {_CLAIMED: claimed[row.row]}) for row in rows]

    def compute(self, evaluator: Evaluator, chunk: Chunk, params: Params) -> pa.Table:
        from evaluators.generate.teacher_forcing import ForcedSampler

        size = vocabulary_size(chunk.models[0]) or 2**31
        claimed = {
            row.row: [list(takewhile(lambda token: 0 <= token < size, ids)) for ids in row.columns[_CLAIMED]]
            for row in chunk.rows
        }
        asked = [replace(row, columns={k: v for k, v in row.columns.items() if k != _CLAIMED}) for row in chunk.rows]
        found: dict[str, list[list[float]]] = defaultdict(list)

        def forced(*settings: Any) -> ForcedSampler:
            return ForcedSampler(*settings, claimed=claimed, misses=found["_misses"], leads=found["_leads"])  # type: ignore[misc]

        table = draw_chunk(replace(chunk, table=to_table(asked)), params, forced)
        for name in _OF_TOKENS:
            values = iter(found[name])
            column = [[] if skipped else next(values) for skipped in table["skipped"].to_pylist()]
            table = table.append_column(name, pa.array(column, _BY_TOKEN))
        return table

    def stored(self, folder: Path, cell: Cell, like: pa.Table) -> Iterator[pa.Table]:
        files = _read(folder / SAMPLES_FILE, Sample, cell), _read(folder / SKIPPED_FILE, Skip, cell)
        records = heapq.merge(*files, key=lambda record: record.row)
        unnamed = (msgspec.structs.replace(record, model="", slice="") for record in records)
        while some := list(islice(unnamed, _RECORDS_AT_ONCE)):
            yield as_table(some).replace_schema_metadata(like.schema.metadata)

    def lines(self, table: pa.Table) -> pa.Table:
        """A line for each sample or skip, and a column for each field. The summary marks the samples again."""
        records = list(records_in(table))
        fields = (name for name in (*Sample.__struct_fields__, "reason") if name not in ("row", "marked", *_LOGPROBS))
        columns = {"row": pa.array([record.row for record in records], pa.int64())}
        for name in fields:
            values = [msgspec.json.encode(getattr(record, name, None), order="sorted") for record in records]
            columns[name] = pa.array(values, pa.large_binary())
        columns |= {name: pa.array([getattr(each, name, ()) for each in records], _BY_TOKEN) for name in self._logprobs}
        return pa.table(columns | {name: table[name] for name in _OF_TOKENS if name in table.column_names})

    def compare(
        self, claimed: pa.Table, fresh: pa.Table, moved: Sequence[pa.Table], precision: Precision
    ) -> Iterator[Agreement]:
        found = misses_within_noise(fresh["_misses"], fresh["_leads"], [each["_leads"] for each in moved], precision)
        yield replace(found, complaint="the tokens are not those that their seeds draw")
        yield from super().compare(claimed, fresh, moved, precision)


def _read(file: Path, kind: type[Sample] | type[Skip], cell: Cell) -> Iterator[Any]:
    with file.open("rb") as lines:
        for line in lines:
            place = msgspec.json.decode(line, type=_Place)
            if (place.model, place.slice) == (cell.model, cell.slice):
                yield msgspec.json.decode(line, type=kind)
