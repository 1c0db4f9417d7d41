"""Figures that are a mean over a slice's problems, each counting once, and their paired differences between models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from evaluators.paired import partners
from evaluators.statistics import all_with_holm, clustered_mean, clusters_of
from evaluators.verdicts import judged, nothing_in_common, shows_no_difference
from manifests.result import Comparison, Estimate

Problem = tuple[str, str | None]  # its id and its group


@dataclass(frozen=True)
class RowMeans:
    model: str
    problems: Sequence[Problem]
    values: Mapping[str, npt.NDArray[np.float64]]  # for each metric, a value for each problem

    @property
    def _labels(self) -> pa.Table:
        ids, groups = [name for name, _ in self.problems], [group for _, group in self.problems]
        return pa.table({"id": pa.array(ids, pa.string()), "group": pa.array(groups, pa.string())})

    @property
    def clusters(self) -> npt.NDArray[np.int64]:
        return clusters_of(self._labels["group"])

    def mean(self, metric: str) -> Estimate:
        return clustered_mean(self.values[metric], np.ones(len(self.problems)), self.clusters)

    def minus(self, baseline: "RowMeans") -> "RowMeans":
        """On the problems that both have."""
        places = partners(self._labels["id"], baseline._labels["id"])
        shared, theirs = np.flatnonzero(places >= 0), places[places >= 0]
        values = {name: own[shared] - baseline.values[name][theirs] for name, own in self.values.items()}
        return RowMeans(self.model, [self.problems[number] for number in shared.tolist()], values)


def compare_means(
    slice_name: str, baseline: RowMeans, candidates: Sequence[RowMeans], units: Mapping[str, str], planned: int
) -> list[Comparison]:
    """`units` names the metrics, the headline first. The p-values are adjusted for the `planned` candidates."""
    differences = [candidate.minus(baseline) for candidate in candidates]
    found = {each.model: {f"delta_{name}": each.mean(name) for name in units} for each in differences}
    headline, unit = next((f"delta_{name}", unit) for name, unit in units.items())
    comparisons = []
    for candidate, estimates in all_with_holm(found, planned).items():
        verdict = _verdict(baseline.model, candidate, estimates[headline], unit)
        comparisons.append(Comparison(baseline.model, candidate, slice_name, headline, estimates, verdict))
    return comparisons


def _verdict(baseline: str, candidate: str, estimate: Estimate, unit: str) -> str:
    if estimate.value is None:
        return nothing_in_common(candidate, baseline)
    if shows_no_difference(estimate):
        return f"{candidate} differs from {baseline} by 0 {unit}, so there is no p-value."
    return judged(f"{candidate} differs from {baseline} by {estimate.value:+.4g} {unit}", estimate)
