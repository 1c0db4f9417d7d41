"""The draft of a result: its files, made from the finished chunks under a guardian once every cell is accounted for."""

import re
import socket
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.caveats import caveats_of
from artifactstore.checking import check_in, combined
from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.privacy import HIDDEN, secrets_in_environment, with_strings, without_paths
from artifactstore.results.gate import judge
from artifactstore.results.row_text import QUOTES_A_ROW, quotes_a_row, slice_rows, slices_have_private_labels
from artifactstore.runs.environment import for_result
from artifactstore.runs.ledger import CellState, RunLedger, RunState
from artifactstore.sources import add
from artifactstore.specs.inputs import InputFiles
from artifactstore.store import records
from artifactstore.store.artifacts import load_artifact
from manifests.codec import decode, indented
from manifests.digest import Digest
from manifests.result import RESULT_FILE, CellResult, Check, Result
from manifests.rows import Row
from manifests.run import Draft, Environment
from manifests.spec import Spec


class DamagedChunkError(Exception):
    def __init__(self, chunks: int) -> None:
        self.chunks = chunks


def draft_result(
    ledger: RunLedger, now: RunState, summarise: Callable[[Finished], Summary], alive: Callable[[], None]
) -> None:
    """Store the result and record it as the draft."""
    store = ledger.approved.store
    with result_files(ledger, now, summarise, alive) as folder, store.writing():
        records.create(store, ledger.approved.paths.draft, Draft(add(store, folder, kind="result").digest))


@contextmanager
def result_files(
    ledger: RunLedger, now: RunState, summarise: Callable[[Finished], Summary], alive: Callable[[], None]
) -> Iterator[Path]:
    store = ledger.approved.store
    complete = [state for state in now.cells if not state.failure]
    checks: dict[Digest, Check | None] = {}
    cells = [FinishedCell(state.cell, partial(_outputs, ledger, state, alive, checks)) for state in complete]
    with store.scratch() as folder:
        with InputFiles(store) as inputs:
            rows = partial(_rows, ledger.approved, alive)
            summary = summarise(Finished(ledger.approved.spec, cells, folder, rows, inputs.folder))
        for state, cell in zip(complete, cells, strict=True):
            if state.key not in checks:  # the summary did not read it to its end
                deque(cell.outputs(), maxlen=0)
        published = _publishable(ledger, _result(ledger, now, summary, checks), summary.caveats, alive)
        text = indented(published)
        decode(text, Result, "The evaluator's summary")  # what is sealed must open again
        (folder / RESULT_FILE).write_bytes(text)
        yield folder


def _outputs(
    ledger: RunLedger, state: CellState, alive: Callable[[], None], checks: dict[Digest, Check | None]
) -> Iterator[pa.Table]:
    """Read to its end, it has also put the cell's check in `checks`."""
    check = None
    for number in range(state.cell.chunks):
        data = ledger.chunks.read(state.key, number)
        if data is None:
            raise DamagedChunkError(1 + _forget_damaged(ledger))
        alive()
        table = pa.ipc.open_stream(data).read_all()
        check = combined([check, check_in(table)])
        yield table
    checks[state.key] = check


def _rows(approved: ApprovedSpec, alive: Callable[[], None], slice_name: str) -> Iterator[Row]:
    return slice_rows(load_artifact(approved.store, approved.spec.slice_named(slice_name).artifact), alive)


def _forget_damaged(ledger: RunLedger) -> int:
    """Find them all now, so that one restart computes them all again."""
    cells = ledger.state().cells
    return sum(ledger.chunks.read(state.key, number) is None for state in cells for number in state.finished)


def _result(ledger: RunLedger, now: RunState, summary: Summary, checks: Mapping[Digest, Check | None]) -> Result:
    spec, metrics, this_run = ledger.approved.spec, iter(summary.metrics), ledger.attempts.unbroken()
    cells = []
    for state in now.cells:
        reused = 0 if state.failure else sum(writer not in this_run for writer in ledger.chunks.writers(state.key))
        cells.append(_cell_result(state, {} if state.failure else next(metrics), reused, checks.get(state.key)))
    return result_of(ledger.approved.document.digest, spec, for_result(ledger.environment), cells, summary)


def result_of(
    digest: Digest, spec: Spec, environment: Environment, cells: Sequence[CellResult], summary: Summary
) -> Result:
    """Without its caveats."""
    return Result(
        spec=digest,
        evaluator=spec.evaluator.name,
        environment=environment,
        interval_method=summary.interval_method,
        cells=tuple(cells),
        comparisons=tuple(summary.comparisons),
        gate=tuple(judge(spec, cells, summary.comparisons)),
        notes=(*summary.notes, *_not_broken_down(spec, summary)),
        views=tuple(summary.views),
        rankings=tuple(summary.rankings),
        steps={model.name: model.step for model in spec.models if model.step is not None},
        contains_inputs=summary.contains_inputs,
        breakdowns=tuple(summary.breakdowns),
    )


def _not_broken_down(spec: Spec, summary: Summary) -> list[str]:
    lacking = {each.name for each in spec.slices if each.by} - {each.slice for each in summary.breakdowns}
    return [f"The evaluator gave no breakdown of {name}." for name in sorted(lacking)]


def _with_caveats(approved: ApprovedSpec, result: Result, of_summary: Sequence[str]) -> Result:
    told = approved.approval.terms.late_gate
    caveats = caveats_of(approved.spec, result, of_summary=of_summary, late_gate=approved.late_gate, approver_told=told)
    notes = dict.fromkeys([*(caveat.text for caveat in caveats), *result.notes])
    return replace(result, caveats=caveats, notes=tuple(notes))


def _cell_result(state: CellState, metrics: Mapping[str, Any], reused: int, check: Check | None) -> CellResult:
    return CellResult(
        model=state.cell.model,
        slice=state.cell.slice,
        status="dropped" if state.failure else "complete",
        metrics=dict(metrics),
        chunks=state.cell.chunks,
        reused_chunks=reused,
        reason=state.failure.message if state.failure else None,
        check=check,
    )


def _publishable(
    ledger: RunLedger, result: Result, caveats: Sequence[str], alive: Callable[[], None]
) -> dict[str, Any]:
    """A result may be pushed, so it holds no path of this machine, and says whether its labels give its rows away."""
    store, spec = ledger.approved.store, ledger.approved.spec

    def with_reason(cell: CellResult) -> CellResult:
        if cell.reason is None:
            return cell
        reason = _first_line(cell.reason)
        return replace(cell, reason=QUOTES_A_ROW if quotes_a_row(store, spec, cell.slice, reason, alive) else reason)

    private = slices_have_private_labels(store, spec, alive)
    result = replace(result, contains_inputs=result.contains_inputs or private, labels_are_names=not private)
    result = replace(result, cells=tuple(map(with_reason, result.cells)))
    document = _with_caveats(ledger.approved, result, caveats).to_json()  # only now, since they repeat the reasons
    # Files that label a figure must still be told apart, and such a result leaves only with its inputs.
    document["views"] = with_strings(document["views"], partial(without_paths, keep_names=private))
    return dict(with_strings(document, without_paths))


def _first_line(message: str) -> str:
    """Without this machine's name, paths or secrets."""
    private = "|".join(map(re.escape, [socket.gethostname(), *secrets_in_environment()]))
    return re.sub(rf"(?<!\w)({private})(?!\w)", HIDDEN, without_paths(message.partition("\n")[0]))[:300]
