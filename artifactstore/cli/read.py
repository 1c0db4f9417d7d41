"""The commands that show and check a result."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from artifactstore import leaders
from artifactstore.breakdowns import BreakdownTable, breakdown_tables
from artifactstore.cli.app import App, complete_ref, complete_spec, pass_app
from artifactstore.cli.result_lines import as_csv, as_table
from artifactstore.terminal import page_width, paragraph, table
from artifactstore.text import count, interval, number
from manifests.digest import short
from manifests.result import CellResult, Comparison, Ranking, Result, with_caveats

if TYPE_CHECKING:
    from artifactstore.api import Audit, SealedResult

DEFAULT_PAGE = Path("report.html")

MOST_SIDE_BY_SIDE = 4
MOST_IN_WORDS = 3  # candidates; more get a line each
MOST_ON_A_SCREEN = 12  # comparisons
FEWEST_COLUMNS = 4
MOST_BREAKDOWN_COLUMNS = 8

_log = logging.getLogger(__name__)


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


def show_result(app: App, sealed: "SealedResult") -> None:
    app.report(sealed.to_json(), lambda: _result_lines(sealed))
    if sealed.stale and app.json:
        _log.warning("%s", sealed.stale)
    sealed.require_gate_met()


def _result_lines(sealed: "SealedResult") -> Iterator[str]:
    result = sealed.result
    yield f"Result {short(sealed.artifact.digest)} of spec {short(result.spec)} ({result.evaluator})"
    yield from (leads := [line for lead in leaders.leads(result) for line in ("", *paragraph(lead))])
    long_rankings = {each.slice: each for each in result.rankings if len(each.places) > MOST_IN_WORDS}
    for name in dict.fromkeys(cell.slice for cell in result.cells):
        yield ""
        yield from _metrics(name, [cell for cell in result.cells if cell.slice == name and cell.status == "complete"])
        if ranking := long_rankings.get(name):
            yield ""
            yield from _ranking(result, ranking)
        for comparison in result.comparisons:
            if comparison.slice == name and (not ranking or comparison.candidate in ranking.unranked):
                yield ""
                yield from _verdict(comparison)
        for each in breakdown_tables(result, name):
            yield from _breakdown(each)
    yield from leads if len(result.comparisons) > MOST_ON_A_SCREEN else ()  # they have scrolled away
    if remarks := list(_remarks(sealed)):
        yield ""
        yield from (line for remark in remarks for line in paragraph(remark))


def _metrics(slice_name: str, cells: Sequence[CellResult]) -> list[str]:
    """The numbers: a column for each model if that fits, else a line for each with as many metrics as fit."""
    numbers = (name for cell in cells for name, value in cell.metrics.items() if isinstance(value, int | float | None))
    header = [slice_name, *dict.fromkeys(numbers)]
    rows = [[cell.model or "", *(number(cell.metrics.get(name)) for name in header[1:])] for cell in cells]
    models, *metrics = zip(header, *rows, strict=True)
    side_by_side = table(models, metrics, right=models[1:])
    if len(cells) <= MOST_SIDE_BY_SIDE and _fits(side_by_side):
        return side_by_side
    for shown in range(len(header), 0, -1):
        lines = table(header[:shown], [row[:shown] for row in rows], right=header[1:])
        if _fits(lines) or shown <= FEWEST_COLUMNS:
            break
    return lines + ([f"--json also gives {', '.join(header[shown:])}."] if header[shown:] else [])


def _fits(lines: Sequence[str]) -> bool:
    return max(map(len, lines)) <= page_width()


def _ranking(result: Result, ranking: Ranking) -> Iterator[str]:
    comparisons = leaders.comparisons_of(result, ranking)
    header = ["candidate", ranking.metric, "95% interval", f"against {comparisons[0].baseline}", "against the best"]
    rows = []
    for place, each in zip(ranking.places, comparisons, strict=True):
        estimate = each.estimates[ranking.metric]
        figures = number(estimate.value), interval(estimate.ci95)
        standings = leaders.against_baseline(ranking, estimate), leaders.standing(ranking, place)
        rows.append([leaders.with_step(result, place.model), *figures, *standings])
    yield from table(header, rows, right=header[1:3])
    yield from paragraph(f"{comparisons[0].basis or ''} {leaders.METHOD}".lstrip())


def _verdict(comparison: Comparison) -> Iterator[str]:
    yield from paragraph(comparison.verdict)
    if interval := comparison.headline.ci95:
        low, high = map(number, interval)
        yield f"  {comparison.metric} {number(comparison.headline.value)}, 95% interval {low} to {high}"
    yield from paragraph(comparison.basis or "", first="  ")


def _breakdown(found: BreakdownTable) -> list[str]:
    lines = table(found.header, found.rows, right=found.header[1:])
    if len(found.header) > MOST_BREAKDOWN_COLUMNS and not _fits(lines):
        return ["", *paragraph(f"{found.caption} is too wide for here. The report and --json have it.")]
    return ["", f"{found.caption}:", *lines, *paragraph(found.note)]


def _remarks(sealed: "SealedResult") -> Iterator[str]:
    result, texts = sealed.result, {caveat.text for caveat in sealed.caveats}
    yield from (f"Caveat: {caveat.text}" if caveat.weakens else caveat.text for caveat in sealed.caveats)
    yield from (note for note in result.notes if note not in texts)
    if sealed.stale:
        yield sealed.stale
    if result.what_was_checked:
        yield result.what_was_checked
    if reused := sum(cell.reused_chunks for cell in result.cells):
        yield f"Reused {reused:,} of {count(sum(cell.chunks for cell in result.cells), 'chunk')} from earlier work."
    met = f"met{with_caveats(sealed.caveats)}"
    for check in result.gate:
        yield f"Gate {check.label}: {met if check.met else 'NOT MET'}; {check.reason}."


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
