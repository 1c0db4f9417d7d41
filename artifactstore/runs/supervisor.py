"""Runs one spec to its result: starts a guardian for each device while there is free work, then seals the draft.

Supervisors never talk to each other. Each reads the ledger and acts on it, so one and a hundred are the same code.
"""

import logging
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from artifactstore.approval.approvals import ApprovedSpec, approved_spec, latest_approval
from artifactstore.approval.keys import PublicKey, SigningKey
from artifactstore.approval.trust import Trust
from artifactstore.progress import Advance, track
from artifactstore.results.find import SealedResult, find_result
from artifactstore.results.pulled import adopt_pulled
from artifactstore.runs.devices import Device, DeviceRequest, choose_devices, fault_of
from artifactstore.runs.environment import join
from artifactstore.runs.guardian import GRACE
from artifactstore.runs.head_start import start_guardian
from artifactstore.runs.ledger import Budget, RunLedger, RunState, is_cancelled, new_attempt_id, resume
from artifactstore.runs.messages import Aborted, Advanced, Ended, EventReader, FailedOnGpu, LaunchArgs, Saved
from artifactstore.runs.seal import seal
from artifactstore.specs.history import require_prepared
from artifactstore.specs.registry import require_current
from artifactstore.store.locks import end_dead_scratch
from artifactstore.store.pins import keeping
from artifactstore.store.specs import is_sealed
from artifactstore.store.volume import Volume
from artifactstore.text import count, duration
from manifests.digest import short
from manifests.errors import ArtstoreError, CancelledError, DeadlineError, with_exit_code
from manifests.run import Outcome
from manifests.spec import SpecDocument

MOST_FAILED_STARTS = 3  # in a row, with no task settled; whatever kills the evaluator that often will go on doing so
POLL = 0.5
HEARTBEAT = 0.5

_log = logging.getLogger(__name__)


def evaluate(
    store: Volume,
    document: SpecDocument,
    key: SigningKey,
    request: DeviceRequest,
    *,
    wait: bool = True,
    joined: Callable[[RunLedger], None] = lambda ledger: None,
) -> SealedResult | None:
    """The spec's result. Without `wait`, None when all that remains is in other workers' hands."""
    with keeping(store, document.digest):  # also while no attempt's heartbeat is going
        adopt_pulled(store, document)
        while not is_sealed(store, document.digest):
            approved = require_runnable(store, document, key)
            adopt_pulled(store, document)  # the key that signed them may only now have become trusted
            ledger, devices = join(approved, choose_devices(request, document.spec))
            joined(ledger)
            budget = Budget(approved)
            with GuardianPool(ledger, devices, key.public, budget.silence_limit) as pool:
                _Supervisor(ledger, budget, pool, key).run(wait)
            if not wait and not approved.replaced:
                break
        return find_result(store, document.digest) if is_sealed(store, document.digest) else None


def resume_if_cancelled(store: Volume, document: SpecDocument, key: SigningKey) -> None:
    approved = latest_approval(store, document)
    if approved and is_cancelled(approved) and not is_sealed(store, document.digest):
        resume(require_runnable(store, document, key))


def require_runnable(store: Volume, document: SpecDocument, key: SigningKey) -> ApprovedSpec:
    require_prepared(store, document)
    require_current(document)
    approved = approved_spec(store, document)
    trust = Trust(store)
    if not (trust.separate and key.public == approved.approval.approver):
        trust.trust_first(key.public, "runner")
    approved.require_live(key.public)
    return approved


@dataclass
class GuardianProcess:
    """One guardian, and what it has reported."""

    attempt: str
    device: Device
    process: subprocess.Popen[bytes]
    events: EventReader
    heard: float = field(default_factory=time.monotonic)
    outcome: Outcome = "lost"  # unless it says otherwise before it exits
    aborted: Aborted | None = None
    failed: FailedOnGpu | None = None
    settled_a_task: bool = False


