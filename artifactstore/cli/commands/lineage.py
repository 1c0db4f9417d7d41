"""`artstore lineage`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from manifests.digest import short

if TYPE_CHECKING:
    from artifactstore.store.lineage import Lineage, Relative


@click.command("lineage")
@click.argument("ref", shell_complete=complete_ref)
@pass_app
def command(app: App, ref: str) -> None:
    """Show what something was made from, and what has used it.

    \b
    Example:
      artstore lineage best
    """
    lineage = app.store().lineage(ref)
    app.report(lineage, lambda: _lines(lineage), verbatim=True)


def _lines(lineage: "Lineage") -> Iterator[str]:
    yield _title(lineage)
    for heading, tree in (("Made from", lineage.made_from), ("Used by", lineage.used_by)):
        yield ""
        yield heading if tree else f"{heading} nothing on record"
        yield from _drawn(tree)


def _title(node: "Lineage | Relative") -> str:
    return f"{short(node.digest)}  {node.kind}  {', '.join(node.names)}".rstrip()


def _drawn(tree: "list[Relative]") -> Iterator[str]:
    last_branch = {relative.of: relative for relative in tree}
    rails: list[str] = []
    for relative in tree:
        is_last = last_branch[relative.of] is relative
        del rails[relative.depth - 1 :]
        role = "" if relative.role in ("parent", "spec") else f"  ({relative.role})"
        repeat = "  (see above)" if relative.repeated else ""
        yield f"{''.join(rails)}{'└─' if is_last else '├─'} {_title(relative)}{role}{repeat}"
        rails.append("   " if is_last else "│  ")
