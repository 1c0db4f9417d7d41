"""What the commands lay out their text with."""

import re
from collections.abc import Iterable, Sequence

from artifactstore.terminal import is_terminal, page_width, paragraph
from artifactstore.text import printable

__all__ = ["fitted", "is_terminal", "page_width", "paragraph", "table"]

_COLUMNS_OR_LABEL = re.compile(r".*  (?=\S)|(?:error|warning|hint): |")
_NARROWEST_COLUMN = 20


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[str] = ()) -> list[str]:
    """Aligned lines, one for each row, in which nothing is cut."""
    cells = [list(header), *([printable(str(value)) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if title in right else str.ljust for title in header]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def fitted(line: str) -> str:
    """A printable line, wrapped under its last column or its label if it is wider than the terminal."""
    if len(line) <= page_width():
        return line
    head = _COLUMNS_OR_LABEL.match(line[: max(page_width() - _NARROWEST_COLUMN, 0)])
    assert head
    return "\n".join(paragraph(line[head.end() :], first=head[0]))
