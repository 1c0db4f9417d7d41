"""`artstore audit`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref

if TYPE_CHECKING:
    from artifactstore.audit.findings import Audit


@click.command("audit")
@click.argument("ref", shell_complete=complete_ref)
@click.option("--trust", multiple=True, metavar="PUBKEY", help="Trust only these keys: a .pub file or its line.")
@pass_app
def command(app: App, ref: str, trust: tuple[str, ...]) -> None:
    """Check a result's whole chain, offline.

    Exits 3 if a byte or a signature does not match, and 4 if a signer is not trusted.

    \b
    Example:
      artstore audit spec.json --trust approver.pub --trust runner.pub
    """
    found = app.store().audit(ref, trust)
    app.report(found, lambda: _lines(found))
    found.require_passed()


def _lines(found: "Audit") -> Iterator[str]:
    for step in found.steps:
        status = step.status.upper() if step.status in ("failed", "untrusted") else step.status
        yield f"{status:<10}{step.name:<12}{step.summary}"
        yield from (f"{'':<24}{detail}" for detail in step.details)
    if found.ok:
        yield f"The audit passed{', self-approved' if found.self_approved else ''}."
