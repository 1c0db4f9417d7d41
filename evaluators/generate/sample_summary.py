"""Streams the chunks into `samples.jsonl` and `skipped.jsonl`, and compares the samples' accuracy and length."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.slices.stored import unanswered
from artifactstore.text import count
from evaluators.facts import Facts
from evaluators.flips import accuracy_verdict, flipped_rows
from evaluators.generate.answers import Extractor
from evaluators.generate.drawing import Params, records_in
from evaluators.paired import Metrics, Pair, Rows, Summariser, compare, path_metric
from evaluators.statistics import Accuracy, Measure, Share
from evaluators.verdicts import Finding
from evaluators.views import MOST_MODELS, MOST_SERIES
from manifests.result import AnyView, Examples, Histogram
from manifests.rows import Row
from manifests.samples import SAMPLES_FILE, SKIPPED_FILE, Marked, Retry, Sample, Skip, origin_of
from manifests.spec import Spec

# In a comparison each row counts once, however many samples it has.
ACC = Accuracy("acc", "acc")
LENGTHS = (
    Measure("mean_tokens", "mean_tokens", unit="tokens a sample"),
    Share("truncated", "truncated_share", unit="of samples truncated"),
)
BINS = 32
FIRST_ROWS = 5  # whose samples a report can show

_COUNTS = ("samples", "skipped", "truncated", "tokens")
_MARKS = ("correct", "wrong", "no_answer")  # the last are among the wrong


def measures_of(params: Params) -> Sequence[Measure]:
    return (ACC, *LENGTHS) if params.extract else LENGTHS


def summarise_samples(finished: Finished, params: Params) -> Summary:
    records = _Records(finished, params)
    skips = _write_records(finished, records)
    summary = compare(finished, partial(_Samples, measures=measures_of(params), records=records))
    notes = [f"Skipped {count(number, 'sample')} because {reason}." for reason, number in sorted(skips.items())]
    return replace(summary, notes=[*notes, *summary.notes], contains_inputs=True)


class _Records:
    """Reads a chunk's records. With `extract`, each sample is marked right or wrong."""

    def __init__(self, finished: Finished, params: Params) -> None:
        self.extract = extract = Extractor(params.extract) if params.extract else None
        names = [each.name for each in finished.spec.slices]
        self._golds = {name: extract.right_answers(name, finished.rows(name)) for name in names} if extract else {}

    def of(self, table: pa.Table, slice_name: str) -> Iterator[Sample | Skip]:
        for record in records_in(table):
            if self.extract and isinstance(record, Sample):
                answer, gold = self.extract(record.text or ""), self._golds[slice_name][record.row]
                record = msgspec.structs.replace(record, marked=Marked(answer, gold, answer == gold))
            yield record


def _write_records(finished: Finished, records: _Records) -> Counter[str]:
    """Counts the skips by reason. The files go model by model, so this is a pass of its own."""
    skips = Counter[str]()
    with (finished.folder / SAMPLES_FILE).open("wb") as samples, (finished.folder / SKIPPED_FILE).open("wb") as skipped:
        for each in finished.cells:
            for record in (record for table in each.outputs() for record in records.of(table, each.cell.slice)):
                labelled = msgspec.structs.replace(record, model=each.cell.model, slice=each.cell.slice)
                (skipped if isinstance(record, Skip) else samples).write(msgspec.json.encode(labelled) + b"\n")
                if isinstance(record, Skip):
                    skips[record.reason] += 1
    return skips


