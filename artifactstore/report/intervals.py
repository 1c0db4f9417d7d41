"""The comparisons' headline estimates, each as a point with its 95% interval, against zero and the gate's limits."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from artifactstore.report.canvas import COLOURS, HALF, INK, Picture, label, new_axes, picture
from artifactstore.report.words import by_metric
from manifests.result import Comparison, Result

MOST_TOGETHER = 12  # more get a figure for each slice
_LONGEST_LINE = 24


def draw_intervals(result: Result) -> Iterator[Picture]:
    for metric, comparisons in by_metric(result.comparisons).items():
        limits = [check.limit for check in result.gate if check.rule.partition("_")[2] == metric]
        groups: dict[str, list[Comparison]] = {}
        for each in comparisons:
            if each.headline.value is not None:
                groups.setdefault(each.slice if len(comparisons) > MOST_TOGETHER else "", []).append(each)
        yield from (_draw(metric, group, limits) for group in groups.values())


def _draw(metric: str, comparisons: Sequence[Comparison], limits: Sequence[float]) -> Picture:
    one_slice = len({each.slice for each in comparisons}) == 1
    if one_slice:
        comparisons = sorted(comparisons, key=lambda each: each.headline.value or 0)
    names = [_name(each, with_slice=not one_slice) for each in comparisons]
    pitch = 0.16 if len(names) > MOST_TOGETHER else 0.42 if any("\n" in name for name in names) else 0.28
    axes = new_axes(HALF, 0.8 + pitch * max(len(comparisons), 2))
    _plot(axes, comparisons)
    if 0 not in limits:
        axes.axvline(0, color=INK, linewidth=0.8)
    for limit in limits:
        axes.axvline(limit, color=COLOURS[1], linewidth=1.6, linestyle="--")
    axes.set_yticks(range(len(names)), names, color=INK, fontsize=8 if len(names) > MOST_TOGETHER else 9)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel(label(metric, 40))
    axes.locator_params("x", nbins=4)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    note = "Bars are 95% intervals."
    note += " A hollow point could be chance." if any(map(_could_be_chance, comparisons)) else ""
    note += " The dashed line is the gate's limit." if limits else ""
    title = f"{metric} on {comparisons[0].slice}" if one_slice else metric
    return picture(axes, title, f"Each candidate's {metric} with its interval; the tables give the same figures", note)


def _name(comparison: Comparison, *, with_slice: bool) -> str:
    candidate, place = label(comparison.candidate), f"on {label(comparison.slice)}"
    separator = " " if len(candidate + place) <= _LONGEST_LINE else "\n"
    return candidate + separator + place if with_slice else candidate


def _plot(axes: Axes, comparisons: Sequence[Comparison]) -> None:
    for place, each in enumerate(comparisons):
        if each.headline.ci95:
            axes.plot(each.headline.ci95, (place, place), color=COLOURS[0], linewidth=1.8, solid_capstyle="butt")
    fills = ["white" if _could_be_chance(each) else COLOURS[0] for each in comparisons]
    values = [each.headline.value or 0 for each in comparisons]
    axes.scatter(values, range(len(values)), s=26, facecolors=fills, edgecolors=COLOURS[0], zorder=3)


def _could_be_chance(comparison: Comparison) -> bool:
    return comparison.headline.p_value is not None and not comparison.headline.is_clear
