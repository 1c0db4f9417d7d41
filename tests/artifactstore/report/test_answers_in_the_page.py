"""Questions that flipped, and samples, in the page."""

import dataclasses

import pytest

from artifactstore.report.excerpts import read_excerpts
from artifactstore.results.row_text import labels_are_private
from manifests.rows import Row
from tests.support import sampling
from tests.support.in_process import evaluated
from tests.support.reports import Page, scored_report, with_result

models = sampling.models  # a fixture
MARKUP = "<b>bold</b>"


def page(store, outcome, files=None, *, quote):
    report = with_result(
        scored_report(store, [Row("0", text="a"), Row("1", text="b")]), views=outcome.summary.views[1:]
    )
    excerpts = read_excerpts(store._volume, outcome.spec, report.result, files and store.resolve(files), quote=quote)
    return dataclasses.replace(report, excerpts=excerpts).html()


def words(html):
    return " ".join(Page(html).text.split())


def test_a_flipped_question_is_shown_with_its_choices_and_who_picked_which(store, models):
    rows = [{"prompt": f"Secret {n}?", "choices": [f"{MARKUP} {n}{end}" for end in "xy"], "gold": 0} for n in range(9)]
    outcome = evaluated(store, "choice", models, rows)
    view = outcome.summary.views[1]
    number, (right, wrong) = view.rows[0], sorted(view.picks, key=lambda model: view.picks[model][0])

    quoted, bare = page(store, outcome, quote=True), page(store, outcome, quote=False)

    assert f"Secret {number}? A {MARKUP} {number}x picked by {right} B {MARKUP} {number}y picked by {wrong}" in words(
        quoted
    )
    assert MARKUP not in quoted
    assert view.title in words(bare) and "Secret" not in bare and "bold&lt;" not in bare


def test_samples_are_shown_with_their_answers_only_when_rows_are_quoted(store, models):
    rows = [row | {"gold": f"{'Long working. ' * 40}{MARKUP} q"} for row in sampling.PROMPTS]
    drawn = sampling.draw(store, models, rows, stop=[], extract="[a-z]")
    first = drawn.samples[0]

    quoted, bare = (words(page(store, drawn.outcome, drawn.source, quote=quote)) for quote in (True, False))

    assert f"baseline's sample, cut short: the answer {first['marked']['answer']}, which is " in quoted
    assert quoted.count("other's sample") >= len(rows) and f"{MARKUP} q" in quoted
    assert "'s sample" not in bare and "working" not in bare


@pytest.mark.parametrize("answers", [{"choices": ("the old mill", "no"), "gold": 1}, {"gold": "the old mill"}])
def test_a_label_that_is_an_answer_is_row_text(answers):
    assert labels_are_private([Row("0", "the old mill", prompt="Where?", **answers)])
    assert not labels_are_private([Row("0", "the old mill", prompt="Where?")])
