"""The ledger of the work under one approval: tickets, attempts, claims, failures, chunks and cancels.

Nobody keeps it in memory for others. Each record is created once, and every process reads where things stand from the
records, so one worker and a hundred are the same code. A wrong guess about another process is safe: an attempt stops
when it sees that it was ended, and until then the first writer of each chunk wins.
"""

import os
import re
import secrets
import socket
import time
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, cast, get_args

from artifactstore.approval.approvals import ApprovedSpec, latest_approval
from artifactstore.machine import has_exited, this_machine
from artifactstore.store import records
from artifactstore.store.artifacts import digests_in
from artifactstore.store.blobs import put_blob, read_blob
from artifactstore.store.disk import flush_each, read_file
from artifactstore.store.specs import ATTEMPT_NAME, TASK_NAME, RunPaths, SpecPaths, chunk_folder, is_sealed
from artifactstore.store.volume import Volume
from artifactstore.text import timestamp
from manifests.attestation import AttemptSummary
from manifests.codec import Mark
from manifests.digest import Digest, short, to_hex
from manifests.errors import BadInputError, IntegrityError
from manifests.run import Attempt, ChunkRecord, Ending, Environment, Failure, Outcome, PinnedEnvironment, Ticket
from manifests.spec import Cell, SpecDocument

TICKETS = 200  # so that a restart forfeits about half a per cent of the budget
SHORTEST_TICKET, LONGEST_TICKET = 1.0, 30.0
LEAST_SILENCE = 5.0

_VARYING = re.compile(r"0x[0-9a-f]+|\S*/\S+")  # addresses and paths

SUMMARY = "summary"
_CLAIM_NAME = rf"({TASK_NAME})\.[0-9]+"


class Budget:
    """Numbered tickets that guardians buy in advance. Each can be created once, so no number of them overspends."""

    def __init__(self, approved: ApprovedSpec) -> None:
        self._store, self._folder = approved.store, approved.paths.tickets
        self._total = approved.spec.limits.budget
        self.ticket_seconds = min(max(self._total / TICKETS, SHORTEST_TICKET), LONGEST_TICKET)
        self._sold = records.log_length(self._store, self._folder)
        self._unflushed: deque[str] = deque()

    @property
    def silence_limit(self) -> float:
        """How long a process may be silent before it counts as frozen. Long runs can afford to wait longer."""
        return max(self.ticket_seconds, LEAST_SILENCE)

    def left(self) -> float:
        while records.exists(self._store, f"{self._folder}/{self._sold}"):
            self._sold += 1
        return max(round(self._total - self._sold * self.ticket_seconds, 6), 0.0)

    def buy(self, attempt: str) -> float:
        """The seconds of device time bought, which are 0 once the budget is spent. It waits for no flush."""
        while left := self.left():
            path, self._sold = f"{self._folder}/{self._sold}", self._sold + 1  # sold either way
            if records.create(self._store, path, Ticket(attempt), flush=False):
                self._unflushed.append(path)
                return min(left, self.ticket_seconds)
        return 0.0

    def flush(self) -> None:
        """Until this, a power cut could give the last tickets back."""
        if bought := [self._unflushed.popleft() for _ in range(len(self._unflushed))]:
            flush_each([self._store.path(path) for path in bought])
            self._store.disk.flush_names(bought)


