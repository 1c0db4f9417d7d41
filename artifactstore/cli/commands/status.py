"""`artstore status`"""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, is_terminal, pass_app
from artifactstore.cli.completion import complete_spec
from artifactstore.cli.layout import paragraph, table
from artifactstore.store.specs import stored_specs
from artifactstore.text import duration
from manifests.digest import short

if TYPE_CHECKING:
    from artifactstore.runs.status import CellStatus, Status

REFRESH = 2.0


@click.command("status")
@click.argument("spec", required=False, shell_complete=complete_spec)
@click.option("--watch", is_flag=True, help="Keep it live while anything is queued or running.")
@pass_app
def command(app: App, spec: str | None, watch: bool) -> None:
    """Show every spec, or one spec's grid, workers and budget.

    \b
    Example:
      artstore status spec.json --watch
    """
    store = app.store()
    document, shown = store.spec(spec) if spec else None, None
    while True:
        found = [store.status(each) for each in ([document] if document else stored_specs(store))]
        if found != shown:
            if watch and is_terminal(sys.stdout):
                click.clear()
            _report(app, shown := found, one=bool(spec))
        if not watch or not any(each.state in ("queued", "running") for each in found):
            return
        time.sleep(REFRESH)


def _report(app: App, found: Sequence["Status"], one: bool) -> None:
    app.report(found[0] if one else found, lambda: _detail(found[0]) if one else _overview(found))
    if not found:
        app.say("There are no specs yet; `artstore prepare` makes one.")


def _overview(found: Sequence["Status"]) -> list[str]:
    rows = [
        (short(each.spec), each.state, _chunks(each), duration(each.budget_left), each.evaluator, each.recipe or "")
        for each in sorted(found, key=lambda each: (each.state == "finished", each.recipe or ""))
    ]
    return table(["SPEC", "STATE", "CHUNKS", "BUDGET LEFT", "EVALUATOR", "RECIPE"], rows) if rows else []


def _detail(found: "Status") -> Iterator[str]:
    yield f"Spec {short(found.spec)} ({found.evaluator}): {found.state}"
    to_finish = "" if found.seconds_to_finish is None else f"; about {duration(found.seconds_to_finish)} to finish"
    yield f"{_chunks(found)} chunks; {duration(found.budget_left)} of {duration(found.budget)} left{to_finish}"
    yield ""
    yield from _grid(found.cells)
    if found.workers:
        yield ""
        rows = [(each.attempt, each.host, each.device, "; ".join(each.holds) or "starting") for each in found.workers]
        yield from table(["ATTEMPT", "HOST", "DEVICE", "HOLDS"], rows)
    failures = [f"{cell.model or 'The cell'} on {cell.slice}: {cell.failure}" for cell in found.cells if cell.failure]
    jobs = ", ".join(f"{job} {state}" for job, state in found.jobs.items())
    remarks = [*failures, found.reason if found.reason not in failures else "", jobs and f"Slurm: {jobs}"]
    yield ""
    next_step = f"Next: {found.next_step}" if found.next_step.startswith("artstore") else found.next_step
    for remark in (*remarks, next_step):
        yield from paragraph(remark)


def _grid(cells: Sequence["CellStatus"]) -> list[str]:
    slices = list(dict.fromkeys(cell.slice for cell in cells))
    grid: dict[str, dict[str, str]] = {}
    for cell in cells:
        progress = "done" if cell.finished_chunks == cell.chunks else f"{cell.finished_chunks}/{cell.chunks}"
        grid.setdefault(cell.model or "", {})[cell.slice] = "failed" if cell.failure else progress
    return table(["", *slices], [[model, *(row.get(name, "") for name in slices)] for model, row in grid.items()])


def _chunks(found: "Status") -> str:
    return f"{sum(cell.finished_chunks for cell in found.cells):,}/{sum(cell.chunks for cell in found.cells):,}"
