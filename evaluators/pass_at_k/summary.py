"""Each round's figures, always over all the rows of its round 0.

A correction round has only `solved`, and no pass@k for a smaller k: the failures of a row that was solved were never
corrected, so how a smaller draw would have fared is not known.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from artifactstore.plugin import Finished, Summary
from evaluators.pass_at_k.estimates import pass_at, share
from evaluators.pass_at_k.rounds import Round, link, read_rounds
from evaluators.row_means import RowMeans, compare_means
from evaluators.rows_file import RowsFile
from evaluators.views import MOST_SERIES
from manifests.result import AnyView, Comparison, Lines

_COUNTS = ("samples", "accepted", "tokens")


def compared(round_number: int, tries: Sequence[int]) -> dict[str, str]:
    """The metrics of a round, with their units."""
    passes = {f"pass_at_{k}": f"in pass@{k}" for k in tries} if round_number == 0 else {}
    return passes | {"solved": "of rows solved"}


def summarise_rounds(finished: Finished, tries: Sequence[int]) -> Summary:
    by_cell = [read_rounds(each.cell.slice, each.outputs()) for each in finished.cells]
    rounds = [each for of_cell in by_cell for each in of_cell]
    link(rounds)
    orphans = dict.fromkeys(each.slice for each in rounds if each.chain[0].number)
    notes = [f"An earlier round of {name} was dropped, so it is not scored." for name in orphans]
    by_cell = [[] if of_cell[0].slice in orphans else of_cell for of_cell in by_cell]
    means = {each: _means(each, tries) for of_cell in by_cell for each in of_cell}
    with RowsFile(finished.folder) as rows_file:
        for cell, of_cell in zip(finished.cells, by_cell, strict=True):
            for each in of_cell:
                rows_file.write(replace(cell.cell, models=(each.model,)), _table(each, means[each]))
    comparisons: list[Comparison] = []
    for first, *others in filter(None, by_cell):
        units, candidates = compared(first.number, tries), [means[each] for each in others]
        comparisons += compare_means(first.slice, means[first], candidates, units, planned=len(others))
    metrics = [_cell_metrics({each.model: _metrics(each, means[each]) for each in of_cell}) for of_cell in by_cell]
    return Summary(metrics, comparisons, _views(means, tries), notes)


def _means(own: Round, tries: Sequence[int]) -> RowMeans:
    first, solved = own.chain[0], own.solved()
    accepted = np.array([row["accepted"] for row in first.rows.values()])
    values = {f"pass_at_{k}": pass_at(k, first.samples_per_row, accepted) for k in tries if own is first}
    values["solved"] = np.array([name in solved for name, _ in first.rows], np.float64)
    return RowMeans(own.model, list(first.rows), values)


def _metrics(own: Round, means: RowMeans) -> dict[str, Any]:
    estimates = {name: share(means, name) for name in means.values}
    return {
        "round": own.number,
        "rows": len(means.problems),
        **{name: estimate.value for name, estimate in estimates.items()},
        "newly_solved": len(own.solved()) - (len(own.before.solved()) if own.before else 0),
        **{name: own.total(name) for name in _COUNTS},
        "total_tokens": sum(each.total("tokens") for each in own.chain),
        "ci95": {name: estimate.ci95 for name, estimate in estimates.items()},
    }


def _cell_metrics(by_model: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """A cell has no model of its own, so the figures of several go under their names."""
    if len(by_model) == 1:
        return next(iter(by_model.values()))
    return {f"{model}.{name}": value for model, metrics in by_model.items() for name, value in metrics.items()}


def _table(own: Round, means: RowMeans) -> pa.Table:
    rows = [own.rows.get(problem, Counter()) for problem in means.problems]
    ids, groups = zip(*means.problems, strict=True)
    columns = {"id": pa.array(ids), "group": pa.array(groups), "round": [own.number] * len(rows)}
    counts = {name: [row[name] for row in rows] for name in _COUNTS}
    return pa.table(columns | counts | {"solved": means.values["solved"] > 0})


def _views(means: dict[Round, RowMeans], tries: Sequence[int]) -> list[AnyView]:
    def label(own: Round) -> str:
        return f"{own.model} on {own.slice}"

    firsts = [each for each in means if each.before is None][:MOST_SERIES]
    passes = {label(each): [means[each].mean(f"pass_at_{k}").value for k in tries] for each in firsts}
    views: list[AnyView] = [Lines("pass@k in round 0", "k", "share of rows", [float(k) for k in tries], passes)]
    corrected = {each.before for each in means}
    if lasts := [each for each in means if each.before and each not in corrected][:MOST_SERIES]:
        length = max(len(each.chain) for each in lasts)
        solved = {label(last): [means[each].mean("solved").value for each in last.chain] for last in lasts}
        series = {name: values + [None] * (length - len(values)) for name, values in solved.items()}
        views.append(
            Lines("Rows solved by each round", "round", "share of rows", list(map(float, range(length))), series)
        )
    return views