class Attempts:
    """One is live until it has an ending, which frees all its claims. Anyone may end one that has gone silent."""

    def __init__(self, store: Volume, paths: RunPaths) -> None:
        self._store, self._folder = store, paths.attempts
        self._endings: dict[str, Ending] = {}
        self._last_beats: dict[str, tuple[float | None, float, float]] = {}  # each with its silence, and when seen

    def begin(self, attempt: str, device: str) -> None:
        record = Attempt(attempt, socket.gethostname(), device, timestamp(), process_identity(os.getpid()))
        records.create(self._store, self.file(attempt, "started.json"), record)

    def end(self, attempt: str, outcome: Outcome, detail: str = "", seconds: float | None = None) -> None:
        ending = Ending(outcome, round(self.seconds(attempt) if seconds is None else seconds, 3), detail)
        records.create(self._store, self.file(attempt, "ended.json"), ending)

    def end_as_lost(self, attempt: str) -> None:
        self.end(attempt, "lost", "its guardian died or went silent")

    def file(self, attempt: str, name: str) -> str:
        return f"{self._folder}/{attempt}/{name}"

    def record(self, attempt: str) -> Attempt | None:
        return records.read(self._store, self.file(attempt, "started.json"), Attempt)

    def ending(self, attempt: str) -> Ending | None:
        if attempt not in self._endings and (
            ending := records.read(self._store, self.file(attempt, "ended.json"), Ending)
        ):
            self._endings[attempt] = ending
        return self._endings.get(attempt)

    def ids(self) -> list[str]:
        return sorted(records.names(self._store, self._folder, ATTEMPT_NAME))

    def is_live(self, attempt: str) -> bool:
        return bool(re.fullmatch(ATTEMPT_NAME, attempt) and not self.ending(attempt) and self.record(attempt))

    def all(self) -> list[Attempt]:
        return [attempt for attempt in map(self.record, self.ids()) if attempt]

    def live(self) -> list[Attempt]:
        unended = (name for name in self.ids() if not self.ending(name))
        return [attempt for attempt in map(self.record, unended) if attempt]

    def unbroken(self) -> set[str]:
        """Those that are at work, or that stopped only because nothing was left for them."""
        endings = {attempt.id: self.ending(attempt.id) for attempt in self.all()}
        return {attempt for attempt, ending in endings.items() if ending is None or ending.outcome == "done"}

    def seconds(self, attempt: str) -> float:
        """Device time used. Until the attempt ends, its guardian keeps this in the heartbeat file."""
        if ending := self.ending(attempt):
            return ending.seconds
        with suppress(FileNotFoundError, IsADirectoryError, ValueError):
            return float(read_file(self._store.path(self.file(attempt, "beat"))))
        return 0.0

    def summary(self, attempt: Attempt) -> AttemptSummary:
        """Without the host's name or any message, since it is made to be signed and published."""
        ending = self.ending(attempt.id)
        outcome = ending.outcome if ending else "lost"
        return AttemptSummary(attempt.id, attempt.device, attempt.started, outcome, self.seconds(attempt.id))

    def adopt(self, told: AttemptSummary) -> None:
        """Record one that ran in another store, as ended."""
        record = Attempt(told.id, "another machine", told.device, told.started, process="")
        records.create(self._store, self.file(told.id, "started.json"), record)
        outcome = cast(Outcome, told.outcome) if told.outcome in get_args(Outcome) else "lost"
        self.end(told.id, outcome, "as last synced", told.seconds or 0)

    def end_the_dead(self, silence_limit: float) -> None:
        for attempt in self.live():
            # Twice the limit, so that by now a frozen guardian's keeper has killed its evaluator.
            if has_died(attempt) or self._is_silent(attempt.id, 2 * silence_limit):
                self.end_as_lost(attempt.id)

    def _is_silent(self, attempt: str, seconds: float) -> bool:
        """A disk that stalls delays every heartbeat, so this process's own waits for the disk do not count."""
        beat, now = self.seconds(attempt), time.monotonic()
        last, silence, looked = self._last_beats.get(attempt, (None, 0.0, now))
        silence = silence + min(now - looked, seconds / 4) if beat == last else 0.0
        if silence > seconds and self._store.flush_time() > seconds / 4:
            silence = 0.0
        self._last_beats[attempt] = beat, silence, time.monotonic()
        return silence > seconds


def charge(approved: ApprovedSpec, told: Iterable[AttemptSummary]) -> float:
    """Pay for what attempts used in other stores, once however often they are told of. Gives the seconds they used."""
    budget, attempts, elsewhere = Budget(approved), Attempts(approved.store, approved.paths), 0.0
    paid = Counter(ticket.attempt for ticket in records.read_log(approved.store, approved.paths.tickets, Ticket))
    for each in told:
        if not re.fullmatch(ATTEMPT_NAME, each.id) or ((known := attempts.record(each.id)) and known.process):
            continue
        owed = max((each.seconds or 0) / budget.ticket_seconds, 1)
        while paid[each.id] < owed and budget.buy(each.id):
            paid[each.id] += 1
        budget.flush()
        if paid[each.id]:  # every attempt on record has bought a ticket
            attempts.adopt(each)
        elsewhere += each.seconds or 0
    return elsewhere


def new_attempt_id() -> str:
    """Sorts by time, for people. Nothing else relies on the clock."""
    return f"{time.time_ns() // 10**6:011x}-{secrets.token_hex(3)}"