class GuardianPool:
    """The guardians that one supervisor has started, at most one for each of its devices."""

    def __init__(self, ledger: RunLedger, devices: Sequence[Device], runner: PublicKey, silence_limit: float) -> None:
        self._ledger, self._runner, self._silence_limit = ledger, runner, silence_limit
        self.idle = list(devices)
        self.guardians: list[GuardianProcess] = []
        self._closed = threading.Event()
        self._pipes = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        """Ask every guardian to save and stop. If this is interrupted too, the closed pipes end them at once."""
        try:
            for guardian in self.guardians:
                guardian.process.terminate()
            give_up = time.monotonic() + GRACE + 3
            while self.guardians and time.monotonic() < give_up:
                self.wait(lambda tokens: None, timeout=0.1)
        finally:
            self._closed.set()
            for guardian in list(self.guardians):
                guardian.process.kill()
                self._release(guardian)

    @property
    def attempts(self) -> set[str]:
        return {guardian.attempt for guardian in self.guardians}

    def start(self) -> None:
        approved, device = self._ledger.approved, self.idle.pop(0)
        args = LaunchArgs(
            store=str(approved.store.root),
            spec=approved.document.digest,
            approval=approved.approval.digest,
            runner=self._runner.openssh,
            attempt=new_attempt_id(),
            device=device.label,
            gpus=len(device.gpus),
        )
        process = start_guardian(args, device.variables)
        assert process.stdin and process.stdout
        os.set_blocking(process.stdin.fileno(), False)
        self.guardians.append(GuardianProcess(args.attempt, device, process, EventReader(process.stdout.fileno())))

    def wait(self, advance: Advance, timeout: float) -> list[GuardianProcess]:
        """Follow the guardians for up to `timeout` seconds. Returns early with those that have ended."""
        until = time.monotonic() + timeout
        while (left := until - time.monotonic()) > 0:
            select.select([guardian.events for guardian in self.guardians], [], [], left)
            for guardian in self.guardians:
                self._hear(guardian, advance)
            if over := [guardian for guardian in self.guardians if guardian.events.closed]:
                return [self._release(guardian) for guardian in over]
        return []

    def _hear(self, guardian: GuardianProcess, advance: Advance) -> None:
        for event in guardian.events.read():
            guardian.heard = time.monotonic()
            match event:
                case Advanced():
                    advance(event.tokens)
                case Saved():
                    guardian.settled_a_task = True
                case FailedOnGpu():
                    guardian.failed = event
                case Aborted():
                    guardian.aborted = event
                case Ended():
                    guardian.outcome = event.outcome
        if time.monotonic() - guardian.heard > 2 * self._silence_limit:
            guardian.process.kill()

    def _release(self, guardian: GuardianProcess) -> GuardianProcess:
        with self._pipes, guardian.process:  # closes its pipes and reaps it
            self.guardians.remove(guardian)
        self.idle.append(guardian.device)
        attempts = self._ledger.attempts
        if attempts.record(guardian.attempt) and not attempts.ending(guardian.attempt):
            with suppress(OSError):  # on a full disk, the next supervisor ends it
                attempts.end_as_lost(guardian.attempt)
        end_dead_scratch(self._ledger.approved.store.disk)
        return guardian

    def _beat(self) -> None:
        """In a thread, so that a slow file system does not look like a frozen supervisor."""
        while not self._closed.wait(HEARTBEAT):
            with self._pipes:
                for guardian in self.guardians:
                    assert guardian.process.stdin
                    with suppress(BrokenPipeError, BlockingIOError):
                        os.write(guardian.process.stdin.fileno(), b".")


