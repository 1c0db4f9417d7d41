"""Each policy's drift in numbers, words and figures. Masked rows count in none of them, except in a group's rewards."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.text import count
from evaluators.drift.columns import CHANGE_EDGES, KL_EDGES, RATIO_EDGES, ChunkFacts, Params
from evaluators.paired import Metrics, Pair, Rows, Summariser, compare, join_turns, path_metric
from evaluators.statistics import Distance, EffectiveFraction, Floats, Measure, Ratio, RootMeanSquare, Share
from evaluators.verdicts import Finding, interval_words
from evaluators.views import MOST_SERIES, furthest_rows
from manifests.result import AnyView, Histogram
from manifests.spec import Spec

_EXACT = (
    Distance("kl", "kl", "targets", relative=True, better="lower"),
    Share("top1_agreement", "agrees", "targets", relative=True),
    Distance("forward_kl", "forward_kl", "targets", relative=True),
    Share("share_past_kl_limit", "past_kl_limit", "targets", relative=True),
    Ratio("perplexity_ratio", "added_loss", "targets", relative=True),
    Measure("mean_p_change", "p_change", "targets", relative=True),
    RootMeanSquare("rms_p_change", "squared_p_change", "targets", relative=True),
)
_OF_LOG_RATIOS = (
    Distance("abs_log_ratio", "abs_log_ratio", "targets", relative=True),
    Measure("mean_log_ratio", "log_ratio", "targets", relative=True),
    Share("share_past_limit", "past_limit", relative=True),
    EffectiveFraction("ess_fraction", "log_ratio", relative=True),
)
_OF_REWARDS = (Share("zero_advantage_share", "zero_advantage", relative=True),)

_PERCENTILES = (0, 1, 5, 25, 50, 75, 95, 99, 100)
LARGEST = ("largest_log_ratio", "largest_forward_kl", "reward")  # of a row's turns, and not their sum
_KL_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p999": 99.9}
_CHANGE_PERCENTILES = (0.1, 1, 5, 25, 50, 75, 95, 99, 99.9)
BINS = 41  # odd, so that zero is the middle of one
SHOWN = 0.995  # of the targets lie within a histogram; the rest are counted in its outer bins


def measures_for(params: Params) -> list[Measure]:
    return [*(() if params.logprobs else _EXACT), *_OF_LOG_RATIOS, *(_OF_REWARDS if params.reward else ())]


def summarise_drift(finished: Finished, params: Params) -> Summary:
    return compare(finished, partial(_Drift, params=params))


class _DriftRows(Rows):
    def __init__(self, finished: FinishedCell, params: Params) -> None:
        tables, self.paths = [], set()
        self.ratio_counts = self.kl_counts = self.change_counts = np.zeros(1, np.int64)
        for table in finished.outputs():
            facts = ChunkFacts.of(table)
            self.ratio_counts = self.ratio_counts + facts.ratio_counts
            self.kl_counts, self.change_counts = (
                self.kl_counts + facts.kl_counts,
                self.change_counts + facts.change_counts,
            )
            self.paths.add(facts.path)
            tables.append(table.replace_schema_metadata())
        super().__init__(finished.cell, join_turns(pa.concat_tables(tables), LARGEST))
        self.unmasked: npt.NDArray[np.bool_] = ~self.table["masked"].to_numpy()
        self.derived["past_limit"] = (np.abs(self.column("log_ratio")) > params.max_log_ratio).astype(np.float64)
        self.derived["added_loss"] = -self.column("log_ratio")
        for each in measures_for(params):
            if each not in _OF_REWARDS:
                self.derived[each.total] = np.where(self.unmasked, self.column(each.total), np.nan)
        if not params.logprobs and np.isinf(self.column("forward_kl")).any():
            self.derived["forward_kl"] = np.full(len(self.table), np.nan)  # a mean of the finite rows would mislead
        if params.reward:
            self.derived["zero_advantage"] = _zero_advantage(self.table)

    def of_unmasked(self, name: str) -> Floats:
        return self.column(name)[self.unmasked]


def _zero_advantage(table: pa.Table) -> Floats:
    """Whether a group's rewards are all equal, on its first row only, so that each group counts once."""
    numbered = table.select(["group", "reward"]).append_column("line", pa.array(np.arange(len(table))))
    groups = numbered.group_by("group").aggregate([("line", "min"), ("reward", "min"), ("reward", "max")])
    flags = np.full(len(table), np.nan)
    flags[groups["line_min"].to_numpy()] = pc.equal(groups["reward_min"], groups["reward_max"]).to_numpy()
    return flags


