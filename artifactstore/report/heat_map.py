"""Heat maps that also read in grey: darkness gives the size, and a number or a mark in the cell gives the sign."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize

from artifactstore.report.canvas import FULL, HALF, INK, MUTED, Picture, label, new_axes, picture
from manifests.result import HeatMap

Floats = npt.NDArray[np.float64]

MOST_LABELS = 80  # on an axis
MOST_NUMBERED_COLUMNS = 13
_CHARACTER = 0.07  # inches
_NUMBER = 0.6
_BELOW, _ABOVE = "#14598c", "#a3480f"
_LUMA = np.array([0.3, 0.59, 0.11])


def draw_heat_map(view: HeatMap) -> Picture:
    values = np.array(view.values, float).reshape(len(view.rows), len(view.columns))
    rows, columns = [label(name) for name in view.rows], [label(name) for name in view.columns]
    numbered = len(columns) <= MOST_NUMBERED_COLUMNS and len(rows) <= MOST_LABELS
    axes = _axes(rows, columns)
    colours, scale = _scale(values)
    mesh = axes.pcolormesh(values, cmap=colours, norm=scale, rasterized=True)
    bar = axes.figure.colorbar(
        mesh, location="bottom", fraction=0.16 / _height(axes), aspect=30, pad=0.12 / _height(axes)
    )
    bar.set_label(label(view.label, 50))
    bar.ax.locator_params(nbins=4)
    bar.outline.set_visible(False)
    dark = mesh.to_rgba(np.nan_to_num(values))[..., :3] @ _LUMA < 0.52
    note = _number(axes, values, dark) if numbered else _mark(axes, values, dark)
    return picture(axes, view.title, f"A heat map of {view.label}, {len(rows)} rows by {len(columns)} columns", note)


def _axes(rows: Sequence[str], columns: Sequence[str]) -> Axes:
    margin = _CHARACTER * max(map(len, rows), default=0) + 0.3
    width = HALF if margin + _NUMBER * len(columns) <= HALF else FULL
    header = _CHARACTER * max(map(len, columns), default=0)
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


def _scale(values: Floats) -> tuple[Colormap, Normalize]:
    """White is always zero, so that values which barely differ also look alike."""
    known = values[np.isfinite(values)]
    reach = np.abs(known).max(initial=0) or 1
    if (known < 0).any():
        return LinearSegmentedColormap.from_list("", [_BELOW, "white", _ABOVE]), Normalize(-reach, reach)
    return LinearSegmentedColormap.from_list("", ["white", _ABOVE]), Normalize(0, reach)


def _number(axes: Axes, values: Floats, dark: npt.NDArray[np.bool_]) -> str:
    for (row, column), value in np.ndenumerate(values):
        text = f"{value:.3g}".replace("-", "−") if np.isfinite(value) else "n/a"
        colour = "white" if dark[row, column] and np.isfinite(value) else INK
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, color=colour, in_layout=False)
    return ""


def _mark(axes: Axes, values: Floats, dark: npt.NDArray[np.bool_]) -> str:
    below, unknown = values < 0, ~np.isfinite(values)
    for cells, marker, colour in ((below & dark, "_", "white"), (below & ~dark, "_", INK), (unknown, "x", MUTED)):
        rows, columns = np.nonzero(cells)
        axes.plot(columns + 0.5, rows + 0.5, marker, color=colour, markersize=3, markeredgewidth=0.6, rasterized=True)
    notes = (("A dash marks a value below zero.", below), ("A cross marks a value that is undefined.", unknown))
    return " ".join(note for note, cells in notes if cells.any())
