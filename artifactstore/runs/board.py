"""Where the work under one approval stands. Nobody keeps this: each process reads it from the records."""

from dataclasses import dataclass
from typing import NamedTuple

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.runs.attempts import Attempts
from artifactstore.runs.chunks import Chunks
from artifactstore.runs.claims import Claims
from artifactstore.runs.failures import Failures
from artifactstore.store import records
from manifests.digest import Digest, to_hex
from manifests.run import Environment, Failure
from manifests.spec import Cell

SUMMARY = "summary"


class Task(NamedTuple):
    """One chunk of one cell."""

    cell: Cell
    key: Digest
    number: int

    @property
    def name(self) -> str:
        return f"{to_hex(self.key)}-{self.number}"

    @property
    def label(self) -> str:
        return f"{self.cell.label}, chunk {self.number + 1} of {self.cell.chunks}"


@dataclass(frozen=True)
class CellState:
    cell: Cell
    key: Digest
    finished: set[int]
    failure: Failure | None

    @property
    def unfinished(self) -> list[Task]:
        return [Task(self.cell, self.key, number) for number in range(self.cell.chunks) if number not in self.finished]


@dataclass(frozen=True)
class Snapshot:
    cells: list[CellState]
    failure: tuple[str, Failure] | None  # what keeps the spec from ever finishing under this approval
    waiting: list[Task]  # the chunks still to compute, held or not

    @property
    def summary_due(self) -> bool:
        """Every cell is accounted for."""
        return not self.waiting and self.failure is None


class Board:
    def __init__(self, approved: ApprovedSpec, environment: Environment) -> None:
        self.approved, self.environment = approved, environment
        self.attempts = Attempts(approved.store, approved.paths)
        self.claims = Claims(approved, self.attempts)
        self.failures = Failures(approved)
        self.chunks = Chunks(approved.store, environment)
        self._cells = list(zip(approved.spec.cells, approved.spec.cell_keys(), strict=True))

    @property
    def drafted(self) -> bool:
        return records.exists(self.approved.store, self.approved.paths.draft)

    def snapshot(self) -> Snapshot:
        failures = self.cell_failures()
        cells = [self._state(cell, key, failures.get(to_hex(key))) for cell, key in self._cells]
        failed = [(state.cell.label, state.failure) for state in cells if state.failure]
        fatal = failed[0] if len(failed) > self.approved.spec.limits.max_dropped else None
        if SUMMARY in failures:
            fatal = ("The summary", failures[SUMMARY])
        # Two names for the same weights make two cells with one key, and so one task.
        waiting = {task.name: task for state in cells if not state.failure for task in state.unfinished}
        return Snapshot(cells, fatal, list(waiting.values()))

    def cell_failures(self) -> dict[str, Failure]:
        """By the hex digits of the cell's key, or `SUMMARY`: the failure of its first task that was given up."""
        given_up = sorted(self.failures.given_up().items(), key=lambda item: (len(item[0]), item[0]), reverse=True)
        return {task.partition("-")[0]: failure for task, failure in given_up}

    def open_tasks(self, snapshot: Snapshot) -> dict[str, str | None]:
        """The names of the tasks that can be worked on now, each with the attempt that holds it."""
        tasks = [SUMMARY] if snapshot.summary_due and not self.drafted else [task.name for task in snapshot.waiting]
        claimed = self.claims.ever_claimed()
        return {task: self.claims.holder(task) if task in claimed else None for task in tasks}

    def in_working_order(self, snapshot: Snapshot) -> list[Task]:
        """Last come the cells in which an attempt has ended, so that one that kills its evaluator stops no other."""
        claimed = self.claims.ever_claimed()
        left = {task.key for task in snapshot.waiting if task.name in claimed and not self.claims.holder(task.name)}
        return sorted(snapshot.waiting, key=lambda task: task.key in left)

    def _state(self, cell: Cell, key: Digest, failure: Failure | None) -> CellState:
        finished = self.chunks.finished(key)
        # Another spec or a late worker may have finished what failed here.
        return CellState(cell, key, finished, failure if len(finished) < cell.chunks else None)


def pinned_board(approved: ApprovedSpec) -> Board | None:
    """The board, once a first attempt has pinned the environment."""
    environment = records.read(approved.store, approved.paths.environment, Environment)
    return Board(approved, environment) if environment else None