def attempts_of(store: Volume, spec: Digest) -> list[tuple[Attempts, Attempt]]:
    """Every attempt at a spec, under any of its approvals, oldest first."""
    paths = SpecPaths(spec)
    runs = (Attempts(store, paths.run(approval)) for approval in digests_in(store, paths.runs))
    return sorted(((run, attempt) for run in runs for attempt in run.all()), key=lambda pair: pair[1].id)


def process_identity(pid: int) -> str:
    return f"{this_machine()}/{pid}"


def has_died(attempt: Attempt) -> bool:
    """True only when this machine can see that the guardian is gone."""
    machine, _, pid = attempt.process.rpartition("/")
    return machine == this_machine() and has_exited(int(pid))


class Claims:
    """They keep two workers from doing one task. No result depends on them, so none is flushed.

    A task's claims are numbered, and the next may be created only once the holder of the last has ended.
    """

    def __init__(self, approved: ApprovedSpec, attempts: Attempts) -> None:
        self._store, self._folder, self._attempts = approved.store, approved.paths.claims, attempts

    def take(self, task: str, attempt: str) -> bool:
        holder, free_number = self._last(task)
        path = f"{self._folder}/{task}.{free_number}"
        return holder is None and path in self._store.publish({path: attempt.encode()}, flush=False)

    def ever_claimed(self) -> set[str]:
        return {name.rpartition(".")[0] for name in records.names(self._store, self._folder, _CLAIM_NAME)}

    def holder(self, task: str) -> str | None:
        return self._last(task)[0]

    def _last(self, task: str) -> tuple[str | None, int]:
        """The live holder, if any, and the first unused number."""
        number, attempt = 0, ""
        with suppress(FileNotFoundError):
            while True:
                try:
                    attempt = read_file(self._store.path(f"{self._folder}/{task}.{number}")).decode("ascii", "replace")
                except IsADirectoryError:
                    attempt = ""
                number += 1
        # A power cut can leave an unflushed claim empty or full of zeros. A damaged one holds nothing either.
        return attempt if self._attempts.is_live(attempt) else None, number


class Failures:
    """Counted for each task. One that will repeat is not tried again."""

    def __init__(self, approved: ApprovedSpec) -> None:
        self._store, self._folder = approved.store, approved.paths.failures
        self._allowed = approved.spec.limits.attempts
        self._given_up: dict[str, Failure] = {}

    def record(self, task: str, failure: Failure) -> None:
        records.append(self._store, f"{self._folder}/{task}", failure)

    def given_up(self) -> dict[str, Failure]:
        """The tasks that will not be tried again, each with its last failure."""
        for task in set(records.names(self._store, self._folder, TASK_NAME)) - self._given_up.keys():
            history = records.read_log(self._store, f"{self._folder}/{task}", Failure)
            if self._is_final(history):
                self._given_up[task] = history[-1]
        return self._given_up

    def _is_final(self, history: list[Failure]) -> bool:
        repeated = len({_VARYING.sub("", failure.message) for failure in history}) < len(history)
        return repeated or len(history) >= self._allowed or any(failure.permanent for failure in history)


class Chunks:
    """A cell's key and the environment name them, so any spec that asks the same finds them."""

    def __init__(self, store: Volume, environment: Environment) -> None:
        self._store, self._environment = store, environment.digest

    def finished(self, cell_key: Digest) -> set[int]:
        return records.numbers(self._store, chunk_folder(cell_key, self._environment))

    def writers(self, cell_key: Digest) -> list[str]:
        """The attempt behind each finished chunk."""
        paths = (self._path(cell_key, number) for number in self.finished(cell_key))
        return [record.attempt for path in paths if (record := records.read(self._store, path, ChunkRecord))]

    def has(self, cell_key: Digest, number: int) -> bool:
        return records.exists(self._store, self._path(cell_key, number))

    def save(self, cell_key: Digest, number: int, data: bytes, attempt: str) -> None:
        """The first writer wins, since rounding varies with the batch."""
        with self._store.writing():
            record = ChunkRecord(put_blob(self._store, data), attempt)
            records.create(self._store, self._path(cell_key, number), record)

    def read(self, cell_key: Digest, number: int) -> bytes | None:
        """A damaged chunk is a miss: it is forgotten, and so computed again."""
        path = self._path(cell_key, number)
        with suppress(IntegrityError):
            record = records.read(self._store, path, ChunkRecord)
            return read_blob(self._store, record.blob) if record else None
        (self._store.root / path).unlink(missing_ok=True)
        return None

    def _path(self, cell_key: Digest, number: int) -> str:
        return f"{chunk_folder(cell_key, self._environment)}/{number}"


