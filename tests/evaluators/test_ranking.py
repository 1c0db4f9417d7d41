"""The best candidate is tested against each other one, row by row, allowing for its having been picked."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from evaluators.statistics import Measure, Share
from tests.evaluators.test_paired import Scores, scored, summarise

IDS = [str(row) for row in range(60)]


class Losses(Scores):
    measures = (Measure("score", "score", better="lower"),)


class Hits(Scores):
    measures = (Share("score", "score", better="higher"),)


def ranking_of(folder, scores, using=Losses, **options):
    cells = [scored(name, IDS[: len(own)], own) for name, own in scores.items()]
    return summarise(folder, *cells, using=using, **options).rankings[0]


def test_candidates_whose_intervals_against_the_baseline_overlap_are_still_told_apart(tmp_path):
    draw = np.random.default_rng(0)
    base, shared = draw.normal(5, 1, 60), draw.normal(4, 1, 60)
    near, noisy = shared + draw.normal(0.05, 0.02, 60), shared + 0.3 + 2 * np.tile([1, -1], 30)
    scores = {"base": base, "near": near, "best": shared, "noisy": noisy, "twin": shared}

    ranking = ranking_of(tmp_path, scores, dropped=["lost"])

    assert [each.model for each in ranking.places] == ["best", "twin", "near", "noisy"]
    assert (ranking.best, ranking.tied) == ("best", ["twin", "noisy"])
    pairs_among_five = 10
    expected = stats.ttest_rel(near, shared).confidence_interval(1 - 0.05 / pairs_among_five)
    assert ranking.places[2].gap_ci95 == approx(tuple(expected))
    assert ranking.places[2].value == approx((near - base).mean())


def test_rows_are_paired_by_id_and_a_candidate_without_any_is_named(tmp_path):
    cells = [scored("a", "wxyz", [1, 2, 3, 4]), scored("b", "zyx", [5.1, 3.9, 3]), scored("far", "q", [0])]

    (ranking,) = summarise(tmp_path, scored("base", "wxyz", [2, 2, 2, 2]), *cells, using=Losses).rankings

    assert (ranking.best, ranking.places[1].gap, ranking.unranked) == ("a", approx(1), ("far",))


def test_nothing_is_called_best_where_neither_way_is_better_or_there_is_one_candidate(tmp_path):
    cells = [scored(name, "abc", [number, 2, 3]) for number, name in enumerate(["base", "one", "two"])]

    assert not summarise(tmp_path, *cells).rankings and not summarise(tmp_path, *cells[:2], using=Losses).rankings


@pytest.mark.parametrize("using", [Losses, Hits])
def test_the_luckiest_of_many_equals_is_seldom_set_above_any_of_them(tmp_path, using):
    """Without the allowance for the pick, it would be in most of these."""
    draw, trials = np.random.default_rng(1), 40
    names = ["base", *(f"m{number}" for number in range(10))]

    def rows():
        return draw.normal(0, 1, 60) if using is Losses else (draw.random(60) < 0.5).astype(float)

    rankings = [ranking_of(tmp_path, {name: rows() for name in names}, using) for _ in range(trials)]

    assert sum(len(each.tied) < 9 for each in rankings) <= stats.binom.ppf(0.99, trials, 0.05)


def test_more_is_better_for_a_share(tmp_path):
    ranking = ranking_of(tmp_path, {"base": [0] * 60, "poor": [1] * 10 + [0] * 50, "good": [1] * 50 + [0] * 10}, Hits)

    assert (ranking.best, ranking.tied, ranking.places[1].gap) == ("good", [], approx(-40 / 60))
