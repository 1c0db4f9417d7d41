"""What keeps a result's views few and small, however large the grid. The report says what was left out."""

from collections.abc import Collection

import numpy as np
import numpy.typing as npt

from evaluators.statistics import Floats
from manifests.result import Examples, Ranking

MOST_SLICES = 6  # that get figures of their own
MOST_MODELS = 5  # that get figures of their own on each of those
MOST_SERIES = 8  # in one figure
MOST_EXAMPLES = 10


def foremost(models: Collection[str], most: int, baseline: str | None, ranking: Ranking | None) -> list[str]:
    """All, if they are few. Else the baseline and the best or, without a ranking, the first."""
    order = [baseline or "", *(each.model for each in (ranking.places if ranking else ())), *models]
    return [name for name in dict.fromkeys(order) if name in models][:most] if len(models) > most else list(models)


def furthest_rows(title: str, slice_name: str, label: str, rows: npt.NDArray[np.int64], values: Floats) -> Examples:
    """The rows whose values are furthest from zero."""
    furthest = np.argsort(-np.abs(values), kind="stable")[:MOST_EXAMPLES]
    return Examples(title, slice_name, label, rows[furthest].tolist(), values[furthest].tolist())
