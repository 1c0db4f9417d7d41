"""`artstore diff`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref

if TYPE_CHECKING:
    from artifactstore.store.diff import Changes, Difference


@click.command("diff")
@click.argument("first", metavar="REF", shell_complete=complete_ref)
@click.argument("second", metavar="REF", shell_complete=complete_ref)
@pass_app
def command(app: App, first: str, second: str) -> None:
    """Show which files and tensors differ between two artifacts.

    \b
    Example:
      artstore diff best@v1 best
    """
    difference = app.store().diff(first, second)
    app.report(difference, lambda: _lines(difference))


def _lines(difference: "Difference") -> Iterator[str]:
    yield from _section("Files", difference, {})
    for tensors in difference.tensors:
        yield ""
        yield from _section(f"Tensors of {tensors.file}", tensors, tensors.retyped)


def _section(title: str, changes: "Changes", remarks: Mapping[str, str]) -> Iterator[str]:
    groups = {"changed": changes.changed, "added": changes.added, "removed": changes.removed}
    counts = [f"{len(names):,} {verb}" for verb, names in groups.items() if names]
    yield f"{title}: {', '.join([*counts, f'{changes.unchanged:,} the same'])}"
    for verb, names in groups.items():
        for name in names:
            yield f"  {verb:8}{name}" + (f"  ({remarks[name]})" if name in remarks else "")
