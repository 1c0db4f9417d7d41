"""The chance that one of k samples is accepted, and an interval for a share that stays honest near 0 and 1."""

import math

import numpy as np
import numpy.typing as npt
from scipy.special import stdtrit

from evaluators.row_means import RowMeans
from manifests.result import Estimate


def pass_at(k: int, samples: int, accepted: npt.NDArray[np.int64]) -> npt.NDArray[np.float64]:
    """1 − C(samples − accepted, k) / C(samples, k) for each row, which is unbiased (Chen et al., 2021)."""
    left = samples - np.arange(samples)
    # Each further accepted sample multiplies the chance that a draw of k misses them all.
    misses: npt.NDArray[np.float64] = np.cumprod([1.0, *((left - k) / left).clip(min=0)])
    return 1 - misses[accepted]


def share(means: RowMeans, metric: str) -> Estimate:
    """Wilson's interval, for as many independent trials as would give the clustered standard error."""
    mean = means.mean(metric)
    if mean.value is None or mean.ci95 is None:
        return Estimate(mean.value)
    value, margin = mean.value, mean.ci95[1] - mean.value
    variance = value * (1 - value)
    clusters = len(np.unique(means.clusters))
    # t² / trials. Rows that all agree show no spread, and then each row or group is one trial.
    spread = margin**2 / variance if margin > 1e-12 else float(stdtrit(clusters - 1, 0.975)) ** 2 / clusters
    centre, reach = value + spread / 2, math.sqrt(spread * variance + spread**2 / 4)
    return Estimate(value, (max(0.0, (centre - reach) / (1 + spread)), min(1.0, (centre + reach) / (1 + spread))))
