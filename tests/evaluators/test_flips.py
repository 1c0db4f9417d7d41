import pyarrow as pa

from evaluators.flips import accuracy_verdict, flipped_rows
from evaluators.statistics import Accuracy, Measure
from manifests.result import Flips
from tests.evaluators.test_paired import Scores, scored, summarise


class Marks(Scores):
    measures = (Accuracy("acc", "score"), Measure("score", "score"))

    def verdict(self, finding):
        return accuracy_verdict(finding)

    def keep(self, rows, pair):
        self.flipped = flipped_rows(pair, self.measures[0]) if pair else []

    def views(self):
        return self.flipped


def marked(model, ids, marks):
    return scored(model, ids, marks, row=pa.array(range(len(ids))))


def test_rows_that_flipped_are_counted_and_shown_each_way(tmp_path):
    base, new = marked("base", "abcde", [1, 1, 0, 0, 0]), marked("new", "zedcba", [1, 1, 0, 1, 0, 1])

    summary = summarise(tmp_path, base, new, using=Marks)

    (comparison,) = summary.comparisons
    assert comparison.flips == {"delta_acc": Flips(gained=2, lost=1)}
    assert "acc is 20 points higher" in comparison.verdict and "better on 2 rows and worse on 1." in comparison.verdict
    assert [(view.title, view.rows, view.values) for view in summary.views] == [
        ("Rows that flipped in acc: new on s (1 lost)", [4], [-1]),
        ("Rows that flipped in acc: new on s (2 gained)", [1, 3], [1, 1]),
    ]


def test_models_that_agree_have_no_flips_and_still_an_interval(tmp_path):
    summary = summarise(tmp_path, marked("base", "abc", [1, 0, 1]), marked("new", "abc", [1, 0, 1]), using=Marks)

    (comparison,) = summary.comparisons
    assert comparison.flips == {"delta_acc": Flips(0, 0)} and not summary.views
    assert comparison.headline.ci95[0] < 0 < comparison.headline.ci95[1]
