"""The summary of made-up chunks, whose right answers can be worked out by hand."""

import math
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pytest import approx

from artifactstore.plugin import Finished, FinishedCell
from evaluators.nll.loss_summary import summarise_scoring
from evaluators.nll.scoring import ChunkFacts
from manifests.digest import digest_of
from manifests.result import Examples, HeatMap, Histogram, Lines
from manifests.spec import Cell, Tokens
from tests.support.in_process import spec_of


def scored(model, loss, slice_name="s", table=b"same", vocabulary=b"same", **columns):
    """A cell in chunks of two lines. Unless told otherwise a row has 2 targets, 1 of them correct, and 4 bytes."""
    size = len(loss)
    rows = columns.get("row", list(range(size)))
    usual = {"row": rows, "id": [f"r{row}" for row in rows], "group": pa.nulls(size, pa.string()), "bytes": [4] * size}
    usual |= {"targets": [2] * size, "loss": np.array(loss, float), "correct": [1] * size}
    whole = ChunkFacts("plain", [0, 6.0], [0, 2]).attached_to(pa.table(usual | columns))
    cell = Cell((model,), slice_name, Tokens(digest_of(table), digest_of(vocabulary), size, 0, 0, 0), 2)
    return FinishedCell(cell, lambda: (whole.slice(start, 2) for start in range(0, size, 2)))


def summarise(folder, *cells, dropped=()):
    return summarise_scoring(Finished(spec_of([*cells, *dropped], ["base"]), cells, folder))


def test_loss_is_summed_and_divided_once(tmp_path):
    summary = summarise(tmp_path, scored("base", [1, 2, 27], targets=[1, 1, 8], correct=[1, 0, 4]))

    expected = {"rows": 3, "targets": 10, "nll": 3, "perplexity": math.exp(3), "bits_per_byte": 2.5 / math.log(2)}
    assert summary.metrics[0].pop("ci95")["nll"][0] == 0  # alone it has intervals, and no loss is negative
    assert summary.metrics == [approx(expected | {"token_accuracy": 0.5, "exact_match": 1 / 3, "path": "plain"})]


def test_a_perplexity_too_large_for_a_float_is_none(tmp_path):
    assert summarise(tmp_path, scored("base", [1e4])).metrics[0]["perplexity"] is None


def test_turns_rendered_apart_are_one_row_even_across_chunks(tmp_path):
    summary = summarise(tmp_path, scored("base", [1, 2, 3, 4], row=[0, 1, 1, 5], bytes=pa.nulls(4, pa.int64())))

    lines = pq.read_table(tmp_path / "rows.parquet").to_pydict()
    assert (lines["model"], lines["slice"], lines["id"]) == (["base"] * 3, ["s"] * 3, ["r0", "r1", "r5"])
    assert (lines["loss"], lines["targets"], lines["nll"]) == ([1, 5, 4], [2, 4, 2], [0.5, 1.25, 2])
    assert (summary.metrics[0]["rows"], summary.metrics[0]["bits_per_byte"]) == (3, None)


def test_verdicts_say_what_the_numbers_show(tmp_path):
    losses = {"better": [4, 5.1, 5.9], "worse": [6, 7.1, 7.9], "mixed": [4, 7, 7.3], "twin": [5, 6, 7]}
    cells = [scored(name, loss) for name, loss in losses.items()]

    summary = summarise(tmp_path, *cells, scored("base", [5, 6, 7]))

    better, worse, mixed, twin = summary.comparisons
    assert [each["nll"] for each in summary.metrics] == approx([2.5, 3.5, 3.05, 3, 3])
    assert better.verdict == "better is better than base by 0.5 nats per token."
    assert worse.verdict == "worse is worse than base by 0.5 nats per token."
    assert mixed.verdict.startswith("No clear difference")
    assert better.headline.p_holm == approx(4 * better.headline.p_value)
    assert (twin.headline.value, twin.headline.p_value) == (0, None)
    assert "the same on every row" in twin.verdict


def test_one_group_gives_no_interval(tmp_path):
    cells = [scored(name, loss, group=["g", "g"]) for name, loss in (("base", [5, 6]), ("new", [4, 4]))]

    (comparison,) = summarise(tmp_path, *cells).comparisons

    assert (comparison.headline.value, comparison.headline.ci95) == (-0.75, None)
    assert "no interval" in comparison.verdict


def test_equal_ids_that_mean_something_else_are_compared_by_the_byte(tmp_path):
    other = scored("new", [3, 6], vocabulary=b"other", row=[0, 2])

    (comparison,) = summarise(tmp_path, scored("base", [5, 6, 7]), other).comparisons

    assert comparison.metric == "delta_bits_per_byte"
    assert comparison.headline.value == approx(-3 / 8 / math.log(2))
    assert comparison.estimates["delta_nll"].value is None
    assert "bytes are compared" in comparison.verdict


def test_different_tokens_without_text_are_not_compared(tmp_path):
    no_text = {"bytes": pa.nulls(2, pa.int64())}
    cells = [scored("base", [5, 6], **no_text), scored("new", [1, 2], table=b"own answers", **no_text)]

    (comparison,) = summarise(tmp_path, *cells).comparisons

    assert {each.value for each in comparison.estimates.values()} == {None}
    assert "not compared" in comparison.verdict


def test_dropped_cells_leave_gaps_and_never_a_new_baseline(tmp_path):
    kept = [
        scored("base", [5, 6], "one"),
        scored("a", [4, 4], "one"),
        scored("a", [1, 2], "two"),
        scored("b", [3, 3], "two"),
    ]
    dropped = [scored("base", [1], "two"), scored("b", [1], "one"), scored("c", [1], "one")]

    summary = summarise(tmp_path, *kept, dropped=dropped)

    assert [(each.candidate, each.slice) for each in summary.comparisons] == [("a", "one")]
    assert summary.notes == ["The baseline was dropped on two, so nothing is compared there."]
    assert summary.views[0] == HeatMap(
        "Every candidate against base", "delta_nll", [*"abc"], ["one", "two"], [[-0.75, None], [None] * 2, [None] * 2]
    )


def test_views_show_the_rows_that_moved_and_do_not_grow_with_them(tmp_path):
    before = np.full(500, 6.0)
    after = before + np.linspace(0, 1, 500)
    after[123] = 0

    histogram, examples, lines = summarise(tmp_path, scored("base", before), scored("new", after)).views

    assert isinstance(histogram, Histogram) and sum(histogram.series["new"]) == 500
    assert isinstance(examples, Examples) and (examples.rows[:2], examples.values[:2]) == ([123, 499], [-3, 0.5])
    assert isinstance(lines, Lines) and (lines.x, lines.series) == ([2], {"base": [3], "new": [3]})
    assert len(examples.rows) == 10


def test_summaries_import_neither_torch_nor_scipy_stats():
    check = "import sys, evaluators.matched_nll; assert not {'torch', 'scipy.stats'} & set(sys.modules)"

    subprocess.run([sys.executable, "-c", check], check=True)
