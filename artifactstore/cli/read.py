"""The commands that show and check a result."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, complete_ref, complete_spec, pass_app
from artifactstore.cli.result_lines import as_csv, as_table
from artifactstore.cli.show_result import show_result
from manifests.result import with_caveats

if TYPE_CHECKING:
    from artifactstore.api import Audit

DEFAULT_PAGE = Path("report.html")


@click.command("result")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def result_command(app: App, spec: str) -> None:
    """Print a spec's sealed result.

    Exits 5 if its gate is not met.

    \b
    Example:
      artstore result spec.json --json
    """

    show_result(app, app.store.result(spec))


@click.command("results")
@click.option("--model", metavar="REF", shell_complete=complete_ref, help="Only those with this model, or with NAME@*.")
@click.option("--slice", "data", metavar="REF", shell_complete=complete_ref, help="Only those on this slice.")
@click.option("--csv", is_flag=True, help="Print CSV for a spreadsheet.")
@pass_app
def results_command(app: App, model: str | None, data: str | None, csv: bool) -> None:
    """List every comparison in the store, oldest first.

    Each result's signature, signer and hashes are checked. Its inputs and approval are not: `audit` does that.

    \b
    Example:
      artstore results --model 'run@*' --csv > results.csv
    """
    if csv and app.json:
        raise click.UsageError("Give --csv or --json, not both")
    lines = app.store.results(model=model, slice=data)
    if csv:
        click.echo(as_csv(lines), nl=False)
    else:
        app.report(lines, lambda: as_table(lines), verbatim=True)
    if not lines:
        app.say(
            "No comparison matches." if model or data else "There are no comparisons yet; `artstore compare` makes one."
        )


@click.command("report")
@click.argument("spec", shell_complete=complete_spec)
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Where to write [report.html].")
@click.option("--markdown", is_flag=True, help="Give tables for a pull request, on stdout unless -o is given.")
@click.option("--quote-rows", is_flag=True, help="Show the text of the rows that moved most.")
@click.option("--no-text", is_flag=True, help="Leave out the rows' ids and groups too.")
@click.option("--trust", multiple=True, metavar="PUBKEY", help="Trust only these keys: a .pub file or its line.")
@pass_app
def report_command(
    app: App, spec: str, output: Path | None, markdown: bool, quote_rows: bool, no_text: bool, trust: tuple[str, ...]
) -> None:
    """Write a result as one page that needs no network.

    The result must pass its audit. No file is replaced but an earlier report that has not been edited.

    \b
    Example:
      artstore report spec.json -o report.html
    """
    if quote_rows and (no_text or markdown):
        raise click.UsageError("--quote-rows goes with neither --no-text nor --markdown")
    output = output or (None if markdown else DEFAULT_PAGE)
    report = app.store.report(spec, trust=trust, text=False if no_text else quote_rows or None, output=output)
    digests = {"spec": report.audit.spec, "result": report.audit.result}
    if output is None:
        tables = report.markdown()
        app.report(digests | {"markdown": tables}, tables.splitlines, verbatim=True)
        return
    quotes_rows = report.save(output, markdown=markdown)
    app.report(digests | {"file": str(output), "quotes_rows": quotes_rows}, lambda: [str(output)])
    if quotes_rows:
        app.say("The page quotes rows of your data. If its readers may not see them, leave out --quote-rows.")


@click.command("audit")
@click.argument("ref", shell_complete=complete_ref)
@click.option("--trust", multiple=True, metavar="PUBKEY", help="Trust only these keys: a .pub file or its line.")
@pass_app
def audit_command(app: App, ref: str, trust: tuple[str, ...]) -> None:
    """Check a result's whole chain, offline.

    Exits 3 if a byte or a signature does not match, and 4 if a signer is not trusted.

    \b
    Example:
      artstore audit spec.json --trust approver.pub --trust runner.pub
    """
    found = app.store.audit(ref, trust)
    app.report(found, lambda: _audit_lines(found))
    found.require_passed()


def _audit_lines(found: "Audit") -> Iterator[str]:
    for step in found.steps:
        status = step.status.upper() if step.status in ("failed", "untrusted") else step.status
        yield f"{status:<10}{step.name:<12}{step.summary}"
        yield from (f"{'':<24}{detail}" for detail in step.details)
    if found.ok:
        yield f"The audit passed{', self-approved' if found.self_approved else ''}{with_caveats(found.caveats)}."
    if any(each.trusted and not each.ok for each in found.reproductions):
        yield "But a key that you trust could not reproduce the result."
