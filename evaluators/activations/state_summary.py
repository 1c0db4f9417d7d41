"""Writes `activations.zarr` a cell at a time, and says how far each model's states have moved from the baseline's."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.slices.stored import unanswered
from evaluators.activations.arrays import Appender, GroupSums, write_labels
from evaluators.activations.pools import Array, ChunkFacts, Params, Pool, vectors_per_row
from evaluators.facts import LABELS
from evaluators.paired import Metrics, Pair, Rows, Summariser, compare, path_metric, same_tokens
from evaluators.statistics import Distance, Measure
from evaluators.units import partners
from evaluators.verdicts import Finding, interval_words, pairing_words
from evaluators.views import MOST_SERIES
from manifests.result import AnyView, HeatMap, Lines
from manifests.rows import Row
from manifests.spec import Spec

ARRAYS = "activations.zarr"
_LIMITS = {"relative_shift": (0.0, np.inf), "shift_norm": (0.0, np.inf), "cosine": (-1.0, 1.0)}


def measures_of(*pools: Pool) -> list[Measure]:
    return [
        Distance(f"{pool}_{name}", f"{pool}_{name}", relative=True, lowest=lowest, highest=highest)
        for pool in pools
        for name, (lowest, highest) in _LIMITS.items()
    ]


def summarise_states(finished: Finished, params: Params) -> Summary:
    # Each of zarr's threads would keep the memory of the shards that it has handled.
    zarr.config.set({"threading.max_workers": 1})
    root = zarr.create_group(finished.folder / ARRAYS, attributes={"site": params.site})
    summary = compare(finished, partial(_States, params=params, root=root, folder=finished.folder))
    _consolidate(finished.folder / ARRAYS)
    return replace(summary, contains_inputs="tokens" in params.pools)


def _consolidate(group: Path) -> None:
    """xarray warns of a group without this index of its arrays, and zarr warns that the index is its own extension."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        zarr.consolidate_metadata(group)


def flat(table: pa.Table, column: str) -> Array:
    """A column's lists, end to end and not copied."""
    (lists,) = table.select([column]).combine_chunks()[column].chunks
    return np.asarray(lists.flatten())


def unpack(table: pa.Table, pool: Pool) -> Array:
    facts = ChunkFacts.of(table)
    return flat(table, pool).reshape(-1, len(facts.layers), facts.width)


class _Shift:
    """How far one pool's states lie from the baseline's, for each row and layer. It keeps three numbers a row."""

    def __init__(
        self, pool: Pool, group: zarr.Group, dimensions: dict[str, int], baseline: zarr.Group, places: Array | None
    ) -> None:
        """`places` is where the baseline has each line, or -1. With None, the two have the same lines."""
        self._places, self._lines_done = places, 0
        self.measures = measures_of(pool)
        self._baseline = zarr.open_array(baseline.store_path / pool, mode="r")
        self._norms = Appender(group, f"{pool}_shift_norm", dimensions, np.float32)
        self._cosines = Appender(group, f"{pool}_cosine", dimensions, np.float32)
        self._layer_totals = np.zeros((len(self.measures), dimensions["layer"]))
        self._row_means: list[Array] = []
        self.paired_rows = 0

    def add(self, vectors: Array, per_row: Array) -> None:
        lines = np.arange(len(vectors)) + self._lines_done
        self._lines_done += len(vectors)
        places = lines if self._places is None else self._places[lines]
        measures = np.full((len(vectors), *self._layer_totals.shape), np.nan)
        if (paired := places >= 0).any():
            measures[paired] = _distances(vectors if paired.all() else vectors[paired], self._read(places[paired]))
        self._norms.append(measures[:, 1])
        self._cosines.append(measures[:, 2])
        by_row = np.add.reduceat(measures, np.cumsum(per_row) - per_row) / per_row[:, None, None]
        # A state of length zero has no direction, so its row counts as little as one with no partner.
        sound = np.isfinite(by_row.sum(axis=(1, 2)))
        self._layer_totals += by_row[sound].sum(axis=0)
        self.paired_rows += int(sound.sum())
        self._row_means.append(np.where(sound[:, None], by_row.mean(axis=2), np.nan))

    def _read(self, lines: Array) -> Array:
        in_a_run = (np.diff(lines) == 1).all()
        return np.asarray(self._baseline.oindex[slice(lines[0], lines[-1] + 1) if in_a_run else lines])

    def by_row(self) -> dict[str, Array]:
        """Each row's mean over the layers, or NaN."""
        return {
            each.total: values for each, values in zip(self.measures, np.concatenate(self._row_means).T, strict=True)
        }

    def by_layer(self) -> dict[str, list[float]]:
        """Each layer's mean over the rows."""
        means = (self._layer_totals / self.paired_rows).tolist()
        return {f"{each.name}_by_layer": values for each, values in zip(self.measures, means, strict=True)}


