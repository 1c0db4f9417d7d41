"""Attempts and their endings. An attempt is live until it has an ending, which frees all its claims at once.

Anyone may end an attempt that has gone silent. Silence is judged on the observer's own clock, and a wrong guess is
safe: the attempt stops when it sees its ending, and until then the first writer of each chunk wins.
"""

import os
import secrets
import socket
import time
from contextlib import suppress

from artifactstore.approval.signing import timestamp
from artifactstore.store import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.machine import has_exited, this_machine
from artifactstore.store.spec_layout import RunPaths, SpecPaths
from manifests.digest import Digest
from manifests.run import Attempt, Ending, Outcome


class Attempts:
    def __init__(self, store: ArtifactStore, paths: RunPaths) -> None:
        self._store, self._folder = store, paths.attempts
        self._endings: dict[str, Ending] = {}
        self._last_beats: dict[str, tuple[float, float]] = {}

    def begin(self, attempt: str, device: str) -> None:
        record = Attempt(attempt, socket.gethostname(), device, timestamp(), process_identity(os.getpid()))
        records.create(self._store, self.file(attempt, "started.json"), record)

    def end(self, attempt: str, outcome: Outcome, detail: str = "", seconds: float | None = None) -> None:
        ending = Ending(outcome, round(self.seconds(attempt) if seconds is None else seconds, 3), detail)
        records.create(self._store, self.file(attempt, "ended.json"), ending)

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

    def all(self) -> list[Attempt]:
        found = map(self.record, sorted(records.names(self._store, self._folder)))
        return [attempt for attempt in found if attempt]

    def live(self) -> list[Attempt]:
        unended = (name for name in sorted(records.names(self._store, self._folder)) if not self.ending(name))
        return [attempt for attempt in map(self.record, unended) if attempt]

    def unbroken(self) -> set[str]:
        """Those that are at work, or that stopped only because nothing was left for them."""
        endings = {attempt.id: self.ending(attempt.id) for attempt in self.all()}
        return {attempt for attempt, ending in endings.items() if ending is None or ending.outcome == "done"}

    def seconds(self, attempt: str) -> float:
        """Device time used. Until the attempt ends, its guardian keeps this in the heartbeat file."""
        if ending := self.ending(attempt):
            return ending.seconds
        with suppress(FileNotFoundError, ValueError):
            return float((self._store.root / self.file(attempt, "beat")).read_bytes())
        return 0.0

    def end_the_dead(self, patience: float) -> None:
        for attempt in self.live():
            beat = self.seconds(attempt.id)
            if attempt.id not in self._last_beats or self._last_beats[attempt.id][0] != beat:
                self._last_beats[attempt.id] = beat, time.monotonic()
            # Twice the patience, so that by now a frozen guardian's keeper has killed its evaluator.
            if has_died(attempt) or time.monotonic() - self._last_beats[attempt.id][1] > 2 * patience:
                self.end(attempt.id, "lost", "its guardian died or went silent")


def new_attempt_id() -> str:
    """Sorts by time, for people. Nothing else relies on the clock."""
    return f"{time.time_ns() // 10**6:011x}-{secrets.token_hex(3)}"


def attempts_of(store: ArtifactStore, spec: Digest) -> list[tuple[Attempts, Attempt]]:
    """Every attempt at a spec, under any of its approvals, oldest first."""
    folder = SpecPaths(spec).runs
    runs = (Attempts(store, RunPaths(f"{folder}/{name}")) for name in records.names(store, folder))
    return sorted(((run, attempt) for run in runs for attempt in run.all()), key=lambda pair: pair[1].id)


def process_identity(pid: int) -> str:
    return f"{this_machine()}/{pid}"


def has_died(attempt: Attempt) -> bool:
    """True only when this machine can see that the guardian is gone."""
    machine, _, pid = attempt.process.rpartition("/")
    return machine == this_machine() and has_exited(int(pid))
