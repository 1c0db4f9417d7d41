"""The command that checks a result by computing part of it again."""

from collections.abc import Iterator
from functools import partial

import click

from artifactstore.cli.app import POSITIVE, App, complete_ref, pass_app
from artifactstore.cli.run import review_and_ask
from artifactstore.terminal import paragraph, table
from artifactstore.text import count
from manifests.digest import short
from manifests.reproduction import CONFIDENCE, Findings, SampledCell


@click.command("reproduce")
@click.argument("spec", shell_complete=complete_ref)
@click.option("--rows", **POSITIVE, help="Rows to draw for each model and slice [default: 100, more if noisy].")
@click.option("--all", "every_row", is_flag=True, help="Compute every row.")
@click.option("--allow-loader", multiple=True, metavar="SHA256", help="Run the author's loader with this hash.")
@click.option("--budget", default="1h", show_default=True, help="The most device time to spend.")
@click.option("--gpus", **POSITIVE, default=1, help="GPUs for one model that needs several.")
@click.option("--yes", "-y", is_flag=True, help="Approve the run without asking.")
@pass_app
def reproduce_command(
    app: App,
    spec: str,
    rows: int | None,
    every_row: bool,
    allow_loader: tuple[str, ...],
    budget: str,
    gpus: int,
    yes: bool,
) -> None:
    """Compute some of a result's rows again, and sign what is found.

    Exits 3 if its rows or figures differ, or cannot be checked. Its signers need not be trusted.

    \b
    Example:
      artstore reproduce spec.json --rows 300
    """
    if rows and every_row:
        raise click.UsageError("Give --rows or --all, not both")
    found = app.store.reproduce(
        spec,
        rows="all" if every_row else rows,
        allow_loader=allow_loader,
        budget=budget,
        gpus=gpus,
        key=app.key_path,
        confirm=partial(review_and_ask, yes=yes, to_stderr=True, otherwise="For less work, lower --rows or --budget."),
    )
    app.report(found, lambda: _lines(found.findings, found.fingerprint))
    found.require_passed()


def _lines(findings: Findings, signer: str) -> Iterator[str]:
    yield f"Result {short(findings.result)} of spec {short(findings.spec)}"
    yield ""
    header = ["MODEL", "SLICE", "ROWS", "OF", "COLUMN", "MEAN OFF BY", "TOLERATED"]
    yield from table(header, [_cell_line(cell) for cell in findings.cells], right=[*header[2:4], *header[5:]])
    yield ""
    for label, remarks in (("DIFFERS", findings.differences), ("NOT CHECKED", findings.not_checked)):
        yield from (line for remark in remarks for line in paragraph(f"{remark}.", first=label.ljust(13)))
    for sentence in _what_it_shows(findings) if findings.ok else ():
        yield from paragraph(sentence)
    outcome = {"differs": "NOT reproduced", "not checked": "NOT reproduced, for want of what was not checked"}
    yield f"{outcome.get(findings.outcome, findings.outcome.capitalize())}. Signed with key {signer}"


def _cell_line(cell: SampledCell) -> list[str]:
    shifts = ["-", "-"] if cell.shift is None else [f"{cell.shift:+.4%}", f"±{cell.tolerated_shift:.4%}"]
    return [
        cell.model or "",
        cell.slice,
        f"{cell.drawn + cell.chosen:,}",
        f"{cell.rows:,}",
        cell.column or "-",
        *shifts,
    ]


def _what_it_shows(findings: Findings) -> Iterator[str]:
    yield f"These rows agree within the noise, and {count(findings.figures, 'figure')} follow from the result's rows."
    if shares := [cell.share_caught for cell in findings.cells if cell.drawn < cell.rows]:
        yield (
            f"Had {max(shares):.1%} or more of a model's rows on a slice been altered beyond the noise, this would "
            f"have caught it at least {CONFIDENCE:.0%} of the time. Fewer can pass unseen; --all rules that out."
        )
    if wanted := max(cell.rows_wanted for cell in findings.cells):
        yield f"The noise is too large for a shift of 1% to be sure to show. That takes --rows {wanted}."
    elif any((cell.tolerated_shift or 0) >= 0.01 for cell in findings.cells):
        yield "Where 1% or more is tolerated, the figure lies so near the noise that more rows would not help."
    yield (
        "It cannot rule out a shift within what is tolerated, or a slice or a run that was picked for its outcome. "
        "The result's charts and notes are not checked."
    )
