"""The guardians that one supervisor has started, at most one for each of its devices."""

import os
import select
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from artifactstore.approval.keys import PublicKey
from artifactstore.progress import Advance
from artifactstore.runs.attempts import new_attempt_id
from artifactstore.runs.board import Board
from artifactstore.runs.devices import Device
from artifactstore.runs.guardian import GRACE
from artifactstore.runs.messages import Aborted, Advanced, Ended, EventReader, Orders, Saved
from manifests.run import Outcome

HEARTBEAT = 0.5


@dataclass
class Shift:
    """One guardian, and what it has reported."""

    attempt: str
    device: Device
    process: subprocess.Popen[bytes]
    events: EventReader
    heard: float = field(default_factory=time.monotonic)
    outcome: Outcome = "lost"  # unless it says otherwise before it exits
    aborted: Aborted | None = None
    settled_a_task: bool = False


class Crew:
    def __init__(self, board: Board, devices: Sequence[Device], runner: PublicKey, patience: float) -> None:
        self._board, self._runner, self._patience = board, runner, patience
        self.idle = list(devices)
        self.shifts: list[Shift] = []
        self._dismissed = threading.Event()
        self._pipes = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        """Ask every guardian to save and stop. If this is interrupted too, the closed pipes end them at once."""
        try:
            for shift in self.shifts:
                shift.process.terminate()
            give_up = time.monotonic() + GRACE + 3
            while self.shifts and time.monotonic() < give_up:
                self.wait(lambda tokens: None, timeout=0.1)
        finally:
            self._dismissed.set()
            for shift in list(self.shifts):
                shift.process.kill()
                self._release(shift)

    def start(self) -> None:
        approved, device = self._board.approved, self.idle.pop(0)
        orders = Orders(
            store=str(approved.store.root),
            spec=approved.document.digest,
            approval=approved.approval.digest,
            runner=self._runner.openssh,
            attempt=new_attempt_id(),
            device=device.label,
            gpus=device.gpus,
        )
        process = subprocess.Popen(
            orders.command("guardian"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | device.variables,
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the rest in order
        )
        assert process.stdin and process.stdout
        os.set_blocking(process.stdin.fileno(), False)
        self.shifts.append(Shift(orders.attempt, device, process, EventReader(process.stdout.fileno())))

    def wait(self, advance: Advance, timeout: float) -> list[Shift]:
        """Follow the guardians for up to `timeout` seconds. Returns early with those that have ended."""
        until = time.monotonic() + timeout
        while (left := until - time.monotonic()) > 0:
            select.select([shift.events for shift in self.shifts], [], [], left)
            for shift in self.shifts:
                self._hear(shift, advance)
            if over := [shift for shift in self.shifts if shift.events.closed]:
                return [self._release(shift) for shift in over]
        return []

    def _hear(self, shift: Shift, advance: Advance) -> None:
        for event in shift.events.read():
            shift.heard = time.monotonic()
            match event:
                case Advanced():
                    advance(event.tokens)
                case Saved():
                    shift.settled_a_task = True
                case Aborted():
                    shift.aborted = event
                case Ended():
                    shift.outcome = event.outcome
        if time.monotonic() - shift.heard > 2 * self._patience:
            shift.process.kill()

    def _release(self, shift: Shift) -> Shift:
        with self._pipes, shift.process:  # closes its pipes and reaps it
            self.shifts.remove(shift)
        self.idle.append(shift.device)
        attempts = self._board.attempts
        if attempts.record(shift.attempt) and not attempts.ending(shift.attempt):
            with suppress(OSError):  # on a full disk, the next supervisor ends it
                attempts.end(shift.attempt, "lost", "its guardian died or went silent")
        return shift

    def _beat(self) -> None:
        """In a thread, so that a slow file system does not look like a frozen supervisor."""
        while not self._dismissed.wait(HEARTBEAT):
            with self._pipes:
                for shift in self.shifts:
                    assert shift.process.stdin
                    with suppress(BrokenPipeError, BlockingIOError):
                        os.write(shift.process.stdin.fileno(), b".")