class _Supervisor:
    def __init__(self, ledger: RunLedger, budget: Budget, pool: GuardianPool, key: SigningKey) -> None:
        self._ledger, self._budget, self._pool, self._key = ledger, budget, pool, key
        self._approved = ledger.approved
        self._name = short(ledger.approved.document.digest)
        self._failed_starts = 0

    def run(self, wait: bool) -> None:
        """Returns when the spec is sealed or a newer approval is in force; without `wait`, also when idle."""
        waiting = self._ledger.state().waiting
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
        if self._pool.idle and self._seal_or_assign():
            return False
        if not wait and not self._pool.guardians:
            return False
        for guardian in self._pool.wait(advance, POLL):
            self._judge_ending(guardian)
        return True

    def _seal_or_assign(self) -> bool:
        """Seal the result if it is ready, and say so. Until then, put idle devices to work."""
        self._ledger.attempts.end_the_dead(self._budget.silence_limit)
        # Read before the ledger: if nobody was at work then, the ledger is final.
        at_work = {attempt.id for attempt in self._ledger.attempts.live()} | self._pool.attempts
        if not self._ledger.drafted:
            self._put_to_work(at_work)
        elif not at_work:
            seal(self._approved, self._key)
            return True
        return False

    def _put_to_work(self, at_work: set[str]) -> None:
        """Start an evaluator for each task that nobody is about to take."""
        run = self._ledger.state()
        holders = list(self._ledger.open_tasks(run).values())
        unattended = holders.count(None) - len(at_work - set(holders))
        for _ in range(min(unattended, len(self._pool.idle)) if self._budget.left() else 0):
            self._pool.start()
        if not at_work and not self._pool.guardians:
            self._give_up_if_stuck(run)

    def _give_up_if_stuck(self, run: RunState) -> None:
        again = f"artstore approve {self._name} --again"
        if run.failure and not run.waiting:
            label, failure = run.failure
            failed = sum(state.failure is not None for state in run.cells)
            message = f"{label} failed" + (f", the first of {failed} cells" if failed > 1 else "")
            hint = failure.hint or f"See `artstore logs {self._name}`. To try again once it is fixed: {again}"
            raise with_exit_code(failure.exit_code, f"{message}: {failure.message}", hint)
        if not self._budget.left() and not self._ledger.attempts.live() and not self._ledger.drafted:
            raise DeadlineError(
                f"The budget of {duration(self._approved.spec.limits.budget)} for spec {self._name} ran out "
                f"with {count(len(run.waiting), 'chunk')} and the summary to do",
                hint=f"Finished work is kept. Raise limits.budget and prepare again, or grant it once more: {again}",
            )

    def _judge_ending(self, guardian: GuardianProcess) -> None:
        if guardian.aborted and not self._approved.replaced:
            raise guardian.aborted.as_error()
        went_wrong = guardian.failed or guardian.outcome in ("failed", "stalled")
        if guardian.device.gpus and went_wrong and self._retire_if_faulty(guardian):
            return
        if guardian.failed:
            self._ledger.failures.record(guardian.failed.task, guardian.failed.failure)
        if guardian.settled_a_task or guardian.failed:
            self._failed_starts = 0
        elif guardian.outcome in ("lost", "failed", "stalled", "terminated"):
            self._failed_starts += 1
        if self._failed_starts >= MOST_FAILED_STARTS * (len(self._pool.idle) + len(self._pool.guardians)):
            raise ArtstoreError(
                f"{self._failed_starts} attempts in a row ended without finishing a chunk, "
                f"the last as `{guardian.outcome}`",
                hint=f"See `artstore logs {self._name}`. A machine that is out of memory kills it without a word.",
            )

    def _retire_if_faulty(self, guardian: GuardianProcess) -> bool:
        device = guardian.device
        if not (fault := (guardian.failed and guardian.failed.fault) or fault_of(device)):
            return False
        self._pool.idle.remove(device)
        if not self._pool.idle and not self._pool.guardians:
            raise ArtstoreError(
                f"{device.label} has failed, and this worker has no other GPU: {fault}",
                hint="Finished work is kept, and no chunk counts as failed. Repair the GPU, or use another machine.",
            )
        _log.warning("%s has failed, and is retired: %s. The other GPUs go on.", device.label, fault.rstrip("."))
        return True
