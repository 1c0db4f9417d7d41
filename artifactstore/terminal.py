"""Text for a terminal or a notebook's output. A command in it is never split, so that it can be pasted."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TextIO

from artifactstore.text import printable

_COMMAND = re.compile(r"`[^`]*`|(?<=: )(?:artstore|cd) .*")
_GLUE = "\0"  # stands for a space at which no line may end; printable text has none of its own

_COLUMNS_OR_LABEL = re.compile(r".*  (?=\S)|(?:error|warning|hint): |")
_NARROWEST_COLUMN = 20


def paragraph(text: str, first: str = "") -> list[str]:
    """Prose wrapped to the terminal, hanging under `first`."""
    glued = _COMMAND.sub(lambda command: command[0].replace(" ", _GLUE), printable(text))
    wrapper = textwrap.TextWrapper(
        page_width(), first, " " * len(first), break_long_words=False, break_on_hyphens=False
    )
    return [line.replace(_GLUE, " ") for line in wrapper.wrap(glued)]


def page_width() -> int:
    return min(shutil.get_terminal_size().columns, 120)


def is_terminal(stream: TextIO | None) -> bool:
    """Python gives None for a stream that was closed when the command started."""
    return stream is not None and stream.isatty()


def in_notebook() -> bool:
    """Whether a Jupyter kernel runs this, as in JupyterLab, Colab and VS Code."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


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
