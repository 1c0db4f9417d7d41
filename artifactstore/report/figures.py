"""A report's figures, in one quiet style whatever the user's matplotlibrc says. A label is only ever text.

Each is an SVG image whose text stays text, so the reader's own fonts draw every script. All read in grey: series differ
in their dashes or markers too, and keep them across figures, and a heat map's cell shows its sign.
"""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
import numpy.typing as npt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from artifactstore.report.contents import by_metric
from artifactstore.text import listed, printable, shorten
from manifests.result import AnyView, Comparison, GateCheck, HeatMap, Histogram, Lines, Result
from manifests.spec import Spec

HALF, FULL = 4.5, 9.2  # widths in inches
INK, MUTED, RULE = "#1c2530", "#5a6572", "#dde2e7"
COLOURS = (
    "#0b6aa8",
    "#c8560a",
    "#1a8560",
    "#a8508a",
    "#4a4a4a",
    "#b58500",
    "#4aa3d8",
    "#7a4fc0",
)  # after Okabe and Ito
DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)), (0, (2, 3)), (0, (8, 2, 3, 2)))
MARKERS = "osD^vPX*"
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}".replace("-", "−"))

_PIXELS_AN_INCH = 96
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "axes.formatter.useoffset": False,
    "axes.labelcolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "artstore",  # the same result gives the same bytes
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}
# The layout is measured in matplotlib's own font, which is wider than any of these, so what fits there fits here.
_FONTS = "font-family: 'Helvetica Neue', Arial, 'Liberation Sans', sans-serif"

MOST_TOGETHER = 12  # more get a figure for each slice
_LONGEST_LINE = 24

_HEIGHT = 2.7
_LEGEND_LINE = 0.19
_MOST_MARKERS = 24
_STEEP = 1_000  # the tallest bin over the lowest, from which a linear scale would hide the tails

Floats = npt.NDArray[np.float64]

MOST_LABELS = 80  # on an axis
MOST_NUMBERED_COLUMNS = 13
_CHARACTER_WIDTH = 0.07  # inches
_NUMBER_WIDTH = 0.6
_BELOW, _ABOVE = "#14598c", "#a3480f"
_LUMA = np.array([0.3, 0.59, 0.11])


@dataclass(frozen=True)
class Picture:
    title: str
    description: str  # for a reader who cannot see it
    address: str
    width: int
    height: int
    note: str = ""

    @property
    def wide(self) -> bool:
        return self.width > HALF * _PIXELS_AN_INCH

    @property
    def tall(self) -> bool:
        return self.height > 2 * self.width


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def draw_views(spec: Spec, views: Sequence[AnyView]) -> Iterator[Picture]:
    series = dict.fromkeys(name for view in views if isinstance(view, Lines | Histogram) for name in view.series)
    order = [*dict.fromkeys(model.name for model in spec.models if model.name in series) | series]
    for view in views:
        match view:
            case Lines():
                yield _draw_lines(view, order)
            case Histogram():
                yield _draw_histogram(view, order)
            case HeatMap():
                yield _draw_heat_map(view)


def new_axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def label_of(text: str, most: int = 28) -> str:
    return shorten(printable(text), most).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")  # XML forbids both


