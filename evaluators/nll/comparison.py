"""A candidate against the baseline, row by row, and what the difference amounts to in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evaluators.nll.measures import BITS_PER_BYTE, NLL, Measure
from evaluators.nll.scored import Scored
from evaluators.paired import partners, same_tokens
from evaluators.statistics import Floats, all_with_holm, clustered_mean, clusters_of
from evaluators.verdicts import judged
from manifests.result import Comparison, Estimate


class Pair:
    """The rows that two cells on one slice both have."""

    def __init__(self, baseline: Scored, candidate: Scored) -> None:
        self._baseline, self._candidate = baseline, candidate
        places = partners(candidate.table["id"], baseline.table["id"])
        self._in_candidate, self._in_baseline = np.flatnonzero(places >= 0), places[places >= 0]
        self.rows = candidate.table["row"].to_numpy()[self._in_candidate]
        self.headline = NLL if same_tokens(baseline.cell, candidate.cell) else BITS_PER_BYTE

    def differences(self, measure: Measure) -> tuple[Floats, Floats] | None:
        """Each row's candidate minus baseline, and its weight, if the two weigh every row alike."""
        weights, others = self._columns(measure.per)
        if (self.headline is not NLL and measure.per != "bytes") or not np.array_equal(weights, others):
            return None
        before, after = self._columns(measure.total)
        return (after - before) * measure.factor, weights

    def _columns(self, name: str) -> tuple[Floats, Floats]:
        return self._baseline.column(name)[self._in_baseline], self._candidate.column(name)[self._in_candidate]

    def compare(self, measures: Sequence[Measure]) -> "Difference":
        clusters = clusters_of(self._baseline.table["group"])[self._in_baseline]
        estimates = {}
        for each in measures:
            paired = self.differences(each)
            estimates[each.delta] = clustered_mean(*paired, clusters) if paired else Estimate(None)
        identical = np.array_equal(*self._columns("loss"))
        return Difference(self.headline, estimates, identical)


@dataclass(frozen=True)
class Difference:
    """What is kept of a pair until all the slice's candidates are known."""

    headline: Measure
    estimates: dict[str, Estimate]
    identical: bool


def conclude(slice_name: str, baseline: str, differences: Mapping[str, Difference], planned: int) -> list[Comparison]:
    """One slice's comparisons, adjusted for the number of candidates that were planned on it."""
    adjusted = all_with_holm({candidate: each.estimates for candidate, each in differences.items()}, planned)
    comparisons = []
    for candidate, difference in differences.items():
        estimates, headline = adjusted[candidate], difference.headline.delta
        verdict = _verdict(baseline, candidate, difference, estimates[headline])
        comparisons.append(Comparison(baseline, candidate, slice_name, headline, estimates, verdict))
    return comparisons


def _verdict(baseline: str, candidate: str, difference: Difference, estimate: Estimate) -> str:
    if estimate.value is None:
        return f"{candidate} and {baseline} share neither their tokens nor their text, so they are not compared."
    if difference.identical:
        return f"{candidate} and {baseline} score the same on every row, so there is no p-value."
    amount = f"{abs(estimate.value):.4g} {difference.headline.unit}"
    side, merit = ("lower", "better") if estimate.value < 0 else ("higher", "worse")
    observed = f"{candidate}'s loss is {amount} {side} than {baseline}'s"
    finding = judged(observed, estimate, if_clear=f"{candidate} is {merit} than {baseline} by {amount}")
    return finding if difference.headline is NLL else f"{finding} Their tokens differ, so bytes are compared."
