"""Every interval, and the adjustment for several candidates.

Rows fall into independent clusters, and tokens are never clusters. A crossed slice falls into them in two ways, and the
squares of the two half-widths are added. An evaluator names each of its figures as a `Measure` of some kind, and the
kind decides the interval. No interval has zero width: where the clusters give it none, there is no interval.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from scipy.special import betaincinv, chdtri, ndtri, stdtrit

from manifests.result import SIGNIFICANCE, Better, Estimate, Interval

Floats = npt.NDArray[np.float64]
Numbers = npt.NDArray[np.int64]
Clusters = Numbers  # a number for each row, or on a crossed slice [way, row]

METHOD = "clustered-jackknife-1"  # results name it; change it whenever the same rows would get another interval
TAIL = SIGNIFICANCE / 2  # of the chance, beyond each end of an interval
_ROUNDING = 1e-9  # a standard error below this part of the mean is no spread
_SMALLEST_TAIL = 1e-100
_HALVINGS = 45
_LARGEST_LOG = 700  # that a float holds the exponential of


@dataclass(frozen=True)
class Measure:
    """A figure that is one column's sum over another's. The subclasses are the kinds that have other intervals."""

    name: str
    total: str  # the column that is summed; a row without a value there does not count
    per: str | None = None  # the column that it is divided by; with None, every row counts once
    _: KW_ONLY
    unit: str = ""
    factor: float = 1.0
    better: Better | None = None  # candidates are ranked only by a headline that says which way is better
    relative: bool = False  # the column already sets each row against the baseline, so nothing is subtracted

    @property
    def key(self) -> str:
        """Its name in a comparison, and so in a gate."""
        return self.name if self.relative else f"delta_{self.name}"

    def value(self, totals: Floats, weights: Floats) -> float:
        return float(totals.sum() / weights.sum())

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        """Of one model's rows."""
        return clustered_mean(totals, weights, clusters, tail)

    def estimate_difference(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        """Of each row's total for a candidate, less the baseline's."""
        return clustered_mean(totals, weights, clusters, tail)


class Share(Measure):
    """Each row's total lies between 0 and its weight."""

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return clustered_share(totals, weights, clusters, tail)

    def estimate_difference(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return difference_of_shares(totals, weights, clusters, tail)


@dataclass(frozen=True, kw_only=True)
class Accuracy(Share):
    """Each row is right or wrong, or has a share of right samples. A comparison counts the rows that flipped."""

    better: Better | None = "higher"


@dataclass(frozen=True, kw_only=True)
class Distance(Measure):
    """A loss, or how far apart or how alike two things are, which cannot lie outside its limits."""

    lowest: float = 0.0
    highest: float = math.inf

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return bounded(clustered_mean(totals, weights, clusters, tail), self.lowest, self.highest)


class RootMeanSquare(Measure):
    """The column holds squares."""

    def value(self, totals: Floats, weights: Floats) -> float:
        return math.sqrt(super().value(totals, weights))

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return _mapped(bounded(clustered_mean(totals, weights, clusters, tail)), math.sqrt)


class Ratio(Measure):
    """The column holds logs, so this is a geometric mean."""

    def value(self, totals: Floats, weights: Floats) -> float:
        return _exp(super().value(totals, weights))

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return _mapped(clustered_mean(totals, weights, clusters, tail), _exp)


def _mapped(found: Estimate, rising: Callable[[float], float]) -> Estimate:
    """An interval's ends go through a rising function with it. A test against zero does not."""
    if found.value is None:
        return found
    return Estimate(rising(found.value), found.ci95 and (rising(found.ci95[0]), rising(found.ci95[1])))


def _exp(log: float) -> float:
    return math.exp(min(log, _LARGEST_LOG))


class EffectiveFraction(Measure):
    """(Σw)² / (n Σw²), where the column holds the log of each row's importance weight w."""

    def value(self, totals: Floats, weights: Floats) -> float:
        return super().value(self._linearised(totals), weights)

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        """A sample seldom holds the largest weights, so the interval also holds what log-normal ones may give."""
        found = bounded(clustered_mean(self._linearised(totals), weights, clusters, tail), highest=1.0)
        if found.ci95 is None:
            return found
        freedom = min(way.freedom for way in _ways(totals, weights, clusters))
        lowest, highest = (math.exp(-totals.var(ddof=1) * freedom / chdtri(freedom, each)) for each in (1 - tail, tail))
        return replace(found, ci95=(min(found.ci95[0], lowest), max(found.ci95[1], highest)))

    @staticmethod
    def _linearised(log_weights: Floats) -> Floats:
        """Each row's term in the linear approximation, whose mean is the fraction itself."""
        weights = np.exp(log_weights - log_weights.max())
        first, second = weights.mean(), np.square(weights).mean()
        return np.asarray(first**2 / second * (2 * weights / first - np.square(weights) / second))


def clusters_of(groups: pa.ChunkedArray) -> Clusters:
    """A number for each row's cluster: its group, or else the row alone."""
    numbers = pc.dictionary_encode(groups.combine_chunks()).indices.fill_null(-1).to_numpy()
    return np.where(numbers < 0, len(numbers) + np.arange(len(numbers)), numbers)


def clustered_mean(totals: npt.ArrayLike, weights: npt.ArrayLike, clusters: Clusters, tail: float = TAIL) -> Estimate:
    """Σ totals / Σ weights over the rows, with the jackknife's interval over the clusters and a test against zero.

    For a paired comparison, `totals` are each row's differences. One cluster gives no interval, and neither do
    clusters that all agree exactly.
    """
    return _estimate(totals, weights, clusters, _Way.mean_interval, tail)


def clustered_share(totals: npt.ArrayLike, weights: npt.ArrayLike, clusters: Clusters, tail: float = TAIL) -> Estimate:
    """The same ratio for a share, with Korn and Graubard's interval, which has width even when all clusters agree."""
    return bounded(_estimate(totals, weights, clusters, _Way.share_interval, tail, tested=False), 0.0, 1.0)


def difference_of_shares(
    totals: npt.ArrayLike, weights: npt.ArrayLike, clusters: Clusters, tail: float = TAIL
) -> Estimate:
    """The same for the rows' differences in a share, with an interval that holds both Tango's and the jackknife's."""
    found = _estimate(totals, weights, clusters, _Way.difference_interval, tail)
    return replace(found, ci95=bounded(found, -1.0, 1.0).ci95)


class _Way:
    """One way of dividing the rows into two or more clusters."""

    def __init__(self, sums: Floats, sizes: Floats, rows: int) -> None:
        total = float(sizes.sum())
        self.mean, parts = float(sums.sum()) / total, sizes / total
        residuals = (sums - self.mean * sizes) / total
        error = math.sqrt((1 - 1 / len(sizes)) * np.square(residuals / (1 - parts)).sum())
        self.error = error if error > _ROUNDING * abs(self.mean) else 0.0
        self.effective = 1 / float(np.square(parts).sum())  # Kish's number of clusters
        # Fewer than Kish's where lengths differ, since the longest clusters decide the error.
        self.freedom = max(float(np.square(parts).sum() / (parts**3).sum()) - 1, 1.0)
        self._variance = float(np.square(residuals).sum())  # of the mean, with no allowance for few clusters
        self._row_weight = total / rows

    def mean_interval(self, tail: float) -> Interval:
        margin = -float(stdtrit(self.freedom, tail)) * self.error
        return self.mean - margin, self.mean + margin

    def share_interval(self, tail: float) -> Interval:
        """Clopper and Pearson's, for as many trials as would give the mean's margin, and no fewer than `effective`."""
        share, trials = self.mean, self.effective
        if self.error:
            trials = max(trials, share * (1 - share) * (ndtri(tail) / (self.mean_interval(tail)[1] - share)) ** 2)
        hits, misses = share * trials, (1 - share) * trials
        lowest = float(betaincinv(hits, misses + 1, tail)) if hits > 0 else 0.0
        highest = float(betaincinv(hits + 1, misses, 1 - tail)) if misses > 0 else 1.0
        return lowest, highest

    def difference_interval(self, tail: float) -> Interval:
        """Tango's is for pairs that each gain, lose or tie, so it is given such pairs with this mean and variance.

        Each cluster is one pair, since it may be lost whole. In a share of tokens it counts for a row's tokens, unless
        all clusters agree.
        """
        pairs = self.effective * (max(self._row_weight, 1.0) if self.error else 1.0)
        discordant = min(max(self.mean**2 + pairs * self._variance, abs(self.mean)), 1.0)
        gains, losses, reach = (discordant + self.mean) / 2, (discordant - self.mean) / 2, ndtri(tail) ** 2 / pairs
        lowest, highest = self.mean_interval(tail)
        return min(lowest, _tango_bound(gains, losses, reach)), max(highest, -_tango_bound(losses, gains, reach))


def _tango_bound(gains: float, losses: float, reach: float) -> float:
    """The lowest difference that the score test accepts. Gains and losses are shares of n pairs; `reach` is z² / n."""

    def is_accepted(difference: float) -> bool:
        linear = (2 - gains + losses) * difference - gains - losses
        likeliest_losses = (math.sqrt(max(linear**2 + 8 * losses * difference * (1 - difference), 0)) - linear) / 4
        return (gains - losses - difference) ** 2 <= reach * (2 * likeliest_losses + difference * (1 - difference))

    return _first(is_accepted, -1.0, gains - losses)


def _first(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Where something begins to hold, by bisection. Importing scipy's root finders would take longer."""
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _ways(totals: npt.ArrayLike, weights: npt.ArrayLike, clusters: Clusters) -> list[_Way]:
    """None at all, if one of them has a single cluster."""
    ways, columns = [], [np.asarray(each, np.float64) for each in (totals, weights)]
    for numbers in np.atleast_2d(clusters):
        sums, sizes = (np.asarray(np.bincount(numbers, each), np.float64) for each in columns)
        if np.count_nonzero(sizes) < 2:
            return []
        ways.append(_Way(sums[sizes > 0], sizes[sizes > 0], int(np.count_nonzero(weights))))
    return ways


def _estimate(
    totals: npt.ArrayLike,
    weights: npt.ArrayLike,
    clusters: Clusters,
    method: Callable[[_Way, float], Interval],
    tail: float,
    *,
    tested: bool = True,
) -> Estimate:
    """The p-value is the level at which the interval just reaches zero, so the two always agree."""
    if not (weight := float(np.sum(weights))) > 0:
        return Estimate(None)
    ways = _ways(totals, weights, clusters)
    mean = ways[0].mean if ways else float(np.sum(totals)) / weight

    def interval(beyond: float) -> Interval:
        ends = [method(way, beyond) for way in ways]
        below, above = (math.hypot(*(end[side] - mean for end in ends)) for side in (0, 1))
        return mean - below, mean + above

    def excludes_zero(log_tail: float) -> bool:
        lowest, highest = interval(math.exp(log_tail))
        return lowest > 0 or highest < 0

    lowest, highest = interval(tail)
    if not lowest < highest:
        return Estimate(mean)
    p_value = 2 * math.exp(_first(excludes_zero, math.log(_SMALLEST_TAIL), math.log(0.5))) if tested else None
    return Estimate(mean, (lowest, highest), p_value)


def bounded(estimate: Estimate, lowest: float = 0.0, highest: float = math.inf) -> Estimate:
    """The interval stays within what is possible, and a test against zero means nothing."""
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


def all_with_holm(comparisons: Sequence[Mapping[str, Estimate]], planned: int) -> list[dict[str, Estimate]]:
    """The estimates of several comparisons, adjusted metric by metric. They all have the same metrics."""
    metrics = comparisons[0] if comparisons else ()
    columns = {metric: with_holm([each[metric] for each in comparisons], planned) for metric in metrics}
    return [{metric: column[number] for metric, column in columns.items()} for number in range(len(comparisons))]
