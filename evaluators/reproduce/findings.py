"""Sets the fresh rows beside the result's, has its figures checked, and concludes.

Whatever cannot be recomputed is "not checked". That is no mismatch, but where it is a finished cell's rows or the
figures, the result does not count as reproduced either.
"""

import math
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.text import count, listed
from artifactstore.token_table import TABLE_FILE, map_table
from evaluators.noise import Agreement
from evaluators.reproduce.figures import check_figures
from evaluators.reproduce.recomputing import Original, Params, one_pass_of
from evaluators.reproduce.remarks import Remarks
from evaluators.reproduce.sample import drawn_rows
from evaluators.reproducible import UNREADABLE_FILE
from manifests.codec import decode
from manifests.reproduction import FINDINGS_FILE, Findings, SampledCell
from manifests.result import RESULT_FILE, Result
from manifests.spec import Cell, Spec


def summarise_findings(finished: Finished, params: Params) -> Summary:
    original, remarks = Original(params), Remarks()
    folder = finished.files(params.result)
    result = decode((folder / RESULT_FILE).read_bytes(), Result, "The result")
    wholes = {(cell.models, cell.slice): cell for cell in params.cells}
    checks = [
        _CellCheck(original, finished, each, wholes[each.cell.models, each.cell.slice], remarks)
        for each in finished.cells
    ]
    sampled = [each.run() for each in checks]
    for cell in (cell for cell in result.cells if cell.status == "dropped"):
        remarks.not_checked.append(f"{cell.model} on {cell.slice}, which the result says was dropped")
    figures = 0
    if [(each.model, each.slice) for each in result.cells] != [(each.model, each.slice) for each in params.cells]:
        remarks.differences.append("The result's cells are not those that its spec's models and slices give")
    elif all(each.is_readable for each in checks):
        cells = [FinishedCell(each.whole, each.claimed_outputs) for each in checks]
        again = replace(finished, spec=_as_planned_here(original, finished.spec), cells=cells)
        figures = check_figures(original, again, folder, remarks, guessed=any(each.lacking for each in checks))
    findings = Findings(
        original.document.digest,
        params.result,
        remarks.outcome,
        params.seed,
        tuple(sampled),
        figures,
        *remarks.in_brief(),
    )
    (finished.folder / FINDINGS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(findings)) + b"\n")
    metrics = [{"rows": each.drawn + each.chosen, "share_of_tolerance": each.worst} for each in sampled]
    return Summary(metrics, notes=[f"The outcome for result {params.result}: {findings.outcome}."])


def _as_planned_here(original: Original, own: Spec) -> Spec:
    """The result's spec, with nothing in it that was the author's to work out, or that names code."""
    theirs, asked = original.document.spec, original.asked
    slices = [
        msgspec.structs.replace(each, task=ours.task) for each, ours in zip(theirs.slices, own.slices, strict=True)
    ]
    return msgspec.structs.replace(theirs, cells=asked.cells, params=asked.params, slices=tuple(slices))


