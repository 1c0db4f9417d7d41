"""The guardian: pays for an evaluator's time in advance, and ends its whole process tree when that time is up.

It is a process of its own and imports no torch, so nothing that the evaluator does can hold it up. Nor can the disk or
its parent: all that may block happens in threads. While a slow disk keeps it from paying, the evaluator is paused, and
the wait is paid for afterwards.

Its parent's heartbeat arrives on standard input, and its events leave on standard output.
"""

import math
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.approval.keys import PublicKey
from artifactstore.runs import keeper
from artifactstore.runs.head_start import EARLY, LONGEST_WAIT, launch_line, read_line
from artifactstore.runs.ledger import Attempts, Budget, Failures, is_cancelled
from artifactstore.runs.messages import (
    Aborted,
    Advanced,
    Ended,
    Event,
    EventReader,
    FailedOnGpu,
    LaunchArgs,
    Saved,
    Working,
    command,
    send,
)
from artifactstore.text import duration
from manifests.errors import ArtstoreError, NotApprovedError
from manifests.run import Failure, Outcome

GRACE = 2.0  # from asking an evaluator to stop until it is killed
CHECK_INTERVAL = 1.0
TICK = 0.1
PAUSE_AHEAD = 0.4  # of the end of the paid time, when the next ticket is late
_KILLED_FROM_OUTSIDE = {128 + signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP}
_SECRETS = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN", "ARTSTORE_KEY"}
_SECRETS |= {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_TOKEN_PATH": os.devnull, "PYTHONUNBUFFERED": "1"}


class _Outbox:
    """Events for the parent, with a sign of life when there is no other."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._sender.start()

    def put(self, event: Event) -> None:
        self._events.put(event)

    def close(self) -> None:
        self._events.put(None)
        self._sender.join()

    def _send(self) -> None:
        with suppress(BrokenPipeError):
            while event := self._next():
                send(sys.stdout.fileno(), event)

    def _next(self) -> Event | None:
        try:
            return self._events.get(timeout=CHECK_INTERVAL)
        except queue.Empty:
            return Advanced(0)


class _DiskTask:
    """Work on the store that is repeated in the background, one round at a time."""

    def __init__(self, work: Callable[[], None], interval: float = 0.0) -> None:
        self._work, self._interval = work, interval
        self._thread = threading.Thread()
        self._started = -math.inf
        self._error: Exception | None = None

    def start_if_due(self) -> None:
        if self._error:
            raise self._error
        if not self._thread.is_alive() and time.monotonic() - self._started >= self._interval:
            self._thread, self._started = threading.Thread(target=self._run, daemon=True), time.monotonic()
            self._thread.start()

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        try:
            self._work()
        except Exception as error:
            self._error = error


class _PaidTime:
    """The stretch of this machine's clock that an attempt has paid for."""

    def __init__(self, budget: Budget, args: LaunchArgs) -> None:
        self._budget, self._attempt, self._devices = budget, args.attempt, max(args.gpus, 1)
        self._paid = self._left = 0.0
        self.began, self.ended = time.monotonic(), math.inf
        self.is_spent = False
        # It stays this far ahead, so that when no ticket is left there is still time to warn the evaluator.
        self.lead = max(budget.ticket_seconds / self._devices / 2, 1.0)

    @property
    def until(self) -> float:
        return self.began + self._paid

    @property
    def at_most_until(self) -> float:
        """If it could buy all of the budget that it last saw."""
        return self.until + self._left

    def buy_until(self, moment: float) -> None:
        while self.until < moment and not self.is_spent:
            bought = self._budget.buy(self._attempt)
            self._paid, self._left = self._paid + bought / self._devices, self._budget.left() / self._devices
            self.is_spent = not bought

    def seconds_used(self) -> float:
        return (min(time.monotonic(), self.ended, self.until) - self.began) * self._devices


class _EarlyEvaluator:
    """An evaluator's process with a head start, under its keeper. It does nothing but import until it is launched."""

    def __init__(self) -> None:
        keeper.adopt_orphans()
        theirs, self._pipe = os.pipe()
        with open(os.devnull, "wb") as no_log:
            early = command("compute", f"{EARLY}{theirs}")
            self._process, self._events = start_keeper(early, time.monotonic() + LONGEST_WAIT, no_log, theirs)
        os.close(theirs)

    def launch(
        self, args: LaunchArgs, deadline: float, log: BinaryIO
    ) -> tuple[subprocess.Popen[bytes], EventReader] | None:
        """As `start_keeper`. None if it has ended meanwhile."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"%f\n" % deadline)  # first, so that it never works without one
            os.write(self._pipe, launch_line(args, log.name))
            return self._process, self._events
        return None


class Guardian:
    def __init__(
        self, args: LaunchArgs, approved: ApprovedSpec, outbox: _Outbox, early: _EarlyEvaluator | None = None
    ) -> None:
        self._args, self._approved, self._outbox, self._early = args, approved, outbox, early
        self._attempts, self._budget = Attempts(approved.store, approved.paths), Budget(approved)
        self._time = _PaidTime(self._budget, args)
        self._buyer = _DiskTask(lambda: self._time.buy_until(time.monotonic() + self._time.lead))
        self._heard_parent = self._heard_evaluator = self._kill_at = math.inf
        self._reason: Outcome | None = None  # why the evaluator was told to stop
        self._warned = self._paused = False
        self._task: str | None = None

    def run(self) -> Outcome:
        signal.signal(signal.SIGTERM, lambda number, frame: self._stop("terminated"))
        self._time.buy_until(self._time.began + self._time.lead)
        if self._time.until == self._time.began:
            return "deadline"
        self._attempts.begin(self._args.attempt, self._args.device)
        with self._open("log") as log, self._open("beat") as beat:
            outcome, detail = self._judge(self._guard(log, beat))
        if self._task and outcome in ("failed", "stalled"):
            self._fail(self._task, Failure(detail, "", exit_code=1, permanent=False, attempt=self._args.attempt))
        self._attempts.end(self._args.attempt, outcome, detail, self._time.seconds_used())
        return outcome

    def _guard(self, log: BinaryIO, beat: BinaryIO) -> int | None:
        """The evaluator's exit code, or None if it had to be killed."""
        checker = _DiskTask(lambda: self._check(beat), CHECK_INTERVAL)
        flusher = _DiskTask(lambda: self._flush(beat), CHECK_INTERVAL)
        keeper.adopt_orphans()
        self._time.began = self._heard_parent = self._heard_evaluator = time.monotonic()
        launched = self._early and self._early.launch(self._args, self._keeper_deadline(), log)
        process, events = launched or start_keeper(self._args.command("compute"), self._keeper_deadline(), log)
        try:
            while process.poll() is None and time.monotonic() < min(self._kill_at, self._runs_until()):
                self._listen(events)
                checker.start_if_due()
                flusher.start_if_due()
                self._pay()
                self._command(process)
            return process.poll()
        finally:
            self._time.ended = time.monotonic()
            keeper.kill_tree(process.pid)
            self._relay(events)
            self._settle()
            for task in (checker, flusher):
                task.wait()
            self._budget.flush()

    def _pay(self) -> None:
        ahead = self._time.until - time.monotonic()
        if ahead < self._time.lead and self._time.is_spent:
            self._stop("deadline", grace=self._time.lead)
        elif ahead < 0 and not self._paused:  # this process was frozen, and the keeper let nothing run in that time
            self._stop("lost", grace=0)
        elif ahead < self._time.lead and self._reason is None:
            self._buyer.start_if_due()

    def _settle(self) -> None:
        """Pay for the time that a paused evaluator held its device."""
        if self._paused and self._time.ended >= self._time.at_most_until - TICK:
            self._stop("deadline")
        self._buyer.wait()
        if self._paused:
            self._time.buy_until(self._time.ended)

    def _listen(self, events: EventReader) -> None:
        watched = [] if events.closed else [events.fileno()]  # a closed pipe is always ready
        if self._reason is None:
            watched.append(sys.stdin.fileno())
        ready = select.select(watched, [], [], TICK / 10 if events.closed else TICK)[0]
        if sys.stdin.fileno() in ready:
            self._heard_parent = time.monotonic()
            if not os.read(sys.stdin.fileno(), 65_536):
                self._stop("lost", grace=0)
        self._relay(events)
        if self._reason is None and time.monotonic() - self._heard_parent > self._budget.silence_limit:
            self._stop("lost", grace=0)
        if self._paused:
            self._heard_evaluator = time.monotonic()
        if time.monotonic() - self._heard_evaluator > self._approved.spec.limits.stall:
            self._stop("stalled", grace=0.5)

    def _relay(self, events: EventReader) -> None:
        for event in events.read():
            self._heard_evaluator = time.monotonic()
            if isinstance(event, Working):
                self._task = event.task
            else:
                self._outbox.put(event)

    def _check(self, beat: BinaryIO) -> None:
        """Show that this attempt lives, and see whether anybody has asked it to stop."""
        os.pwrite(beat.fileno(), b"%20.3f" % self._time.seconds_used(), 0)
        try:
            self._approved.require_live(PublicKey(self._args.runner))
        except NotApprovedError:
            self._stop("revoked")
        if self._approved.replaced:
            self._stop("revoked")
        if is_cancelled(self._approved):
            self._stop("cancelled")
        if self._attempts.ending(self._args.attempt):  # it was taken for dead, and others have its claims
            self._stop("lost", grace=0)

    def _flush(self, beat: BinaryIO) -> None:
        os.fsync(beat.fileno())  # or other machines would not see it
        self._budget.flush()

    def _command(self, process: subprocess.Popen[bytes]) -> None:
        is_unpaid = not self._time.is_spent and self._time.until - time.monotonic() < PAUSE_AHEAD
        if is_unpaid and self._reason is None:
            self._paused = True
            keeper.signal_descendants(process.pid, signal.SIGSTOP)
        elif self._paused and self._time.until - time.monotonic() >= PAUSE_AHEAD:
            self._paused = False
            keeper.signal_descendants(process.pid, signal.SIGCONT)
        assert process.stdin
        with suppress(BrokenPipeError, BlockingIOError):
            os.write(process.stdin.fileno(), b"%f\n" % self._keeper_deadline())
        if self._reason and not self._warned:
            self._warned = True
            process.send_signal(signal.SIGUSR1 if self._reason == "stalled" else signal.SIGTERM)

    def _stop(self, reason: Outcome, grace: float = GRACE) -> None:
        self._reason = self._reason or reason
        self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _judge(self, code: int | None) -> tuple[Outcome, str]:
        if code == 0 and self._task is None:
            return "done", ""
        if self._reason == "stalled":
            return "stalled", f"No progress for {duration(self._approved.spec.limits.stall)}; the log has the stack"
        if self._reason:
            return self._reason, ""
        if code is None or code < 0 or code in _KILLED_FROM_OUTSIDE:
            return "lost", "it was killed or frozen from outside"
        cause = signal.strsignal(code - 128) if code - 128 in signal.valid_signals() else f"exit code {code}"
        return "failed", f"The evaluator ended with {cause}"

    def _fail(self, task: str, failure: Failure) -> None:
        if self._args.gpus:
            self._outbox.put(FailedOnGpu(task, failure))
        else:
            Failures(self._approved).record(task, failure)
            self._outbox.put(Saved())

    def _runs_until(self) -> float:
        """A paused evaluator may wait for the disk as long as the budget could pay for the wait."""
        return self._time.at_most_until if self._paused else self._time.until

    def _keeper_deadline(self) -> float:
        return min(self._runs_until(), time.monotonic() + self._budget.silence_limit)

    def _open(self, name: str) -> BinaryIO:
        return self._approved.store.open_log(self._attempts.file(self._args.attempt, name))


def start_keeper(
    command: list[str], deadline: float, log: BinaryIO, *pipes: int
) -> tuple[subprocess.Popen[bytes], EventReader]:
    """Run evaluator code offline and without secrets, until the deadline passes or this process goes."""
    readable, writable = os.pipe()
    process = subprocess.Popen(
        [sys.executable, "-P", keeper.__file__, str(deadline), str(writable), *command],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=[writable, *pipes],
        env={name: value for name, value in os.environ.items() if name not in _SECRETS} | _OFFLINE,
        start_new_session=True,
    )
    os.close(writable)
    assert process.stdin
    os.set_blocking(process.stdin.fileno(), False)  # a frozen keeper must not freeze its guardian
    return process, EventReader(readable)


def _main(argument: str) -> None:
    early = _EarlyEvaluator() if argument == EARLY else None
    if early and not (argument := read_line(sys.stdin.fileno())):
        keeper.kill_descendants()
        return
    args, outbox = LaunchArgs.parse(argument), _Outbox()
    try:
        outbox.put(Ended(Guardian(args, args.approved(), outbox, early).run()))
    except (ArtstoreError, OSError) as error:
        outbox.put(Aborted.of(error))
    outbox.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
