"""The comparison loop, used as an evaluator of one's own would use it."""

import weakref

import pyarrow.parquet as pq
from pytest import approx
from scipy import stats

from artifactstore.plugin import Finished
from evaluators.paired import compare
from evaluators.statistics import Distance, Measure
from evaluators.views import MOST_SLICES
from manifests.result import Lines
from tests.support.in_process import spec_of
from tests.support.scores import Scores, scored


def summarise(folder, *cells, using=Scores, dropped=()):
    return compare(Finished(spec_of(cells, ["base", *dropped]), cells, folder), using)


def test_rows_are_paired_by_id_and_adjusted_for_every_planned_candidate(tmp_path):
    candidates = [scored("new", "cbad", [4.1, 2.9, 2, 99]), scored("twin", "abc", [1, 2, 3]), scored("far", "z", [1])]

    summary = summarise(tmp_path, *candidates, scored("base", "abc", [1, 2, 3]), dropped=["x", "y"])

    new, twin, far = summary.comparisons
    assert new.verdict == "new differs from base by +1 points."
    assert new.headline.ci95 == approx(
        tuple(stats.ttest_rel([2, 2.9, 4.1], [1, 2, 3]).confidence_interval(1 - 0.05 / 5))
    )
    assert (new.units, new.basis) == (3, "It rests on 3 independent rows. Its intervals are widened for 5 candidates.")
    assert new.headline.p_holm == approx(5 * new.headline.p_value)
    assert twin.verdict == "twin differs from base by 0 points, so there is no p-value."
    assert "no row in common" in far.verdict
    assert summary.metrics[0] == {"rows": 4, "score": 27}
    assert pq.read_table(tmp_path / "rows.parquet")["model"].unique().to_pylist() == ["base", "new", "twin", "far"]


def test_a_row_without_a_value_does_not_count(tmp_path):
    summary = summarise(tmp_path, scored("base", "abc", [None, 2, 4]), scored("new", "abc", [9, 3, None]))

    assert [each["score"] for each in summary.metrics] == [3, 6]
    assert (summary.comparisons[0].headline.value, summary.comparisons[0].headline.ci95) == (1, None)


def test_rows_that_weigh_differently_are_not_subtracted(tmp_path):
    class PerToken(Scores):
        measures = (*Scores.measures, Measure("rate", "score", "tokens"))

    cells = scored("base", "ab", [1, 2], tokens=[1, 2]), scored("new", "ab", [2, 4], tokens=[1, 3])

    (comparison,) = summarise(tmp_path, *cells, using=PerToken).comparisons

    assert {name: each.value for name, each in comparison.estimates.items()} == {"delta_score": 1.5, "delta_rate": None}


def test_cells_that_hold_their_own_comparison_need_no_baseline(tmp_path):
    class Distances(Scores):
        measures = (Distance("gap", "score", relative=True),)
        needs_baseline = False

    summary = summarise(tmp_path, scored("new", "ab", [1, 3]), using=Distances)

    (comparison,) = summary.comparisons
    assert comparison.verdict == "new differs from base by 2 in gap (95% interval 0 to 14.71)."
    assert (comparison.metric, summary.notes) == ("gap", [])


def test_only_the_baselines_rows_are_held_while_a_candidates_are_read(tmp_path):
    alive, held = weakref.WeakSet(), []

    class Watching(Scores):
        def read(self, finished, baseline):
            held.append([rows.model for rows in alive])
            alive.add(rows := super().read(finished, baseline))
            return rows

    cells = [scored(model, "ab", [1, 2], name) for model in ("base", "a", "b") for name in "st"]
    summarise(tmp_path, *cells, using=Watching)

    assert held == [[], ["base"], ["base"]] * 2


def test_only_the_first_slices_get_figures(tmp_path):
    class Drawing(Scores):
        def views(self):
            return [Lines(self.slice, "x", "y", [], {})]

    names = [f"s{number}" for number in range(MOST_SLICES + 1)]

    summary = summarise(tmp_path, *(scored("base", "a", [1], name) for name in names), using=Drawing)

    assert [view.title for view in summary.views] == names[:-1]