def picture_of(axes: Axes, title: str, description: str, note: str = "") -> Picture:
    figure, out = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    figure.savefig(out, format="svg", dpi=144, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = out.getvalue()
    svg = re.sub(r"font-family: 'DejaVu Sans'[^;\"<]*", _FONTS, svg[svg.index("<svg") :])
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    width, height = (round(inches * _PIXELS_AN_INCH) for inches in figure.get_size_inches())
    return Picture(title, description, address, width, height, note)


# Intervals


def draw_intervals(result: Result, on_curves: Collection[tuple[str, str]] = ()) -> Iterator[Picture]:
    """The headline estimates, each as a point with its 95% interval, against zero and the gate's limits.

    A slice needs no such figure if all its candidates are `on_curves`.
    """
    needed = {each.slice for each in result.comparisons if (each.candidate, each.slice) not in on_curves}
    for metric, comparisons in by_metric([each for each in result.comparisons if each.slice in needed]).items():
        apart = len(comparisons) > MOST_TOGETHER or any(check.slice for check in _checks(result, metric))
        groups: dict[str, list[Comparison]] = {}
        for each in comparisons:
            groups.setdefault(each.slice if apart else "", []).append(each)
        for name, group in groups.items():
            if any(each.headline.value is not None for each in group):
                yield _draw_group(metric, group, limits_of(result, metric, name))


def limits_of(result: Result, metric: str, slice_name: str) -> list[float]:
    return [check.limit for check in _checks(result, metric) if check.slice in (None, slice_name)]


def _checks(result: Result, metric: str) -> list[GateCheck]:
    return [check for check in result.gate if check.rule.partition("_")[2] == metric]


def name_rows(axes: Axes, names: Sequence[str], x_label: str) -> None:
    """For a figure with an interval on each row."""
    axes.set_yticks(range(len(names)), names, color=INK, fontsize=8 if len(names) > MOST_TOGETHER else 9)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel(label_of(x_label, 40))
    axes.locator_params("x", nbins=4)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")


def _draw_group(metric: str, comparisons: Sequence[Comparison], limits: Sequence[float]) -> Picture:
    one_slice = len({each.slice for each in comparisons}) == 1
    undefined = [f"{each.candidate} on {each.slice}" for each in comparisons if each.headline.value is None]
    comparisons = [each for each in comparisons if each.headline.value is not None]
    if one_slice:
        comparisons = sorted(comparisons, key=lambda each: each.headline.value or 0)
    names = [_interval_name(each, with_slice=not one_slice) for each in comparisons]
    pitch = 0.16 if len(names) > MOST_TOGETHER else 0.42 if any("\n" in name for name in names) else 0.28
    axes = new_axes(HALF, 0.8 + pitch * max(len(comparisons), 2))
    _plot_intervals(axes, comparisons)
    if 0 not in limits:
        axes.axvline(0, color=INK, linewidth=0.8)
    for limit in limits:
        axes.axvline(limit, color=COLOURS[1], linewidth=1.6, linestyle="--")
    name_rows(axes, names, metric)
    note = "Bars are 95% intervals."
    note += " A hollow point could be chance." if any(map(_could_be_chance, comparisons)) else ""
    note += " The dashed line is the gate's limit." if limits else ""
    note += f" Not drawn, having no value: {listed(undefined)}." if undefined else ""
    title = f"{metric} on {comparisons[0].slice}" if one_slice else metric
    return picture_of(
        axes, title, f"Each candidate's {metric} with its interval; the tables give the same figures", note
    )


def _interval_name(comparison: Comparison, *, with_slice: bool) -> str:
    candidate, place = label_of(comparison.candidate), f"on {label_of(comparison.slice)}"
    separator = " " if len(candidate + place) <= _LONGEST_LINE else "\n"
    return candidate + separator + place if with_slice else candidate


def _plot_intervals(axes: Axes, comparisons: Sequence[Comparison]) -> None:
    for place, each in enumerate(comparisons):
        if each.headline.ci95:
            axes.plot(each.headline.ci95, (place, place), color=COLOURS[0], linewidth=1.8, solid_capstyle="butt")
    fills = ["white" if _could_be_chance(each) else COLOURS[0] for each in comparisons]
    values = [each.headline.value or 0 for each in comparisons]
    axes.scatter(values, range(len(values)), s=26, facecolors=fills, edgecolors=COLOURS[0], zorder=3)


def _could_be_chance(comparison: Comparison) -> bool:
    return comparison.headline.p_value is not None and not comparison.headline.is_clear


# Lines and histograms


def _draw_lines(view: Lines, order: Sequence[str]) -> Picture:
    """`order` has the series of all the report's figures."""
    axes, drawn = series_axes(view.series), []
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
    label_series(axes, x_label, view.y_label, drawn, view.series)
    return picture_of(axes, view.title, f"Lines of {view.y_label} by {view.x_label}, for {', '.join(view.series)}")


def _draw_histogram(view: Histogram, order: Sequence[str]) -> Picture:
    axes, drawn = series_axes(view.series), []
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
    label_series(axes, view.x_label, "count (log scale)" if steep else "count", drawn, view.series)
    return picture_of(axes, view.title, f"A histogram of {view.x_label}, for {', '.join(view.series)}")


def _styles(names: Collection[str], order: Sequence[str]) -> Sequence[int]:
    return [order.index(name) for name in names] if len(order) <= len(COLOURS) else range(len(names))


def series_axes(names: Collection[str], extra_height: float = 0) -> Axes:
    return new_axes(HALF, _HEIGHT + extra_height + _LEGEND_LINE * -(-len(names) // _legend_columns(names)))


def _legend_columns(names: Collection[str]) -> int:
    return max(1, 54 // (max(map(len, names), default=0) + 6))


def label_series(axes: Axes, x_label: str, y_label: str, drawn: Sequence[Artist], names: Collection[str]) -> None:
    axes.set_xlabel(textwrap.fill(label_of(x_label, 140), 56))
    axes.set_ylabel(textwrap.fill(label_of(y_label, 80), 30))
    axes.grid(axis="y")
    if drawn:
        legend = axes.figure.legend(drawn, ["x"] * len(drawn), loc="outside upper left", ncols=_legend_columns(names))
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(label_of(name, 50))  # given as a label, a name that starts with _ would be skipped


def _is_geometric(x: Sequence[float]) -> bool:
    """Such as positions in doubling buckets, or k = 1, 10, 100."""
    return len(x) > 2 and min(x) > 0 and max(x) >= 16 * min(x) and float(np.median(x)) < max(x) / 4


# Heat maps


def _draw_heat_map(view: HeatMap) -> Picture:
    values = np.array(view.values, float).reshape(len(view.rows), len(view.columns))
    rows, columns = [label_of(name) for name in view.rows], [label_of(name) for name in view.columns]
    numbered = len(columns) <= MOST_NUMBERED_COLUMNS and len(rows) <= MOST_LABELS
    axes = _grid_axes(rows, columns)
    colours, scale = _colour_scale(values)
    mesh = axes.pcolormesh(values, cmap=colours, norm=scale, rasterized=True)
    bar = axes.figure.colorbar(
        mesh, location="bottom", fraction=0.16 / _height(axes), aspect=30, pad=0.12 / _height(axes)
    )
    bar.set_label(label_of(view.label, 50))
    bar.ax.locator_params(nbins=4)
    bar.outline.set_visible(False)
    dark = mesh.to_rgba(np.nan_to_num(values))[..., :3] @ _LUMA < 0.52
    note = _number_cells(axes, values, dark) if numbered else _mark_cells(axes, values, dark)
    note += " All are drawn, though not all are labelled." if max(len(rows), len(columns)) > MOST_LABELS else ""
    return picture_of(axes, view.title, f"A heat map of {view.label}, {len(rows)} rows by {len(columns)} columns", note)


def _grid_axes(rows: Sequence[str], columns: Sequence[str]) -> Axes:
    margin = _CHARACTER_WIDTH * max(map(len, rows), default=0) + 0.3
    width = HALF if margin + _NUMBER_WIDTH * len(columns) <= HALF else FULL
    header = _CHARACTER_WIDTH * max(map(len, columns), default=0)
    upright = header * min(len(columns), MOST_LABELS) > 0.9 * (width - margin)
    pitch = 0.3 if len(rows) <= 12 else 0.17
    axes = new_axes(width, pitch * min(len(rows), MOST_LABELS) + (header if upright else 0.2) + 0.9)
    for axis, names in ((axes.xaxis, columns), (axes.yaxis, rows)):
        step = max(1, -(-len(names) // MOST_LABELS))
        axis.set_ticks(np.arange(len(names))[::step] + 0.5, names[::step], color=INK, fontsize=8)
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.tick_params("x", labelrotation=90 if upright else 0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    return axes


def _height(axes: Axes) -> float:
    return float(axes.figure.bbox.height / axes.figure.dpi)


def _colour_scale(values: Floats) -> tuple[Colormap, Normalize]:
    """White is always zero, so that values which barely differ also look alike."""
    known = values[np.isfinite(values)]
    reach = np.abs(known).max(initial=0) or 1
    if (known < 0).any():
        return LinearSegmentedColormap.from_list("", [_BELOW, "white", _ABOVE]), Normalize(-reach, reach)
    return LinearSegmentedColormap.from_list("", ["white", _ABOVE]), Normalize(0, reach)


def _number_cells(axes: Axes, values: Floats, dark: npt.NDArray[np.bool_]) -> str:
    for (row, column), value in np.ndenumerate(values):
        text = f"{value:.3g}".replace("-", "−") if np.isfinite(value) else "n/a"
        colour = "white" if dark[row, column] and np.isfinite(value) else INK
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, color=colour, in_layout=False)
    return ""


def _mark_cells(axes: Axes, values: Floats, dark: npt.NDArray[np.bool_]) -> str:
    below, unknown = values < 0, ~np.isfinite(values)
    for cells, marker, colour in ((below & dark, "_", "white"), (below & ~dark, "_", INK), (unknown, "x", MUTED)):
        rows, columns = np.nonzero(cells)
        axes.plot(columns + 0.5, rows + 0.5, marker, color=colour, markersize=3, markeredgewidth=0.6, rasterized=True)
    notes = (("A dash marks a value below zero.", below), ("A cross marks a value that is undefined.", unknown))
    return " ".join(note for note, cells in notes if cells.any())
