"""The comparison loop: slice by slice, each candidate's rows are set beside the baseline's.

An evaluator subclasses `Summariser` to say what is its own, and `compare` does the rest. It holds the baseline's rows
and one candidate's at a time. Rows pair up by id, since two models may have read different rows. Every interval is
asked for by `Rows.estimate` or `Pair.estimate`, and clustered by `Rows.units`.
"""

import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.ranking import Contest
from evaluators.rows_file import RowsFile
from evaluators.statistics import METHOD, TAIL, Accuracy, Clusters, Floats, Measure, all_with_holm
from evaluators.units import SliceUnits, Units
from evaluators.verdicts import Finding, plain_verdict
from evaluators.views import MOST_SLICES, foremost
from manifests.result import AnyView, Comparison, Estimate, Flips, Ranking
from manifests.rows import Row
from manifests.spec import Cell, Spec

Metrics = dict[str, Any]


class Rows:
    """One model's numbers on one slice. They are held in memory, so there should be only a few for each row.

    `table` has a line for each row, with its `id` and `group`, and goes into rows.parquet. A measure may name its
    columns, or the `derived` ones, which come first and are not written.
    """

    units: Units  # the loop sets it once the rows are read

    def __init__(self, cell: Cell, table: pa.Table, derived: Mapping[str, Floats] | None = None) -> None:
        self.cell, self.model, self.table = cell, cell.models[0], table
        self.derived = dict(derived or {})

    def column(self, name: str | None) -> Floats:
        """NaN where a row has no value. None names a column of ones."""
        if name is None:
            return np.ones(len(self.table))
        return self.derived[name] if name in self.derived else np.asarray(self.table[name].to_numpy(), np.float64)

    def value(self, measure: Measure) -> float | None:
        """The model's own figure, which is None if no row has a weight or some row's is unknown."""
        totals = self.column(measure.total)
        known = ~np.isnan(totals)
        weights = self.column(measure.per)[known]
        return measure.value(totals[known], weights) * measure.factor if weights.sum() > 0 else None

    def estimate(self, measure: Measure, tail: float = TAIL) -> Estimate:
        """The same with its interval."""
        if self.value(measure) is None:
            return Estimate(None)
        return measure.estimate(*self.counted(self.column(measure.total) * measure.factor, measure), tail)

    def counted(self, totals: Floats, measure: Measure) -> tuple[Floats, Floats, Clusters]:
        """The totals that are not NaN, with their rows' weights and clusters."""
        known = ~np.isnan(totals)
        return totals[known], self.column(measure.per)[known], self.units.clusters[:, known]


class Pair:
    """A candidate's rows beside the baseline's. Relative measures need none of the baseline's."""

    def __init__(self, baseline: Rows | None, candidate: Rows) -> None:
        self.baseline, self.candidate = baseline, candidate

    @property
    def same_tokens(self) -> bool:
        return self.baseline is None or same_tokens(self.baseline.cell, self.candidate.cell)

    @cached_property
    def _places(self) -> tuple[npt.NDArray[np.intp], npt.NDArray[np.int32]]:
        """Where the candidate and the baseline have the rows that both have."""
        assert self.baseline
        places = partners(self.candidate.table["id"], self.baseline.table["id"])
        return np.flatnonzero(places >= 0), places[places >= 0]

    def differences(self, measure: Measure) -> Floats:
        """For each of the candidate's rows, its total less the baseline's, or NaN if it has no partner.

        All are NaN unless the two weigh every row alike.
        """
        totals = self.candidate.column(measure.total)
        if measure.relative:
            return totals * measure.factor
        assert self.baseline, f"{measure.name} is not relative, so it needs the baseline's rows"
        differences, (own, theirs) = np.full(len(totals), np.nan), self._places
        if np.array_equal(self.candidate.column(measure.per)[own], self.baseline.column(measure.per)[theirs]):
            differences[own] = (totals[own] - self.baseline.column(measure.total)[theirs]) * measure.factor
        return differences

    def estimate(self, measure: Measure, tail: float = TAIL) -> Estimate:
        if measure.relative:
            return self.candidate.estimate(measure, tail)
        return measure.estimate_difference(*self.candidate.counted(self.differences(measure), measure), tail)

    def flips(self, measure: Accuracy) -> Flips:
        differences = self.differences(measure)
        return Flips(int((differences > 0).sum()), int((differences < 0).sum()))


