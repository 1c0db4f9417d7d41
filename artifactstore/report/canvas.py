"""What all figures share: one quiet style, whatever the user's matplotlibrc says, and labels that are only ever text.

A figure is an SVG image whose text stays text, so the reader's own fonts draw every script.
"""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from artifactstore.report.excerpts import shorten
from artifactstore.text import printable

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


def new_axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def label(text: str, most: int = 28) -> str:
    return shorten(printable(text), most).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")  # XML forbids both


def picture(axes: Axes, title: str, description: str, note: str = "") -> Picture:
    figure, out = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    figure.savefig(out, format="svg", dpi=144, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = out.getvalue()
    svg = re.sub(r"font-family: 'DejaVu Sans'[^;\"<]*", _FONTS, svg[svg.index("<svg") :])
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    width, height = (round(inches * _PIXELS_AN_INCH) for inches in figure.get_size_inches())
    return Picture(title, description, address, width, height, note)
