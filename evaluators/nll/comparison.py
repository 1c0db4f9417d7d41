"""A candidate against the baseline, row by row, and what the difference amounts to in words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evaluators.nll.measures import BITS_PER_BYTE, NLL, Measure, same_tokens
from evaluators.nll.scored import Floats, Scored
from evaluators.statistics import clustered_mean, clusters_of, with_holm
from manifests.result import Comparison, Estimate
from manifests.spec import Cell

SIGNIFICANCE = 0.05


class Pair:
    """The rows that two cells on one slice both have."""

    def __init__(self, baseline: Scored, candidate: Scored) -> None:
        self._baseline, self._candidate = baseline, candidate
        self.rows, self._in_baseline, self._in_candidate = np.intersect1d(
            baseline.table["row"].to_numpy(), candidate.table["row"].to_numpy(), assume_unique=True, return_indices=True
        )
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
        return Difference(self._baseline.cell, self._candidate.cell, self.headline, estimates, identical)


@dataclass(frozen=True)
class Difference:
    """What is kept of a pair until all the slice's candidates are known."""

    baseline: Cell
    candidate: Cell
    headline: Measure
    estimates: dict[str, Estimate]
    identical: bool


def conclude(differences: Sequence[Difference], planned: int) -> list[Comparison]:
    """One slice's comparisons, adjusted for the number of candidates that were planned on it."""
    names = differences[0].estimates if differences else {}
    adjusted = {name: with_holm([each.estimates[name] for each in differences], planned) for name in names}
    comparisons = []
    for number, each in enumerate(differences):
        estimates = {name: adjusted[name][number] for name in names}
        verdict = _verdict(each, estimates[each.headline.delta])
        baseline, candidate = each.baseline.models[0], each.candidate.models[0]
        comparisons.append(
            Comparison(baseline, candidate, each.candidate.slice, each.headline.delta, estimates, verdict)
        )
    return comparisons


def _verdict(difference: Difference, estimate: Estimate) -> str:
    baseline, candidate = difference.baseline.model, difference.candidate.model
    if estimate.value is None:
        return f"{candidate} and {baseline} share neither their tokens nor their text, so they are not compared."
    if difference.identical:
        return f"{candidate} and {baseline} score the same on every row, so there is no p-value."
    amount = f"{abs(estimate.value):.4g} {difference.headline.unit}"
    lower = estimate.value < 0
    observed = f"{candidate}'s loss is {amount} {'lower' if lower else 'higher'} than {baseline}'s"
    p_value = estimate.p_value if estimate.p_holm is None else estimate.p_holm
    if estimate.ci95 is None:
        finding = f"{observed}, but one row or group gives no interval."
    elif p_value is None:
        finding = f"{observed}, by the same amount in every row or group, so there is no p-value."
    elif p_value < SIGNIFICANCE:
        finding = f"{candidate} is {'better' if lower else 'worse'} than {baseline} by {amount}."
    else:
        among = "" if estimate.p_holm is None else " among this many candidates"
        finding = f"No clear difference: {observed}, which could be chance{among}."
    return finding if difference.headline is NLL else f"{finding} Their tokens differ, so bytes are compared."
