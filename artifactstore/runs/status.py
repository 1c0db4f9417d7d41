"""Where a spec stands, read from its records without changing any."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from artifactstore.approval.approvals import ApprovedSpec, approved_spec, latest_approval
from artifactstore.approval.prepared import marks
from artifactstore.runs.attempts import has_died
from artifactstore.runs.board import Board, CellState, Snapshot, pinned_board
from artifactstore.runs.budget import Budget
from artifactstore.runs.cancel import is_cancelled
from artifactstore.runs.slurm import queued_jobs
from artifactstore.store.core import ArtifactStore
from artifactstore.store.specs import sealed_digest
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, NotApprovedError
from manifests.run import Attempt
from manifests.spec import SpecDocument

LONG_SILENCE = 600.0

State = Literal["unapproved", "queued", "running", "cancelled", "failed", "out of budget", "finished"]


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


def status(store: ArtifactStore, document: SpecDocument) -> Status:
    spec = document.spec
    found = Status(
        spec=document.digest,
        evaluator=spec.evaluator.name,
        recipe=next((mark.label for mark in marks(store, document.digest)), None),
        state="queued",
        cells=[CellStatus(cell.model, cell.slice, cell.chunks, 0) for cell in spec.cells],
        budget=spec.limits.budget,
        budget_left=spec.limits.budget,
        result=sealed_digest(store, document.digest),
    )
    if approved := latest_approval(store, document):
        _add_progress(found, approved)
    _add_next_step(found, store, document)
    return found


def _add_progress(found: Status, approved: ApprovedSpec) -> None:
    found.budget_left = Budget(approved).left()
    with suppress(ArtstoreError):  # a controller that is down must not hide what the store knows
        found.jobs = {} if found.result else queued_jobs(approved)
    if board := pinned_board(approved):
        snapshot = board.snapshot()
        found.cells = list(map(_cell_status, snapshot.cells))
        found.workers = _workers(board, snapshot)
        found.seconds_to_finish = _seconds_to_finish(board, snapshot, len(found.workers))
        if snapshot.failure and not snapshot.waiting:
            found.state, found.reason = "failed", f"{snapshot.failure[0]}: {snapshot.failure[1].message}"
        elif not found.budget_left and not board.drafted:
            found.state = "out of budget"
    if found.workers:
        found.state = "running"
    if is_cancelled(approved):
        found.state = "cancelled"


def _cell_status(state: CellState) -> CellStatus:
    failure = state.failure.message if state.failure else None
    return CellStatus(state.cell.model, state.cell.slice, state.cell.chunks, len(state.finished), failure)


def _add_next_step(found: Status, store: ArtifactStore, document: SpecDocument) -> None:
    name = short(document.digest)
    if found.result:
        found.state, found.reason, found.next_step = "finished", "", f"artstore result {name}"
        # A pulled result's chunks were never here.
        found.cells = [c if c.failure else CellStatus(c.model, c.slice, c.chunks, c.chunks) for c in found.cells]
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


def _workers(board: Board, snapshot: Snapshot) -> list[WorkerStatus]:
    live = [attempt for attempt in board.attempts.live() if not has_died(attempt) and not _long_silent(board, attempt)]
    labels = {task.name: task.label for task in snapshot.waiting}
    holders = board.open_tasks(snapshot) if live else {}
    return [
        WorkerStatus(a.id, a.host, a.device, [labels.get(task, task) for task, by in holders.items() if by == a.id])
        for a in live
    ]


def _long_silent(board: Board, attempt: Attempt) -> bool:
    """As after a reboot, until a worker ends the attempt. This trusts the file server's clock, so it only shows."""
    folder = board.approved.store.root / board.attempts.file(attempt.id, "")
    return all(time.time() - file.stat().st_mtime > LONG_SILENCE for file in folder.glob("[!.]*"))


def _seconds_to_finish(board: Board, snapshot: Snapshot, workers: int) -> float | None:
    """At the pace of the chunks computed under this approval, taking all chunks as equal work."""
    computed = len(board.claims.ever_claimed() - {task.name for task in snapshot.waiting}) if workers else 0
    if not computed:
        return None
    used = sum(board.attempts.seconds(attempt.id) for attempt in board.attempts.all())
    return round(used / board.approved.spec.limits.gpus / computed * len(snapshot.waiting) / workers, 1)