class _CellCheck:
    def __init__(self, original: Original, finished: Finished, own: FinishedCell, whole: Cell, remarks: Remarks):
        self._original, self._own, self.whole, self._remarks = original, own, whole, remarks
        self._finished, self._folder = finished, finished.files(original.asked.result)
        first = one_pass_of(next(own.outputs()), 0).slice(0, 1)
        self._like = first.select([name for name in first.column_names if not name.startswith("_")])
        self.is_readable = True
        self.lacking: list[str] = []  # columns of the chunks that the result does not hold

    def claimed_outputs(self) -> Iterator[pa.Table]:
        """What runs no model was computed in full. A column that the result lacks gets a stand-in."""
        for table in self._stored() if self.whole.models else self._fresh(0):
            for name in self.lacking:
                table = table.append_column(name, self._like[name].take(np.zeros(len(table), np.int64)))
            yield table.drop_columns(
                [name for name in self._original.reproduction.worked_out if name in table.column_names]
            )

    def _fresh(self, number: int) -> Iterator[pa.Table]:
        return map(partial(one_pass_of, number=number), self._own.outputs())

    def _stored(self) -> Iterator[pa.Table]:
        return self._original.reproduction.stored(self._folder, self.whole, self._like)

    def run(self) -> SampledCell:
        cell, tokens = self.whole, self._tokens(self.whole)
        rows = pc.count_distinct(tokens["row"]).as_py()
        if not cell.models:
            return SampledCell(None, cell.slice, rows, rows, 0, worst=0.0)
        passes = [pa.concat_tables(self._fresh(number)) for number in range(self._original.asked.noise_passes + 1)]
        fresh, *moved = self._original.reproduction.fresh_lines(self._finished, cell, passes)
        try:
            agreements, labels = self._compare(tokens, fresh, moved)
        except UNREADABLE_FILE as error:
            traceback.print_exc()  # into the log alone, since it may quote a row
            self.is_readable = False
            self._remarks.fall_short(f"the rows of {cell.label}, which cannot be read ({type(error).__name__})")
            return SampledCell(cell.model, cell.slice, rows, 0, 0, worst=None)
        for each in agreements:
            self._object_to(each, labels)
        if self.lacking:
            self._remarks.not_checked.append(f"{listed(self.lacking)}, which the result's rows do not hold")
        drawn = len(drawn_rows(tokens, self._original.asked, cell.slice))
        chosen = pc.count_distinct(self._tokens(self._own.cell)["row"]).as_py() - drawn
        worst = max((each.worst for each in agreements), default=np.inf)
        sampled = SampledCell(cell.model, cell.slice, rows, drawn, chosen, worst if np.isfinite(worst) else None)
        if lead := next((each for each in agreements if each.shift is not None), None):
            shifts = {"column": lead.column, "shift": lead.shift, "tolerated_shift": lead.tolerated_shift}
            wanted = min(math.ceil(drawn * lead.growth), rows) if lead.growth > 1 and drawn < rows else 0
            sampled = msgspec.structs.replace(sampled, **shifts, rows_wanted=wanted)
        return sampled

    def _tokens(self, cell: Cell) -> pa.Table:
        return map_table(self._finished.files(cell.tokens.artifact) / TABLE_FILE)

    def _compare(
        self, tokens: pa.Table, fresh: pa.Table, moved: Sequence[pa.Table]
    ) -> tuple[list[Agreement], Sequence[int]]:
        """How each column agrees, and the number of each line's row."""
        original, reproduction = self._original, self._original.reproduction
        key = "row" if "row" in fresh.column_names else "id"
        labels, parts = [], []
        for table in self._stored():
            self.lacking = [name for name in self._like.column_names if name not in table.column_names]
            lines = reproduction.lines(table)
            labels += lines[key].to_pylist()
            parts.append(lines.filter(pc.is_in(lines[key], pc.unique(fresh[key]))))
        is_whole = [label for label, _ in groupby(labels)] == pc.unique(tokens[key]).to_pylist()
        if not is_whole or (claimed := pa.concat_tables(parts))[key].to_pylist() != fresh[key].to_pylist():
            self._differs(f"its rows are not the {count(pc.count_distinct(tokens['row']).as_py(), 'row')} of the slice")
            return [], []
        weights = [model.weights for model in original.document.spec.models if model.name in self.whole.models]
        agreements = list(reproduction.compare(claimed, fresh, moved, original.precision(weights)))
        return agreements, tokens["row"].take(pc.index_in(fresh[key], tokens[key])).to_pylist()

    def _object_to(self, found: Agreement, rows: Sequence[int]) -> None:
        if wrong := sorted({rows[line] for line in np.flatnonzero(found.by_line > 1).tolist()}):
            numbers = listed([str(number + 1) for number in wrong])
            self._differs(f"{found.complaint or f'`{found.column}` differs'} in {count(len(wrong), 'row')} ({numbers})")
        if found.in_mean > 1 and (not wrong or found.shift is not None):
            amounts = f" by {found.shift:+.3%}, and noise explains {found.tolerated_shift:.3%}" if found.shift else ""
            self._differs(f"{found.complaint or f'`{found.column}` is off'} on average{amounts}")

    def _differs(self, how: str) -> None:
        """An earlier artstore may have read the slice into other tokens, and then the numbers are of something else."""
        cell, asked = self.whole, self._original.asked
        theirs = [each.tokens.artifact for each in self._original.document.spec.cells if each.label == cell.label]
        if asked.same_source or theirs == [cell.tokens.artifact]:
            self._remarks.differences.append(f"{cell.label}: {how}")
        else:
            self._remarks.fall_short(f"{cell.label}, since this version reads the slice into other tokens: {how}")
