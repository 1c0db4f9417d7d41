"""Setting a model's rows beside the baseline's. Rows pair up by id, since two models may have read different rows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell
from manifests.spec import Cell, Spec


def by_slice(finished: Finished) -> dict[str, list[FinishedCell]]:
    """Each slice's cells, with the baseline's first unless it was dropped."""
    cells = defaultdict(list)
    for each in sorted(finished.cells, key=lambda each: each.cell.model != finished.spec.baseline):
        cells[each.cell.slice].append(each)
    return {piece.name: cells[piece.name] for piece in finished.spec.slices if piece.name in cells}


def in_order(finished: Finished, metrics: Mapping[tuple[str, str], Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Metrics by model and slice, as a `Summary` lists them."""
    return [metrics[each.cell.models[0], each.cell.slice] for each in finished.cells]


def dropped_baselines(finished: Finished) -> list[str]:
    """A note for each slice that has cells, and nothing to compare them with."""
    alone = [name for name, cells in by_slice(finished).items() if cells[0].cell.model != finished.spec.baseline]
    return [f"The baseline was dropped on {name}, so nothing is compared there." for name in alone]


def candidates_of(spec: Spec) -> list[str]:
    return [model.name for model in spec.models if model.name != spec.baseline]


def same_tokens(one: Cell, other: Cell) -> bool:
    """Figures per token can be compared only when the ids are identical and mean the same."""
    return (one.tokens.artifact, one.tokens.vocabulary) == (other.tokens.artifact, other.tokens.vocabulary)


def partners(ids: pa.ChunkedArray, baseline_ids: pa.ChunkedArray) -> npt.NDArray[np.int32]:
    """Where the baseline has each of the rows, or -1."""
    return np.asarray(pc.index_in(ids, baseline_ids).fill_null(-1))
