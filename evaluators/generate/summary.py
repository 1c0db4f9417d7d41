"""Streams the chunks into `samples.jsonl` and `skipped.jsonl`, and holds only a few numbers for each row."""

from collections import Counter, defaultdict
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.text import count
from evaluators.facts import Facts, path_metric
from evaluators.generate.drawing import records_of
from evaluators.generate.params import Params
from evaluators.paired import dropped_baselines
from evaluators.row_means import RowMeans, compare_means
from evaluators.rows_file import RowsFile
from evaluators.views import MOST_SERIES, MOST_SLICES
from manifests.result import AnyView, Comparison, Histogram
from manifests.samples import SAMPLES_FILE, SKIPPED_FILE, Sample, Skip

COMPARED = {"mean_tokens": "tokens a sample", "truncated": "of samples truncated"}
BINS = 32

_COUNTS = ("samples", "skipped", "truncated", "tokens")
_SCHEMA = pa.schema([("id", pa.string()), ("group", pa.string()), *((name, pa.int64()) for name in _COUNTS)])


class _Ledger:
    """One cell's accounts, by the id of the problem."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
        self.lengths: Counter[int] = Counter()
        self.skips: Counter[str] = Counter()
        self.totals: Counter[str] = Counter()
        self.paths: set[str] = set()

    def add(self, record: Sample | Skip) -> None:
        row = self.rows[record.id, record.group]
        if isinstance(record, Skip):
            row["skipped"] += 1
            self.skips[record.reason] += 1
            return
        length = len(record.completion_ids)
        row.update(samples=1, tokens=length, truncated=int(record.finish_reason == "length"))
        self.lengths[length] += 1
        self.totals.update(context=int(record.context_clipped), trajectory=int(record.trajectory_clipped))

    def table(self) -> pa.Table:
        labels = [list(column) for column in zip(*self.rows, strict=True)]
        return pa.table([*labels, *([row[name] for row in self.rows.values()] for name in _COUNTS)], _SCHEMA)

    def metrics(self) -> dict[str, Any]:
        samples, skipped, truncated, tokens = (sum(row[name] for row in self.rows.values()) for name in _COUNTS)
        return {
            "rows": len(self.rows),
            "samples": samples,
            "skipped": skipped,
            "tokens": tokens,
            "mean_tokens": tokens / samples,
            "truncated": truncated / samples,
            "context_clipped": self.totals["context"],
            "trajectory_clipped": self.totals["trajectory"],
            "skipped_by_reason": dict(sorted(self.skips.items())),
            **path_metric(self.paths),
        }

    def means(self, model: str) -> RowMeans:
        drawn = {key: row for key, row in self.rows.items() if row["samples"]}
        samples, _, truncated, tokens = (np.array([row[name] for row in drawn.values()]) for name in _COUNTS)
        return RowMeans(model, list(drawn), {"mean_tokens": tokens / samples, "truncated": truncated / samples})


def summarise(finished: Finished, params: Params) -> Summary:
    spec, folder = finished.spec, finished.folder
    metrics, skips = [], Counter[str]()
    means: dict[str, list[RowMeans]] = defaultdict(list)
    lengths: dict[str, dict[str, Counter[int]]] = defaultdict(dict)
    with (
        (folder / SAMPLES_FILE).open("wb") as samples,
        (folder / SKIPPED_FILE).open("wb") as skipped,
        RowsFile(folder) as rows_file,
    ):
        for each in finished.cells:
            ledger, model = _write(each, samples, skipped), each.cell.models[0]
            rows_file.write(each.cell, ledger.table())
            metrics.append(ledger.metrics())
            skips += ledger.skips
            means[each.cell.slice].append(ledger.means(model))
            lengths[each.cell.slice][model] = ledger.lengths
    notes = [f"Skipped {count(number, 'sample')} because {reason}." for reason, number in sorted(skips.items())]
    comparisons: list[Comparison] = []
    for name, (first, *others) in means.items():
        if first.model == spec.baseline:
            comparisons += compare_means(name, first, others, COMPARED, planned=len(spec.models) - 1)
    views = [_histogram(name, by_model) for name, by_model in list(lengths.items())[:MOST_SLICES]]
    return Summary(metrics, comparisons, views, [*notes, *dropped_baselines(finished)], contains_inputs=True)


def _write(finished: FinishedCell, samples: BinaryIO, skipped: BinaryIO) -> _Ledger:
    ledger = _Ledger()
    for table in finished.outputs():
        ledger.paths.add(Facts.of(table).path)
        for record in records_of(table):
            ledger.add(record)
            labelled = replace(record, model=finished.cell.model, slice=finished.cell.slice)
            (skipped if isinstance(record, Skip) else samples).write(msgspec.json.encode(labelled) + b"\n")
    return ledger


def _histogram(slice_name: str, by_model: dict[str, Counter[int]]) -> AnyView:
    shown = dict(list(by_model.items())[:MOST_SERIES])
    longest = max(max(lengths) for lengths in shown.values())
    width = -(-longest // BINS)
    edges = np.arange(0, longest + width, width) + 0.5  # every bin holds equally many whole lengths
    series = {
        model: np.histogram(list(lengths), edges, weights=list(lengths.values()))[0].tolist()
        for model, lengths in shown.items()
    }
    return Histogram(f"Length of the samples: {slice_name}", "tokens", edges.tolist(), series)
