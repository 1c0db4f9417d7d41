"""The token table, the one form of model input: an Arrow file with a line for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

TABLE_FILE = "tokens.arrow"

SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("id", pa.string()),
        ("group", pa.string()),
        ("tokens", pa.large_list(pa.int32())),
        ("spans", pa.list_(pa.list_(pa.int32(), 2))),
        ("bytes", pa.int64()),
        ("columns", pa.large_string()),
    ]
)

Span = tuple[int, int]


@dataclass(slots=True)  # frozen, it would take three times as long to make
class TokenRow:
    """One sequence. An encoder may give several for one row of the slice, side by side."""

    row: int  # its number in the slice, from 0
    id: str
    group: str | None
    tokens: npt.NDArray[np.int32]
    spans: tuple[Span, ...]  # half-open ranges of `tokens` that are targets; position 0 never is
    bytes: int | None  # UTF-8 length of the source text behind the targets, where there is one
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def targets(self) -> int:
        return sum(end - start for start, end in self.spans)


def to_table(rows: Sequence[TokenRow]) -> pa.Table:
    offsets = np.cumsum([0, *(len(row.tokens) for row in rows)])
    ids = np.concatenate([np.empty(0, np.int32), *(row.tokens for row in rows)], dtype=np.int32)
    spans = np.fromiter(chain.from_iterable(chain.from_iterable([row.spans for row in rows])), np.int32)
    span_offsets = np.cumsum([0, *(len(row.spans) for row in rows)], dtype=np.int32)
    return pa.table(
        {
            "row": [row.row for row in rows],
            "id": [row.id for row in rows],
            "group": [row.group for row in rows],
            "tokens": pa.LargeListArray.from_arrays(offsets, ids),
            "spans": pa.ListArray.from_arrays(span_offsets, pa.FixedSizeListArray.from_arrays(spans, 2)),
            "bytes": [row.bytes for row in rows],
            "columns": [msgspec.json.encode(row.columns, order="sorted") if row.columns else "{}" for row in rows],
        },
        schema=SCHEMA,
    )


def from_table(table: pa.Table) -> list[TokenRow]:
    tokens = table["tokens"].combine_chunks()
    offsets, ids = tokens.offsets.to_numpy(), tokens.values.to_numpy()
    return [
        TokenRow(
            row=line["row"],
            id=line["id"],
            group=line["group"],
            tokens=ids[offsets[index] : offsets[index + 1]],
            spans=tuple((start, end) for start, end in line["spans"]),
            bytes=line["bytes"],
            columns=msgspec.json.decode(line["columns"]),
        )
        for index, line in enumerate(table.drop_columns("tokens").to_pylist())
    ]


def map_table(file: Path) -> pa.Table:
    """Open a stored table without reading it into memory."""
    return pa.ipc.open_file(pa.memory_map(str(file))).read_all()
