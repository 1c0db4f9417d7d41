"""`eval --sync`: a run that keeps its finished work at a remote, so that another machine can go on from there.

The remote is only ever spoken to from a thread that nothing waits for without a limit, so one that is down or hangs
cannot stop the run. Whatever is not known to be there at the end is said, and for a result that is an error.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

from artifactstore.approval.keys import PublicKey, SigningKey
from artifactstore.approval.signing import SignedTime
from artifactstore.approval.trust import Trust
from artifactstore.progress import Advance, shown_on, track
from artifactstore.remote.backend import Remote
from artifactstore.remote.plan import PushPlan
from artifactstore.remote.pull import Pulled, RemoteIndex, pull
from artifactstore.remote.push import Consent, deliver, push
from artifactstore.remote.transfer import NotFoundError
from artifactstore.results.pulled import adopt_pulled
from artifactstore.runs.ledger import RunLedger, charge
from artifactstore.store.pins import using
from artifactstore.store.specs import chunk_records, is_sealed
from artifactstore.store.volume import Volume
from artifactstore.text import count, duration
from manifests.attestation import AttemptSummary
from manifests.digest import short
from manifests.errors import ArtstoreError, BadInputError, IntegrityError, NotPushedError
from manifests.spec import SpecDocument
from manifests.trust import Role

# Pushes come a tenth of the time so far apart, within these limits. The Hub takes only so many commits in an hour.
SHORTEST_GAP, LONGEST_GAP = 2.0, 120.0
IDLE_TIMEOUT = 60.0  # for a remote from which no byte comes and to which none goes
IDLE_TIMEOUT_WHEN_STOPPED = 15.0
WARNING_INTERVAL = 600.0

_log = logging.getLogger(__name__)


class Sync:
    """Around a run. Entering takes what the remote holds, and leaving pushes what is left."""

    def __init__(self, store: Volume, document: SpecDocument, key: SigningKey, remote: Remote) -> None:
        self._store, self._document, self._key, self._remote = store, document, key, remote
        self._consent = Consent(signing_key=key.file)
        self._thread = _RemoteThread(remote.address())
        self._ledger: RunLedger | None = None
        self._is_taken = False
        self._taken: tuple[Pulled, list[SignedTime]] | None = None  # until it has been counted
        self._counting = threading.Lock()
        self._pushed_chunks: set[str] = set()
        self._pushed_paths: set[str] = set()
        self._ended = threading.Event()
        self._warned: float | None = None

    def __enter__(self) -> Self:
        try:
            self._thread.start(self._take).wait(IDLE_TIMEOUT)
        except (BadInputError, IntegrityError):  # waiting would not fix these, and nothing has been spent yet
            raise
        except ArtstoreError as error:
            self._warn(error)
        threading.Thread(target=self._push_periodically, daemon=True).start()
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self._ended.set()
        if failure and not self._ledger:
            return
        timeout = IDLE_TIMEOUT if isinstance(failure, Exception | None) else IDLE_TIMEOUT_WHEN_STOPPED
        try:
            self._thread.start(self._finish).wait(timeout)
        except ArtstoreError as error:
            message = f"{self._not_pushed()}: {error.message}"
            hint = f"Keep this store. {error.hint}"
            if failure is None:
                raise NotPushedError(message, f"{hint} `artstore push` sends it, as does the same `eval`.") from None
            _log.warning("%s. %s", message, hint)
        else:
            what = "The result is" if self._is_sealed else "The finished work is"
            _log.info("%s at %s, verified.", what, self._remote.address())

    def joined(self, ledger: RunLedger) -> None:
        """Call this once the run is cleared, and before it spends anything."""
        self._ledger = ledger
        self._count_taken()

    @property
    def _is_sealed(self) -> bool:
        return is_sealed(self._store, self._document.digest)

    def _push_periodically(self) -> None:
        began = time.monotonic()
        while not self._ended.wait(min(max((time.monotonic() - began) / 10, SHORTEST_GAP), LONGEST_GAP)):
            call = self._thread.start(self._catch_up)
            while not self._ended.is_set() and not self._has_ended(call):
                pass

    def _has_ended(self, call: "_Call") -> bool:
        try:
            call.wait(IDLE_TIMEOUT)
        except ArtstoreError as error:
            self._warn(error)
            return not isinstance(error, _IdleError)
        if self._warned is not None and not self._ended.is_set():
            self._warned = None
            _log.info("%s answers again, and has the finished work.", self._remote.address())
        return True

    def _warn(self, error: ArtstoreError) -> None:
        if not self._ended.is_set() and (self._warned is None or time.monotonic() - self._warned > WARNING_INTERVAL):
            self._warned = time.monotonic()
            nothing = f"Nothing is taken from or pushed to {self._remote.address()} yet"
            lack = self._not_pushed() if self._is_taken else nothing
            _log.warning("%s: %s. The run goes on, and tries again. %s", lack, error.message, error.hint)

    def _not_pushed(self) -> str:
        if self._is_sealed:
            return f"The result is sealed here, and is not pushed to {self._remote.address()}"
        chunks = {path for key in self._document.spec.cell_keys for path in chunk_records(self._store, key)}
        unpushed = count(len(chunks - self._pushed_chunks), "finished chunk")
        return f"{unpushed} and the latest time used are not pushed to {self._remote.address()}"

    # What follows runs in the remote's thread, one call at a time.

    def _catch_up(self) -> None:
        if not self._is_taken:
            self._take()
        if self._ledger and not self._is_sealed:
            self._push_progress(self._ledger)

    def _finish(self) -> None:
        self._catch_up()
        if self._is_sealed:
            plan = partial(PushPlan.of_sealed_run, self._store, self._document.digest)
            push(self._store, plan, self._remote, self._consent)
        elif self._ledger:  # all of it once more, since the remote may have lost what it once confirmed
            self._pushed_chunks, self._pushed_paths = set(), set()
            self._catch_up()

    def _take(self) -> None:
        try:
            self._remote.head()
        except NotFoundError:
            self._remote.create()
        if self._remote.is_public():
            raise BadInputError(
                f"{self._remote.address()} is public, and unfinished work can hold rows and samples",
                hint="Sync to a private place, and publish the result from there with `artstore push --public`.",
            )
        if not self._is_sealed:
            self._pull()
        self._is_taken = True

    def _pull(self) -> None:
        spec, index = self._document.digest, None
        with suppress(NotFoundError):
            index = RemoteIndex(self._remote)
        if index and index.about("specs", [spec]):
            times = [SignedTime.verify(envelope) for _, envelope, _ in index.envelopes("times", [spec])]
            self._taken = pull(self._store, index, [spec]), times
            self._count_taken()
        else:
            _log.info("%s holds nothing of spec %s yet.", self._remote.address(), short(spec))

    def _count_taken(self) -> None:
        """Whichever comes last does it: the run's start, or a remote that answered late."""
        with self._counting:
            if not (self._ledger and self._taken):
                return
            ledger, (pulled, times), self._taken = self._ledger, self._taken, None
            adopt_pulled(self._store, self._document)
            if not self._is_sealed:
                trust, approval = Trust(self._store), ledger.approved.approval.digest
                counted = [each for each in times if each.facts.approval == approval]
                trusted = [each for each in counted if trust.trusts(each.runner, "runner")]
                seconds = charge(ledger.approved, _longest([one for each in trusted for one in each.facts.attempts]))
                self._tell_what_counts(ledger, seconds)
                self._tell_what_does_not(ledger, pulled, times)

    def _tell_what_counts(self, ledger: RunLedger, seconds: float) -> None:
        cells = ledger.state().cells
        finished, chunks = sum(len(each.finished) for each in cells), sum(each.cell.chunks for each in cells)
        done = f"{finished:,} of {count(chunks, 'chunk')}"
        elsewhere = f", and {duration(seconds)} of the budget was used elsewhere" if seconds else ""
        _log.info("With what %s holds, the run has %s%s.", self._remote.address(), done, elsewhere)

    def _tell_what_does_not(self, ledger: RunLedger, pulled: Pulled, times: list[SignedTime]) -> None:
        address, trust = self._remote.address(), Trust(self._store)
        runners = {*pulled.cell_signers, *(each.runner for each in pulled.results)}
        signers: dict[Role, set[str]] = {"runner": runners, "approver": {each.approver for each in pulled.results}}
        for role, keys in signers.items():
            for key in (key for key in sorted(keys) if not trust.trusts(PublicKey.parse(key), role)):
                step = f"If that key is right, stop, run `artstore keys add --{role} '{key}'`, and start again."
                _log.warning("%s holds work whose %s is not trusted here, so it is done again. %s", address, role, step)
        if times and all(each.facts.environment != ledger.environment.digest for each in times):
            _log.warning("The work at %s is from another device or other libraries, so it is done again.", address)

    def _push_progress(self, ledger: RunLedger) -> None:
        approved, attempts = ledger.approved, ledger.attempts
        used = SignedTime.sign(
            self._key,
            approved.document.digest,
            approved.approval.digest,
            ledger.environment.digest,
            [attempts.summary(attempt) for attempt in attempts.all()],
        )
        make_plan = partial(PushPlan.of_progress, self._store, used, self._key, self._pushed_chunks)
        with using(self._store, make_plan, PushPlan.needs) as plan:
            if uploads := [each for each in plan.uploads(self._remote.prefix) if each.path not in self._pushed_paths]:
                deliver(plan, uploads, self._remote, self._consent)
        self._pushed_paths |= {upload.path for upload in uploads}
        self._pushed_chunks |= plan.chunk_records


