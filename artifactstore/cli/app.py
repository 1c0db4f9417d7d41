"""What every command shares: the common options, the store, and the two output streams.

Results go to stdout and everything else to stderr. All text passes through `printable`, so users' text stays text.
Long lines are wrapped only for a terminal: a pipe gets each one whole.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import msgspec
from click.shell_completion import CompletionItem

from artifactstore import Store
from artifactstore.cli.render import fitted, is_terminal
from artifactstore.text import printable
from manifests.errors import ArtstoreError

POSITIVE: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}


@dataclass
class App:
    store_path: Path | None = None
    key_path: Path | None = None
    json: bool = False
    quiet: bool = False

    @cached_property
    def store(self) -> Store:
        """It is opened only when a command needs it, and made only by one that adds to it."""
        ask_passphrase = self._ask_passphrase if is_terminal(sys.stdin) else None
        return Store(self.store_path, create=False, ask_passphrase=ask_passphrase)

    def report(self, data: Any, lines: Callable[[], Iterable[str]], *, verbatim: bool = False) -> None:
        """Print a command's result: `data` under `--json`, else the lines. `verbatim` ones are never wrapped."""
        if self.json:
            click.echo(json.dumps(msgspec.to_builtins(data), indent=2))
        else:
            click.echo(_joined(lines(), wrap=is_terminal(sys.stdout) and not verbatim), nl=False)

    def report_each(self, results: Iterable[tuple[Any, Iterable[str]]]) -> list[Any]:
        """Print the lines of each result as it comes, since the next may fail. As JSON, several are one list."""
        found = []
        for data, lines in results:
            found.append(data)
            if not self.json:
                click.echo(_joined(lines, wrap=is_terminal(sys.stdout)), nl=False)
        self.report(found[0] if len(found) == 1 else found, list)
        return found

    def say(self, message: str, *, verbatim: bool = False) -> None:
        """Print a status line or a next step, unless `--quiet`."""
        if not self.quiet:
            click.echo(_joined([message], wrap=is_terminal(sys.stderr) and not verbatim), nl=False, err=True)

    def complain(self, message: str, hint: str, code: int) -> None:
        if self.json:
            click.echo(json.dumps({"error": message, "hint": hint, "code": code}), err=True)
            return
        # Later lines are indented, so that text inside a message cannot pass for a line of ours.
        first, *later = message.split("\n")
        lines = [f"error: {first}", *(f"  {line}" for line in later), *([f"hint: {hint}"] if hint else [])]
        text = _joined(lines, wrap=is_terminal(sys.stderr))
        if not os.environ.get("NO_COLOR"):
            text = text.replace("error:", click.style("error:", fg="red", bold=True), 1)
        click.echo(text, nl=False, err=True)

    @staticmethod
    def _ask_passphrase() -> str:
        return str(click.prompt("Passphrase of the signing key", hide_input=True, err=True))


def ask(question: str, *, default: bool) -> bool:
    try:
        return click.confirm(question, default=default, err=True)
    except click.Abort:
        click.echo(err=True)  # Ctrl-C and Ctrl-D leave the cursor behind the question
        raise


def _joined(lines: Iterable[str], *, wrap: bool) -> str:
    return "".join(f"{fitted(line) if wrap else line}\n" for line in map(printable, lines))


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


def complete_ref(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return _completions(context, typed, specs_only=False)


def complete_spec(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return _completions(context, typed, specs_only=True) or [CompletionItem(typed, type="file")]


def _completions(context: click.Context, typed: str, *, specs_only: bool) -> list[CompletionItem]:
    """Each Tab starts the program, so this never fails."""
    with suppress(ArtstoreError, OSError):
        return [CompletionItem(ref) for ref in context.ensure_object(App).store.complete(typed, specs_only=specs_only)]
    return []
