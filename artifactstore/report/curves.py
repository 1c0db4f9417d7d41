"""The figures of a sweep: each slice's learning curve, and how far the first few candidates are from the best."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from artifactstore.leaders import with_step
from artifactstore.report.contents import by_metric
from artifactstore.report.figures import (
    COLOURS,
    DASHES,
    HALF,
    INK,
    MUTED,
    PLAIN_NUMBERS,
    Picture,
    label_of,
    label_series,
    limits_of,
    name_rows,
    new_axes,
    picture_of,
    series_axes,
)
from artifactstore.text import listed
from manifests.result import AnyView, Comparison, Estimate, HeatMap, Ranking, Result

MOST_PLACES = 10
MOST_BARS = 16  # points of one curve; more get a band

_IN_A_RUN = re.compile(r"(?P<run>.*?)(?:(?:^|[.@])v(?P<version>\d{1,9})|\.?(?:checkpoint|ckpt|step|iter)[-_=]?\d+)")
_BEST: dict[str, Any] = {
    "marker": "*",
    "markersize": 14,
    "color": COLOURS[1],
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "zorder": 5,
}
_TIED: dict[str, Any] = {"marker": "D", "markersize": 4.5, "color": COLOURS[1], "markeredgewidth": 0, "zorder": 4}
_WORSE: dict[str, Any] = {"marker": "o", "markersize": 4.5, "color": COLOURS[0], "markeredgewidth": 0}
_MARKS = "The star is the best, and a diamond cannot be told from it."
_RUN_COLOURS = (COLOURS[0], *COLOURS[2:])  # the second is for the best and the gate


@dataclass(frozen=True)
class Point:
    model: str
    x: int
    estimate: Estimate


@dataclass(frozen=True)
class Curve:
    """One slice's comparisons in one unit, by training run."""

    slice: str
    metric: str
    baseline: str
    x_label: str
    runs: dict[str, list[Point]]
    others: list[str]  # the slice's candidates that are not on it

    @property
    def points(self) -> list[Point]:
        return [point for points in self.runs.values() for point in points]

    @property
    def models(self) -> set[str]:
        return {point.model for point in self.points}


def curves_of(result: Result) -> list[Curve]:
    """Models are of one run if their names differ only in a version or a step, as `run.v1` and `run.v2` do."""
    by_slice = defaultdict(list)
    for each in result.comparisons:
        by_slice[each.slice].append(each)
    found = (
        _curve(result, members, [each.candidate for each in on_slice])
        for on_slice in by_slice.values()
        for members in by_metric(on_slice).values()
    )
    return [curve for curve in found if curve.runs]


def repeats_a_curve(view: AnyView, curves: Sequence[Curve]) -> bool:
    """A heat map of candidates by slices has nothing to add if it has one slice."""
    return isinstance(view, HeatMap) and any(
        (view.label, view.columns) == (curve.metric, [curve.slice]) and curve.models >= set(view.rows)
        for curve in curves
    )


def draw_sweeps(result: Result, curves: Sequence[Curve]) -> Iterator[Picture]:
    """Slice by slice, so that a curve and its ranking stand side by side."""
    rankings = {each.slice: each for each in result.rankings}
    for name in dict.fromkeys(each.slice for each in result.comparisons):
        yield from (_draw_curve(result, curve, rankings.get(name)) for curve in curves if curve.slice == name)
        if name in rankings:
            yield _draw_gaps(result, rankings[name])


def _curve(result: Result, comparisons: Sequence[Comparison], candidates: Sequence[str]) -> Curve:
    first = comparisons[0]
    estimates = {first.baseline: Estimate(0.0)} if first.metric.startswith("delta_") else {}
    estimates |= {each.candidate: each.headline for each in comparisons if each.headline.value is not None}
    named = {model: found for model in estimates if (found := _IN_A_RUN.fullmatch(model))}
    versions = {model: int(found["version"]) for model, found in named.items() if found["version"]}
    steps = {model: result.steps[model] for model in named if model in result.steps}
    places, x_label = (steps, "step") if len(steps) >= len(versions) else (versions, "version")
    runs = defaultdict(list)
    for model in sorted(places, key=lambda model: (versions.get(model, 0), places[model])):
        runs[named[model]["run"] or "checkpoints"].append(Point(model, places[model], estimates[model]))
    longer = {run: points for run, points in runs.items() if len(points) > 1}
    drawn = {point.model for points in longer.values() for point in points}
    others = [model for model in candidates if model not in drawn]
    return Curve(first.slice, first.metric, first.baseline, x_label, longer, others)


