"""A sweep's result and report lead with the best, draw its curve, and say what they leave out."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from artifactstore.cli.show_result import _result_lines
from artifactstore.report.contents import names
from artifactstore.report.curves import curves_of
from artifactstore.report.known_as import KnownAs
from artifactstore.report.undrawn import undrawn
from artifactstore.results.find import SealedResult
from artifactstore.text import timestamp
from manifests.result import Estimate, Lines
from manifests.rows import Row
from tests.support.reports import Page, scored_report, with_result
from tests.support.weights import write_checkpoint

RUN = [f"run.v{number}" for number in range(1, 13)]
STEPS = {name: 1000 * number for number, name in enumerate(RUN, start=1)}


def sweep(store, models=("baseline", *RUN), slices=("val",), steps=STEPS):
    rows = (Row(f"r{row}", text=f"text {row}.") for row in range(40))
    return with_result(scored_report(store, rows, models, slices), steps=steps)


def test_every_form_leads_with_the_best_and_all_that_cannot_be_told_from_it(store):
    report = sweep(store)
    result, (ranking,) = report.result, report.result.rankings
    best = min(result.cells[1:], key=lambda cell: cell.metrics["nll"]).model
    assert RUN.index(best) > 4 and 0 < len(ranking.tied) < 8  # so the first few figures would not have it

    page = Page(html := report.html())

    terminal = "\n".join(_result_lines(SealedResult(report.artifact, result)))
    tops = [re.search('class="verdict">(.*)', html)[1], report.markdown().split("\n\n")[1], terminal.split("\n\n")[1]]
    for top in (" ".join(each.split()) for each in tops):
        assert top.startswith(f"Of 12 candidates on val, {best} (step {STEPS[best]:,}) has the best nll.")
        assert re.findall(r"run\.v\d+", top.partition("cannot be told from")[2].partition("It is")[0]) == ranking.tied
    first, rankings = next(iter(result.to_json().items()))
    assert (first, rankings[0]["best"], rankings[0]["tied"]) == ("rankings", best, ranking.tied)
    assert all(f"{name} (step" in terminal and f"| {name} | {STEPS[name]:,} |" in report.markdown() for name in RUN)
    curve, gaps, by_row, *_, by_position = page.figures
    assert {"step", "nll", best} <= set(curve) and best in by_row and best in by_position
    assert len([label for label in gaps if label.startswith("run.v")]) == 10 and "first 10 of 12" in page.text
    assert "Left out of “Difference by row” and “Loss by position”: 8 of 12 candidates on val" in page.text


def test_every_slice_has_a_curve_of_its_comparisons_and_those_without_other_figures_are_named(store):
    report = sweep(store, ["baseline", *RUN[:2]], slices=list("abcdefg"))

    curves, page = curves_of(report.result), Page(report.html())

    drawn = [(curve.slice, point.model, point.x, point.estimate) for curve in curves for point in curve.points]
    assert drawn == [(c.slice, c.candidate, STEPS[c.candidate], c.headline) for c in report.result.comparisons]
    assert page.text.count("Learning curve on") == 7 and page.text.count("1 of 7 slices (g)") == 2
    assert "Of 7 slices, the best candidate is run.v" in page.text


@pytest.mark.parametrize(
    ("models", "steps", "expected"),
    [
        (["base", "run.v9", "run.v10"], {}, ("version", {"run": [9, 10]}, [])),
        (["run.v1", "run.v2", "mean"], {"run.v1": 5, "run.v2": 10}, ("step", {"run": [5, 10]}, ["mean"])),
        (
            ["base", "a.checkpoint-20", "a.checkpoint-3", "b@v1", "b@v2", "b@v3"],
            {"a.checkpoint-20": 20, "a.checkpoint-3": 3, "b@v1": 7, "b@v2": 4},
            ("step", {"a": [3, 20], "b": [7, 4]}, ["b@v3"]),
        ),
    ],
)
def test_a_curve_joins_only_the_checkpoints_of_one_run_and_names_the_rest(store, models, steps, expected):
    report = sweep(store, models, steps=steps)

    (curve,) = curves_of(report.result)

    assert (curve.x_label, {run: [p.x for p in points] for run, points in curve.runs.items()}, curve.others) == expected
    assert all(f"Not on it: {name}." in Page(report.html()).text for name in curve.others)


def test_a_candidate_without_a_value_or_a_line_is_named(store):
    report = sweep(store, ["baseline", "one", "two"], steps={})
    one, two = report.result.comparisons
    lost = with_result(report, comparisons=[one, replace(two, estimates={two.metric: Estimate(None)})], rankings=())
    own_figure = Lines("Mine", "x", "y", [1], {"one on val": [1]})

    assert "Not drawn, having no value: two on val." in Page(lost.html()).text
    assert undrawn(report.result, [own_figure]) == ["Left out of “Mine”: 1 of 2 candidates on val (two)."]
    assert undrawn(report.result, report.result.views) == []


def test_the_top_shortens_a_hub_commit(store):
    report = sweep(store, ["baseline", "one"], steps={})
    known = KnownAs({"baseline": f"hf://lab/base@{'0123456789' * 4}"})

    assert names(report.spec, report.result, known) == "baseline is hf://lab/base@01234567"


def test_the_report_has_the_title_the_date_and_the_users_names_but_no_folders(lab):
    recipe = lab.write_recipe()
    write_checkpoint(Path("client-x"), 0)
    Path("candidate/README.md").write_text("Not needed for loading.")
    lab.store.add("candidate", name="tuned")
    text = recipe.read_text().replace('"candidate"', '"store:tuned"').replace('= "baseline"', '= "client-x"')
    recipe.write_text(f'title = "Does <b>it</b> help?"\n{text}')
    lab.store.approve(document := lab.store.prepare(recipe).document)
    today = timestamp()[:10]
    lab.store.eval(document)
    lab.store.tag("tuned", "best")

    report = lab.store.report(document)

    for shown in (Page(report.html()).text, report.markdown().replace("`", "")):
        assert "Does <b>it</b> help?" in shown and (today in shown or timestamp()[:10] in shown)
        assert "candidate is tuned@v1 or best@v1; rows is rows.jsonl" in shown and "client-x" not in shown
    assert "baseline is client-x" in lab.store.report(document, text=True).html()
