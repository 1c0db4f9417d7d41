"""Each model's readings of the marker less the baseline's, and the leakage matrix: their mean in each group of rows.

Raw logits are compared only under the same head, since a head can add one number to every logit and change no
probability.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.slices.stored import unanswered
from evaluators.paired import Metrics, Pair, Rows, Summariser, compare, path_metric
from evaluators.statistics import Measure, Share
from evaluators.verdicts import Finding, interval_words, judged, nothing_in_common, pairing_words, shows_no_difference
from evaluators.views import MOST_SLICES
from manifests.result import AnyView, Estimate, HeatMap
from manifests.rows import Row
from manifests.spec import Spec, Weights

LOG_PROBS = tuple(Measure(name, name) for name in ("log_prob", "end_log_prob"))
READINGS = (*LOG_PROBS, *(Measure(name, name) for name in ("logit", "end_logit", "log_partition")))
_SHARES = (Share("top_share", "is_top"), Share("already_said_share", "already_said"))

LEAKAGE_FILE = "leakage.parquet"
MOST_GROUPS = 60  # in a heat map; the file has them all
_LABELS = {"delta_log_prob": "log-probability", "delta_logit": "logit"}
_NAMES_SHOWN = 5


def summarise_markers(finished: Finished) -> Summary:
    leakage, touched = _Leakage(), set[str]()
    summary = compare(finished, partial(_Readings, leakage=leakage, touched=touched))
    leakage.write(finished.folder)
    caveats = why_no_logits({model.name: model.weights for model in finished.spec.models}, touched)
    return replace(summary, views=leakage.views(), notes=[*caveats, *summary.notes])


def why_no_logits(weights: Mapping[str, Weights], touched: Collection[str]) -> list[str]:
    """`weights` has the baseline's first, and `touched` names the models whose adapters change the head."""
    base = next(iter(weights.values())).checkpoint
    reasons = {
        "an adapter changes the embeddings or the head": [name for name in weights if name in touched],
        "another checkpoint has a head of its own": [name for name, each in weights.items() if each.checkpoint != base],
    }
    return [
        f"Only log-probabilities are compared for {', '.join(names[:_NAMES_SHOWN])}"
        f"{', …' * (len(names) > _NAMES_SHOWN)}: {reason}, which can move every logit and no probability."
        for reason, names in reasons.items()
        if names
    ]


class _Readings(Summariser[Rows]):
    """Adds to `leakage`, and to `touched` the models whose logits were withheld."""

    measures = READINGS

    def __init__(self, spec: Spec, cells: Sequence[FinishedCell], leakage: "_Leakage", touched: set[str]) -> None:
        super().__init__(spec, cells)
        self._leakage, self._touched = leakage, touched
        self._checkpoints = {model.name: model.weights.checkpoint for model in spec.models}

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        rows = rows_of(self.slice)
        return map(unanswered, rows) if self.spec.params["at"] == "prompt_end" else rows

    def read(self, finished: FinishedCell, baseline: Rows | None) -> Rows:
        """Each row's differences join its readings, and are empty where there is nothing to compare."""
        rows = Rows.of_chunks(finished)
        pair = Pair(baseline, rows)
        comparable = self.comparable(pair) if baseline else ()
        for each in READINGS:
            differences = pair.differences(each) if each in comparable else np.full(len(rows.table), np.nan)
            rows.table = rows.table.append_column(each.key, pa.array(differences, from_pandas=True))
        return rows

    def metrics(self, rows: Rows) -> Metrics:
        means = {each.name: pc.mean(rows.table[each.total]).as_py() for each in READINGS}
        shares = {each.name: rows.value(each) for each in _SHARES}
        return {"rows": len(rows.table)} | means | shares | path_metric(rows.paths)

    def comparable(self, pair: Pair) -> Sequence[Measure]:
        return READINGS if self._checkpoints[pair.candidate.model] == self._checkpoints[self.baseline] else LOG_PROBS

    def verdict(self, finding: Finding) -> str:
        pairing = pairing_words(finding.paired_rows, finding.rows, finding.same_tokens)
        return _difference_words(finding.baseline, finding.candidate, finding.estimate) + pairing

    def keep(self, rows: Rows, pair: Pair | None) -> None:
        if rows.table["logit"].null_count:
            self._touched.add(rows.model)
        if pair:
            deltas = rows.table.select(["group", *(each.key for each in READINGS)])
            self._leakage.add(rows.model, self.slice, deltas, pa.array(rows.units.contents))


