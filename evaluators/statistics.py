"""Error bars for a mean over tokens, whose rows or groups are the independent units and whose tokens are not."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from scipy.special import stdtr, stdtrit

from manifests.result import Estimate

Floats = npt.NDArray[np.float64]


def clusters_of(groups: pa.ChunkedArray) -> npt.NDArray[np.int64]:
    """A number for each row's cluster: its group, or else the row alone."""
    numbers = pc.dictionary_encode(groups.combine_chunks()).indices.fill_null(-1).to_numpy()
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def clustered_mean(totals: npt.ArrayLike, weights: npt.ArrayLike, clusters: npt.NDArray[np.int64]) -> Estimate:
    """Σ totals / Σ weights over the rows, with Student's interval over the clusters and a test against zero.

    For a paired comparison, `totals` are each row's differences. One cluster gives no interval, and clusters that all
    agree exactly give no p-value.
    """
    sizes = np.bincount(clusters, np.asarray(weights, np.float64))
    sums = np.bincount(clusters, np.asarray(totals, np.float64))[sizes > 0]
    sizes = sizes[sizes > 0]
    if not len(sizes):
        return Estimate(None)
    mean, freedom = float(sums.sum() / sizes.sum()), len(sizes) - 1
    if not freedom:
        return Estimate(mean)
    error = math.sqrt(len(sizes) / freedom * np.square(sums - mean * sizes).sum()) / float(sizes.sum())
    margin = float(stdtrit(freedom, 0.975)) * error
    p_value = float(2 * stdtr(freedom, -abs(mean) / error)) if error else None
    return Estimate(mean, (mean - margin, mean + margin), p_value)


def mean_over_rows(values: Floats, groups: pa.ChunkedArray) -> Estimate:
    """Every row counts once, except that one whose value is NaN does not count."""
    return clustered_mean(np.nan_to_num(values), ~np.isnan(values), clusters_of(groups))


def bounded(estimate: Estimate, lowest: float = 0.0, highest: float = np.inf) -> Estimate:
    """For a distance or a share: the interval stays within what is possible, and a test against zero means nothing."""
    interval = estimate.ci95 and (max(estimate.ci95[0], lowest), min(estimate.ci95[1], highest))
    return replace(estimate, ci95=interval, p_value=None)


def with_holm(estimates: Sequence[Estimate], planned: int) -> list[Estimate]:
    """Add Holm's adjusted p-values. A planned test that has no p-value still counts, as one that found nothing."""
    adjusted, highest = list(estimates), 0.0
    tested = sorted((each.p_value, number) for number, each in enumerate(estimates) if each.p_value is not None)
    for rank, (p_value, number) in enumerate(tested if planned > 1 else []):
        highest = max(highest, min(1.0, p_value * (planned - rank)))
        adjusted[number] = replace(estimates[number], p_holm=highest)
    return adjusted


def all_with_holm(by_candidate: Mapping[str, Mapping[str, Estimate]], planned: int) -> dict[str, dict[str, Estimate]]:
    """The candidates' estimates on one slice, adjusted metric by metric. They all have the same metrics."""
    adjusted: dict[str, dict[str, Estimate]] = {candidate: {} for candidate in by_candidate}
    for metric in next(iter(by_candidate.values()), {}):
        column = with_holm([estimates[metric] for estimates in by_candidate.values()], planned)
        for candidate, estimate in zip(by_candidate, column, strict=True):
            adjusted[candidate][metric] = estimate
    return adjusted