R = TypeVar("R", bound=Rows)


class Summariser(ABC, Generic[R]):
    """An evaluator's own part in summarising one slice. It must have `measures` and `read`; the rest is optional."""

    measures: Sequence[Measure]  # the headline first
    ranking: Ranking | None = None  # the loop sets it before it asks for the views
    needs_baseline = True  # False where `compute` compares, so that the baseline has no cell of its own

    def __init__(self, spec: Spec, cells: Sequence[FinishedCell]) -> None:
        self.spec, self.slice = spec, cells[0].cell.slice
        self.cells = cells  # one for each model, with the baseline's first unless it was dropped
        self.baseline = spec.baseline or ""
        self.planned = len(candidates_of(spec))  # dropped candidates count too

    @abstractmethod
    def read(self, finished: FinishedCell, baseline: R | None) -> R:
        """The cell's chunks as a line for each row."""

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        """The slice's rows, under the ids that `read` gives and without what it ignores. Equal ones count once."""
        return rows_of(self.slice)

    def metrics(self, rows: R) -> Metrics:
        """The cell's own figures."""
        return {"rows": len(rows.table)} | {each.name: rows.value(each) for each in self.measures}

    def comparable(self, pair: Pair) -> Sequence[Measure]:
        """The measures that mean the same for both models, the headline first. The others get no value."""
        return self.measures

    def verdict(self, finding: Finding) -> str:
        return plain_verdict(finding)

    def keep(self, rows: R, pair: Pair | None) -> None:
        """Keep the little that `views` needs of each model in turn. Only a candidate that is compared has a pair."""

    def views(self) -> Sequence[AnyView]:
        """The slice's figures. Only the first few slices are asked."""
        return ()

    def foremost(self, models: Collection[str], most: int) -> list[str]:
        """Those to draw, where not all can be."""
        return foremost(models, most, self.baseline, self.ranking)


def compare(finished: Finished, summariser: Callable[[Spec, Sequence[FinishedCell]], Summariser[R]]) -> Summary:
    """Summarise every slice with a summariser of its own, and write rows.parquet."""
    metrics: dict[str, dict[str, Metrics]] = {}
    comparisons: list[Comparison] = []
    views: list[AnyView] = []
    notes, rankings = [], []
    with RowsFile(finished.folder) as rows_file:
        for number, (name, cells) in enumerate(by_slice(finished).items()):
            own = summariser(finished.spec, cells)
            with tempfile.TemporaryFile(dir=finished.folder) as file:
                units, contest = SliceUnits(own.scored_rows(finished.rows)), Contest(file)
                metrics[name], findings = _read_slice(own, units, rows_file, contest)
                comparisons += (concluded := _conclude(own, findings))
                own.ranking = contest.ranking(concluded, own.planned)
            rankings += [own.ranking] if own.ranking else []
            views += own.views() if number < MOST_SLICES else ()
            if own.needs_baseline and own.cells and own.baseline not in metrics[name]:
                notes.append(f"The baseline was dropped on {name}, so nothing is compared there.")
    in_order = [_cell_metrics(each.cell, metrics[each.cell.slice]) for each in finished.cells]
    return Summary(in_order, comparisons, views, notes, rankings=rankings, interval_method=METHOD)


def _read_slice(
    own: Summariser[R], units: SliceUnits, rows_file: RowsFile, contest: Contest
) -> tuple[dict[str, Metrics], list[Finding]]:
    """Each model's metrics, and what was found of each candidate."""
    baseline: R | None = None
    metrics, findings = {}, []
    for each in own.cells:
        rows = own.read(each, baseline)
        rows.units = units.of(rows.table)
        rows_file.write(rows.cell, rows.table)
        metrics[rows.model] = own.metrics(rows)
        pair = Pair(baseline, rows) if baseline or not own.needs_baseline else None
        own.keep(rows, pair)
        if pair:
            findings.append(_find(own, pair, metrics[rows.model]))
            _enter(contest, own, pair)
        elif rows.model == own.baseline:
            baseline = rows
        del rows, pair  # before the next candidate's are read
    return metrics, findings


def _enter(contest: Contest, own: Summariser[R], pair: Pair) -> None:
    rows, measures = pair.candidate, [each for each in own.comparable(pair) if each.better and own.planned > 1]
    found = {each: (pair.differences(each), rows.column(each.per)) for each in measures}
    contest.enter(rows.model, rows.table["id"], rows.units.clusters, found)


