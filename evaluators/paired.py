"""Setting a model's rows beside the baseline's. Rows pair up by id, since two models may have read different rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from msgspec.structs import replace

from artifactstore.plugin import Finished, FinishedCell
from artifactstore.text import count
from evaluators.statistics import clustered_mean, clusters_of, with_holm
from manifests.result import Estimate
from manifests.spec import Spec

LABELS = ("row", "id", "group")
MOST_SLICES = 6  # that get figures of their own, in the recipe's order
MOST_SERIES = 8  # in one figure


def by_slice(finished: Finished) -> dict[str, list[FinishedCell]]:
    """Each slice's cells, with the baseline's first unless it was dropped."""
    cells = defaultdict(list)
    for each in sorted(finished.cells, key=lambda each: each.cell.model != finished.spec.baseline):
        cells[each.cell.slice].append(each)
    return {piece.name: cells[piece.name] for piece in finished.spec.slices if piece.name in cells}


def dropped_baselines(finished: Finished) -> list[str]:
    """A note for each slice that has cells, and nothing to compare them with."""
    alone = [name for name, cells in by_slice(finished).items() if cells[0].cell.model != finished.spec.baseline]
    return [f"The baseline was dropped on {name}, so nothing is compared there." for name in alone]


def places_of(ids: pa.ChunkedArray) -> dict[str, int]:
    return {name: place for place, name in enumerate(ids.to_pylist())}


def partners(ids: pa.ChunkedArray, baseline_places: Mapping[str, int]) -> npt.NDArray[np.int64]:
    """Where the baseline has each of the rows, or -1."""
    return np.array([baseline_places.get(name, -1) for name in ids.to_pylist()], np.int64)


def mean_over_rows(values: npt.NDArray[np.floating], groups: pa.ChunkedArray) -> Estimate:
    """Every row counts once, except that one whose value is NaN does not count."""
    return clustered_mean(np.nan_to_num(values), ~np.isnan(values), clusters_of(groups))


def bounded(estimate: Estimate, lowest: float = 0.0, highest: float = np.inf) -> Estimate:
    """For a distance or a share: the interval stays within what is possible, and a test against zero means nothing."""
    interval = estimate.ci95 and (max(estimate.ci95[0], lowest), min(estimate.ci95[1], highest))
    return replace(estimate, ci95=interval, p_value=None)


def adjusted(estimates: Sequence[dict[str, Estimate]], planned: int) -> list[dict[str, Estimate]]:
    """The candidates' estimates on one slice, with Holm's p-values. They all have the same metrics."""
    names = estimates[0] if estimates else {}
    columns = {name: with_holm([each[name] for each in estimates], planned) for name in names}
    return [{name: columns[name][number] for name in names} for number in range(len(estimates))]


def candidates_of(spec: Spec) -> list[str]:
    return [model.name for model in spec.models if model.name != spec.baseline]


def interval_words(estimate: Estimate, style: str) -> str:
    if estimate.ci95 is None:
        return "one row or group gives no interval"
    return f"95% interval {estimate.ci95[0]:{style}} to {estimate.ci95[1]:{style}}"


def pairing_words(paired: int, rows: int, same_tokens: bool) -> str:
    """What a verdict must add when the two models did not read the very same rows."""
    if paired < rows:
        return f" Only {paired:,} of its {count(rows, 'row')} could be compared."
    return "" if same_tokens else " The two read different tokens."
