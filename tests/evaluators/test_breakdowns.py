"""`by` and `keep`, from a file's column to the result."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx
from scipy import stats

from artifactstore.breakdowns import breakdown_tables
from artifactstore.plugin import Finished
from artifactstore.results.row_text import slices_have_private_labels
from evaluators.paired import compare
from manifests.errors import BadInputError
from manifests.result import Result
from manifests.rows import Row
from manifests.run import Environment
from tests.support.in_process import evaluated, spec_of, write_recipe
from tests.support.scores import Scores, scored
from tests.support.slices import make_slice, slice_rows, write_jsonl
from tests.support.tiny_models import SENTENCES, save_model

WORDS = " ".join(SENTENCES).split()
ROWS = [
    {"text": " ".join(WORDS[n : n + 3 + n % 5]), "subject": ["law", "art", None][n % 3], "level": n % 2}
    for n in range(18)
]


def broken_down(folder, subjects, **scores):
    ids = list(map(str, range(len(subjects))))
    cells = [scored(model, ids, values) for model, values in scores.items()]
    rows = [Row(name, text=name, by={"subject": subject}) for name, subject in zip(ids, subjects, strict=True)]
    return compare(Finished(spec_of(cells, by=("subject",)), cells, folder, lambda name: rows), Scores)


def as_result(summary):
    return Result("", "", Environment("cpu", {}), (), (), (), (), (), False, breakdowns=summary.breakdowns)


@pytest.fixture
def models():
    return {name: save_model(Path(name), seed=seed) for seed, name in enumerate(("baseline", "new"))}


def test_each_value_has_the_figures_of_its_rows_as_a_slice_of_their_own(store, models):
    source = write_jsonl("all.jsonl", ROWS)
    law = {"law": {"source": source, "where": {"subject": "law"}}}

    summary = evaluated(store, "matched-nll", models, {"source": source, "by": ["subject", "level"]}, more_slices=law)
    parts = {(each.by, each.value): each for each in summary.summary.breakdowns}

    assert list(parts) == [("subject", ""), ("subject", "art"), ("subject", "law"), ("level", "0"), ("level", "1")]
    alone = dict(summary.summary.metrics[-1])
    del alone["path"]
    assert parts["subject", "law"].metrics["new"] == approx(alone, rel=1e-5)
    (part,), whole = parts["subject", "law"].comparisons, summary.summary.comparisons[-1]
    assert (part.headline.value, part.headline.p_value) == approx((whole.headline.value, whole.headline.p_value), 1e-3)
    assert part.headline.ci95[0] < whole.headline.ci95[0] < whole.headline.ci95[1] < part.headline.ci95[1]
    assert part.basis == "It rests on 6 independent rows. Its intervals are widened for 3 values of subject."


def test_57_values_are_widened_together_and_the_one_that_moved_is_found(tmp_path):
    random, subjects = np.random.default_rng(0), [f"s{n % 57}" for n in range(57 * 20)]
    base = random.normal(size=len(subjects))
    new = base + random.normal(size=len(subjects)) + 3 * (np.array(subjects) == "s10")

    summary = broken_down(tmp_path, subjects, base=base, new=new)

    assert [each.value for each in summary.breakdowns] == [f"s{n}" for n in range(57)]
    assert [each.value for each in summary.breakdowns if each.comparisons[0].headline.is_clear] == ["s10"]
    expected = stats.ttest_rel(new[3::57], base[3::57]).confidence_interval(1 - 0.05 / 57)
    assert summary.breakdowns[3].comparisons[0].headline.ci95 == approx(tuple(expected))
    (table,) = breakdown_tables(as_result(summary))
    assert table.header == ["subject", "rows", "base", "new", "delta_score", "95% interval"]
    assert [row[0] for row in table.rows if row[4].startswith("*")] == ["s10"]
    published = as_result(summary).to_json()["breakdowns"][10]
    assert published["comparisons"][0]["delta_score"] == approx(np.mean((new - base)[10::57]))


@pytest.mark.parametrize(
    ("names", "header"), [("a", ["subject", "rows", "score"]), ("abcde", ["candidate", "(none)", "x"])]
)
def test_one_model_and_many_have_tables_too(tmp_path, names, header):
    summary = broken_down(tmp_path, ["x", "x", ""], **{name: [1, 2, ord(name)] for name in names})

    assert [table.header for table in breakdown_tables(as_result(summary))] == [header]


def test_adding_by_leaves_the_work_to_be_reused(store, models):
    """Enough text for several batches of the token table."""
    rows = [row | {"text": f"{n} " + row["text"] * 1200} for n in range(2) for row in ROWS]
    source = {"source": write_jsonl("long.jsonl", rows)}

    plain, by = (store.prepare(write_recipe("matched-nll", models, source | more)) for more in ({}, {"by": "subject"}))

    assert by.document.spec.slices[0].by == ("subject",)
    assert by.document.spec.cell_keys == plain.document.spec.cell_keys


def test_every_format_and_a_stored_slice_give_the_same_values(store):
    rows = [row | {"hard": n % 2 == 0} for n, row in enumerate(ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    with open("rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([[name.title() for name in rows[0]], *(row.values() for row in rows)])
    by = ("subject", "level", "hard")
    store.slice(write_jsonl("rows.jsonl", rows), keep=by, name="kept")

    found = [slice_rows(store, source, by=by) for source in ("rows.jsonl", "rows.csv", "rows.parquet", "store:kept")]

    assert [row.by for row in found[0][1:3]] == [
        {"subject": "art", "level": "1", "hard": "false"},
        {"subject": "", "level": "0", "hard": "true"},
    ]
    assert all([row.by for row in each] == [row.by for row in found[0]] for each in found)


def test_one_value_in_two_spellings_is_one_value(store):
    Path("rows.csv").write_text("text,kind\na,2019\nb,2019.0\nc,caf\u00e9\nd,cafe\u0301\ne,3.10\n", "utf-8")

    values = [row.by["kind"] for row in slice_rows(store, "rows.csv", by="kind")]

    assert values == ["2019", "2019", "caf\u00e9", "caf\u00e9", "3.10"]


def test_a_missing_column_and_one_of_ids_are_refused(store):
    source = write_jsonl("rows.jsonl", [{"text": "a", "subject": n} for n in range(1001)])

    with pytest.raises(BadInputError, match="no column `subjct`"):
        make_slice(store, source, by="subjct")
    with pytest.raises(BadInputError, match="more than 1,000 values"):
        make_slice(store, source, by="subject")


def test_kept_columns_reach_the_rows_file_in_one_schema(store, models):
    first = [row | {"loss": n, "tags": [n]} for n, row in enumerate(ROWS[:2])]
    keys = {"source": write_jsonl("first.jsonl", first), "keep": ["level", "loss", "tags"], "by": "subject"}
    other = {"source": write_jsonl("other.jsonl", [ROWS[5] | {"level": 0.5}]), "keep": ["level"]}

    lines = evaluated(store, "matched-nll", models, keys, more_slices={"other": other}).lines("new")

    assert {name: lines[name] for name in ("subject", "level", "loss_kept", "tags")} == {
        "subject": ["law", "art", None],
        "level": [0, 1, 0.5],
        "loss_kept": [0, 1, None],
        "tags": ["[0]", "[1]", None],
    }


@pytest.mark.parametrize("key", ["by", "keep"])
def test_a_column_of_row_text_makes_the_result_private(store, models, key):
    source = write_jsonl("rows.jsonl", [row | {"note": SENTENCES[row["level"]]} for row in ROWS])

    def is_private(column):
        spec = store.prepare(write_recipe("matched-nll", models, {"source": source, key: [column]})).document.spec
        return slices_have_private_labels(store._volume, spec)

    assert is_private("note") and not is_private("subject")
