"""Writes `activations.zarr` a cell at a time, and says how far each model's states have moved from the baseline's."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from artifactstore.plugin import Finished, Summary
from evaluators.activations.params import Params
from evaluators.activations.saved import Saved
from evaluators.activations.shift import metric_names
from evaluators.paired import by_slice, dropped_baselines, in_order, same_tokens
from evaluators.rows_file import RowsFile
from evaluators.verdicts import interval_words, pairing_words
from evaluators.views import MOST_SERIES, MOST_SLICES
from manifests.result import AnyView, Comparison, Estimate, HeatMap, Lines

ARRAYS = "activations.zarr"


def summarise_states(finished: Finished, params: Params) -> Summary:
    # Each of zarr's threads would keep the memory of the shards that it has handled.
    zarr.config.set({"threading.max_workers": 1})
    root = zarr.create_group(finished.folder / ARRAYS, attributes={"site": params.site})
    metrics, comparisons = {}, []
    views: list[AnyView] = []
    with RowsFile(finished.folder) as rows_file:
        for number, (name, cells) in enumerate(by_slice(finished).items()):
            baseline = None
            for each in cells:
                model = each.cell.models[0]
                saved = Saved(each, root.create_group(f"{model}/{name}"), params, baseline, finished.folder)
                _consolidate(finished.folder / ARRAYS / model / name)
                rows_file.write(each.cell, _rows(saved, params))
                metrics[model, name] = saved.metrics()
                if baseline:
                    comparisons.append(_compare(baseline, saved, params))
                elif model == finished.spec.baseline:
                    baseline = saved
            if number < MOST_SLICES:
                by_model = {each.cell.models[0]: metrics[each.cell.models[0], name] for each in cells}
                views += _views(name, by_model, params)
    _consolidate(finished.folder / ARRAYS)
    notes, has_ids = dropped_baselines(finished), "tokens" in params.pools
    return Summary(in_order(finished, metrics), comparisons, views, notes, contains_inputs=has_ids)


def _consolidate(group: Path) -> None:
    """xarray warns of a group without this index of its arrays, and zarr warns that the index is its own extension."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        zarr.consolidate_metadata(group)


def _rows(saved: Saved, params: Params) -> pa.Table:
    table, unknown = saved.labels, np.full(len(saved.labels), np.nan)
    for pool in params.pools:
        found = saved.shifts[pool].by_row() if pool in saved.shifts else {}
        for name in metric_names(pool):
            table = table.append_column(name, pa.array(found.get(name, unknown), from_pandas=True))
    return table


def _compare(baseline: Saved, saved: Saved, params: Params) -> Comparison:
    estimates = {name: Estimate(None) for pool in params.pools for name in metric_names(pool)}
    for shift in saved.shifts.values():
        estimates |= shift.estimates(saved.labels["group"])
    pool = next(iter(saved.shifts), params.pools[0])
    names = (baseline.cell.models[0], saved.cell.models[0], saved.cell.slice)
    return Comparison(*names, metric_names(pool)[0], estimates, _verdict(baseline, saved, estimates))


def _verdict(baseline: Saved, saved: Saved, estimates: Mapping[str, Estimate]) -> str:
    before, after = baseline.cell.model, saved.cell.model
    if not saved.shifts:
        reason = "read different tokens" if saved.is_shaped_like(baseline) else "have states of different shapes"
        return f"{after} and {before} {reason}, so they are not compared."
    pool, shift = next(iter(saved.shifts.items()))
    if not shift.paired_rows:
        return f"{after} and {before} have no row that can be compared."
    relative, _, cosine = (estimates[name] for name in metric_names(pool))
    pairing = pairing_words(shift.paired_rows, len(saved.labels), same_tokens(baseline.cell, saved.cell))
    if not relative.value:
        return f"{after} and {before} have the same {pool} states on every row.{pairing}"
    by_layer = next(iter(shift.by_layer().values()))
    most = f", and most in layer {saved.facts.layers[int(np.argmax(by_layer))]} ({max(by_layer):.2%})"
    return (
        f"{after}'s {pool} states lie {relative.value:.2%} of their length from {before}'s "
        f"({interval_words(relative, '.2%')}){most if len(by_layer) > 1 else ''}. "
        f"Their mean cosine is {cosine.value:.5f}.{pairing}"
    )


def _views(slice_name: str, metrics: Mapping[str, Mapping[str, Any]], params: Params) -> list[AnyView]:
    """Lines for a few models in numbered layers, and otherwise a heat map."""
    views: list[AnyView] = []
    for pool in params.pools:
        relative, _, cosine = metric_names(pool)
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
