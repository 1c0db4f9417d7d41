"""Error bars equal independent computations of the same thing."""

import numpy as np
import pyarrow as pa
from pytest import approx
from scipy import stats

from evaluators.statistics import clustered_mean, clusters_of, with_holm
from manifests.result import Estimate


def test_with_one_token_a_row_it_is_the_paired_t_test():
    differences = np.random.default_rng(0).normal(0.3, 1, 12)
    expected = stats.ttest_1samp(differences, 0)

    found = clustered_mean(differences, np.ones(12), np.arange(12))

    assert (found.value, found.p_value) == approx((differences.mean(), expected.pvalue))
    assert found.ci95 == approx(tuple(expected.confidence_interval()))


def test_rows_of_a_group_count_as_one_observation():
    # Clusters (D, n) = (3, 4), (-1, 2), (4, 2): d = 0.75, residuals 0, -2.5, 2.5, SE = sqrt(1.5 * 12.5) / 8.
    clusters = clusters_of(pa.chunked_array([["a", None], ["a", None]]))
    margin = stats.t.ppf(0.975, 2) * (1.5 * 12.5) ** 0.5 / 8

    assert clustered_mean([1, -1, 2, 4], [1, 2, 3, 2], clusters).ci95 == approx((0.75 - margin, 0.75 + margin))


def test_the_interval_covers_the_truth_when_a_row_s_tokens_move_together():
    random, covered = np.random.default_rng(1), 0
    for _ in range(1000):
        sizes = random.integers(20, 60, 40)
        low, high = clustered_mean(sizes * random.normal(0.1, 1, 40), sizes, np.arange(40)).ci95
        covered += low < 0.1 < high

    assert 930 <= covered <= 970


def test_what_is_undefined_is_none():
    assert clustered_mean([1, 2], [3, 3], np.array([0, 0])) == Estimate(0.5)
    assert clustered_mean([0, 0], [3, 3], np.array([0, 1])) == Estimate(0, (0, 0))
    assert clustered_mean([0, 0], [0, 0], np.array([0, 1])) == Estimate(None)


def test_holm_steps_down_and_counts_every_planned_test():
    def adjusted(p_values, planned):
        return [each.p_holm for each in with_holm([Estimate(0, p_value=p) for p in p_values], planned)]

    assert adjusted([0.04, 0.01, 0.03, 0.9], 4) == approx([0.09, 0.04, 0.09, 0.9])
    assert adjusted([0.4, None], 3) == [1, None]
    assert adjusted([0.01], 1) == [None]
