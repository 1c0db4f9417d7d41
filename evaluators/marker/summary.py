"""Each model's readings of the marker, less the baseline's. It holds the baseline's rows and one model's at a time."""

from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.marker.comparable import why_no_logits
from evaluators.marker.leakage import Leakage
from evaluators.nll.comparison import SIGNIFICANCE
from evaluators.nll.measures import same_tokens
from evaluators.paired import (
    adjusted,
    by_slice,
    candidates_of,
    dropped_baselines,
    interval_words,
    mean_over_rows,
    pairing_words,
    partners,
    places_of,
)
from evaluators.rows_file import RowsFile
from manifests.result import Comparison, Estimate

READINGS = ("log_prob", "end_log_prob", "logit", "end_logit", "log_partition")
Floats = npt.NDArray[np.float64]


class _Read:
    """One cell's rows."""

    def __init__(self, finished: FinishedCell) -> None:
        tables = list(finished.outputs())
        self.cell, self.model, self.table = finished.cell, finished.cell.models[0], pa.concat_tables(tables)
        self.path = "; ".join(sorted({table.schema.metadata[b"path"].decode() for table in tables}))

    @cached_property
    def places(self) -> dict[str, int]:
        return places_of(self.table["id"])

    def column(self, name: str) -> Floats:
        """NaN where a value is withheld."""
        return np.asarray(self.table[name].to_numpy(), np.float64)

    def metrics(self) -> dict[str, Any]:
        means = {name: pc.mean(self.table[name]).as_py() for name in READINGS}
        shares = {"top_share": self.column("is_top").mean(), "already_said_share": self.column("already_said").mean()}
        return {"rows": len(self.table), **means, **{key: float(x) for key, x in shares.items()}, "path": self.path}

    def less(self, baseline: "_Read | None", same_head: bool) -> dict[str, Floats]:
        """Each row's differences, which are NaN where there is nothing to compare."""
        deltas = {f"delta_{name}": np.full(len(self.table), np.nan) for name in READINGS}
        if baseline:
            places = partners(self.table["id"], baseline.places)
            for name in READINGS if same_head else READINGS[:2]:
                deltas[f"delta_{name}"] = np.where(
                    places < 0, np.nan, self.column(name) - baseline.column(name)[places]
                )
        return deltas


def summarise_markers(finished: Finished) -> Summary:
    spec, leakage = finished.spec, Leakage()
    weights = {model.name: model.weights for model in spec.models}
    metrics, touched, comparisons = {}, set(), []
    with RowsFile(finished.folder) as rows_file:
        for name, cells in by_slice(finished).items():
            baseline, estimates, pairings = None, [], {}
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
                    estimates.append({key: mean_over_rows(values, table["group"]) for key, values in deltas.items()})
                    paired = len(table) - table["delta_log_prob"].null_count
                    pairings[read.model] = pairing_words(paired, len(table), same_tokens(baseline.cell, read.cell))
                elif read.model == spec.baseline:
                    baseline = read
            for (model, pairing), found in zip(
                pairings.items(), adjusted(estimates, len(candidates_of(spec))), strict=True
            ):
                verdict = _verdict(spec.models[0].name, model, found["delta_log_prob"]) + pairing
                comparisons.append(Comparison(spec.models[0].name, model, name, "delta_log_prob", found, verdict))
    leakage.write(finished.folder)
    in_order = [metrics[each.cell.models[0], each.cell.slice] for each in finished.cells]
    notes = [*why_no_logits(weights, touched), *dropped_baselines(finished)]
    return Summary(in_order, comparisons, leakage.views(), notes)


def _verdict(baseline: str, candidate: str, estimate: Estimate) -> str:
    if estimate.value is None:
        return f"{candidate} and {baseline} have no row in common."
    if estimate.value == 0 and estimate.p_value is None:
        return f"{candidate} and {baseline} give the marker the same log-probability, so there is no p-value."
    observed = (
        f"{candidate} gives the marker a log-probability {abs(estimate.value):.4g} nats "
        f"{'above' if estimate.value > 0 else 'below'} {baseline}'s ({interval_words(estimate, '+.4g')})"
    )
    p_value = estimate.p_value if estimate.p_holm is None else estimate.p_holm
    if p_value is None or p_value < SIGNIFICANCE:
        return f"{observed}."
    among = "" if estimate.p_holm is None else " among this many candidates"
    return f"No clear difference: {observed}, which could be chance{among}."
