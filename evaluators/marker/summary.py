"""Each model's readings of the marker, less the baseline's. It holds the baseline's rows and one model's at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.cell_rows import floats
from evaluators.facts import Facts, path_metric
from evaluators.marker.comparable import why_no_logits
from evaluators.marker.leakage import Leakage
from evaluators.paired import by_slice, candidates_of, dropped_baselines, in_order, partners, same_tokens
from evaluators.rows_file import RowsFile
from evaluators.statistics import Floats, all_with_holm, mean_over_rows
from evaluators.verdicts import interval_words, judged, nothing_in_common, pairing_words, shows_no_difference
from manifests.result import Comparison, Estimate

READINGS = ("log_prob", "end_log_prob", "logit", "end_logit", "log_partition")


class _Read:
    """One cell's rows."""

    def __init__(self, finished: FinishedCell) -> None:
        tables = list(finished.outputs())
        self.cell, self.model, self.table = finished.cell, finished.cell.models[0], pa.concat_tables(tables)
        self._paths = [Facts.of(table).path for table in tables]

    def metrics(self) -> dict[str, Any]:
        means = {name: pc.mean(self.table[name]).as_py() for name in READINGS}
        shares = {"top_share": "is_top", "already_said_share": "already_said"}
        means |= {name: float(floats(self.table, column).mean()) for name, column in shares.items()}
        return {"rows": len(self.table)} | means | path_metric(self._paths)

    def less(self, baseline: "_Read | None", same_head: bool) -> dict[str, Floats]:
        """Each row's differences, which are NaN where there is nothing to compare."""
        deltas = {f"delta_{name}": np.full(len(self.table), np.nan) for name in READINGS}
        if baseline:
            places = partners(self.table["id"], baseline.table["id"])
            for name in READINGS if same_head else READINGS[:2]:
                differences = floats(self.table, name) - floats(baseline.table, name)[places]
                deltas[f"delta_{name}"] = np.where(places < 0, np.nan, differences)
        return deltas


def summarise_markers(finished: Finished) -> Summary:
    spec, leakage = finished.spec, Leakage()
    weights = {model.name: model.weights for model in spec.models}
    metrics, touched, comparisons = {}, set(), []
    with RowsFile(finished.folder) as rows_file:
        for name, cells in by_slice(finished).items():
            baseline, estimates, pairings = None, {}, {}
            for read in map(_Read, cells):
                deltas = read.less(baseline, weights[read.model].checkpoint == spec.models[0].weights.checkpoint)
                table = read.table
                for column, values in deltas.items():
                    table = table.append_column(column, pa.array(values, from_pandas=True))
                rows_file.write(read.cell, table)
                metrics[read.model, name] = read.metrics()
                touched |= {read.model} if table["logit"].null_count else set()
                if baseline:
                    leakage.add(read.model, name, table.select(["group", *deltas]))
                    estimates[read.model] = {key: mean_over_rows(rows, table["group"]) for key, rows in deltas.items()}
                    paired = len(table) - table["delta_log_prob"].null_count
                    pairings[read.model] = pairing_words(paired, len(table), same_tokens(baseline.cell, read.cell))
                elif read.model == spec.baseline:
                    baseline = read
            for model, found in all_with_holm(estimates, len(candidates_of(spec))).items():
                verdict = _verdict(spec.models[0].name, model, found["delta_log_prob"]) + pairings[model]
                comparisons.append(Comparison(spec.models[0].name, model, name, "delta_log_prob", found, verdict))
    leakage.write(finished.folder)
    notes = [*why_no_logits(weights, touched), *dropped_baselines(finished)]
    return Summary(in_order(finished, metrics), comparisons, leakage.views(), notes)


def _verdict(baseline: str, candidate: str, estimate: Estimate) -> str:
    if estimate.value is None:
        return nothing_in_common(candidate, baseline)
    if shows_no_difference(estimate):
        return f"{candidate} and {baseline} give the marker the same log-probability, so there is no p-value."
    side = "above" if estimate.value > 0 else "below"
    observed = f"{candidate} gives the marker a log-probability {abs(estimate.value):.4g} nats {side} {baseline}'s"
    return judged(f"{observed} ({interval_words(estimate, '+.4g')})" if estimate.ci95 else observed, estimate)
