"""What every command shares: the common options, the store, and the two output streams.

Results go to stdout and everything else to stderr. All text passes through `printable`, so users' text stays text.
"""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from artifactstore import Store
from artifactstore.text import printable
from manifests.errors import BadInputError

if TYPE_CHECKING:
    from artifactstore.approval.keys import SigningKey


@dataclass
class App:
    store_path: Path | None = None
    key_path: Path | None = None
    json: bool = False
    quiet: bool = False

    def store(self, *, create: bool = False) -> Store:
        return Store(self.store_path, create=create)

    def store_if_any(self) -> Store | None:
        try:
            return self.store()
        except BadInputError:
            return None

    def key(self, store: Store | None) -> "SigningKey":
        from artifactstore.approval.keys import SigningKey

        ask_passphrase = self._ask_passphrase if sys.stdin.isatty() else None
        return SigningKey.load(self.key_path, store.root if store else None, ask_passphrase)

    def report(self, data: Any, lines: Callable[[], Iterable[str]]) -> None:
        """Print a command's result: `data` under `--json`, else the lines."""
        if self.json:
            click.echo(json.dumps(msgspec.to_builtins(data), indent=2))
        else:
            click.echo("".join(printable(line) + "\n" for line in lines()), nl=False)

    def say(self, message: str) -> None:
        """Print a status line or a next step, unless `--quiet`."""
        if not self.quiet:
            click.echo(printable(message), err=True)

    def complain(self, message: str, hint: str, code: int) -> None:
        if self.json:
            click.echo(json.dumps({"error": message, "hint": hint, "code": code}), err=True)
            return
        label = "error:" if os.environ.get("NO_COLOR") else click.style("error:", fg="red", bold=True)
        # Later lines are indented, so that text inside a message cannot pass for a line of ours.
        click.echo(f"{label} " + "\n  ".join(map(printable, message.split("\n"))), err=True)
        if hint:
            click.echo(f"hint: {printable(hint)}", err=True)

    @staticmethod
    def _ask_passphrase() -> str:
        return str(click.prompt("Passphrase of the signing key", hide_input=True, err=True))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[str] = ()) -> list[str]:
    """Aligned lines that are never cut or wrapped, so that they also work in a pipe."""
    cells = [list(header), *([printable(str(value)) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if title in right else str.ljust for title in header]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def paragraph(text: str, first: str = "") -> list[str]:
    """Prose wrapped to the terminal, hanging under `first`."""
    wrapper = textwrap.TextWrapper(
        page_width(), first, " " * len(first), break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(printable(text))


def page_width() -> int:
    return min(shutil.get_terminal_size().columns, 120)


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        setattr(context.ensure_object(App), str(option.name), value)


def common_options() -> list[click.Parameter]:
    """Options that may stand before or after the command's name."""
    shared: dict[str, Any] = {"expose_value": False, "is_eager": True, "callback": _remember}
    path = click.Path(path_type=Path)
    return [
        click.Option(["--store", "store_path"], type=path, metavar="DIR", help="The store [ARTSTORE_DIR].", **shared),
        click.Option(["--key", "key_path"], type=path, metavar="FILE", help="Signing key [ARTSTORE_KEY].", **shared),
        click.Option(["--json", "json"], is_flag=True, help="Print JSON.", **shared),
        click.Option(["--quiet", "-q", "quiet"], is_flag=True, help="Print only results and errors.", **shared),
    ]


pass_app = click.make_pass_decorator(App, ensure=True)
