"""The comparison loop: slice by slice, each candidate's rows are set beside the baseline's.

An evaluator subclasses `Summariser` to say what is its own, and `compare` does the rest. It holds the baseline's rows
and one candidate's at a time. Rows pair up by id, since two models may have read different rows. Every interval is
asked for by `Rows.estimate` or `Pair.estimate`, and clustered by `Rows.units`.
"""

import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from artifactstore.globs import natural_order
from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.text import count
from evaluators.facts import Facts
from evaluators.ranking import Ranker
from evaluators.row_columns import RowColumns, column_types
from evaluators.rows_file import RowsFile
from evaluators.statistics import METHOD, TAIL, Accuracy, Clusters, Floats, Measure, all_with_holm
from evaluators.units import SliceUnits, Units, partners
from evaluators.verdicts import Finding, plain_verdict
from evaluators.views import MOST_SLICES, foremost
from manifests.result import AnyView, Breakdown, Comparison, Estimate, Flips, Ranking
from manifests.rows import Row
from manifests.spec import Cell, Spec

Metrics = dict[str, Any]


class Rows:
    """One model's numbers on one slice. They are held in memory, so there should be only a few for each row.

    `table` has a line for each row, with its `id` and `group`, and goes into rows.parquet. A measure may name its
    columns, or the `derived` ones, which come first and are not written.
    """

    units: Units  # the loop sets it once the rows are read
    paths: Collection[str] = ()  # the fast paths that computed them

    def __init__(self, cell: Cell, table: pa.Table, derived: Mapping[str, Floats] | None = None) -> None:
        self.cell, self.model, self.table = cell, cell.models[0], table
        self.derived = dict(derived or {})

    @staticmethod
    def of_chunks(finished: FinishedCell, columns: Sequence[str] | None = None) -> "Rows":
        """For chunks that have `Facts`, and a line for each row."""
        chunks = [chunk.select(columns) if columns else chunk for chunk in finished.outputs()]
        rows = Rows(finished.cell, pa.concat_tables(chunks))
        rows.paths = {Facts.of(chunk).path for chunk in chunks}
        return rows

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

    def take(self, lines: npt.NDArray[np.int64]) -> Self:
        """Some of the rows, for a breakdown."""
        part = copy(self)
        part.table, part.units = self.table.take(lines), self.units.take(lines)
        part.derived = {name: values[lines] for name, values in self.derived.items()}
        return part


class Pair:
    """A candidate's rows beside the baseline's. Relative measures need none of the baseline's."""

    def __init__(self, baseline: Rows | None, candidate: Rows) -> None:
        self.baseline, self.candidate = baseline, candidate

    @property
    def same_tokens(self) -> bool:
        return self.baseline is None or same_tokens(self.baseline.cell, self.candidate.cell)

    @property
    def same_targets(self) -> bool:
        return self.baseline is None or same_targets(self.baseline.cell, self.candidate.cell)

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
Listener = Callable[[R, Pair | None], None]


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
        return self.figures(rows) | (path_metric(rows.paths) if rows.paths else {})

    def figures(self, rows: R) -> Metrics:
        """Those that follow from the table alone, and so can be given for any part of it."""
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
    breakdowns: list[Breakdown] = []
    views: list[AnyView] = []
    notes, rankings = [], []
    bound, types = {each.name: each for each in finished.spec.slices}, column_types(finished)
    with RowsFile(finished.folder) as rows_file:
        for number, (name, cells) in enumerate(by_slice(finished).items()):
            own = summariser(finished.spec, cells)
            scored = partial(own.scored_rows, finished.rows)
            columns = RowColumns(bound[name], scored, types)
            parts = [_ByValue(own, by, columns) for by in bound[name].by]
            with tempfile.TemporaryFile(dir=finished.folder) as file:
                ranker = Ranker(file)
                listeners: list[Listener[R]] = [partial(_write, rows_file, columns), partial(_rank, ranker, own)]
                listeners += [part.add for part in parts]
                metrics[name], findings = _read_slice(own, SliceUnits(scored()), listeners)
                comparisons += (concluded := _conclude(name, findings, own.planned, own.verdict))
                own.ranking = ranker.ranking(concluded, own.planned)
            rankings += [own.ranking] if own.ranking else []
            breakdowns += [each for part in parts for each in part.breakdowns()]
            views += own.views() if number < MOST_SLICES else ()
            if own.needs_baseline and own.cells and own.baseline not in metrics[name]:
                notes.append(f"The baseline was dropped on {name}, so nothing is compared there.")
    in_order = [_cell_metrics(each.cell, metrics[each.cell.slice]) for each in finished.cells]
    return Summary(
        in_order, comparisons, views, notes, rankings=rankings, breakdowns=breakdowns, interval_method=METHOD
    )


def gateable(measures: Sequence[Measure], comparable: Sequence[Measure]) -> list[str]:
    """For a `Plan`: each model's own figures, and the differences in what is `comparable`, which needs a candidate."""
    return [*(each.key for each in comparable), *(each.name for each in measures if not each.relative)]


