"""Reproduces states from `activations.zarr`. Each layer is compared by itself, since their sizes differ widely."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from evaluators.activations.pools import Array, ChunkFacts, Params, pack, vectors_per_row
from evaluators.activations.state_summary import ARRAYS, unpack
from evaluators.facts import LABELS
from evaluators.reproducible import Reproduction, same_bytes, stored_rows
from manifests.spec import Cell

_ROUNDING = 1e-3  # a group's mean may be saved in float16


class StoredStates(Reproduction):
    file = ARRAYS

    def __init__(self, params: Params) -> None:
        super().__init__(exact=["token_ids"])
        self._pools = params.pools
        self.unequal_parts = {".zarr/": _unequal_arrays}

    def stored(self, folder: Path, cell: Cell, like: pa.Table) -> Iterator[pa.Table]:
        def read(name: str, start: int, end: int) -> Array:
            return np.asarray(_open(folder / ARRAYS / str(cell.model) / cell.slice / name)[start:end])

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


def _open(folder: Path) -> "zarr.Array[Any]":
    array = zarr.open_array(folder, mode="r", zarr_format=3)
    if array.filters or array.compressors:  # which a stranger could pick from all that are installed
        raise ValueError(f"{folder.name} is not stored plainly")
    return array


def _unequal_arrays(claimed: Path, found: Path) -> list[str]:
    """Among the labels, the shifts and the groups' means. An array lies under its model and its slice."""
    names = sorted(each.parent.relative_to(found) for each in found.glob("*/*/*/zarr.json"))
    return [f"`{name}`" for name in names if not _same_array(claimed / name, found / name)]


def _same_array(claimed: Path, found: Path) -> bool:
    if same_bytes(found, claimed):
        return True
    theirs, ours = _open(claimed), _open(found)
    if theirs.shape != ours.shape:
        return False
    same = partial(np.allclose, rtol=_ROUNDING, atol=1e-6, equal_nan=True) if ours.dtype.kind == "f" else np.array_equal
    step = (ours.shards or ours.chunks)[0]
    return all(same(theirs[at : at + step], ours[at : at + step]) for at in range(0, ours.shape[0], step))
