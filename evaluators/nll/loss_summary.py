"""The summary of scored cells: each model's loss, how it differs from the baseline's, and the figures of both."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.nll.scoring import POSITION_EDGES, ChunkFacts
from evaluators.paired import Metrics, Pair, Rows, Summariser, candidates_of, compare, join_turns, path_metric
from evaluators.statistics import Distance, Measure, Share
from evaluators.verdicts import Finding, judged
from evaluators.views import MOST_MODELS, furthest_rows
from manifests.result import AnyView, Comparison, HeatMap, Histogram, Lines
from manifests.spec import Spec

NLL = Distance("nll", "loss", "targets", unit="nats per token", better="lower")
BITS_PER_BYTE = Distance("bits_per_byte", "loss", "bytes", unit="bits per byte", factor=1 / math.log(2), better="lower")
MEASURES = (NLL, BITS_PER_BYTE, Share("token_accuracy", "correct", "targets"), Share("exact_match", "exact"))

BINS = 30
FLEET = 3  # candidates, from which there is a heat map
_LARGEST_EXPONENT = 709


def summarise_scoring(finished: Finished, measures: Sequence[Measure] = MEASURES) -> Summary:
    """Columns added to `score_chunk`'s go into rows.parquet, and further `measures` may name them."""
    summary = compare(finished, partial(_Losses, measures=measures))
    return replace(summary, views=[*_heat_maps(finished.spec, summary.comparisons), *summary.views])


class _LossRows(Rows):
    def __init__(self, finished: FinishedCell) -> None:
        tables = list(finished.outputs())
        self.facts = [ChunkFacts.of(table) for table in tables]
        table = join_turns(pa.concat_tables(tables))
        table = table.append_column("nll", pc.divide(table["loss"], table["targets"]))
        super().__init__(finished.cell, table.append_column("exact", pc.equal(table["correct"], table["targets"])))

    def loss_by_position(self) -> list[float | None]:
        """The mean in each bucket of `POSITION_EDGES`."""
        losses, targets = np.zeros((2, len(POSITION_EDGES)))
        for facts in self.facts:
            reached = len(facts.loss_by_position)
            losses[:reached] += facts.loss_by_position
            targets[:reached] += facts.targets_by_position
        return [float(loss / number) if number else None for loss, number in zip(losses, targets, strict=True)]


class _Losses(Summariser[_LossRows]):
    def __init__(self, spec: Spec, cells: Sequence[FinishedCell], measures: Sequence[Measure]) -> None:
        super().__init__(spec, cells)
        self.measures = measures
        self._by_position: dict[str, list[float | None]] = {}
        self._by_row: dict[str, list[AnyView]] = {}

    def read(self, finished: FinishedCell, baseline: _LossRows | None) -> _LossRows:
        return _LossRows(finished)

    def metrics(self, rows: _LossRows) -> Metrics:
        return self.figures(rows) | path_metric(facts.path for facts in rows.facts)

    def figures(self, rows: _LossRows) -> Metrics:
        nll = rows.value(NLL)
        perplexity = math.exp(nll) if nll is not None and nll < _LARGEST_EXPONENT else None
        counts = {"rows": len(rows.table), "targets": int(rows.column("targets").sum())}
        leading = counts | {"nll": nll, "perplexity": perplexity}
        return leading | super().figures(rows)

    def comparable(self, pair: Pair) -> Sequence[Measure]:
        return self.measures if pair.same_targets else [BITS_PER_BYTE]

    def verdict(self, finding: Finding) -> str:
        baseline, candidate, estimate = finding.baseline, finding.candidate, finding.estimate
        if estimate.value is None:
            return f"{candidate} and {baseline} share neither their tokens nor their text, so they are not compared."
        if finding.identical:
            return f"{candidate} and {baseline} score the same on every row, so there is no p-value."
        amount = f"{abs(estimate.value):.4g} {finding.headline.unit}"
        side, merit = ("lower", "better") if estimate.value < 0 else ("higher", "worse")
        observed = f"{candidate}'s loss is {amount} {side} than {baseline}'s"
        words = judged(observed, estimate, if_clear=f"{candidate} is {merit} than {baseline} by {amount}")
        return words if finding.headline != BITS_PER_BYTE else f"{words} Their tokens differ, so bytes are compared."

    def keep(self, rows: _LossRows, pair: Pair | None) -> None:
        self._by_position[rows.model] = rows.loss_by_position()
        self._by_row[rows.model] = _row_views(pair, self.comparable(pair)[0]) if pair else []

    def views(self) -> list[AnyView]:
        shown = {model: self._by_position[model] for model in self.foremost(self._by_position, MOST_MODELS)}
        buckets = zip(*shown.values(), strict=True)
        used = [number for number, losses in enumerate(buckets) if any(loss is not None for loss in losses)]
        series = {model: [losses[number] for number in used] for model, losses in shown.items()}
        starts = [float(POSITION_EDGES[number]) for number in used]
        by_position = Lines(f"Loss by position: {self.slice}", "position in the row", "nats per token", starts, series)
        return [*(view for model in shown for view in self._by_row[model]), by_position] if used else []


def _row_views(pair: Pair, headline: Measure) -> list[AnyView]:
    """How the rows' differences are spread, and which are the largest."""
    rows, differences = pair.candidate, pair.differences(headline)
    weights = rows.column(headline.per)
    shown = ~np.isnan(differences) & (weights > 0)
    changes, numbers = differences[shown] / weights[shown], rows.table["row"].to_numpy()[shown]
    if not changes.any():
        return []
    where, label = rows.cell.label, f"change from the baseline, {headline.unit}"
    reach = np.abs(changes).max()
    counts, edges = np.histogram(changes, BINS, (-reach, reach))
    return [
        Histogram(f"Difference by row: {where}", label, edges.tolist(), {rows.model: counts.tolist()}),
        furthest_rows(f"Rows that moved most: {where}", rows.cell.slice, label, numbers, changes),
    ]


def _heat_maps(spec: Spec, comparisons: Sequence[Comparison]) -> list[AnyView]:
    """Candidates by slices, in each unit that some comparison is made in."""
    candidates = candidates_of(spec)
    slices = [each.name for each in spec.slices]
    maps: list[AnyView] = []
    for metric in sorted({each.metric for each in comparisons}) if len(candidates) >= FLEET else []:
        found = {(each.candidate, each.slice): each.estimates[metric].value for each in comparisons}
        values = [[found.get((candidate, name)) for name in slices] for candidate in candidates]
        maps.append(HeatMap(f"Every candidate against {spec.baseline}", metric, candidates, slices, values))
    return maps
