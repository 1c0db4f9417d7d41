"""Making a sealed result's files again from its chunks. They count only if their digest is the signed one.

The evaluator's summary runs as it does in a run: only from the approved source, offline, and under a keeper that ends
it within the spec's budget. It computes no chunk, uses no GPU and signs nothing.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.approval.signing import SignedProvenance
from artifactstore.approval.trust import Trust
from artifactstore.results.pulled import approval_behind, read_provenance
from artifactstore.runs.guardian import start_keeper
from artifactstore.runs.keeper import die_with_parent
from artifactstore.runs.ledger import RunLedger, open_ledger
from artifactstore.runs.messages import Aborted, send
from artifactstore.specs.history import require_prepared
from artifactstore.specs.registry import ApprovedEvaluator, require_current
from artifactstore.store.artifacts import load_artifact
from artifactstore.store.hashing import hash_file
from artifactstore.store.specs import SpecPaths, load_spec
from artifactstore.store.volume import Volume
from artifactstore.text import duration
from manifests.artifact import Entry, Manifest
from manifests.codec import indented
from manifests.digest import Digest, digest_of
from manifests.errors import ArtstoreError, IntegrityError
from manifests.result import RESULT_FILE

MOST_GUESSES = 1_024


def can_rebuild(store: Volume, spec: Digest) -> bool:
    with suppress(ArtstoreError):
        _rebuildable(store, spec)
        return True
    return False


def rebuild(store: Volume, spec: Digest) -> None:
    budget = _rebuildable(store, spec)[0].approved.spec.limits.budget
    command = [sys.executable, "-P", "-m", __name__, str(store.root), spec]
    with tempfile.TemporaryFile() as log:
        process, events = start_keeper(command, time.monotonic() + budget, log)
        with process:  # an interrupt closes its pipe, which ends the tree
            code = process.wait()
        aborted = [event for event in events.read() if isinstance(event, Aborted)]
        os.close(events.fileno())
    if aborted:
        raise aborted[0].as_error()
    if code:
        raise ArtstoreError(f"The summary crashed, or did not end within the spec's budget of {duration(budget)}")


def _rebuildable(store: Volume, spec: Digest) -> tuple[RunLedger, SignedProvenance]:
    """The ledger of the signed run, if its evaluator may still run here and its chunks and slices are on record."""
    document, signed = load_spec(store, spec), read_provenance(store, spec, SpecPaths(spec).seal)
    require_prepared(store, document)
    require_current(document)
    approval = approval_behind(store, signed)
    Trust(store).require(approval.approver, "approver")
    ledger = open_ledger(ApprovedSpec(store, document, approval))
    if ledger is None or ledger.state().waiting:
        raise IntegrityError("Its chunks are not all here")
    for data_slice in document.spec.slices:  # the summary reads their rows
        load_artifact(store, data_slice.artifact)
    return ledger, signed


def _rebuild_here(store: Volume, spec: Digest) -> None:
    from artifactstore.runs.draft import DamagedChunkError, result_files
    from artifactstore.sources import add

    ledger, signed = _rebuildable(store, spec)
    evaluator = ApprovedEvaluator(ledger.approved.document)
    try:
        with result_files(ledger, ledger.state(), evaluator.summarise, alive=lambda: None) as folder:
            (folder / RESULT_FILE).write_bytes(_signed_result_file(ledger, signed, folder))
            add(store, folder, kind="result")
    except DamagedChunkError:
        raise IntegrityError("Its chunks are damaged too") from None


def _signed_result_file(ledger: RunLedger, signed: SignedProvenance, folder: Path) -> bytes:
    """The result.json with which the folder has the signed digest."""
    files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
    entries = {path: Entry(path, file.stat().st_size, hash_file(str(file))) for path, file in sorted(files.items())}
    for data in _result_files(ledger, signed, msgspec.json.decode(files[RESULT_FILE].read_bytes())):
        entries[RESULT_FILE] = Entry(RESULT_FILE, len(data), digest_of(data))
        if digest_of(Manifest(tuple(entries.values())).to_bytes()) == signed.result:
            return data
    raise IntegrityError("Its chunks now give another result than the signed one, as other libraries may")


def _result_files(ledger: RunLedger, signed: SignedProvenance, result: dict[str, Any]) -> Iterator[bytes]:
    """What result.json may have been. It also tells the history of its run, which has gone on since."""
    with suppress(ArtstoreError), load_artifact(ledger.approved.store, signed.result).open(RESULT_FILE) as stored:
        yield stored.read()
    named = signed.facts.environment.libraries
    pinned = ledger.environment.libraries
    order = ["python", *sorted(named.keys() - pinned.keys()), *pinned]  # as `for_result` lists them
    result["environment"]["libraries"] = {name: named[name] for name in order}
    writers = [ledger.chunks.writers(key) for key in ledger.approved.spec.cell_keys]
    # Chunks count as reused unless their attempt was unbroken then. Any that is broken now may still have been at work.
    unbroken = ledger.attempts.unbroken()
    broken = sorted(set(ledger.attempts.ids()).intersection(chain(*writers)) - unbroken, reverse=True)
    for at_work in islice((each for n in range(len(broken) + 1) for each in combinations(broken, n)), MOST_GUESSES):
        for cell, attempts in zip(result["cells"], writers, strict=True):
            if cell["status"] == "complete":
                cell["reused_chunks"] = sum(each not in unbroken and each not in at_work for each in attempts)
        yield indented(result)


def _main(store: str, spec: str, events: str) -> NoReturn:
    die_with_parent()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        _rebuild_here(Volume(store, create=False), Digest(spec))
    except (ArtstoreError, OSError) as error:
        send(int(events), Aborted.of(error))
    os._exit(0)  # a stray thread could take for ever


if __name__ == "__main__":
    _main(*sys.argv[1:])
