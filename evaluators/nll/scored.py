"""One finished cell, read into a line for each row of the slice. It holds a few numbers a row, and no tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import FinishedCell
from evaluators.cell_rows import floats, join_turns
from evaluators.facts import path_metric
from evaluators.nll.measures import Measure
from evaluators.nll.scoring import POSITION_EDGES, ChunkFacts
from evaluators.statistics import Floats

_LARGEST_EXPONENT = 709


class Scored:
    def __init__(self, finished: FinishedCell) -> None:
        self.cell = finished.cell
        tables = list(finished.outputs())
        self._facts = [ChunkFacts.of(table) for table in tables]
        table = join_turns(pa.concat_tables(tables))
        table = table.append_column("nll", pc.divide(table["loss"], table["targets"]))
        self.table = table.append_column("exact", pc.equal(table["correct"], table["targets"]))

    def column(self, name: str) -> Floats:
        return np.ones(len(self.table)) if name == "rows" else floats(self.table, name)

    def metrics(self, measures: Sequence[Measure]) -> dict[str, Any]:
        metrics: dict[str, Any] = {"rows": len(self.table), "targets": int(self.column("targets").sum())}
        for each in measures:
            weight = self.column(each.per).sum()
            value = float(self.column(each.total).sum() / weight) * each.factor if weight > 0 else None
            metrics[each.name] = value
            if each.name == "nll":
                metrics["perplexity"] = math.exp(value) if value is not None and value < _LARGEST_EXPONENT else None
        return metrics | path_metric(facts.path for facts in self._facts)

    def loss_by_position(self) -> list[float | None]:
        """The mean in each bucket of `POSITION_EDGES`."""
        losses, targets = np.zeros((2, len(POSITION_EDGES)))
        for facts in self._facts:
            reached = len(facts.loss_by_position)
            losses[:reached] += facts.loss_by_position
            targets[:reached] += facts.targets_by_position
        return [float(loss / number) if number else None for loss, number in zip(losses, targets, strict=True)]
