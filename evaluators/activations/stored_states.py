"""Reproduces states from `activations.zarr`. Each layer is compared by itself, since their sizes differ widely."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import zarr

from evaluators.activations.pools import Array, ChunkFacts, Params, pack, vectors_per_row
from evaluators.activations.state_summary import ARRAYS, unpack
from evaluators.facts import LABELS
from evaluators.reproducible import Reproduction, stored_rows
from manifests.spec import Cell


class StoredStates(Reproduction):
    file = ARRAYS

    def __init__(self, params: Params) -> None:
        super().__init__(exact=["token_ids"])
        self._pools = params.pools

    def stored(self, folder: Path, cell: Cell, like: pa.Table) -> Iterator[pa.Table]:
        def read(name: str, start: int, end: int) -> Array:
            array = zarr.open_array(folder / ARRAYS / str(cell.model) / cell.slice / name, mode="r", zarr_format=3)
            if array.filters or array.compressors:  # which a stranger could pick from all that are installed
                raise ValueError(f"{name} is not stored plainly")
            return np.asarray(array[start:end])

        labels, facts = stored_rows(folder, cell).select(LABELS), ChunkFacts.of(like)
        for start in range(0, len(labels), cell.chunk_rows):
            rows = labels.slice(start, cell.chunk_rows)
            lines = dict.fromkeys(self._pools, (start, start + len(rows)))
            if "tokens" in self._pools:
                offsets = read("offsets", start, start + len(rows) + 1)
                lines["tokens"] = offsets[0], offsets[-1]
                ids = pa.LargeListArray.from_arrays(offsets - offsets[0], read("token_ids", *lines["tokens"]))
                rows = rows.append_column("tokens", ids)
            yield pack(rows, {pool: read(pool, *lines[pool]) for pool in self._pools}, facts)

    def lines(self, table: pa.Table) -> pa.Table:
        lines, facts = table.drop_columns(self._pools), ChunkFacts.of(table)
        for pool in self._pools:
            states, offsets = unpack(table, pool), np.cumsum([0, *vectors_per_row(table, pool)]) * facts.width
            for number, layer in enumerate(facts.layers):
                vectors = pa.LargeListArray.from_arrays(offsets, states[:, number].ravel())
                lines = lines.append_column(f"{pool}, layer {layer}", vectors)
        return lines