def _difference_words(baseline: str, candidate: str, estimate: Estimate) -> str:
    if estimate.value is None:
        return nothing_in_common(candidate, baseline)
    if shows_no_difference(estimate):
        return f"{candidate} and {baseline} give the marker the same log-probability, so there is no p-value."
    side = "above" if estimate.value > 0 else "below"
    observed = f"{candidate} gives the marker a log-probability {abs(estimate.value):.4g} nats {side} {baseline}'s"
    return judged(f"{observed} ({interval_words(estimate, '+.4g')})" if estimate.ci95 else observed, estimate)


class _Leakage:
    def __init__(self) -> None:
        self._by_slice: dict[str, list[pa.Table]] = defaultdict(list)

    def add(self, model: str, slice_name: str, rows: pa.Table, contents: pa.Array) -> None:
        """`rows` has `group`, and a column for each difference. Equal rows have equal `contents`, and count once."""
        deltas = rows.column_names[1:]
        means = [*((name, "mean") for name in deltas), ("delta_log_prob", "count")]
        found = rows.group_by("group", use_threads=False).aggregate(means).sort_by("group")
        columns = {"model": [model] * len(found), "slice": [slice_name] * len(found), "group": found["group"]}
        columns |= {"rows": found["delta_log_prob_count"]} | {name: found[f"{name}_mean"] for name in deltas}
        columns["standard_error"] = _standard_errors(rows.append_column("content", contents))
        self._by_slice[slice_name].append(pa.table(columns))

    def write(self, folder: Path) -> None:
        if tables := [table for on_slice in self._by_slice.values() for table in on_slice]:
            pq.write_table(pa.concat_tables(tables), folder / LEAKAGE_FILE, compression="zstd")

    def views(self) -> list[AnyView]:
        slices = [pa.concat_tables(tables) for tables in list(self._by_slice.values())[:MOST_SLICES]]
        return [_heat_map(table, delta) for table in slices for delta in _LABELS if pc.count(table[delta]).as_py()]


def _standard_errors(rows: pa.Table) -> pa.ChunkedArray:
    """Of each group's `delta_log_prob` over its distinct rows, in the order of the groups' names."""
    distinct = rows.group_by(["group", "content"], use_threads=False).aggregate([("delta_log_prob", "mean")])
    spread = [("delta_log_prob_mean", "count"), ("delta_log_prob_mean", "stddev", pc.VarianceOptions(ddof=1))]
    found = distinct.group_by("group", use_threads=False).aggregate(spread).sort_by("group")
    return pc.divide(found["delta_log_prob_mean_stddev"], pc.sqrt(found["delta_log_prob_mean_count"]))


def _heat_map(table: pa.Table, delta: str) -> HeatMap:
    sizes = pa.table({"group": table["group"].fill_null("no group"), "size": pc.abs(table[delta])})
    ranked = sizes.group_by("group", use_threads=False).aggregate([("size", "max")])
    groups = ranked.sort_by([("size_max", "descending"), ("group", "ascending")])["group"][:MOST_GROUPS]
    shown = table.set_column(2, "group", sizes["group"]).filter(pc.is_in(sizes["group"], groups.combine_chunks()))
    found = {(line["model"], line["group"]): line[delta] for line in shown.to_pylist()}
    models, columns = pc.unique(table["model"]).to_pylist(), sorted(groups.to_pylist())
    some = f" (the {MOST_GROUPS} groups of {len(ranked):,} that moved most)" if len(ranked) > MOST_GROUPS else ""
    return HeatMap(
        f"Leakage in {_LABELS[delta]}: {table['slice'][0]}{some}",
        f"change in the marker's {_LABELS[delta]}",
        models,
        columns,
        [[found.get((model, group)) for group in columns] for model in models],
    )
