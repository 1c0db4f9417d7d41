"""Has lm-eval judge each model's responses, and compares the models document by document."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.facts import LABELS
from evaluators.flips import accuracy_verdict, flipped_rows
from evaluators.harness.child import Figures
from evaluators.harness.measures import Column, Corpus, columns_of, measures_of
from evaluators.harness.responses import Params
from evaluators.harness.tasks import document_of, replay
from evaluators.paired import Pair, Rows, Summariser, by_slice, compare
from evaluators.statistics import Accuracy
from evaluators.verdicts import Finding
from evaluators.views import MOST_MODELS
from manifests.result import AnyView
from manifests.spec import Spec, Task

FOLDER = "lm-eval"  # of the result

Columns = Mapping[str, Mapping[str, Mapping[str, Column]]]  # by slice, model and metric


def responses_of(finished: FinishedCell) -> Iterator[Any]:
    for table in finished.outputs():
        for line in table.select(["logprobs", "is_greedy", "texts"]).to_pylist():
            yield line["texts"] or list(zip(line["logprobs"], line["is_greedy"], strict=True))


def judged(
    finished: Finished,
    task: Task,
    cells: Sequence[FinishedCell],
    responses: Callable[[FinishedCell], Iterator[Any]] = responses_of,
) -> list[Figures]:
    data = {repo: finished.files(digest) for repo, digest in task.data.items()}
    with tempfile.TemporaryDirectory(dir=finished.folder) as scratch:  # in the store, which clears up after a kill
        return replay(task, data, finished.rows(cells[0].cell.slice), list(map(responses, cells)), Path(scratch))


def summarise_tasks(finished: Finished, params: Params, judge: Callable[..., list[Figures]] = judged) -> Summary:
    tasks = {each.name: each.task for each in finished.spec.slices if each.task}
    columns: dict[str, dict[str, dict[str, Column]]] = {}
    notes = []
    for name, cells in by_slice(finished).items():
        figures = dict(zip((each.cell.models[0] for each in cells), judge(finished, tasks[name], cells), strict=True))
        columns[name] = {model: columns_of(each) for model, each in figures.items()}
        (finished.folder / FOLDER / name).mkdir(parents=True)
        for model, each in figures.items():
            (finished.folder / FOLDER / name / f"{model}.json").write_text(json.dumps(each.results, indent=2) + "\n")
        if any(each.pooled for each in figures.values()):
            notes.append(f"lm-eval has no figure for {name} as a whole, so it is the mean over all its documents.")
    summary = compare(finished, partial(_Tasks, columns=columns, with_texts=params.samples))
    return replace(summary, notes=[*summary.notes, *notes], contains_inputs=params.samples)


class _Tasks(Summariser[Rows]):
    def __init__(self, spec: Spec, cells: Sequence[FinishedCell], columns: Columns, with_texts: bool) -> None:
        super().__init__(spec, cells)
        self._columns = columns[self.slice]
        self.measures = measures_of(list(self._columns.values()))
        # rows.parquet has one schema, so it has a column for each metric of any slice.
        every = (each for models in columns.values() for own in models.values() for each in own.values())
        self._written = list(dict.fromkeys(each.name for each in every if each.is_sum))
        self._kept = [*LABELS, "logprobs", "is_greedy", *(["texts"] if with_texts else [])]
        self._flipped: dict[str, Sequence[AnyView]] = {}

    def read(self, finished: FinishedCell, baseline: Rows | None) -> Rows:
        rows = Rows.of_chunks(finished, self._kept)
        documents, own = list(map(document_of, rows.table["id"].to_pylist())), self._columns[rows.model]
        absent = np.full(len(documents), np.nan)
        for measure in self.measures:
            terms = own[measure.name].of(documents) if measure.name in own else (absent, absent)
            rows.derived[measure.total], rows.derived[str(measure.per)] = terms
        for name in self._written:
            values = own[name].values(documents) if name in own and own[name].is_sum else absent
            rows.table = rows.table.append_column(name, pa.array(values, from_pandas=True))
        return rows

    def verdict(self, finding: Finding) -> str:
        name, value = finding.headline.name, finding.estimate.value
        if not isinstance(finding.headline, Corpus) or value is None:
            return accuracy_verdict(finding)
        differs = f"{finding.candidate} differs from {finding.baseline} by {value:+.4g} in {name}"
        return f"{differs}. That is no mean over documents, so it has no interval."

    def keep(self, rows: Rows, pair: Pair | None) -> None:
        if pair and isinstance(self.measures[0], Accuracy):
            self._flipped[rows.model] = list(flipped_rows(pair, self.measures[0]))

    def views(self) -> Sequence[AnyView]:
        return [view for model in self.foremost(self._flipped, MOST_MODELS) for view in self._flipped[model]]
