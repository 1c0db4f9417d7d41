"""Figures that are a mean over a slice's problems, each counting once, and their paired differences between models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from evaluators.paired import adjusted
from evaluators.statistics import clustered_mean, clusters_of
from manifests.result import Comparison, Estimate

SIGNIFICANCE = 0.05

Problem = tuple[str, str | None]  # its id and its group


@dataclass(frozen=True)
class RowMeans:
    model: str
    problems: Sequence[Problem]
    values: Mapping[str, npt.NDArray[np.float64]]  # for each metric, a value for each problem

    @property
    def clusters(self) -> npt.NDArray[np.int64]:
        return clusters_of(pa.chunked_array([[group for _, group in self.problems]], pa.string()))

    def mean(self, metric: str) -> Estimate:
        return clustered_mean(self.values[metric], np.ones(len(self.problems)), self.clusters)

    def minus(self, baseline: "RowMeans") -> "RowMeans":
        """On the problems that both have."""
        places = {problem: number for number, problem in enumerate(baseline.problems)}
        shared = [number for number, problem in enumerate(self.problems) if problem in places]
        theirs = [places[self.problems[number]] for number in shared]
        values = {name: own[shared] - baseline.values[name][theirs] for name, own in self.values.items()}
        return RowMeans(self.model, [self.problems[number] for number in shared], values)


def compare_means(
    slice_name: str, baseline: RowMeans, candidates: Sequence[RowMeans], units: Mapping[str, str], planned: int
) -> list[Comparison]:
    """`units` names the metrics, the headline first. The p-values are adjusted for the `planned` candidates."""
    differences = [candidate.minus(baseline) for candidate in candidates]
    found = [{f"delta_{name}": each.mean(name) for name in units} for each in differences]
    headline, unit = next((f"delta_{name}", unit) for name, unit in units.items())
    comparisons = []
    for candidate, estimates in zip(candidates, adjusted(found, planned), strict=True):
        verdict = _verdict(baseline.model, candidate.model, estimates[headline], unit)
        comparisons.append(Comparison(baseline.model, candidate.model, slice_name, headline, estimates, verdict))
    return comparisons


def _verdict(baseline: str, candidate: str, estimate: Estimate, unit: str) -> str:
    if estimate.value is None:
        return f"{candidate} and {baseline} have no row in common, so they are not compared."
    observed = f"{candidate} differs from {baseline} by {estimate.value:+.4g} {unit}"
    p_value = estimate.p_value if estimate.p_holm is None else estimate.p_holm
    if estimate.ci95 is None:
        return f"{observed}, but one row or group gives no interval."
    if p_value is None:
        return f"{observed} in every row or group, so there is no p-value."
    return f"{observed}." if p_value < SIGNIFICANCE else f"No clear difference: {observed}, which could be chance."
