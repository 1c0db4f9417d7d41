"""A chunk's states as an Arrow table: the rows' labels, and for each pool a flat list of numbers a row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from evaluators.activations.params import Pool
from evaluators.facts import Facts
from evaluators.rows_file import LABELS

Array = npt.NDArray[Any]


class ChunkFacts(Facts, frozen=True):
    layers: list[str]
    width: int


def pack(rows: pa.Table, states: Mapping[Pool, Array], facts: ChunkFacts) -> pa.Table:
    """`rows` is the token table. Each of `states` is [rows, layers, width], or [tokens, layers, width]."""
    table = rows.select(LABELS)
    if "tokens" in states:
        table = table.append_column("token_ids", rows["tokens"])
    for pool, vectors in states.items():
        offsets = np.cumsum([0, *vectors_per_row(table, pool)])
        table = table.append_column(pool, pa.LargeListArray.from_arrays(offsets * vectors[0].size, vectors.ravel()))
    return facts.attached_to(table)


def vectors_per_row(table: pa.Table, pool: Pool) -> Array:
    if pool != "tokens":
        return np.ones(len(table), np.int64)
    return np.asarray(table["token_ids"].combine_chunks().value_lengths())


def flat(table: pa.Table, column: str) -> Array:
    """A column's lists, end to end and not copied."""
    (lists,) = table.select([column]).combine_chunks()[column].chunks
    return np.asarray(lists.flatten())


def unpack(table: pa.Table, pool: Pool) -> Array:
    facts = ChunkFacts.of(table)
    return flat(table, pool).reshape(-1, len(facts.layers), facts.width)