def cancel(store: Volume, document: SpecDocument) -> ApprovedSpec:
    """Stop its workers on every machine, and keep them away until it is resumed."""
    approved = latest_approval(store, document)
    if approved is None or is_sealed(store, document.digest):
        raise BadInputError(f"Spec {short(document.digest)} is neither queued nor running", "See `artstore status`.")
    _switch(approved, cancelled=True)
    return approved


def resume(approved: ApprovedSpec) -> None:
    _switch(approved, cancelled=False)


def is_cancelled(approved: ApprovedSpec) -> bool:
    return _switches(approved) % 2 == 1


def _switch(approved: ApprovedSpec, cancelled: bool) -> None:
    if (number := _switches(approved)) % 2 != cancelled:
        records.create(approved.store, f"{approved.paths.cancels}/{number}", Mark())


def _switches(approved: ApprovedSpec) -> int:
    """The entries of this log cancel and resume in turn."""
    return records.log_length(approved.store, approved.paths.cancels)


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
class RunState:
    cells: list[CellState]
    failure: tuple[str, Failure] | None  # what keeps the spec from ever finishing under this approval
    waiting: list[Task]  # the chunks still to compute, held or not

    @property
    def summary_due(self) -> bool:
        """Every cell is accounted for."""
        return not self.waiting and self.failure is None


class RunLedger:
    def __init__(self, approved: ApprovedSpec, environment: Environment) -> None:
        self.approved, self.environment = approved, environment
        self.attempts = Attempts(approved.store, approved.paths)
        self.claims = Claims(approved, self.attempts)
        self.failures = Failures(approved)
        self.chunks = Chunks(approved.store, environment)
        self._cells = list(zip(approved.spec.cells, approved.spec.cell_keys, strict=True))

    @property
    def drafted(self) -> bool:
        return records.exists(self.approved.store, self.approved.paths.draft)

    def state(self) -> RunState:
        failures = self.cell_failures()
        cells = [self._cell_state(cell, key, failures.get(to_hex(key))) for cell, key in self._cells]
        failed = [(each.cell.label, each.failure) for each in cells if each.failure]
        fatal = failed[0] if len(failed) > self.approved.spec.limits.max_dropped else None
        if SUMMARY in failures:
            fatal = ("The summary", failures[SUMMARY])
        # Two names for the same weights make two cells with one key, and so one task.
        waiting = {task.name: task for each in cells if not each.failure for task in each.unfinished}
        return RunState(cells, fatal, list(waiting.values()))

    def cell_failures(self) -> dict[str, Failure]:
        """By the hex digits of the cell's key, or `SUMMARY`: the failure of its first task that was given up."""
        given_up = sorted(self.failures.given_up().items(), key=lambda item: (len(item[0]), item[0]), reverse=True)
        return {task.partition("-")[0]: failure for task, failure in given_up}

    def open_tasks(self, state: RunState) -> dict[str, str | None]:
        """The names of the tasks that can be worked on now, each with the attempt that holds it."""
        tasks = [SUMMARY] if state.summary_due and not self.drafted else [task.name for task in state.waiting]
        claimed = self.claims.ever_claimed()
        return {task: self.claims.holder(task) if task in claimed else None for task in tasks}

    def in_working_order(self, state: RunState) -> list[Task]:
        """Last come the cells in which an attempt has ended, so that one that kills its evaluator stops no other."""
        claimed = self.claims.ever_claimed()
        left = {task.key for task in state.waiting if task.name in claimed and not self.claims.holder(task.name)}
        return sorted(state.waiting, key=lambda task: task.key in left)

    def _cell_state(self, cell: Cell, key: Digest, failure: Failure | None) -> CellState:
        finished = {number for number in self.chunks.finished(key) if number < cell.chunks}
        # Another spec or a late worker may have finished what failed here.
        return CellState(cell, key, finished, failure if len(finished) < cell.chunks else None)


def open_ledger(approved: ApprovedSpec) -> RunLedger | None:
    """The ledger, once a first attempt has pinned the environment."""
    pinned = records.read(approved.store, approved.paths.environment, PinnedEnvironment)
    return RunLedger(approved, Environment(pinned.device, pinned.libraries)) if pinned else None