def _distances(states: Array, baseline: Array) -> Array:
    """[vectors, measures, layers], in the order of `measures_of`."""
    moved = np.subtract(states, baseline, dtype=np.float32)
    norm, squared_length = np.sqrt(_dot(moved, moved)), _dot(baseline, baseline)
    with np.errstate(divide="ignore", invalid="ignore"):
        cosine = _dot(states, baseline) / np.sqrt(_dot(states, states) * squared_length)
        return np.stack([norm / np.sqrt(squared_length), norm, cosine.clip(-1, 1)], axis=1)


def _dot(one: Array, other: Array) -> Array:
    return np.asarray(np.einsum("vlw,vlw->vl", one, other, dtype=np.float64))


class _StateRows(Rows):
    """One cell, streamed into its zarr group a chunk at a time. What stays in memory is each row's labels and shift."""

    def __init__(
        self, finished: FinishedCell, group: zarr.Group, params: Params, baseline: "_StateRows | None", work: Path
    ) -> None:
        self.cell, self.group, self._params = finished.cell, group, params
        self.facts = ChunkFacts.of(next(finished.outputs()))
        self.paths: set[str] = set()
        self._shape = {"layer": len(self.facts.layers), "hidden": self.facts.width}
        self.shifts = self._shifts(finished, baseline) if baseline and self.is_shaped_like(baseline) else {}
        with ExitStack() as files:
            shape = (len(self.facts.layers), self.facts.width)
            by_row: list[Pool] = [pool for pool in params.pools if pool != "tokens"]
            sums = {pool: files.enter_context(GroupSums(work, shape)) for pool in by_row}
            labels = self._write_states(finished.outputs(), sums)
            self._write_means(sums)
        super().__init__(finished.cell, self._with_shifts(labels))
        self._write_labels()

    def is_shaped_like(self, other: "_StateRows") -> bool:
        return (self.facts.layers, self.facts.width) == (other.facts.layers, other.facts.width)

    def _lines(self, pool: Pool) -> dict[str, int]:
        return {"token": self.cell.tokens.tokens} if pool == "tokens" else {"row": self.cell.tokens.rows}

    def _shifts(self, finished: FinishedCell, baseline: "_StateRows") -> dict[Pool, _Shift]:
        places, pools = None, list(self._params.pools)
        if not same_tokens(self.cell, baseline.cell):
            ids = pa.chunked_array([table["id"].to_pylist() for table in finished.outputs()])
            places, pools = partners(ids, baseline.table["id"]), [pool for pool in pools if pool != "tokens"]
        layers = {"layer": len(self.facts.layers)}
        return {pool: _Shift(pool, self.group, self._lines(pool) | layers, baseline.group, places) for pool in pools}

    def _write_states(self, tables: Iterable[pa.Table], sums: dict[Pool, GroupSums]) -> pa.Table:
        pools, dtype = self._params.pools, self._params.save_as
        arrays = {pool: Appender(self.group, pool, self._lines(pool) | self._shape, dtype) for pool in pools}
        ids = Appender(self.group, "token_ids", self._lines("tokens"), np.int32) if "tokens" in pools else None
        labels, lengths = [], []
        for table in tables:
            self.paths.add(ChunkFacts.of(table).path)
            # `take` copies, and so lets go of the buffer that the labels share with the states.
            labels.append(table.select(LABELS).take(np.arange(len(table))))
            for pool in pools:
                vectors = unpack(table, pool)
                arrays[pool].append(vectors)
                if pool in sums:
                    sums[pool].add(table["group"], vectors)
                if pool in self.shifts:
                    self.shifts[pool].add(vectors, vectors_per_row(table, pool))
            if ids:
                ids.append(flat(table, "token_ids"))
                lengths.append(vectors_per_row(table, "tokens"))
        for array in arrays.values():
            array.require_full()
        if ids:
            write_labels(self.group, "offsets", "boundary", np.cumsum(np.concatenate([[0], *lengths])))
        return pa.concat_tables(labels)

    def _write_means(self, sums: dict[Pool, GroupSums]) -> None:
        sizes = next(iter(sums.values())).rows if sums else {}
        if not sizes:
            return
        names = sorted(sizes)
        write_labels(self.group, "group_name", "group_name", np.array(names, object))
        write_labels(self.group, "group_rows", "group_name", np.array([sizes[name] for name in names]))
        for pool, totals in sums.items():
            dimensions = {"group_name": len(names)} | self._shape
            array = Appender(self.group, f"{pool}_by_group", dimensions, self._params.save_as)
            for mean in totals.means(names):
                array.append(mean[None])

    def _with_shifts(self, table: pa.Table) -> pa.Table:
        found = {name: values for shift in self.shifts.values() for name, values in shift.by_row().items()}
        unknown = np.full(len(table), np.nan)
        for each in measures_of(*self._params.pools):
            table = table.append_column(each.total, pa.array(found.get(each.total, unknown), from_pandas=True))
        return table

    def _write_labels(self) -> None:
        write_labels(self.group, "layer", "layer", np.array(self.facts.layers, object))
        write_labels(self.group, "row", "row", self.table["row"].to_numpy())
        for name in ("id", "group"):
            write_labels(self.group, name, "row", self.table[name].fill_null("").to_numpy())


