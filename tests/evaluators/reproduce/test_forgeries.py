"""Results that are validly signed, and that are not what their spec gives."""

import numpy as np
import pyarrow as pa
import pytest
from msgspec.structs import replace

from artifactstore.store.specs import put_spec
from manifests.codec import encode
from manifests.digest import digest_of
from manifests.errors import BadInputError, IntegrityError
from manifests.spec import SpecDocument
from tests.support.in_process import write_recipe
from tests.support.reproducing import (
    TEXTS,
    computed,
    edit_json,
    edit_rows,
    findings_for,
    signed,
    summarised,
    with_column,
)

ROWS = [{"text": text} for text in TEXTS]


class Run:
    def __init__(self, store, models, rows=ROWS, **params):
        self.store = store
        recipe = write_recipe("matched-nll", models, rows, gate={"max_delta_nll": -1}, **params)
        self.document = store.prepare(recipe).document
        self.chunks = computed(store, self.document)

    def folder(self, chunks=None):
        return summarised(self.store, self.document, chunks or self.chunks)

    def findings(self, folder, rows=10):
        return findings_for(self.store, signed(self.store, self.document, folder), rows)

    def restate(self, **fields):
        """Take a spec that says otherwise, as an author could write one."""
        self.document = SpecDocument.from_canonical(encode(replace(self.document.spec, **fields)), "forged")
        put_spec(self.store._volume, self.document)

    def from_another_version(self):
        source = self.document.spec.evaluator
        self.restate(evaluator=replace(source, modules=source.modules | {"evaluators.paired": digest_of(b"earlier")}))


@pytest.fixture
def run(store, models):
    return Run(store, models)


def with_losses(chunks, change):
    return [[with_column(table, "loss", change) for table in cell] for cell in chunks]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_per_cent_in_every_loss_is_caught(store, models, dtype):
    run = Run(store, models, dtype=dtype)

    honest = run.findings(run.folder(), rows=40)
    shifted = run.findings(run.folder(with_losses(run.chunks, lambda losses: losses * 0.99)), rows=40)

    assert honest.outcome == "reproduced" and all(cell.tolerated_shift < 0.005 for cell in honest.cells)
    assert shifted.outcome == "differs" and any("on average by -" in each for each in shifted.differences)
    assert [cell.shift for cell in shifted.cells] == pytest.approx([-0.01] * 2, abs=0.002)


def test_one_row_that_carries_the_verdict_is_computed_whatever_the_draw(run):
    chunks = [run.chunks[0], *with_losses(run.chunks[1:], lambda losses: losses - 500 * (np.arange(60) == 41))]

    findings = run.findings(run.folder(chunks), rows=1)

    assert findings.differences[0] == "candidate on s: `loss` differs in 1 row (42)"


def test_a_loss_that_is_not_a_number_agrees_with_nothing(run):
    folder = edit_rows(run.folder(), lambda table: with_column(table, "loss", lambda losses: losses * np.nan))

    assert "`loss` differs" in run.findings(folder).differences[0]


@pytest.mark.parametrize("kept", [range(59), [*range(60), 3], [1, 0, *range(2, 60)], []])
def test_rows_that_are_left_out_repeated_or_moved_are_seen_without_being_drawn(run, kept):
    lines = pa.array([*kept, *range(60, 120)])

    findings = run.findings(edit_rows(run.folder(), lambda table: table.take(lines)), rows=1)

    assert "baseline on s: its rows are not the 60 rows of the slice" in findings.differences


def test_the_authors_token_table_is_not_used(store, models):
    other = Run(store, models, [{"text": text.upper()} for text in TEXTS])
    run = Run(store, models)
    run.restate(cells=other.document.spec.cells)

    assert run.findings(run.folder(other.chunks)).outcome == "differs"
    run.from_another_version()
    excused = run.findings(run.folder(other.chunks))
    assert excused.outcome == "not checked" and not excused.ok and "other tokens" in excused.not_checked[0]


def better(result):
    result["comparisons"][0]["estimates"]["delta_nll"]["value"] = -2.0


def narrower(result):
    result["comparisons"][0]["estimates"]["delta_nll"]["ci95"] = [-2.1, -1.9]
    result["gate"][0]["met"] = True


ALTERED = {
    "cells / (candidate, s) / nll is 1": lambda result: result["cells"][1]["metrics"].update(nll=1.0),
    "delta_nll / value is -2": better,
    "comparisons / (candidate, s) / delta_nll is -2": lambda result: result["comparisons"][0].update(delta_nll=-2),
    "ci95 is [-2.1, -1.9]": narrower,
    "verdict is": lambda result: result["comparisons"][0].update(verdict="candidate is better."),
    "met is true, and the rows give false": lambda result: result["gate"][0].update(met=True),
    "gate / (max_delta_nll) is missing": lambda result: result["gate"].clear(),
    "cells are not those": lambda result: result["cells"].pop(),
}


