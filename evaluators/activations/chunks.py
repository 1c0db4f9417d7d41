"""A chunk's states as an Arrow table: the rows' labels, and for each pool a flat list of numbers a row."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from evaluators.activations.params import Pool
from evaluators.paired import LABELS

Array = npt.NDArray[Any]
_FACTS_KEY = b"activations"


class Facts(msgspec.Struct, frozen=True):
    """What holds for a chunk as a whole. It travels in the table's metadata."""

    layers: list[str]
    width: int
    path: str

    @classmethod
    def of(cls, table: pa.Table) -> "Facts":
        return msgspec.json.decode(table.schema.metadata[_FACTS_KEY], type=cls)


def pack(rows: pa.Table, states: Mapping[Pool, Array], facts: Facts) -> pa.Table:
    """`rows` is the token table. Each of `states` is [rows, layers, width], or [tokens, layers, width]."""
    table = rows.select(LABELS)
    if "tokens" in states:
        table = table.append_column("token_ids", rows["tokens"])
    for pool, vectors in states.items():
        offsets = np.cumsum([0, *vectors_per_row(table, pool)])
        table = table.append_column(pool, pa.LargeListArray.from_arrays(offsets * vectors[0].size, vectors.ravel()))
    return table.replace_schema_metadata({_FACTS_KEY: msgspec.json.encode(facts)})


def vectors_per_row(table: pa.Table, pool: Pool) -> Array:
    if pool != "tokens":
        return np.ones(len(table), np.int64)
    return np.asarray(table["token_ids"].combine_chunks().value_lengths())


def flat(table: pa.Table, column: str) -> Array:
    """A column's lists, end to end and not copied."""
    (lists,) = table.select([column]).combine_chunks()[column].chunks
    return np.asarray(lists.flatten())


def unpack(table: pa.Table, pool: Pool) -> Array:
    facts = Facts.of(table)
    return flat(table, pool).reshape(-1, len(facts.layers), facts.width)