class _States(Summariser[_StateRows]):
    def __init__(
        self, spec: Spec, cells: Sequence[FinishedCell], params: Params, root: zarr.Group, folder: Path
    ) -> None:
        super().__init__(spec, cells)
        self.measures = measures_of(*params.pools)
        self._params, self._root, self._folder = params, root, folder
        self._metrics: dict[str, Metrics] = {}  # by model
        self._compared: dict[str, list[Pool]] = {}  # by model

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        rows = rows_of(self.slice)
        return map(unanswered, rows) if any("prompt" in pool for pool in self._params.pools) else rows

    def read(self, finished: FinishedCell, baseline: _StateRows | None) -> _StateRows:
        place = f"{finished.cell.model}/{self.slice}"
        rows = _StateRows(finished, self._root.create_group(place), self._params, baseline, self._folder)
        _consolidate(self._folder / ARRAYS / place)
        self._compared[rows.model] = list(rows.shifts)
        return rows

    def metrics(self, rows: _StateRows) -> Metrics:
        metrics: Metrics = {"rows": len(rows.table), "tokens": rows.cell.tokens.tokens}
        metrics |= {"layers": len(rows.facts.layers), "hidden": rows.facts.width, "layer_names": rows.facts.layers}
        for shift in rows.shifts.values():
            metrics |= shift.by_layer() if shift.paired_rows else {}
        self._metrics[rows.model] = metrics | path_metric(rows.paths)
        return self._metrics[rows.model]

    def comparable(self, pair: Pair) -> Sequence[Measure]:
        return measures_of(*self._compared[pair.candidate.model])

    def verdict(self, finding: Finding) -> str:
        if pools := self._compared[finding.candidate]:
            return _shift_words(finding, pools[0])
        alike = all(finding.metrics[key] == self._metrics[self.baseline][key] for key in ("layer_names", "hidden"))
        reason = "read different tokens" if alike else "have states of different shapes"
        return f"{finding.candidate} and {finding.baseline} {reason}, so they are not compared."

    def views(self) -> list[AnyView]:
        return _views(self.slice, self._metrics, self._params)


def _shift_words(finding: Finding, pool: Pool) -> str:
    before, after = finding.baseline, finding.candidate
    if not finding.paired_rows:
        return f"{after} and {before} have no row that can be compared."
    relative, _, cosine = (finding.estimates[each.key] for each in measures_of(pool))
    pairing = pairing_words(finding.paired_rows, finding.rows, finding.same_tokens)
    if not relative.value:
        return f"{after} and {before} have the same {pool} states on every row.{pairing}"
    by_layer = finding.metrics[f"{finding.headline.name}_by_layer"]
    most = f", and most in layer {finding.metrics['layer_names'][int(np.argmax(by_layer))]} ({max(by_layer):.2%})"
    return (
        f"{after}'s {pool} states lie {relative.value:.2%} of their length from {before}'s "
        f"({interval_words(relative, '.2%')}){most if len(by_layer) > 1 else ''}. "
        f"Their mean cosine is {cosine.value:.5f}.{pairing}"
    )


def _views(slice_name: str, metrics: Mapping[str, Mapping[str, Any]], params: Params) -> list[AnyView]:
    """Lines for a few models in numbered layers, and otherwise a heat map."""
    views: list[AnyView] = []
    for pool in params.pools:
        relative, _, cosine = (each.name for each in measures_of(pool))
        for name, label in ((relative, "distance from the baseline, over its length"), (cosine, "cosine")):
            series = {model: found[key] for model, found in metrics.items() if (key := f"{name}_by_layer") in found}
            if not series:
                continue
            layers = metrics[next(iter(series))]["layer_names"]
            title = f"{'Cosine' if name == cosine else 'Shift'} by layer: {pool} on {slice_name}"
            if len(series) <= MOST_SERIES and len(layers) > 1 and all(map(str.isdecimal, layers)):
                order = sorted(range(len(layers)), key=lambda place: int(layers[place]))
                in_order = {model: [values[place] for place in order] for model, values in series.items()}
                views.append(Lines(title, "layer", label, [float(layers[place]) for place in order], in_order))
            else:
                views.append(HeatMap(title, label, list(series), layers, list(series.values())))
    return views
