"""A verdict claims a difference only when chance is ruled out."""

import numpy as np
import pytest

from evaluators.row_means import RowMeans, compare_means
from evaluators.verdicts import judged
from manifests.result import Estimate


@pytest.mark.parametrize(
    ("estimate", "verdict"),
    [
        (Estimate(1, (0.1, 1.9), 0.04), "It won."),
        (Estimate(1, (-0.1, 2.1), 0.06), "No clear difference: a leads, which could be chance."),
        (
            Estimate(1, (0.1, 1.9), 0.04, p_holm=0.08),
            "No clear difference: a leads, which could be chance among this many candidates.",
        ),
        (Estimate(1), "a leads, but one row or group gives no interval."),
        (Estimate(1, (1, 1)), "a leads, by the same amount in every row or group, so there is no p-value."),
    ],
)
def test_the_words_follow_the_adjusted_p_value(estimate, verdict):
    assert judged("a leads", estimate, if_clear="It won") == verdict


def test_means_are_paired_by_problem_and_adjusted_for_every_planned_candidate():
    def means(model, names, values):
        return RowMeans(model, [(name, None) for name in names], {"score": np.array(values, float)})

    candidates = [means("new", "cbad", [4.1, 2.9, 2, 99]), means("twin", "abc", [1, 2, 3]), means("far", "z", [1])]

    new, twin, far = compare_means("s", means("base", "abc", [1, 2, 3]), candidates, {"score": "points"}, planned=5)

    assert new.verdict == "new differs from base by +1 points."
    assert new.headline.p_holm == pytest.approx(5 * new.headline.p_value)
    assert twin.verdict == "twin differs from base by 0 points, so there is no p-value."
    assert "no row in common" in far.verdict
