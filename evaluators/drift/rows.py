"""One finished cell as a line for each row, and the figures that come of them. Masked rows count in none."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import betaincinv

from artifactstore.plugin import FinishedCell
from evaluators.cell_rows import floats, join_turns
from evaluators.drift.columns import Params
from evaluators.facts import Facts, path_metric
from evaluators.statistics import Floats, bounded, clustered_mean, clusters_of
from manifests.result import Estimate

# Log-ratios of single tokens range from rounding error to tens of nats, so the bins widen from 1e-6 to 100.
_MAGNITUDES = 10 ** (np.arange(-120, 41) / 20)
RATIO_EDGES = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES])

Clusters = npt.NDArray[np.int64]


class ChunkFacts(Facts, frozen=True):
    ratio_counts: list[int]  # targets in each bin of `RATIO_EDGES`


def metric_names(params: Params) -> list[str]:
    exact = [] if params.logprobs else ["kl", "top1_agreement"]
    rewards = ["zero_advantage_share"] if params.reward else []
    return [*exact, "abs_log_ratio", "mean_log_ratio", "share_past_limit", "ess_fraction", *rewards]


class Drifted:
    def __init__(self, finished: FinishedCell, params: Params) -> None:
        self.cell, self._params = finished.cell, params
        tables = list(finished.outputs())
        self._facts = [ChunkFacts.of(table) for table in tables]
        self.ratio_counts = np.sum([facts.ratio_counts for facts in self._facts], axis=0)
        self.table = join_turns(pa.concat_tables(tables), largest=("largest_log_ratio", "reward"))
        self.counted = self.table.filter(pc.invert(self.table["masked"]))

    def column(self, name: str) -> Floats:
        return floats(self.counted, name)

    def estimates(self) -> dict[str, Estimate]:
        clusters, ratios = clusters_of(self.counted["group"]), self.column("log_ratio")

        def per_token(name: str) -> Estimate:
            return clustered_mean(self.column(name), self.column("targets"), clusters)

        found = {}
        if not self._params.logprobs:
            found = {"kl": bounded(per_token("kl")), "top1_agreement": bounded(per_token("agrees"), highest=1.0)}
        found |= {"abs_log_ratio": bounded(per_token("abs_log_ratio")), "mean_log_ratio": per_token("log_ratio")}
        found["share_past_limit"] = share(np.abs(ratios) > self._params.max_log_ratio, len(np.unique(clusters)))
        found["ess_fraction"] = effective_fraction(ratios, clusters)
        if self._params.reward:
            flat = self._flat_groups()
            found["zero_advantage_share"] = share(flat, len(flat))
        return found

    def metrics(self, estimates: dict[str, Estimate]) -> dict[str, Any]:
        ratios = self.column("log_ratio")
        metrics: dict[str, Any] = {"rows": len(self.counted), "targets": int(self.column("targets").sum())}
        metrics |= {name: estimate.value for name, estimate in estimates.items()}
        metrics["rows_past_limit"] = int((np.abs(ratios) > self._params.max_log_ratio).sum())
        metrics["ess"] = metrics["ess_fraction"] * len(ratios)
        metrics["largest_log_ratio"] = float(self.column("largest_log_ratio").max())
        percents = (0, 1, 5, 25, 50, 75, 95, 99, 100)
        metrics["row_log_ratio_percentiles"] = {str(each): float(np.percentile(ratios, each)) for each in percents}
        if self._params.truncated:
            metrics["masked_rows"] = len(self.table) - len(self.counted)
        if self._params.reward:
            flat = self._flat_groups()
            metrics |= {"groups": len(flat), "zero_advantage_groups": int(flat.sum())}
        return metrics | path_metric(facts.path for facts in self._facts)

    def _flat_groups(self) -> npt.NDArray[np.bool_]:
        """Whether each group's rewards are all equal. A masked row's counts, as it does in its group's mean."""
        groups = self.table.group_by("group").aggregate([("reward", "min"), ("reward", "max")])
        return np.asarray(pc.equal(groups["reward_min"], groups["reward_max"]).to_numpy())


def share(flags: npt.NDArray[np.bool_], independent: int) -> Estimate:
    """With Clopper and Pearson's interval for that many trials. Student's would be 0 to 0 when none is seen."""
    value = float(flags.mean())
    hits, misses = value * independent, (1 - value) * independent
    lowest = float(betaincinv(hits, misses + 1, 0.025)) if hits else 0.0
    highest = float(betaincinv(hits + 1, misses, 0.975)) if misses else 1.0
    return Estimate(value, (lowest, highest) if independent > 1 else None)


def effective_fraction(log_ratios: Floats, clusters: Clusters) -> Estimate:
    """(Σw)² / (n Σw²) for the rows' importance weights, with the interval of its linear approximation."""
    weights = np.exp(log_ratios - log_ratios.max())
    first, second = weights.mean(), np.square(weights).mean()
    influences = first**2 / second * (2 * weights / first - np.square(weights) / second)
    return bounded(clustered_mean(influences, np.ones_like(weights), clusters), highest=1.0)
