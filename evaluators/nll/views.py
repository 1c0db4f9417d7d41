"""The figures that a report draws of matched NLL. However large the grid, there are few, and each is small."""

from collections.abc import Sequence

import numpy as np

from evaluators.nll.comparison import Pair
from evaluators.nll.scored import Scored
from evaluators.nll.scoring import POSITION_EDGES
from evaluators.paired import candidates_of
from evaluators.views import MOST_MODELS, furthest_rows
from manifests.result import AnyView, Comparison, HeatMap, Histogram, Lines
from manifests.spec import Spec

BINS = 30
FLEET = 3  # candidates, from which there is a heat map


class SliceViews:
    def __init__(self, name: str) -> None:
        self._name = name
        self._by_position: dict[str, list[float | None]] = {}
        self._by_row: list[AnyView] = []

    def add(self, scored: Scored, pair: Pair | None) -> None:
        if len(self._by_position) == MOST_MODELS:
            return
        model = scored.cell.models[0]
        self._by_position[model] = scored.loss_by_position()
        if pair and (paired := pair.differences(pair.headline)):
            totals, weights = paired
            changes, rows = totals[weights > 0] / weights[weights > 0], pair.rows[weights > 0]
            if not changes.any():
                return
            where, label = f"{model} on {self._name}", f"change from the baseline, {pair.headline.unit}"
            reach = np.abs(changes).max()
            counts, edges = np.histogram(changes, BINS, (-reach, reach))
            self._by_row += [
                Histogram(f"Difference by row: {where}", label, edges.tolist(), {model: counts.tolist()}),
                furthest_rows(f"Rows that moved most: {where}", self._name, label, rows, changes),
            ]

    def views(self) -> list[AnyView]:
        buckets = zip(*self._by_position.values(), strict=True)
        used = [number for number, losses in enumerate(buckets) if any(loss is not None for loss in losses)]
        series = {model: [losses[number] for number in used] for model, losses in self._by_position.items()}
        starts = [float(POSITION_EDGES[number]) for number in used]
        by_position = Lines(f"Loss by position: {self._name}", "position in the row", "nats per token", starts, series)
        return [*self._by_row, by_position] if used else []


def heat_maps(spec: Spec, comparisons: Sequence[Comparison]) -> list[AnyView]:
    """Candidates by slices, in each unit that some comparison is made in."""
    candidates = candidates_of(spec)
    slices = [each.name for each in spec.slices]
    maps: list[AnyView] = []
    for metric in sorted({each.metric for each in comparisons}) if len(candidates) >= FLEET else []:
        found = {(each.candidate, each.slice): each.estimates[metric].value for each in comparisons}
        values = [[found.get((candidate, name)) for name in slices] for candidate in candidates]
        maps.append(HeatMap(f"Every candidate against {spec.baseline}", metric, candidates, slices, values))
    return maps
