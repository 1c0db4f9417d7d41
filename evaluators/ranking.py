"""The best of a slice's candidates, and those that cannot be told from it.

Each candidate is compared with the best, row by row. The best was picked by the same rows, so the intervals are widened
to hold for all pairs of candidates at once, and so for whichever pairs the pick makes of interest. The truly best is
then among those that are kept, and no equal of the leader is set aside, 95% of the time or more.

Candidates' rows wait in a temporary file, so that memory does not grow with their number.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pyarrow as pa

from evaluators.statistics import TAIL, Clusters, Floats, Measure
from evaluators.units import partners
from manifests.result import Comparison, Place, Ranking


@dataclass(frozen=True)
class _Differences:
    """Of the candidates that have one measure, on the rows of the first of them."""

    ids: pa.ChunkedArray
    weights: Floats
    clusters: Clusters
    offsets: dict[str, int] = field(default_factory=dict)  # in the file


class Ranker:
    """One slice's candidates."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._by_measure: dict[Measure, _Differences] = {}

    def add(
        self, model: str, ids: pa.ChunkedArray, clusters: Clusters, found: Mapping[Measure, tuple[Floats, Floats]]
    ) -> None:
        """`found` has each row's difference from the baseline, and its weight."""
        for measure, (differences, weights) in found.items():
            own = self._by_measure.setdefault(measure, _Differences(ids, weights, clusters))
            places = partners(own.ids, ids)
            alike = (places >= 0) & (weights[places] == own.weights)
            own.offsets[model] = self._file.tell()
            self._file.write(np.where(alike, differences[places], np.nan).tobytes())

    def ranking(self, comparisons: Sequence[Comparison], planned: int) -> Ranking | None:
        """None unless two or more have a headline that is better one way."""
        measure, values = self._widest(comparisons)
        if not measure or len(values) < 2:
            return None
        best, *others = sorted(values, key=values.__getitem__, reverse=measure.better == "higher")
        tail, leader = TAIL / math.comb(max(planned, len(values)), 2), self._read(measure, best)
        places = [Place(best, values[best], 0.0, None, clearly_worse=False)]
        places += [self._behind(leader, model, values[model], measure, tail) for model in others]
        unranked = tuple(each.candidate for each in comparisons if each.candidate not in values)
        return Ranking(comparisons[0].slice, measure.key, measure.better or "lower", tuple(places), unranked)

    def _widest(self, comparisons: Sequence[Comparison]) -> tuple[Measure | None, dict[str, float]]:
        """Of the headlines, the one that most candidates have: bits per byte, where tokenizers differ."""
        headlines = {each.metric for each in comparisons}
        found = {
            measure: {
                each.candidate: value
                for each in comparisons
                if each.candidate in own.offsets and (value := each.estimates[measure.key].value) is not None
                if math.isfinite(value)
            }
            for measure, own in self._by_measure.items()
            if measure.key in headlines
        }
        return max(found.items(), key=lambda pair: len(pair[1]), default=(None, {}))

    def _behind(self, leader: Floats, model: str, value: float, measure: Measure, tail: float) -> Place:
        own, gaps = self._by_measure[measure], self._read(measure, model) - leader
        shared = ~np.isnan(gaps)
        gap = measure.estimate_difference(gaps[shared], own.weights[shared], own.clusters[:, shared], tail)
        is_worse = bool(gap.ci95 and (gap.ci95[0] > 0 if measure.better == "lower" else gap.ci95[1] < 0))
        return Place(model, value, gap.value, gap.ci95, is_worse)

    def _read(self, measure: Measure, model: str) -> Floats:
        own = self._by_measure[measure]
        self._file.seek(own.offsets[model])
        return np.frombuffer(self._file.read(own.weights.nbytes), np.float64)
