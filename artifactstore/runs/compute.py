"""The evaluator's process: takes chunks until none is free, then makes the summary if it is due.

It runs only under a guardian, with no Hub access and no signing key. It never waits for another worker, since waiting
would spend budget; it exits, and its supervisor starts another if a claim is freed.
"""

import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil
import pyarrow as pa

from artifactstore.checking import CellChecks
from artifactstore.plugin import Chunk
from artifactstore.runs.devices import fault_in
from artifactstore.runs.draft import DamagedChunkError, draft_result
from artifactstore.runs.environment import require_environment
from artifactstore.runs.head_start import EARLY, import_and_wait
from artifactstore.runs.keeper import die_with_parent
from artifactstore.runs.ledger import SUMMARY, RunLedger, Task, open_ledger, process_identity
from artifactstore.runs.messages import Aborted, Advanced, FailedOnGpu, LaunchArgs, Saved, Working, send
from artifactstore.specs.inputs import InputFiles
from artifactstore.specs.libraries import versions
from artifactstore.specs.registry import ApprovedEvaluator
from artifactstore.text import count
from manifests.digest import Digest, to_hex
from manifests.errors import DISK_FULL, UNREADABLE, ArtstoreError, NotApprovedError, StoreBusyError
from manifests.run import Environment, Failure


class RestartError(Exception):
    """An unforeseen failure may have left the model or the GPU in a bad state, so the retry gets a new process."""


class Evaluation:
    def __init__(self, args: LaunchArgs, ledger: RunLedger, events: int) -> None:
        self._args, self._ledger, self._tell = args, ledger, partial(send, events)
        self._evaluator = ApprovedEvaluator(ledger.approved.document)
        self._params = self._evaluator.params.for_compute()
        self._models = {model.name: model for model in ledger.approved.spec.models}
        self.inputs = InputFiles(ledger.approved.store)
        self._checks: dict[Digest, CellChecks] = {}
        self.stopping = False

    def run(self) -> bool:
        """Whether it did all that it could, rather than stopping when warned."""
        run = self._ledger.state()
        while sum(self._try(task) for task in self._ledger.in_working_order(run)):
            run = self._ledger.state()
        run = self._ledger.state()
        # Even after a warning: the summary is quick, and all that stands between the work and its result.
        if run.summary_due and self._claim(SUMMARY) and not self._ledger.drafted:
            draft = partial(draft_result, self._ledger, run, self._evaluator.summarise, self._alive)
            self._perform(SUMMARY, "the summary", draft)
        return self._ledger.drafted or not self.stopping

    def _try(self, task: Task) -> bool:
        if self.stopping or self._settled(task) or not self._claim(task.name):
            return False
        if not self._settled(task):  # its last holder may have finished it just before the claim
            self._perform(task.name, task.label, partial(self._compute, task))
        return True

    def _settled(self, task: Task) -> bool:
        return self._ledger.chunks.has(task.key, task.number) or to_hex(task.key) in self._ledger.cell_failures()

    def _claim(self, task: str) -> bool:
        return self._ledger.claims.take(task, self._args.attempt) and task not in self._ledger.failures.given_up()

    def _perform(self, task: str, label: str, work: Callable[[], None]) -> None:
        self._tell(Working(task))
        began = time.monotonic()
        try:
            work()
            print(f"Finished {label} in {time.monotonic() - began:.2f} s")
            self._tell(Saved())
        except (*UNREADABLE, NotApprovedError, StoreBusyError, DamagedChunkError):
            raise  # the fault of the store or of an upgrade, not the evaluator's
        except ArtstoreError as error:
            print(f"Failed {label}: {error.message}")
            self._fail(task, Failure(error.message, error.hint, error.exit_code, True, self._args.attempt), error)
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise
            print(f"Failed {label}:\n{traceback.format_exc()}")
            self._fail(
                task, Failure(f"{type(error).__name__}: {error}"[:2000], "", 1, False, self._args.attempt), error
            )
            raise RestartError from error
        finally:
            self._tell(Working(None))

    def _fail(self, task: str, failure: Failure, error: BaseException) -> None:
        if self.stopping:  # a shutdown can break things that are not broken
            return
        if self._args.gpus:
            self._tell(FailedOnGpu(task, failure, fault_in(error)))
            raise RestartError from error
        self._ledger.failures.record(task, failure)
        self._tell(Saved())

    def _compute(self, task: Task) -> None:
        cell = task.cell
        models = [self._models[name] for name in cell.models]
        artifacts = [cell.tokens.artifact, *(digest for model in models for digest in model.weights.artifacts)]
        self.inputs.free_copies(but=artifacts)
        self.inputs.start_hashing(artifacts)
        chunk = Chunk(
            self.inputs.table(cell.tokens).slice(task.number * cell.chunk_rows, cell.chunk_rows),
            device="cuda" if self._args.gpus else "cpu",
            advance=lambda tokens: self._tell(Advanced(int(tokens))),
            fetch_models=partial(self.inputs.model_files, models),
        )
        checks = self._checks.setdefault(task.key, CellChecks(cell.tokens.tokens))
        try:
            output = checks.compute(partial(self._evaluator.module.compute, chunk, self._params))
        finally:
            self.inputs.require_unchanged(artifacts)  # also after an error, which a changed input would explain
            self._evaluator.require_approved()
        self._ledger.chunks.save(task.key, task.number, _to_bytes(output), self._args.attempt)

    def _alive(self) -> None:
        self._tell(Advanced(0))