def test_honest_rows_do_not_cover_for_an_altered_summary(run):
    for words, change in ALTERED.items():
        findings = run.findings(edit_json(run.folder(), change), rows=1)

        assert any(words in each for each in findings.differences), (words, findings)


def test_a_column_that_is_worked_out_from_the_others_is_checked_in_every_row(run):
    folder = edit_rows(run.folder(), lambda table: with_column(table, "nll", lambda values: values / 2))

    assert run.findings(folder, rows=1).differences == ("rows.parquet: `nll` does not follow from the rows",)


def test_another_method_excuses_the_intervals_alone_and_todays_gate_is_given(run):
    def by_another_method(change):
        folder = edit_json(run.folder(), change)
        return run.findings(edit_json(folder, lambda result: result.update(interval_method="mine")), rows=1)

    assert by_another_method(narrower).outcome == "differs"  # while the spec binds this very source
    run.from_another_version()
    findings = by_another_method(narrower)

    assert findings.outcome == "reproduced in part"
    assert "the method `mine`" in findings.not_checked[0] and "NOT MET" in findings.not_checked[1]
    assert by_another_method(better).outcome == "differs"
    assert by_another_method(lambda result: result["gate"].clear()).outcome == "differs"
    assert run.findings(edit_json(run.folder(), narrower), rows=1).outcome == "differs"


def test_making_the_rows_uncheckable_gives_no_pass(run):
    run.from_another_version()
    without_losses = edit_rows(run.folder(), lambda table: table.drop_columns(["loss", "nll"]))
    (unreadable := run.folder()).joinpath("rows.parquet").write_text("rows")
    (absent := run.folder()).joinpath("rows.parquet").unlink()

    assert [run.findings(each, rows=1).outcome for each in (without_losses, unreadable)] == ["not checked"] * 2
    with pytest.raises(BadInputError, match=r"no rows\.parquet"):
        run.findings(absent)


def test_a_column_that_an_earlier_version_lacked_is_named_and_the_rest_is_checked(run):
    def without_accuracy(result):
        for name in ("token_accuracy", "exact_match"):
            for holder in (*(cell["metrics"] for cell in result["cells"]), result["comparisons"][0]):
                holder.pop(name, None), holder.pop(f"delta_{name}", None)
            result["comparisons"][0]["estimates"].pop(f"delta_{name}")

    run.from_another_version()
    folder = edit_rows(edit_json(run.folder(), without_accuracy), lambda rows: rows.drop_columns(["correct", "exact"]))

    findings = run.findings(folder)

    assert (findings.outcome, findings.not_checked) == (
        "reproduced in part",
        ("correct, which the result's rows do not hold",),
    )


def test_a_cell_that_is_called_dropped_is_named(run):
    findings = run.findings(run.folder([run.chunks[0], []]))

    assert findings.outcome == "reproduced in part" and "candidate on s" in findings.not_checked[0]


def test_a_spec_cannot_name_a_file_of_the_readers_or_a_folder_outside_the_result(store, models, tmp_path):
    chats = [{"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "a"}]} for text in "xy"]
    run = Run(store, models, chats)
    (tmp_path / "private.txt").write_text("{% for each in messages %}{{ each.content }} {% endfor %}")
    spec = run.document.spec
    run.restate(params=spec.params | {"chat_template": str(tmp_path / "private.txt")})
    with pytest.raises(BadInputError, match="`chat_template` is not as"):
        run.findings(run.folder())

    folder = run.folder()
    run.restate(params=spec.params, slices=(replace(spec.slices[0], name="../s"),))
    with pytest.raises(IntegrityError, match="not one that artstore prepares"):
        run.findings(edit_json(folder, lambda result: result.update(spec=run.document.digest)))


def test_weights_beside_code_are_not_loaded(run, models, tmp_path):
    folder = run.store.get(run.document.spec.models[0].weights.checkpoint, tmp_path / "stuffed")
    (folder / "modeling.py").write_text("raise SystemExit")
    first, second = run.document.spec.models
    stuffed = replace(first, weights=replace(first.weights, checkpoint=run.store.add(folder).digest))
    run.restate(models=(stuffed, second))

    with pytest.raises(BadInputError, match="not in the form that `prepare` gives"):
        run.findings(run.folder())


def test_a_caveat_that_was_left_out_is_named(run):
    folder = edit_json(run.folder([run.chunks[0], []]), lambda result: result.update(caveats=[]))

    assert any("a caveat that the result lacks" in remark for remark in run.findings(folder).not_checked)