def _longest(attempts: list[AttemptSummary]) -> list[AttemptSummary]:
    """Each push tells of every attempt so far, so the one that gives an attempt most time is the latest."""
    by_time = sorted(attempts, key=lambda attempt: (attempt.seconds or 0, attempt.outcome != "lost"))
    return list({attempt.id: attempt for attempt in by_time}.values())


class _IdleError(ArtstoreError):
    """The call is still going, for all that anybody knows."""


class _RemoteThread:
    """Runs one action at a time, and notes when bytes last moved."""

    def __init__(self, name: str) -> None:
        self.name, self.moved = name, 0
        self._busy = threading.Lock()

    def start(self, action: Callable[[], None]) -> "_Call":
        done: Future[None] = Future()

        def run() -> None:
            try:
                with self._busy, shown_on(self._listen):
                    action()
                done.set_result(None)
            except OSError as error:
                done.set_exception(ArtstoreError(str(error), hint="Check this store's disk."))
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return _Call(self, done)

    @contextmanager
    def _listen(self, label: str, total: int | None, unit: str) -> Iterator[Advance]:
        def advance(amount: int) -> None:
            self.moved += max(amount, 0)

        yield advance


class _Call:
    def __init__(self, thread: _RemoteThread, done: Future[None]) -> None:
        self._thread, self._done = thread, done

    def wait(self, timeout: float) -> None:
        """For as long as bytes move."""
        moved, heard = self._thread.moved, time.monotonic()
        with track(f"Syncing with {self._thread.name}", None, "bytes") as advance:
            while not wait([self._done], 0.1).done:
                if more := self._thread.moved - moved:
                    moved, heard = moved + more, time.monotonic()
                    advance(more)
                elif time.monotonic() - heard > timeout:
                    raise _IdleError(f"it has not answered for {duration(timeout)}", hint="Check the connection.")
        self._done.result()