def _to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def _is_guarded(args: LaunchArgs, ledger: RunLedger) -> bool:
    attempt = ledger.attempts.record(args.attempt)
    with suppress(psutil.NoSuchProcess):
        above_keeper = process_identity(psutil.Process(os.getppid()).ppid())
        return attempt is not None and attempt.process == above_keeper and not ledger.attempts.ending(attempt.id)
    return False


def _work(args: LaunchArgs, events: int) -> int:
    """Checks everything again from inside: the approval, the guardian, the source and the libraries."""
    ledger = open_ledger(args.approved())
    if ledger is None or not _is_guarded(args, ledger):
        # No reason to abort the run: its keeper may just have been killed, and then the next attempt goes on.
        print("An evaluator runs only under a guardian. Use `artstore eval`.", file=sys.stderr)
        return NotApprovedError.exit_code
    require_environment(
        ledger, Environment(ledger.environment.device, versions(ledger.approved.spec.evaluator.libraries))
    )
    evaluation = Evaluation(args, ledger, events)
    gc.freeze()  # what is imported by now stays, so the collection that frees a model need not search it
    signal.signal(signal.SIGTERM, lambda number, frame: setattr(evaluation, "stopping", True))
    print(f"Attempt {args.attempt} on {args.device}")
    try:
        with evaluation.inputs:
            return 0 if evaluation.run() else 128 + signal.SIGTERM
    except DamagedChunkError as error:
        print(f"{count(error.chunks, 'damaged chunk')} will be computed again")
        send(events, Saved())
        return 0
    except RestartError:
        return 1


def _main(argument: str, events: str) -> NoReturn:
    die_with_parent()
    gc.set_threshold(1_000_000)  # more than torch's modules make as they load; searching them takes a third of that
    if argument.startswith(EARLY):
        argument = import_and_wait(int(argument.removeprefix(EARLY)))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        code = _work(LaunchArgs.parse(argument), int(events))
    except (ArtstoreError, OSError) as error:
        aborted = Aborted.of(error)
        send(int(events), aborted)
        print(aborted.message, file=sys.stderr)
        code = aborted.exit_code
    os._exit(code)  # unloading torch takes a second of paid time, and a stray thread could take for ever


if __name__ == "__main__":
    _main(*sys.argv[1:])
