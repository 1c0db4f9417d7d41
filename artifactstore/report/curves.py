"""Lines and histograms. Series differ in their dashes or markers as well as in colour, and keep them across figures."""

import textwrap
from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from artifactstore.report.canvas import (
    COLOURS,
    DASHES,
    HALF,
    MARKERS,
    MUTED,
    PLAIN_NUMBERS,
    Picture,
    label,
    new_axes,
    picture,
)
from manifests.result import Histogram, Lines

_HEIGHT = 2.7
_LEGEND_LINE = 0.19
_MOST_MARKERS = 24
_STEEP = 1_000  # the tallest bin over the lowest, from which a linear scale would hide the tails


def draw_lines(view: Lines, order: Sequence[str]) -> Picture:
    """`order` has the series of all the report's figures."""
    axes, drawn = _axes(view.series), []
    for number, values in zip(_styles(view.series, order), view.series.values(), strict=True):
        drawn += axes.plot(
            view.x,
            np.array(values, float),
            color=COLOURS[number % len(COLOURS)],
            linestyle=DASHES[number % len(DASHES)],
            linewidth=1.3,
            marker=MARKERS[number % len(MARKERS)],
            markersize=3.5,
            markevery=max(1, len(view.x) // _MOST_MARKERS),
        )
    x_label = view.x_label
    if _is_geometric(view.x):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
        x_label += " (log scale)"
    elif all(float(x).is_integer() for x in view.x):
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    _finish(axes, x_label, view.y_label, drawn, view.series)
    return picture(axes, view.title, f"Lines of {view.y_label} by {view.x_label}, for {', '.join(view.series)}")


def draw_histogram(view: Histogram, order: Sequence[str]) -> Picture:
    axes, drawn = _axes(view.series), []
    for number, counts in zip(_styles(view.series, order), view.series.values(), strict=True):
        colour, dashes = COLOURS[number % len(COLOURS)], DASHES[number % len(DASHES) if len(view.series) > 1 else 0]
        axes.stairs(counts, view.edges, fill=True, color=colour, alpha=0.3 / len(view.series), linewidth=0)
        drawn.append(axes.stairs(counts, view.edges, color=colour, linestyle=dashes, linewidth=1.3))
    if view.edges and view.edges[0] < 0 < view.edges[-1]:
        axes.axvline(0, color=MUTED, linewidth=0.8)
    filled = [amount for counts in view.series.values() for amount in counts if amount > 0]
    steep = bool(filled) and max(filled) >= _STEEP * min(filled)
    if steep:
        axes.set_yscale("log")
        axes.set_ylim(bottom=min(filled) / 2)
        axes.minorticks_off()
    else:
        axes.locator_params("y", integer=True)
    axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.locator_params("x", nbins=6)
    _finish(axes, view.x_label, "count (log scale)" if steep else "count", drawn, view.series)
    return picture(axes, view.title, f"A histogram of {view.x_label}, for {', '.join(view.series)}")


def _styles(names: Collection[str], order: Sequence[str]) -> Sequence[int]:
    return [order.index(name) for name in names] if len(order) <= len(COLOURS) else range(len(names))


def _axes(names: Collection[str]) -> Axes:
    return new_axes(HALF, _HEIGHT + _LEGEND_LINE * -(-len(names) // _legend_columns(names)))


def _legend_columns(names: Collection[str]) -> int:
    return max(1, 54 // (max(map(len, names), default=0) + 6))


def _finish(axes: Axes, x_label: str, y_label: str, drawn: Sequence[Artist], names: Collection[str]) -> None:
    axes.set_xlabel(textwrap.fill(label(x_label, 140), 56))
    axes.set_ylabel(textwrap.fill(label(y_label, 80), 30))
    axes.grid(axis="y")
    if drawn:
        legend = axes.figure.legend(drawn, ["x"] * len(drawn), loc="outside upper left", ncols=_legend_columns(names))
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(label(name, 50))  # given as a label, a name that starts with _ would be skipped


def _is_geometric(x: Sequence[float]) -> bool:
    """Such as positions in doubling buckets, or k = 1, 10, 100."""
    return len(x) > 2 and min(x) > 0 and max(x) >= 16 * min(x) and float(np.median(x)) < max(x) / 4
