"""Text for a terminal or a notebook's output. A command in it is never split, so that it can be pasted."""

import re
import shutil
import sys
import textwrap
from typing import TextIO

from artifactstore.text import printable

_COMMAND = re.compile(r"`[^`]*`|(?<=: )(?:artstore|cd) .*")
_GLUE = "\0"  # stands for a space at which no line may end; printable text has none of its own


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
