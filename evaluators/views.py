"""What keeps a result's views few and small, however large the grid. The first in the recipe's order are shown."""

import numpy as np
import numpy.typing as npt

from evaluators.statistics import Floats
from manifests.result import Examples

MOST_SLICES = 6  # that get figures of their own
MOST_MODELS = 5  # that get figures of their own on each of those
MOST_SERIES = 8  # in one figure
MOST_EXAMPLES = 10


def furthest_rows(title: str, slice_name: str, label: str, rows: npt.NDArray[np.int64], values: Floats) -> Examples:
    """The rows whose values are furthest from zero."""
    furthest = np.argsort(-np.abs(values), kind="stable")[:MOST_EXAMPLES]
    return Examples(title, slice_name, label, rows[furthest].tolist(), values[furthest].tolist())