def _find(own: Summariser[R], pair: Pair, metrics: Metrics) -> Finding:
    comparable = own.comparable(pair)
    headline = (comparable or own.measures)[0]
    rows = pair.candidate
    differences = pair.differences(headline) if comparable else np.full(len(rows.table), np.nan)
    paired = ~np.isnan(differences)
    counted = paired & (rows.column(headline.per) > 0)
    tail = TAIL / max(own.planned, 1)  # Bonferroni's, so that all the slice's intervals hold together
    widened = f" Its intervals are widened for {own.planned:,} candidates." if own.planned > 1 else ""
    return Finding(
        own.baseline,
        rows.model,
        headline,
        {each.key: pair.estimate(each, tail) if each in comparable else Estimate(None) for each in own.measures},
        metrics,
        rows=len(rows.table),
        paired_rows=int(paired.sum()),
        identical=not differences[paired].any(),
        same_tokens=pair.same_tokens,
        units=rows.units.count(counted),
        basis=f"It rests on {rows.units.in_words(counted)}.{widened}" if counted.any() else None,
        flips={each.key: pair.flips(each) for each in comparable if isinstance(each, Accuracy)},
    )


def _conclude(own: Summariser[R], findings: Sequence[Finding]) -> list[Comparison]:
    """One slice's comparisons, adjusted for the number of candidates that were planned on it."""
    estimates = all_with_holm({each.candidate: each.estimates for each in findings}, own.planned)
    adjusted = [replace(each, estimates=estimates[each.candidate]) for each in findings]
    return [
        Comparison(
            each.baseline,
            each.candidate,
            own.slice,
            each.headline.key,
            each.estimates,
            own.verdict(each),
            each.units,
            each.basis,
            flips=each.flips,
        )
        for each in adjusted
    ]


def _cell_metrics(cell: Cell, by_model: Mapping[str, Metrics]) -> Metrics:
    """A cell with no model of its own reports on all that were read from it, and on several under their names."""
    if cell.model:
        return by_model[cell.model]
    if len(by_model) == 1:
        return next(iter(by_model.values()))
    return {f"{model}.{name}": value for model, metrics in by_model.items() for name, value in metrics.items()}


def by_slice(finished: Finished) -> dict[str, list[FinishedCell]]:
    """Each slice's cells, with the baseline's first unless it was dropped."""
    cells = defaultdict(list)
    for each in sorted(finished.cells, key=lambda each: each.cell.model != finished.spec.baseline):
        cells[each.cell.slice].append(each)
    return {each.name: cells[each.name] for each in finished.spec.slices if each.name in cells}


def candidates_of(spec: Spec) -> list[str]:
    return [model.name for model in spec.models if model.name != spec.baseline]


def same_tokens(one: Cell, other: Cell) -> bool:
    """Figures per token can be compared only when the ids are identical and mean the same."""
    return (one.tokens.artifact, one.tokens.vocabulary) == (other.tokens.artifact, other.tokens.vocabulary)


def partners(ids: pa.ChunkedArray, baseline_ids: pa.ChunkedArray) -> npt.NDArray[np.int32]:
    """Where the baseline has each of the rows, or -1."""
    return np.asarray(pc.index_in(ids, baseline_ids).fill_null(-1))


def join_turns(table: pa.Table, largest: Collection[str] = ()) -> pa.Table:
    """A chat row whose turns were rendered apart has a line for each. They stand side by side, perhaps in two chunks.

    Numbers are added up, except in the columns of which the `largest` is kept. All else comes from the first line.
    """
    firsts = np.flatnonzero(np.diff(table["row"].to_numpy(), prepend=-1))
    if len(firsts) == len(table):
        return table
    joined = table.take(firsts)
    for number, field in enumerate(table.schema):
        if field.name != "row" and (pa.types.is_integer(field.type) or pa.types.is_floating(field.type)):
            combine = np.maximum if field.name in largest else np.add
            values = combine.reduceat(table[field.name].to_numpy(), firsts)
            joined = joined.set_column(number, field, pa.array(values, from_pandas=True).cast(field.type))
    return joined


def path_metric(paths: Iterable[str]) -> dict[str, str]:
    """A cell's `path`, from those of its chunks."""
    return {"path": "; ".join(sorted(set(paths) - {""}))}
