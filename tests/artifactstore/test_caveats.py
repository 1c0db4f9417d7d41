"""What bears on a verdict reaches its approver and every reader, and a gate is known to be late or stale."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from artifactstore.caveats import LATE_GATE, caveats_of
from artifactstore.results.gate import judge
from manifests.result import Caveat, Comparison, Estimate
from tests.support.cli import artstore, artstore_json
from tests.support.format_1 import as_recorded, unpack

STRICT, LAX = {"max_delta_score": -1000}, {"max_delta_score": 1000}


def flowing(text):
    return " ".join(text.split())


def every_form(spec):
    """What each reader of a result is shown. Of the page, only its top."""
    artstore("report", spec, "-o", "page.html")
    return {
        "result": flowing(artstore("result", spec).stdout),
        "markdown": artstore("report", spec, "--markdown").stdout,
        "page": re.search("<header>.*</header>", Path("page.html").read_text(), re.DOTALL)[0],
        "audit": artstore("audit", spec).stdout,
    }


def is_late(store, document, **terms):
    screens = []
    store.approve(document, confirm=screens.append, **terms)
    return ("Caveat", LATE_GATE) in screens[0].fields


def test_a_gate_that_is_moved_after_it_failed_says_so_everywhere(lab):
    artstore("prepare", lab.write_recipe(gate=STRICT))
    assert "Caveat" not in artstore("approve", "spec.json", "--yes").stdout
    artstore("eval", "spec.json", code=5)

    artstore("prepare", lab.write_recipe(gate=LAX))
    screen = artstore("approve", "spec.json", "--yes").stdout
    assert LATE_GATE in flowing(screen)
    printed = flowing(artstore("eval", "spec.json").stdout)

    forms = every_form("spec.json")
    assert [name for name, text in forms.items() if LATE_GATE not in text] == []
    assert LATE_GATE in printed and "met, with caveats" in printed
    assert artstore_json("result", "spec.json")["notes"] == [LATE_GATE]
    assert 'class="ok"' not in forms["page"] and "Gate met, with caveats" in forms["markdown"]
    assert "signed knowing" in forms["audit"] and forms["audit"].endswith("with caveats.\n")


def test_a_result_without_caveats_has_plain_ticks(lab):
    forms = every_form(lab.store.eval(lab.approved(gate=LAX)).result.spec)

    assert forms["page"].count('class="ok"') == 2
    assert not any("with caveats" in text for text in forms.values())


def test_more_budget_or_another_candidate_does_not_make_a_gate_late_and_other_changes_do(lab):
    three = ("baseline", "candidate", "other")
    lab.store.eval(lab.approved(gate=LAX))

    assert not is_late(lab.store, larger := lab.prepare(gate=LAX, limits={"budget": "2h"}))
    assert not is_late(lab.store, larger, again=True)
    assert not is_late(lab.store, wider := lab.prepare(gate=LAX, models=three))
    assert not is_late(lab.store, lab.prepare(gate=STRICT, rows=5))
    assert not is_late(lab.store, lab.prepare())
    assert lab.store.eval(wider).caveats == ()

    recipe = lab.write_recipe(gate=LAX, models=three)
    whole = recipe.read_text()
    recipe.write_text(whole.replace('candidate = "candidate"\n', ""))
    assert is_late(lab.store, lab.store.prepare(recipe).document)
    recipe.write_text(whole.replace('baseline = "baseline"', 'first = "baseline"').replace("other =", "baseline ="))
    assert is_late(lab.store, lab.store.prepare(recipe).document)


def test_a_late_gate_stays_late_and_a_baseline_alone_tells_nothing(lab):
    lab.store.eval(lab.approved(models=("baseline",)))
    assert not is_late(lab.store, lab.prepare(gate=STRICT))

    lab.store.eval(lab.approved())

    assert is_late(lab.store, lab.prepare(gate=LAX))
    assert is_late(lab.store, lab.prepare(gate=LAX, limits={"budget": "2h"}))


def test_a_gate_for_one_slice_is_late_once_it_moves_to_a_slice_whose_numbers_exist(lab):
    other = {"source": "rows.jsonl", "first": 3}
    lab.store.eval(lab.approved(slices_other=other, gate_rows=LAX))

    assert not is_late(lab.store, lab.prepare(slices_other=other, gate_rows=LAX, limits={"budget": "2h"}))
    assert not is_late(lab.store, lab.prepare(slices_other=other | {"first": 2}, gate=LAX))
    assert is_late(lab.store, lab.prepare(slices_other=other, gate_other=LAX))
    assert is_late(lab.store, lab.prepare(slices_other={"source": "rows.jsonl"}, slices_rows=other, gate_rows=LAX))
    assert is_late(lab.store, lab.prepare(slices_other=other, gate={"require": "any"}, gate_rows=LAX))


def test_chunks_whose_spec_was_removed_still_count(lab):
    sealed = lab.store.eval(lab.approved(gate=STRICT))
    lab.store.rm(sealed.result.spec, sealed.artifact.digest)

    assert is_late(lab.store, lab.prepare(gate=LAX))


def test_an_approval_that_arrives_as_a_file_is_late_too(lab, tmp_path_factory):
    lab.store.eval(lab.approved(gate=STRICT))
    lab.prepare(gate=LAX)
    elsewhere = tmp_path_factory.mktemp("approver")
    shutil.copy("spec.json", elsewhere)

    screen = artstore("approve", "spec.json", "--yes", "-o", "ok.json", cwd=elsewhere).stdout
    found = artstore_json("eval", "spec.json", "--approval", elsewhere / "ok.json")

    assert "whether these numbers exist already" in flowing(screen)
    assert found["notes"] == [f"{LATE_GATE} The approver signed elsewhere, and was not told."]
    assert found["notes"][0] in artstore("audit", "spec.json").stdout


def test_an_approver_at_the_store_signs_it_into_the_file(lab):
    lab.store.eval(lab.approved(gate=STRICT))

    assert is_late(lab.store, lab.prepare(gate=LAX), output="ok.json")
    assert json.loads(base64.b64decode(json.loads(Path("ok.json").read_text())["payload"]))["predicate"]["late_gate"]


def test_a_dropped_cell_is_in_the_notes(lab):
    document = lab.approved(params={"trouble": "nan", "trouble_model": "candidate"}, limits={"max_dropped": 1})

    assert lab.store.eval(document).result.notes == ("Dropped: candidate on rows. The loss of row r0 is NaN",)


def test_a_caveat_says_no_more_of_a_failure_than_its_cell_does(lab):
    document = lab.approved(params={"trouble": "path", "trouble_model": "candidate"}, limits={"max_dropped": 1})

    result = lab.store.eval(document).result

    assert [caveat.text for caveat in result.caveats] == [f"Dropped: candidate on rows. {result.cells[1].reason}"]
    assert "second line" not in result.notes[0]


def test_a_copy_of_the_baseline_meets_no_gate(lab):
    recipe = lab.write_recipe(gate={"max_delta_score": 0})
    recipe.write_text(recipe.read_text().replace('candidate = "candidate"', 'candidate = "baseline"'))
    artstore("prepare")
    screen = artstore("approve", "spec.json", "--yes").stdout

    assert "candidate is a copy of baseline" in artstore("eval", "spec.json", code=5).stderr
    assert "A copy of the baseline meets no gate" in flowing(screen)


@pytest.mark.parametrize(
    ("rule", "limit", "interval", "met"),
    [
        ("max_delta_x", 0, (-1, 0), False),
        ("min_delta_x", 0, (0, 1), False),
        ("max_delta_x", 0, (-1, -1e-9), True),
        ("max_delta_x", 1, (0, 0), False),
        ("max_x", 1, (0.5, 1), True),
        ("max_x", 1, (0.5, 0.5), False),
        ("max_x", 1, (float("nan"), 0.5), False),
    ],
)
def test_a_difference_lies_strictly_inside_its_limit_and_an_interval_has_width(lab, rule, limit, interval, met):

    spec, metric = replace(lab.prepare().spec, gate={rule: limit}), rule[4:]
    comparison = Comparison("baseline", "candidate", "rows", metric, {metric: Estimate(0, interval)}, "")

    assert judge(spec, (), [comparison])[0].met is met


@pytest.mark.parametrize(
    ("stored", "run", "weakens"),
    [("bfloat16", "float32", False), ("float32", "bfloat16", True), ("bfloat16", "float16", True)],
)
def test_another_dtype_weakens_a_verdict_unless_it_holds_every_weight(lab, stored, run, weakens):

    spec = lab.prepare(models=("baseline",)).spec
    models = (replace(spec.models[0], description=spec.models[0].description.replace("float32", stored)),)

    found = caveats_of(replace(spec, models=models, params={"dtype": run}))

    assert found == (Caveat(f"The weights of baseline are stored in {stored}, and run in {run}.", weakens),)


def test_a_result_of_the_first_release_gets_its_caveats_and_keeps_its_json(tmp_path, monkeypatch):
    old = unpack(tmp_path / "old")
    monkeypatch.setenv("ARTSTORE_DIR", str(old.store))
    spec = old.expected["specs"]["matched-nll"]

    forms = every_form(spec)

    assert [name for name, text in forms.items() if "These intervals are from artstore 0.1.0" not in text] == []
    assert 'class="ok"' not in forms["page"]
    found, recorded = artstore_json("result", spec), old.expected["results"]["matched-nll"]
    assert as_recorded(found, recorded) == recorded and "caveats" not in found


# A recipe that has changed


def test_a_spec_file_stops_once_its_recipe_has_changed_and_its_digest_does_not(lab):
    recipe = lab.write_recipe(gate=LAX)
    digest = artstore_json("prepare")["spec"]
    recipe.write_text("# a comment\n\n" + recipe.read_text().replace(" = ", "  =  "))
    artstore("approve", "spec.json", "--yes")
    artstore("eval", "spec.json")

    lab.write_recipe(gate=STRICT)

    for command in (["eval"], ["eval", "--worker"], ["approve", "--yes"], ["approve", "--yes", "-o", "ok.json"]):
        refused = artstore(*command, "spec.json", code=4)
        assert "artstore.toml has changed" in refused.stderr and not refused.stdout
    assert "met" in artstore("eval", digest).stdout
    assert "is out of date" in artstore("result", "spec.json").stdout
    assert "is out of date" in artstore("result", "spec.json", "--json").stderr


def test_a_worker_says_that_a_spec_is_stale(lab):
    artstore("prepare", lab.write_recipe(gate=LAX))
    artstore("approve", "spec.json", "--yes")
    lab.write_recipe(gate=STRICT)

    assert "is out of date" in artstore("eval", "--worker").stdout


def test_a_change_that_gives_the_same_spec_needs_only_prepare(lab):
    document = lab.approved()
    recipe = lab.write_recipe(limits={"attempts": 3})
    artstore("eval", "spec.json", code=4)

    assert lab.store.prepare(recipe).document == document
    assert lab.store.eval("spec.json").stale is None


@pytest.mark.parametrize("edit", [b"[gate", b"\xff", b"x = " + b"[" * 5000])
def test_a_recipe_that_no_longer_reads_has_changed_also_in_a_copied_project(lab, tmp_path_factory, edit):
    lab.prepare()
    copy = shutil.copytree(
        lab.folder, tmp_path_factory.mktemp("projects") / "copy", ignore=shutil.ignore_patterns(".*")
    )
    (copy / "artstore.toml").write_bytes(edit)

    artstore("approve", copy / "spec.json", "--yes", code=4)
    (copy / "artstore.toml").unlink()
    artstore("approve", copy / "spec.json", "--yes")


def test_a_doubt_that_the_summary_raises_is_sealed_as_a_caveat(lab):
    doubting = lab.plugin.read_text().replace("scores.values()], comparisons", "scores.values()], caveats=['A doubt.']")
    lab.plugin.write_text(doubting)

    result = lab.store.eval(lab.approved(models=["baseline"])).result

    assert (result.caveats, result.notes) == ((Caveat("A doubt."),), ("A doubt.",))