class _ByValue(Generic[R]):
    """One slice's figures for each value of one column. All its intervals hold together."""

    def __init__(self, own: Summariser[R], by: str, columns: RowColumns) -> None:
        self._own, self._by, self._columns = own, by, columns
        self._baseline: dict[str, R] = {}
        self._metrics: dict[str, dict[str, Metrics]] = defaultdict(dict)  # by value and model
        self._findings: list[tuple[str, Finding]] = []

    def add(self, rows: R, pair: Pair | None) -> None:
        values = self._columns.column(self._by, rows.table).fill_null("")
        groups = pa.table({"value": values, "line": np.arange(len(values))}).group_by("value", use_threads=False)
        found = groups.aggregate([("line", "list")])
        comparable = self._own.comparable(pair) if pair else ()
        for value, lines in zip(found["value"].to_pylist(), found["line_list"], strict=True):
            part = rows.take(lines.values.to_numpy())
            figures = self._metrics[value][rows.model] = self._own.figures(part)
            if pair is None:
                self._baseline[value] = part
            elif pair.baseline is None or value in self._baseline:
                of_value = Pair(self._baseline.get(value), part)
                self._findings.append((value, _find(self._own, of_value, comparable, figures, (len(found), self._by))))

    def breakdowns(self) -> list[Breakdown]:
        tests = len(self._metrics) * self._own.planned
        concluded = _conclude(self._own.slice, [finding for _, finding in self._findings], tests, plain_verdict)
        by_value = defaultdict(list)
        for (value, _), comparison in zip(self._findings, concluded, strict=True):
            by_value[value].append(comparison)
        values = sorted(self._metrics, key=natural_order)
        return [Breakdown(self._own.slice, self._by, v, self._metrics[v], tuple(by_value[v])) for v in values]


def _read_slice(
    own: Summariser[R], units: SliceUnits, listeners: Sequence[Listener[R]]
) -> tuple[dict[str, Metrics], list[Finding]]:
    """Each model's metrics, and what was found of each candidate. The listeners are given each model's rows."""
    baseline: R | None = None
    metrics, findings = {}, []
    for each in own.cells:
        rows = own.read(each, baseline)
        rows.units = units.of(rows.table)
        metrics[rows.model] = _with_intervals(own, rows, own.metrics(rows))
        pair = Pair(baseline, rows) if baseline or not own.needs_baseline else None
        for listener in (*listeners, own.keep):
            listener(rows, pair)
        if pair:
            findings.append(_find(own, pair, own.comparable(pair), metrics[rows.model]))
        elif rows.model == own.baseline:
            baseline = rows
        del rows, pair  # before the next candidate's are read
    return metrics, findings


def _write(rows_file: RowsFile, columns: RowColumns, rows: Rows, pair: Pair | None) -> None:
    rows_file.write(rows.cell, columns.added_to(rows.table))


def _rank(ranker: Ranker, own: Summariser[R], rows: R, pair: Pair | None) -> None:
    if pair and own.planned > 1:
        found = {each: (pair.differences(each), rows.column(each.per)) for each in own.comparable(pair) if each.better}
        ranker.add(rows.model, rows.table["id"], rows.units.clusters, found)


def _with_intervals(own: Summariser[R], rows: R, metrics: Metrics) -> Metrics:
    """Of the model's own figures: those that the gate judges, or all where it stands alone."""
    judged = {rule.metric for rule in own.spec.rules_on(own.slice)}
    wanted = [each for each in own.measures if not each.relative and (each.name in judged or not own.planned)]
    tail = TAIL / max(own.planned, 1) if own.spec.any_candidate_will_do else TAIL
    intervals = {each.name: rows.estimate(each, tail).ci95 for each in wanted}
    return metrics | {"ci95": metrics.get("ci95", {}) | intervals} if intervals else metrics


def _find(
    own: Summariser[R], pair: Pair, comparable: Sequence[Measure], metrics: Metrics, among: tuple[int, str] = (1, "")
) -> Finding:
    """`among` says, for a breakdown, how many values there are and of which column."""
    headline = (comparable or own.measures)[0]
    rows = pair.candidate
    differences = pair.differences(headline) if comparable else np.full(len(rows.table), np.nan)
    paired = ~np.isnan(differences)
    counted = paired & (rows.column(headline.per) > 0)
    values, by = among
    tail = TAIL / max(own.planned, 1) / values  # Bonferroni's, so that all the slice's intervals hold together
    several = [count(own.planned, "candidate")] * (own.planned > 1) + [f"{values:,} values of {by}"] * (values > 1)
    widened = f" Its intervals are widened for {' and '.join(several)}." if several else ""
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


def _conclude(
    slice_name: str, findings: Sequence[Finding], tests: int, verdict: Callable[[Finding], str]
) -> list[Comparison]:
    """Comparisons on one slice, adjusted for the number that were planned."""
    estimates = all_with_holm([each.estimates for each in findings], tests)
    adjusted = [replace(each, estimates=own) for each, own in zip(findings, estimates, strict=True)]
    return [
        Comparison(
            each.baseline,
            each.candidate,
            slice_name,
            each.headline.key,
            each.estimates,
            verdict(each),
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
    """Whether the ids are identical and mean the same."""
    return (one.tokens.artifact, one.tokens.vocabulary) == (other.tokens.artifact, other.tokens.vocabulary)


def same_targets(one: Cell, other: Cell) -> bool:
    """Figures per token can be compared only when this holds. What comes before the targets may differ."""
    ours, theirs = ((each.tokens.target_ids, each.tokens.vocabulary) for each in (one, other))
    return same_tokens(one, other) or (one.tokens.target_ids is not None and ours == theirs)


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