def _draw_curve(result: Result, curve: Curve, ranking: Ranking | None) -> Picture:
    names = list(curve.runs) if len(curve.runs) > 1 else []
    axes = series_axes(names, extra_height=0.3)
    drawn = [_plot_run(axes, points, number) for number, points in enumerate(curve.runs.values())]
    marks = _marks(ranking) if ranking else {}
    for point in (point for point in curve.points if point.model in marks):
        axes.plot(point.x, point.estimate.value or 0, **marks[point.model])
        if marks[point.model] is _BEST:
            axes.axvline(point.x, color=COLOURS[1], linewidth=0.7, linestyle=":")
            top = axes.secondary_xaxis("top")
            top.set_xticks([point.x], [label_of(point.model)], color=INK)
            top.spines["top"].set_visible(False)
    limits = limits_of(result, curve.metric, curve.slice)
    if 0 not in limits:
        axes.axhline(0, color=INK, linewidth=0.8)
    for limit in limits:
        axes.axhline(limit, color=COLOURS[1], linewidth=1.2, linestyle="--")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    y_label = f"{curve.metric} against {label_of(curve.baseline)}"
    label_series(axes, curve.x_label, y_label, drawn[: len(names)], names)
    _add_own_scale(axes, result, curve)
    notes = [f"Each point has its 95% interval against {curve.baseline}, which is at zero."]
    notes += [_MARKS] * bool(marks.keys() & curve.models) + ["The dashed line is the gate's limit."] * bool(limits)
    dropped = [cell.model for cell in result.cells if cell.model and cell.slice == curve.slice and cell.reason]
    notes += [f"Not on it: {listed(absent)}."] if (absent := [*curve.others, *dropped]) else []
    description = f"{curve.metric} by {curve.x_label}, with intervals; the tables give the same figures"
    return picture_of(axes, f"Learning curve on {curve.slice}", description, " ".join(notes))


def _plot_run(axes: Axes, points: Sequence[Point], number: int) -> Any:
    """Where the steps start again, another run was stored under the same name, and the line breaks."""
    colour, dashes = _RUN_COLOURS[number % len(_RUN_COLOURS)], DASHES[number % len(DASHES)]
    starts = [0, *(place for place, (one, later) in enumerate(pairwise(points), 1) if later.x <= one.x), len(points)]
    for part in (points[start:end] for start, end in pairwise(starts)):
        x, values = [point.x for point in part], [point.estimate.value or 0 for point in part]
        lowest, highest = np.array(
            [point.estimate.ci95 or (value, value) for point, value in zip(part, values, strict=True)]
        ).T
        if len(part) > MOST_BARS:
            axes.fill_between(x, lowest, highest, color=colour, alpha=0.2, linewidth=0)
        else:
            axes.vlines(x, lowest, highest, color=colour, linewidth=1.2)
        size = 2.2 if len(part) > MOST_BARS else 4
        (line,) = axes.plot(x, values, color=colour, linestyle=dashes, linewidth=1.2, marker="o", markersize=size)
    return line


def _add_own_scale(axes: Axes, result: Result, curve: Curve) -> None:
    """On the right, the models' own figure, provided that it is the baseline's plus the difference."""
    name = curve.metric.removeprefix("delta_")
    own = {cell.model: cell.metrics.get(name) for cell in result.cells if cell.slice == curve.slice}
    pairs = [(own.get(point.model), point.estimate.value) for point in curve.points]
    start = own.get(curve.baseline)
    if not isinstance(start, float) or name == curve.metric:
        return
    if all(isinstance(figure, float) and np.isclose(figure - start, value or 0, atol=1e-6) for figure, value in pairs):
        right = axes.secondary_yaxis("right", functions=(lambda y: np.add(y, start), lambda y: np.subtract(y, start)))
        right.set_ylabel(label_of(name, 30))


def _marks(ranking: Ranking) -> Mapping[str, dict[str, Any]]:
    return {ranking.best: _BEST} | dict.fromkeys(ranking.tied, _TIED)


def _draw_gaps(result: Result, ranking: Ranking) -> Picture:
    places, marks = ranking.places[:MOST_PLACES], _marks(ranking)
    axes = new_axes(HALF, 0.8 + 0.235 * max(len(places), 3))
    for row, place in enumerate(places):
        mark = marks.get(place.model, _WORSE)
        if place.gap_ci95:
            axes.plot(place.gap_ci95, (row, row), color=mark["color"], linewidth=1.6, solid_capstyle="butt")
        if place.gap is not None:
            axes.plot(place.gap, row, **mark)
    axes.axvline(0, color=MUTED, linewidth=0.8)
    name = ranking.metric.removeprefix("delta_")
    name_rows(axes, [label_of(with_step(result, place.model), 34) for place in places], f"{name}, less the best's")
    note = "Bars are 95% intervals that hold for all pairs of candidates at once."
    note += " One that reaches zero cannot be told from the best."
    if len(places) < len(ranking.places):
        note += f" These are the first {len(places)} of {len(ranking.places):,}; the table has them all."
    note += f" Not ranked: {listed(ranking.unranked)}." if ranking.unranked else ""
    description = f"Each candidate's {name} less the best's, with its interval; the tables give the same figures"
    return picture_of(axes, f"Distance from the best on {ranking.slice}", description, note)
