"""Reproduces a task: each drawn document's responses, and the scores that lm-eval gives them.

A result holds generated text only with `samples`. Without it the scores alone are compared, and stand in for the text
when the figures are worked out again.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from artifactstore.plugin import Evaluator, Finished, FinishedCell, Summary
from evaluators.harness.child import Figures
from evaluators.harness.measures import columns_of
from evaluators.harness.responses import Params
from evaluators.harness.task_summary import judged, summarise_tasks
from evaluators.harness.tasks import document_of
from evaluators.noise import Agreement, Precision, nearly_equal, within_noise
from evaluators.reproducible import NotCheckedError, Reproduction, stored_rows, with_total
from manifests.spec import Cell, Task

_SAME_TEXT = "same text"


class StoredResponses(Reproduction):
    def __init__(self, params: Params) -> None:
        super().__init__()
        self._has_texts = params.samples
        self.unequal_parts = {".json": _unequal_sections}

    def stored(self, folder: Path, cell: Cell, like: pa.Table) -> Iterator[pa.Table]:
        table = stored_rows(folder, cell)
        if not self._has_texts:
            table = table.append_column("texts", pa.nulls(len(table), like["texts"].type))
        yield table.replace_schema_metadata(like.schema.metadata)

    def lines(self, table: pa.Table) -> pa.Table:
        return with_total(table if self._has_texts else table.drop_columns("texts"), "logprobs")

    def fresh_lines(self, finished: Finished, cell: Cell, passes: Sequence[pa.Table]) -> list[pa.Table]:
        ids = passes[0]["id"].to_pylist()
        wanted, documents = set(ids), list(map(document_of, ids))
        drawn = replace(finished, rows=lambda name: (row for row in finished.rows(name) if row.id in wanted))
        task = next(each.task for each in finished.spec.slices if each.name == cell.slice and each.task)
        cells = [FinishedCell(cell, partial(iter, [table])) for table in passes]
        found = []
        for table, figures in zip(passes, judged(drawn, task, cells), strict=True):
            for column in (each for each in columns_of(figures).values() if each.is_sum):
                table = table.append_column(column.name, pa.array(column.values(documents), from_pandas=True))
            found.append(self.lines(table))
        return found

    def compare(
        self, claimed: pa.Table, fresh: pa.Table, moved: Sequence[pa.Table], precision: Precision
    ) -> Iterator[Agreement]:
        """Rounding can tip a token and so change a whole text, as it can tip a score. Both are counted as flips."""
        scores = fresh.column_names[fresh.column_names.index("is_greedy") + 1 :]
        if self._has_texts:
            texts = fresh["texts"].to_pylist()
            claimed, fresh, *moved = (_with_same_text(each, texts) for each in (claimed, fresh, *moved))
            scores[scores.index("texts")] = _SAME_TEXT
        yield from super().compare(claimed.drop_columns(_among(scores, claimed)), fresh, moved, precision)
        for name in _among(scores, claimed):
            found = within_noise(name, claimed, fresh, moved, precision, flips=True)
            yield replace(found, complaint="the generated text differs") if name == _SAME_TEXT else found

    def summarise(self, evaluator: Evaluator, finished: Finished, params: Params) -> Summary:
        return summarise_tasks(finished, params, judged if self._has_texts else _with_stored_scores)


def _among(names: Sequence[str], table: pa.Table) -> list[str]:
    return [name for name in names if name in table.column_names]


def _with_same_text(table: pa.Table, fresh: Sequence[list[str] | None]) -> pa.Table:
    same = [None if own is None else own == text for own, text in zip(fresh, table["texts"].to_pylist(), strict=True)]
    return table.drop_columns("texts").append_column(_SAME_TEXT, pa.array(same, pa.bool_()))


def _with_stored_scores(finished: Finished, task: Task, cells: Sequence[FinishedCell]) -> list[Figures]:
    found = judged(finished, task, cells, _scores_for_texts)
    for cell, figures in zip(cells, found, strict=True):
        (table,) = cell.outputs()
        generated = {document_of(each)[0] for each in table["id"].filter(table["logprobs"].is_null()).to_pylist()}
        for key, metric in figures.metrics.items():
            if metric.kind != "mean" and generated & metric.terms.keys():
                raise NotCheckedError(f"{key} needs the generated text, which a result holds only with `samples`")
    return found


def _scores_for_texts(finished: FinishedCell) -> Iterator[Any]:
    (table,) = finished.outputs()
    scores = [field.name for field in table.schema if pa.types.is_floating(field.type)]
    for line in table.select(["logprobs", "is_greedy", *scores]).to_pylist():
        logprobs, is_greedy = line.pop("logprobs"), line.pop("is_greedy")
        yield line if logprobs is None else list(zip(logprobs, is_greedy, strict=True))


def _unequal_sections(claimed: Path, found: Path) -> list[str]:
    """Of lm-eval's results JSON. Another version of lm-eval describes a task otherwise, and has the same figures."""
    theirs, ours = (dict(json.loads(file.read_bytes(), parse_constant=str)) for file in (claimed, found))
    names = ours if theirs.get("lm_eval_version") == ours["lm_eval_version"] else ("results", "groups", "n-shot")
    return [f"`{name}`" for name in names if not nearly_equal(theirs.get(name), ours.get(name))]
