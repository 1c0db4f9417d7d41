"""One finished cell, read into a line for each row of the slice. It holds a few numbers a row, and no tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import FinishedCell
from evaluators.nll.measures import Measure
from evaluators.nll.scoring import POSITION_EDGES, ChunkFacts

Floats = npt.NDArray[np.float64]
_LARGEST_EXPONENT = 709


class Scored:
    def __init__(self, finished: FinishedCell) -> None:
        self.cell = finished.cell
        self._paths: set[str] = set()
        self._by_position = np.zeros((2, len(POSITION_EDGES)))
        tables = []
        for table in finished.outputs():
            facts = ChunkFacts.of(table)
            self._paths.add(facts.path)
            sums = np.array([facts.loss_by_position, facts.targets_by_position])
            self._by_position[:, : sums.shape[1]] += sums
            tables.append(table)
        table = _join_turns(pa.concat_tables(tables))
        table = table.append_column("nll", pc.divide(table["loss"], table["targets"]))
        self.table = table.append_column("exact", pc.equal(table["correct"], table["targets"]))

    def column(self, name: str) -> Floats:
        """NaN where a row has no value."""
        return np.ones(len(self.table)) if name == "rows" else np.asarray(self.table[name].to_numpy(), np.float64)

    def metrics(self, measures: Sequence[Measure]) -> dict[str, Any]:
        metrics: dict[str, Any] = {"rows": len(self.table), "targets": int(self.column("targets").sum())}
        for each in measures:
            weight = self.column(each.per).sum()
            value = float(self.column(each.total).sum() / weight) * each.factor if weight > 0 else None
            metrics[each.name] = value
            if each.name == "nll":
                metrics["perplexity"] = math.exp(value) if value is not None and value < _LARGEST_EXPONENT else None
        return metrics | {"path": "; ".join(sorted(self._paths))}

    def loss_by_position(self) -> list[float | None]:
        """The mean in each bucket of `POSITION_EDGES`."""
        return [float(loss / targets) if targets else None for loss, targets in self._by_position.T]


def _join_turns(table: pa.Table) -> pa.Table:
    """Add up the lines of a row whose turns were rendered apart. They stand side by side, perhaps in two chunks."""
    firsts = np.flatnonzero(np.diff(table["row"].to_numpy(), prepend=-1))
    if len(firsts) == len(table):
        return table
    joined = table.take(firsts)
    for number, field in enumerate(table.schema):
        if field.name != "row" and (pa.types.is_integer(field.type) or pa.types.is_floating(field.type)):
            sums = np.add.reduceat(table[field.name].to_numpy(), firsts)
            joined = joined.set_column(number, field, pa.array(sums, from_pandas=True).cast(field.type))
    return joined
