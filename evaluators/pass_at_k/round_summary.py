"""Each round's figures, always over all the rows of its round 0.

A correction round has only `solved`, and no pass@k for a smaller k: the failures of a row that was solved were never
corrected, so how a smaller draw would have fared is not known.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.paired import Metrics, Rows, Summariser, compare
from evaluators.pass_at_k.rounds import Round, link, read_rounds
from evaluators.statistics import Measure, Share
from evaluators.views import MOST_SERIES
from manifests.result import AnyView, Lines
from manifests.rows import Row
from manifests.spec import Spec

_COUNTS = ("samples", "accepted", "tokens")


def measures_of(round_number: int, tries: Sequence[int]) -> list[Measure]:
    passes = [
        Share(f"pass_at_{k}", f"pass_at_{k}", unit=f"in pass@{k}", better="higher") for k in tries if round_number == 0
    ]
    return [*passes, Share("solved", "solved", unit="of rows solved", better="higher")]


def pass_at(k: int, samples: int, accepted: npt.NDArray[np.int64]) -> npt.NDArray[np.float64]:
    """1 − C(samples − accepted, k) / C(samples, k) for each row, which is unbiased (Chen et al., 2021)."""
    left = samples - np.arange(samples)
    # Each further accepted sample multiplies the chance that a draw of k misses them all.
    misses: npt.NDArray[np.float64] = np.cumprod([1.0, *((left - k) / left).clip(min=0)])
    return 1 - misses[accepted]


def summarise_rounds(finished: Finished, tries: Sequence[int]) -> Summary:
    rounds = [each for cell in finished.cells for each in read_rounds(cell.cell.slice, cell.outputs())]
    link(rounds)
    orphans = dict.fromkeys(each.slice for each in rounds if each.chain[0].number)
    scored: dict[Round, Metrics] = {each: {} for each in rounds if each.slice not in orphans}
    summary = compare(finished, partial(_Passes, scored=scored, tries=tries))
    notes = [f"An earlier round of {name} was dropped, so it is not scored." for name in orphans]
    return replace(summary, views=_views(scored, tries), notes=notes)


class _Passes(Summariser[Rows]):
    """A slice's one cell holds the rounds of every model, the baseline's first. Their metrics go into `scored` too."""

    def __init__(
        self, spec: Spec, cells: Sequence[FinishedCell], scored: dict[Round, Metrics], tries: Sequence[int]
    ) -> None:
        super().__init__(spec, cells)
        (whole,), self._scored, self._tries = cells, scored, tries
        self._rounds = {each.model: each for each in scored if each.slice == self.slice}
        self.cells = [replace(whole, cell=msgspec.structs.replace(whole.cell, models=(name,))) for name in self._rounds]
        if first := next(iter(self._rounds.values()), None):
            self.baseline, self.planned = first.model, len(self._rounds) - 1
            self.measures = measures_of(first.number, tries)

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        """Every round is scored over the prompts of its round 0."""
        for name in dict.fromkeys(each.chain[0].slice for each in self._rounds.values()):
            yield from (msgspec.structs.replace(row, id=row.columns["prompt_id"]) for row in rows_of(name))

    def read(self, finished: FinishedCell, baseline: Rows | None) -> Rows:
        own = self._rounds[finished.cell.models[0]]
        if own.before:
            return Rows(finished.cell, _table(own))
        accepted = np.array([row["accepted"] for row in own.rows.values()])
        passes = {f"pass_at_{k}": pass_at(k, own.samples_per_row, accepted) for k in self._tries}
        return Rows(finished.cell, _table(own), passes)

    def metrics(self, rows: Rows) -> Metrics:
        own, estimates = self._rounds[rows.model], {each.name: rows.estimate(each) for each in self.measures}
        self._scored[own] = {
            "round": own.number,
            "rows": len(rows.table),
            **{name: estimate.value for name, estimate in estimates.items()},
            "newly_solved": len(own.solved()) - (len(own.before.solved()) if own.before else 0),
            **{name: own.total(name) for name in _COUNTS},
            "total_tokens": sum(each.total("tokens") for each in own.chain),
            "ci95": {name: estimate.ci95 for name, estimate in estimates.items()},
        }
        return self._scored[own]


def _table(own: Round) -> pa.Table:
    labels, solved = list(own.chain[0].rows), own.solved()
    rows = [own.rows.get(each, Counter()) for each in labels]
    ids, groups = zip(*labels, strict=True)
    columns = {"id": pa.array(ids), "group": pa.array(groups, pa.string()), "round": [own.number] * len(rows)}
    counts = {name: [row[name] for row in rows] for name in _COUNTS}
    return pa.table(columns | counts | {"solved": [name in solved for name in ids]})


def _views(metrics: Mapping[Round, Metrics], tries: Sequence[int]) -> list[AnyView]:
    def label(own: Round) -> str:
        return f"{own.model} on {own.slice}"

    firsts = [each for each in metrics if each.before is None][:MOST_SERIES]
    passes = {label(each): [metrics[each][f"pass_at_{k}"] for k in tries] for each in firsts}
    views: list[AnyView] = [Lines("pass@k in round 0", "k", "share of rows", [float(k) for k in tries], passes)]
    corrected = {each.before for each in metrics}
    if lasts := [each for each in metrics if each.before and each not in corrected][:MOST_SERIES]:
        length = max(len(each.chain) for each in lasts)
        solved = {label(last): [metrics[each]["solved"] for each in last.chain] for last in lasts}
        series = {name: values + [None] * (length - len(values)) for name, values in solved.items()}
        views.append(
            Lines("Rows solved by each round", "round", "share of rows", list(map(float, range(length))), series)
        )
    return views
