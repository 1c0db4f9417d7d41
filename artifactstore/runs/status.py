"""Where a spec stands, read from its records without changing any."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from artifactstore.approval.approvals import ApprovedSpec, approved_spec, earlier_approvals, latest_approval
from artifactstore.listing import standings
from artifactstore.runs.ledger import (
    Budget,
    CellState,
    RunLedger,
    RunState,
    has_died,
    is_cancelled,
    open_ledger,
)
from artifactstore.runs.slurm import queued_jobs
from artifactstore.specs.history import preparations
from artifactstore.specs.registry import why_outdated
from artifactstore.store.specs import load_spec, sealed_digest, stored_specs
from artifactstore.store.volume import Volume
from manifests.digest import Digest, short
from manifests.errors import UNREADABLE, ArtstoreError, NotApprovedError
from manifests.run import Attempt
from manifests.spec import SpecDocument

LONG_SILENCE = 600.0

State = Literal[
    "unapproved", "queued", "running", "cancelled", "failed", "out of budget", "outdated", "finished", "unreadable"
]


@dataclass(frozen=True)
class CellStatus:
    model: str | None
    slice: str
    chunks: int
    finished_chunks: int
    failure: str | None = None


@dataclass(frozen=True)
class WorkerStatus:
    attempt: str
    host: str
    device: str
    holds: list[str]


@dataclass
class Status:
    spec: Digest
    evaluator: str
    recipe: str | None
    state: State
    cells: list[CellStatus]
    budget: float
    budget_left: float
    result: Digest | None = None
    reason: str = ""
    next_step: str = ""
    seconds_to_finish: float | None = None
    workers: list[WorkerStatus] = field(default_factory=list)
    jobs: dict[str, str] = field(default_factory=dict)
    title: str = ""
    date: str | None = None  # these two are as in `ls`
    gate: str | None = None


def status(store: Volume, document: SpecDocument) -> Status:
    return _with_outcomes(store, [_status(store, document)])[0]


def _status(store: Volume, document: SpecDocument) -> Status:
    spec = document.spec
    found = Status(
        spec=document.digest,
        evaluator=spec.evaluator.name,
        recipe=next((record.label for record in preparations(store, document.digest)), None),
        state="queued",
        cells=[CellStatus(cell.model, cell.slice, cell.chunks, 0) for cell in spec.cells],
        budget=spec.limits.budget,
        budget_left=spec.limits.budget,
        result=sealed_digest(store, document.digest),
        title=spec.title,
    )
    if approved := latest_approval(store, document):
        _add_progress(found, approved)
    _add_next_step(found, store, document)
    return found


def statuses(store: Volume) -> list[Status]:
    """Of every spec. One whose records are damaged or newer says so, and hides no other."""
    found = []
    for digest in stored_specs(store):
        try:
            found.append(_status(store, load_spec(store, digest)))
        except UNREADABLE as error:
            found.append(Status(digest, "", None, "unreadable", [], 0, 0, reason=error.message, next_step=error.hint))
    return _with_outcomes(store, found)


def _with_outcomes(store: Volume, found: list[Status]) -> list[Status]:
    known = standings(store, [each.spec for each in found if each.state != "unreadable"])
    for each in found:
        if standing := known.get(each.spec):
            each.date, each.gate = standing.date, standing.gate
    return found


def _add_progress(found: Status, approved: ApprovedSpec) -> None:
    found.budget_left = Budget(approved).left()
    with suppress(ArtstoreError):  # a controller that is down must not hide what the store knows
        found.jobs = {} if found.result else queued_jobs(approved)
    if ledger := open_ledger(approved):
        run = ledger.state()
        found.cells = list(map(_cell_status, run.cells))
        found.workers = _workers(ledger, run)
        found.seconds_to_finish = _seconds_to_finish(ledger, run, len(found.workers))
        if run.failure and not run.waiting:
            found.state, found.reason = "failed", f"{run.failure[0]}: {run.failure[1].message}"
        elif not found.budget_left and not ledger.drafted:
            found.state = "out of budget"
    elif earlier := next(filter(None, map(open_ledger, earlier_approvals(approved))), None):
        # A worker like the last will reuse these, and try again what failed.
        found.cells = [replace(_cell_status(state), failure=None) for state in earlier.state().cells]
    if found.workers:
        found.state = "running"
    if is_cancelled(approved):
        found.state = "cancelled"


def _cell_status(state: CellState) -> CellStatus:
    failure = state.failure.message if state.failure else None
    return CellStatus(state.cell.model, state.cell.slice, state.cell.chunks, len(state.finished), failure)


def _add_next_step(found: Status, store: Volume, document: SpecDocument) -> None:
    name = short(document.digest)
    if found.result:
        found.state, found.reason, found.next_step = "finished", "", f"artstore result {name}"
        # A pulled result's chunks were never here.
        found.cells = [c if c.failure else CellStatus(c.model, c.slice, c.chunks, c.chunks) for c in found.cells]
        return
    if found.recipe and not found.workers and (outdated := why_outdated(document)):
        recipe = found.recipe.partition("/")[2]
        again = f"artstore prepare {shlex.quote(recipe)}" if recipe else "Run the same `compare` again."
        found.state, found.reason, found.next_step = "outdated", outdated.message, again
        return
    try:
        approved_spec(store, document)
    except NotApprovedError as error:
        found.state, found.reason, found.next_step = "unapproved", error.message.partition("\n")[0], error.hint
    else:
        found.next_step = {
            "queued": "" if found.jobs else "artstore eval --worker",
            "cancelled": f"artstore eval {name}",
            "failed": f"artstore logs {name}",
            "out of budget": f"artstore approve {name} --again",
        }.get(found.state, "")


def _workers(ledger: RunLedger, run: RunState) -> list[WorkerStatus]:
    live = [
        attempt for attempt in ledger.attempts.live() if not has_died(attempt) and not _long_silent(ledger, attempt)
    ]
    labels = {task.name: task.label for task in run.waiting}
    holders = ledger.open_tasks(run) if live else {}
    return [
        WorkerStatus(a.id, a.host, a.device, [labels.get(task, task) for task, by in holders.items() if by == a.id])
        for a in live
    ]


def _long_silent(ledger: RunLedger, attempt: Attempt) -> bool:
    """As after a reboot, until a worker ends the attempt. This trusts the file server's clock, so it only shows."""
    folder = ledger.approved.store.root / ledger.attempts.file(attempt.id, "")
    return all(time.time() - file.stat().st_mtime > LONG_SILENCE for file in folder.glob("[!.]*"))


def _seconds_to_finish(ledger: RunLedger, run: RunState, workers: int) -> float | None:
    """At the pace of the chunks computed under this approval, taking all chunks as equal work."""
    computed = len(ledger.claims.ever_claimed() - {task.name for task in run.waiting}) if workers else 0
    if not computed:
        return None
    used = sum(ledger.attempts.seconds(attempt.id) for attempt in ledger.attempts.all())
    return round(used / ledger.approved.spec.limits.gpus / computed * len(run.waiting) / workers, 1)
