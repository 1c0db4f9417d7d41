"""Streams the chunks into `samples.jsonl` and `skipped.jsonl`, and compares how long the models' samples are."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.slices.stored import unanswered
from artifactstore.text import count
from evaluators.facts import Facts
from evaluators.generate.drawing import records_in
from evaluators.paired import Metrics, Pair, Rows, Summariser, compare, path_metric
from evaluators.statistics import Measure, Share
from evaluators.views import MOST_SERIES
from manifests.result import AnyView, Histogram
from manifests.rows import Row
from manifests.samples import SAMPLES_FILE, SKIPPED_FILE, Retry, Sample, Skip, origin_of
from manifests.spec import Spec

# In a comparison each row counts once, however many samples it has.
MEASURES = (
    Measure("mean_tokens", "mean_tokens", unit="tokens a sample"),
    Share("truncated", "truncated_share", unit="of samples truncated"),
)
BINS = 32

_COUNTS = ("samples", "skipped", "truncated", "tokens")
_SCHEMA = pa.schema([("id", pa.string()), ("group", pa.string()), *((name, pa.int64()) for name in _COUNTS)])


def summarise_samples(finished: Finished) -> Summary:
    skips = _write_records(finished)
    summary = compare(finished, _Lengths)
    notes = [f"Skipped {count(number, 'sample')} because {reason}." for reason, number in sorted(skips.items())]
    return replace(summary, notes=[*notes, *summary.notes], contains_inputs=True)


def _write_records(finished: Finished) -> Counter[str]:
    """Counts the skips by reason. The files go model by model, so this is a pass of its own."""
    skips = Counter[str]()
    with (finished.folder / SAMPLES_FILE).open("wb") as samples, (finished.folder / SKIPPED_FILE).open("wb") as skipped:
        for each in finished.cells:
            for record in (record for table in each.outputs() for record in records_in(table)):
                labelled = msgspec.structs.replace(record, model=each.cell.model, slice=each.cell.slice)
                (skipped if isinstance(record, Skip) else samples).write(msgspec.json.encode(labelled) + b"\n")
                if isinstance(record, Skip):
                    skips[record.reason] += 1
    return skips


class _SampleRows(Rows):
    """A line for each id and group, which in a correction round are those of the first round's row."""

    def __init__(self, finished: FinishedCell) -> None:
        self.lengths, self.skips, self.clipped = Counter[int](), Counter[str](), Counter[str]()
        self.paths: set[str] = set()
        by_row: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
        for table in finished.outputs():
            self.paths.add(Facts.of(table).path)
            for record in records_in(table):
                self._count(record, by_row[record.id, record.group])
        labels = [list(column) for column in zip(*by_row, strict=True)]
        counts = ([row[name] for row in by_row.values()] for name in _COUNTS)
        super().__init__(finished.cell, pa.table([*labels, *counts], _SCHEMA))
        with np.errstate(invalid="ignore"):  # a row whose samples were all skipped gets NaN
            self.derived["mean_tokens"] = self.column("tokens") / self.column("samples")
            self.derived["truncated_share"] = self.column("truncated") / self.column("samples")

    def _count(self, record: Sample | Skip, row: Counter[str]) -> None:
        if isinstance(record, Skip):
            row["skipped"] += 1
            self.skips[record.reason] += 1
            return
        length = len(record.completion_ids)
        row.update(samples=1, tokens=length, truncated=int(record.finish_reason == "length"))
        self.lengths[length] += 1
        self.clipped.update(context=int(record.context_clipped), trajectory=int(record.trajectory_clipped))


def _first_asked(row: Row) -> Row:
    if isinstance(origin := origin_of(row.columns), Retry):
        return msgspec.convert(origin.first | {"id": origin.parent.id, "group": row.group, "by": row.by}, Row)
    return unanswered(row)


class _Lengths(Summariser[_SampleRows]):
    measures = MEASURES

    def __init__(self, spec: Spec, cells: Sequence[FinishedCell]) -> None:
        super().__init__(spec, cells)
        self._shown: dict[str, Counter[int]] = {}

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        return map(_first_asked, rows_of(self.slice))

    def read(self, finished: FinishedCell, baseline: _SampleRows | None) -> _SampleRows:
        return _SampleRows(finished)

    def metrics(self, rows: _SampleRows) -> Metrics:
        samples, skipped, truncated, tokens = (int(rows.column(name).sum()) for name in _COUNTS)
        return {
            "rows": len(rows.table),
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

    def keep(self, rows: _SampleRows, pair: Pair | None) -> None:
        if len(self._shown) < MOST_SERIES:
            self._shown[rows.model] = rows.lengths

    def views(self) -> list[AnyView]:
        longest = max(max(lengths) for lengths in self._shown.values())
        width = -(-longest // BINS)
        edges = np.arange(0, longest + width, width) + 0.5  # every bin holds equally many whole lengths
        series = {
            model: np.histogram(list(lengths), edges, weights=list(lengths.values()))[0].tolist()
            for model, lengths in self._shown.items()
        }
        return [Histogram(f"Length of the samples: {self.slice}", "tokens", edges.tolist(), series)]