class _SampleRows(Rows):
    """A line for each id and group, which in a correction round are those of the first round's row."""

    def __init__(self, finished: FinishedCell, records: _Records) -> None:
        self.lengths, self.skips, self.clipped = Counter[int](), Counter[str](), Counter[str]()
        self.paths: set[str] = set()
        by_row: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
        for table in finished.outputs():
            self.paths.add(Facts.of(table).path)
            for record in records.of(table, finished.cell.slice):
                self._count(record, by_row[record.id, record.group])
        ids, groups = (pa.array(column, pa.string()) for column in zip(*by_row, strict=True))
        names = ("row", *_COUNTS, *(_MARKS if records.extract else ()))
        counts = {name: pa.array([row[name] for row in by_row.values()], pa.int64()) for name in names}
        super().__init__(finished.cell, pa.table({"id": ids, "group": groups} | counts))
        with np.errstate(invalid="ignore"):  # a row whose samples were all skipped gets NaN
            self.derived["mean_tokens"] = self.column("tokens") / self.column("samples")
            self.derived["truncated_share"] = self.column("truncated") / self.column("samples")
            if records.extract:
                self.derived["acc"] = self.column("correct") / (self.column("correct") + self.column("wrong"))

    def _count(self, record: Sample | Skip, row: Counter[str]) -> None:
        row.setdefault("row", record.row)
        if isinstance(record, Skip):
            row.update(skipped=1, wrong=int(record.round == 0))  # a question that was never answered is not right
            self.skips[record.reason] += 1
            return
        length = len(record.completion_ids)
        row.update(samples=1, tokens=length, truncated=int(record.finish_reason == "length"))
        if marked := record.marked:
            row.update(correct=int(marked.correct), wrong=int(not marked.correct), no_answer=int(marked.answer is None))
        self.lengths[length] += 1
        self.clipped.update(context=int(record.context_clipped), trajectory=int(record.trajectory_clipped))


def _first_asked(row: Row) -> Row:
    if isinstance(origin := origin_of(row.columns), Retry):
        return msgspec.convert(origin.first | {"id": origin.parent.id, "group": row.group, "by": row.by}, Row)
    return unanswered(row)


class _Samples(Summariser[_SampleRows]):
    def __init__(self, spec: Spec, cells: Sequence[FinishedCell], measures: Sequence[Measure], records: _Records):
        super().__init__(spec, cells)
        self.measures, self._records = measures, records
        self._lengths: dict[str, Counter[int]] = {}
        self._flipped: dict[str, list[Examples]] = {}
        self._first_rows: dict[int, float] = {}

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        return map(_first_asked, rows_of(self.slice))

    def read(self, finished: FinishedCell, baseline: _SampleRows | None) -> _SampleRows:
        return _SampleRows(finished, self._records)

    def metrics(self, rows: _SampleRows) -> Metrics:
        samples, skipped, truncated, tokens = (int(rows.column(name).sum()) for name in _COUNTS)
        marks = {"acc": rows.value(ACC), "no_answer": int(rows.column("no_answer").sum())} if self._is_marked else {}
        return {
            "rows": len(rows.table),
            **marks,
            "samples": samples,
            "skipped": skipped,
            "tokens": tokens,
            "mean_tokens": tokens / samples,
            "truncated": truncated / samples,
            "context_clipped": rows.clipped["context"],
            "trajectory_clipped": rows.clipped["trajectory"],
            "skipped_by_reason": dict(sorted(rows.skips.items())),
            **path_metric(rows.paths),
        }

    @property
    def _is_marked(self) -> bool:
        return ACC in self.measures

    def verdict(self, finding: Finding) -> str:
        return accuracy_verdict(finding)

    def keep(self, rows: _SampleRows, pair: Pair | None) -> None:
        self._lengths[rows.model] = rows.lengths
        flipped = flipped_rows(pair, ACC) if pair and self._is_marked else ()
        both = (self.baseline, rows.model)
        self._flipped[rows.model] = [msgspec.structs.replace(view, samples=both) for view in flipped]
        if not self._first_rows:
            first = np.flatnonzero(rows.column("samples"))[:FIRST_ROWS]
            self._first_rows = {int(rows.column("row")[at]): float(rows.column("mean_tokens")[at]) for at in first}

    def views(self) -> list[AnyView]:
        models, first = self.foremost(self._lengths, MOST_MODELS), self._first_rows
        label = f"length in tokens for {self.cells[0].cell.model}"
        title = f"The first samples: {self.slice}"
        samples = Examples(title, self.slice, label, list(first), list(first.values()), samples=tuple(models))
        return [self._histogram(), *(view for model in models for view in self._flipped[model]), samples]

    def _histogram(self) -> Histogram:
        shown = {model: self._lengths[model] for model in self.foremost(self._lengths, MOST_SERIES)}
        longest = max(max(lengths) for lengths in shown.values())
        width = -(-longest // BINS)
        edges = np.arange(0, longest + width, width) + 0.5  # every bin holds equally many whole lengths
        series = {
            model: np.histogram(list(lengths), edges, weights=list(lengths.values()))[0].tolist()
            for model, lengths in shown.items()
        }
        return Histogram(f"Length of the samples: {self.slice}", "tokens", edges.tolist(), series)