class _Drift(Summariser[_DriftRows]):
    needs_baseline = False

    def __init__(self, spec: Spec, cells: Sequence[FinishedCell], params: Params) -> None:
        super().__init__(spec, cells)
        self.measures, self._params = measures_for(params), params
        if params.logprobs:
            self.baseline, self.planned = f"recorded {params.logprobs}", len(spec.models)
        self._ratio_counts: dict[str, npt.NDArray[np.int64]] = {}
        self._examples: dict[str, AnyView] = {}

    def read(self, finished: FinishedCell, baseline: _DriftRows | None) -> _DriftRows:
        return _DriftRows(finished, self._params)

    def metrics(self, rows: _DriftRows) -> Metrics:
        ratios = rows.of_unmasked("log_ratio")
        metrics: Metrics = {"rows": len(ratios), "targets": int(rows.of_unmasked("targets").sum())}
        metrics |= {each.name: rows.value(each) for each in self.measures}
        metrics["rows_past_limit"] = int(rows.of_unmasked("past_limit").sum())
        metrics["ess"] = metrics["ess_fraction"] * len(ratios)
        metrics["largest_log_ratio"] = float(rows.of_unmasked("largest_log_ratio").max())
        metrics["row_log_ratio_percentiles"] = {str(each): float(np.percentile(ratios, each)) for each in _PERCENTILES}
        if not self._params.logprobs:
            metrics |= _tails(rows)
        if self._params.truncated:
            metrics["masked_rows"] = len(rows.table) - len(ratios)
        if self._params.reward:
            flags = rows.column("zero_advantage")
            metrics |= {"groups": int(np.isfinite(flags).sum()), "zero_advantage_groups": int(np.nansum(flags))}
        return metrics | path_metric(rows.paths)

    def verdict(self, finding: Finding) -> str:
        words, metrics = _drift_words(finding, self._params), finding.metrics
        if not self._params.reward:
            return words
        groups = count(metrics["groups"], "group")
        return f"{words} Advantage is zero in {metrics['zero_advantage_groups']:,} of {groups}."

    def keep(self, rows: _DriftRows, pair: Pair | None) -> None:
        self._ratio_counts[rows.model] = rows.ratio_counts
        numbers, ratios = rows.table["row"].to_numpy()[rows.unmasked], rows.of_unmasked("log_ratio")
        if ratios.any():
            title = f"Rows that drifted most: {rows.cell.label}"
            self._examples[rows.model] = furthest_rows(title, self.slice, "log-ratio", numbers, ratios)

    def views(self) -> list[AnyView]:
        shown = {model: self._ratio_counts[model] for model in self.foremost(self._ratio_counts, MOST_SERIES)}
        return [_histogram(self.slice, shown), *(self._examples[model] for model in shown if model in self._examples)]


def _tails(rows: _DriftRows) -> Metrics:
    largest = float(rows.of_unmasked("largest_forward_kl").max())
    found = {
        f"forward_kl_{name}": _percentile(rows.kl_counts, KL_EDGES, each) for name, each in _KL_PERCENTILES.items()
    }
    metrics: Metrics = {name: min(value, largest) for name, value in found.items()}
    metrics["largest_forward_kl"] = largest if np.isfinite(largest) else None
    changes = {str(each): _percentile(rows.change_counts, CHANGE_EDGES, each) for each in _CHANGE_PERCENTILES}
    return metrics | {"p_change_percentiles": changes}


def _percentile(counts: npt.NDArray[np.int64], edges: Floats, percent: float) -> float:
    """The middle of the bin that holds it. The bin that holds 0 stands for 0."""
    place = int(np.searchsorted(np.cumsum(counts), counts.sum() * percent / 100))
    low, high = edges[place : place + 2]
    return float((low + high) / 2) if low * high > 0 else 0.0


def _drift_words(finding: Finding, params: Params) -> str:
    reference, policy, headline, metrics = finding.baseline, finding.candidate, finding.estimate, finding.metrics
    if not headline.value and not metrics["largest_log_ratio"]:
        return f"{policy} has not drifted from {reference}: every log-ratio is 0."
    amount = f"{headline.value:.4g} nats per token ({interval_words(headline, '.4g')})"
    distance = (
        f"{policy} differs from the {reference} by {amount}."
        if params.logprobs
        else f"{policy}'s KL from {reference} is {amount}, and they agree on the likeliest token "
        f"{metrics['top1_agreement']:.1%} of the time. {_loss_words(finding)}"
    )
    return (
        f"{distance} The log-ratio is past ±{params.max_log_ratio:g} in {metrics['rows_past_limit']:,} of "
        f"{count(metrics['rows'], 'row')}, and the effective sample size is {metrics['ess']:,.1f}."
    )


def _loss_words(finding: Finding) -> str:
    ratio, kl = finding.estimates["perplexity_ratio"], finding.estimates["forward_kl"].value
    forward = (
        "infinite" if kl is None else f"{kl:.4g}, with a 99th percentile of {finding.metrics['forward_kl_p99']:.3g}"
    )
    times = f"{ratio.value:.4g} times that of {finding.baseline} ({interval_words(ratio, '.4g')})"
    return f"Its perplexity is {times}, and the forward KL, which llama.cpp reports, is {forward}."


def _histogram(slice_name: str, counts: Mapping[str, npt.NDArray[np.int64]]) -> Histogram:
    """Even bins over the range that the targets fill, read off the running totals of the chunks' finer ones."""
    totals = {model: np.concatenate([[0], np.cumsum(found)]) for model, found in counts.items()}
    tails = [np.interp([(1 - SHOWN) / 2, (1 + SHOWN) / 2], each / each[-1], RATIO_EDGES) for each in totals.values()]
    reach = max(float(np.abs(tails).max()), 1e-4)
    edges = np.linspace(-reach, reach, BINS + 1)
    series = {
        model: np.diff([0, *np.interp(edges[1:-1], RATIO_EDGES, total).round(), total[-1]]).astype(int).tolist()
        for model, total in totals.items()
    }
    label = "log-ratio of a token, policy over reference (the outer bins hold the tails)"
    return Histogram(f"Log-ratios: {slice_name}", label, edges.tolist(), series)
