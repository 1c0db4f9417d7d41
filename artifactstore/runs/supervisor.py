"""Runs one spec to its result: starts guarded evaluators while there is free work, then signs the summary.

Supervisors never talk to each other. Each reads the board and acts on it, so one and a hundred are the same code.
"""

from artifactstore.approval.approvals import ApprovedSpec, approved_spec, latest_approval
from artifactstore.approval.keys import SigningKey
from artifactstore.approval.offers import adopt_offers
from artifactstore.approval.trust import Trust
from artifactstore.progress import Advance, track
from artifactstore.runs.board import Board, Snapshot
from artifactstore.runs.budget import Budget
from artifactstore.runs.cancel import is_cancelled, resume
from artifactstore.runs.crew import Crew, Shift
from artifactstore.runs.devices import DeviceRequest, choose_devices
from artifactstore.runs.fitness import join
from artifactstore.runs.registry import require_approved_source
from artifactstore.runs.seal import SealedResult, read_sealed, seal
from artifactstore.store.core import ArtifactStore
from artifactstore.store.specs import is_sealed
from artifactstore.text import count, duration
from manifests.digest import short
from manifests.errors import ArtstoreError, CancelledError, DeadlineError, with_exit_code
from manifests.spec import SpecDocument

FRUITLESS_STARTS = 3  # in a row; whatever kills the evaluator that often will go on doing so
POLL = 0.5


def evaluate(
    store: ArtifactStore, document: SpecDocument, key: SigningKey, request: DeviceRequest, *, wait: bool = True
) -> SealedResult | None:
    """The spec's result. Without `wait`, None when all that remains is in other workers' hands."""
    adopt_offers(store, document)
    while not is_sealed(store, document.digest):
        approved = cleared_to_run(store, document, key)
        adopt_offers(store, document)  # the key that signed them may only now have become trusted
        board, devices = join(approved, choose_devices(request, document.spec.limits))
        budget = Budget(approved)
        with Crew(board, devices, key.public, budget.patience) as crew:
            _Supervisor(board, budget, crew, key).run(wait)
        if not wait and not approved.replaced:
            break
    return read_sealed(store, document.digest)


def resume_if_cancelled(store: ArtifactStore, document: SpecDocument, key: SigningKey) -> None:
    approved = latest_approval(store, document)
    if approved and is_cancelled(approved) and not is_sealed(store, document.digest):
        resume(cleared_to_run(store, document, key))


def cleared_to_run(store: ArtifactStore, document: SpecDocument, key: SigningKey) -> ApprovedSpec:
    approved = approved_spec(store, document)
    trust = Trust(store)
    if not (trust.separate and key.public == approved.approval.approver):
        trust.trust_first(key.public, "runner")
    approved.require_live(key.public)
    require_approved_source(document)
    return approved


class _Supervisor:
    def __init__(self, board: Board, budget: Budget, crew: Crew, key: SigningKey) -> None:
        self._board, self._budget, self._crew, self._key = board, budget, crew, key
        self._approved = board.approved
        self._name = short(board.approved.document.digest)
        self._fruitless = 0

    def run(self, wait: bool) -> None:
        """Returns when the spec is sealed or a newer approval is in force; without `wait`, also when idle."""
        waiting = self._board.snapshot().waiting
        tokens = sum(task.cell.tokens.tokens / task.cell.chunks for task in waiting)
        with track(f"Evaluating {self._name}", round(tokens), "tokens") as advance:
            while self._step(advance, wait):
                pass

    def _step(self, advance: Advance, wait: bool) -> bool:
        if is_sealed(self._approved.store, self._approved.document.digest) or self._approved.replaced:
            return False
        self._approved.require_live(self._key.public)
        if is_cancelled(self._approved):
            raise CancelledError(f"Spec {self._name} was cancelled", hint=f"To go on: artstore eval {self._name}")
        if self._crew.idle and self._take_stock():
            return False
        if not wait and not self._crew.shifts:
            return False
        for shift in self._crew.wait(advance, POLL):
            self._debrief(shift)
        return True

    def _take_stock(self) -> bool:
        """Seal the result if it is ready, and say so. Until then, put idle devices to work."""
        self._board.attempts.end_the_dead(self._budget.patience)
        # Read before the board: if nobody was at work then, the board is final.
        at_work = {attempt.id for attempt in self._board.attempts.live()} | {s.attempt for s in self._crew.shifts}
        if not self._board.drafted:
            self._put_to_work(at_work)
        elif not at_work:
            seal(self._board, self._key)
            return True
        return False

    def _put_to_work(self, at_work: set[str]) -> None:
        """Start an evaluator for each task that nobody is about to take."""
        snapshot = self._board.snapshot()
        holders = list(self._board.open_tasks(snapshot).values())
        unattended = holders.count(None) - len(at_work - set(holders))
        for _ in range(min(unattended, len(self._crew.idle)) if self._budget.left() else 0):
            self._crew.start()
        if not at_work and not self._crew.shifts:
            self._give_up_if_stuck(snapshot)

    def _give_up_if_stuck(self, snapshot: Snapshot) -> None:
        again = f"artstore approve {self._name} --again"
        if snapshot.failure and not snapshot.waiting:
            label, failure = snapshot.failure
            failed = sum(state.failure is not None for state in snapshot.cells)
            message = f"{label} failed" + (f", the first of {failed} cells" if failed > 1 else "")
            hint = failure.hint or f"See `artstore logs {self._name}`. To try again once it is mended: {again}"
            raise with_exit_code(failure.exit_code, f"{message}: {failure.message}", hint)
        if not self._budget.left() and not self._board.attempts.live() and not self._board.drafted:
            raise DeadlineError(
                f"The budget of {duration(self._approved.spec.limits.budget)} for spec {self._name} ran out "
                f"with {count(len(snapshot.waiting), 'chunk')} and the summary to do",
                hint=f"Finished work is kept. Raise limits.budget and prepare again, or grant it once more: {again}",
            )

    def _debrief(self, shift: Shift) -> None:
        if shift.aborted and not self._approved.replaced:
            raise with_exit_code(shift.aborted.exit_code, shift.aborted.message, shift.aborted.hint)
        if shift.settled_a_task:
            self._fruitless = 0
        elif shift.outcome in ("lost", "failed", "stalled", "terminated"):
            self._fruitless += 1
        if self._fruitless >= FRUITLESS_STARTS * (len(self._crew.idle) + len(self._crew.shifts)):
            raise ArtstoreError(
                f"{self._fruitless} attempts in a row ended without finishing a chunk, the last as `{shift.outcome}`",
                hint=f"See `artstore logs {self._name}`. A machine that is out of memory kills it without a word.",
            )
