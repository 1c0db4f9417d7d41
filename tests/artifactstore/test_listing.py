"""`results`, and the dates, titles and gates of other listings. Nothing is listed that `result` would refuse."""

import base64
import codecs
import csv
import io
import json
import shutil
from pathlib import Path

import pytest

from artifactstore import listing
from artifactstore.store.cache import WORTH_FILES, let_settle
from artifactstore.text import timestamp
from manifests.digest import to_hex
from tests.support.cli import artstore
from tests.support.cli import in_this_process as run
from tests.support.format_1 import unpack
from tests.support.harms import change_digit, rewrite
from tests.support.keys import key_at
from tests.support.many_results import fill_results
from tests.support.stored import blob_path
from tests.support.weights import write_adapter, write_checkpoint

TITLES = [f"Question {number}" for number in range(WORTH_FILES)]


@pytest.fixture
def filled(store):
    store.keys.add(store.keys.own().public.openssh, ["runner"])
    fill_results(store, TITLES)
    let_settle()
    return store


def titles(store):
    return [line.title for line in store.results()]


def spec_folder(store, line):
    return store.root / "specs" / to_hex(line.spec)


def forge_date(file):
    envelope = json.loads(file.read_text())
    payload = base64.b64decode(envelope["payload"]).replace(b"2000-", b"1999-")
    rewrite(file, json.dumps(envelope | {"payload": base64.b64encode(payload).decode()}).encode())


HARMS = {
    "seal": lambda store, line: forge_date(spec_folder(store, line) / "provenance.json"),
    "spec": lambda store, line: change_digit(spec_folder(store, line) / "spec.json"),
    "numbers": lambda store, line: change_digit(blob_path(store, store.resolve(line.result).manifest.files[0].digest)),
}


def test_a_second_listing_reads_no_result_and_the_cache_can_be_deleted(filled, monkeypatch):
    first = filled.results()
    assert [line.title for line in first] == TITLES and [line.gate for line in first[9:11]] == ["met", "not met"]

    with monkeypatch.context() as patch:
        patch.setattr(listing, "read_provenance", None)
        assert filled.results() == first
    shutil.rmtree(filled.root / "cache")
    assert filled.results() == first


@pytest.mark.parametrize("harm", HARMS)
def test_a_result_that_was_changed_is_named_and_not_listed_even_if_it_was_cached(filled, harm, caplog):
    victim = filled.results()[3]

    HARMS[harm](filled, victim)

    assert titles(filled) == TITLES[:3] + TITLES[4:] and len(caplog.records) == 1
    assert [each.gate for each in filled.ls("spec") if each.digest == victim.spec] in ([], ["unchecked"])


def test_all_cores_find_the_same_and_name_the_same_damage(filled, monkeypatch, caplog):
    expected = filled.results()
    HARMS["numbers"](filled, expected.pop(3))
    shutil.rmtree(filled.root / "cache")
    monkeypatch.setattr(listing, "WORTH_FORKING", 10)
    monkeypatch.setattr(listing.threading, "active_count", lambda: 1)
    read, own = listing._read, []
    monkeypatch.setattr(listing, "_read", lambda *given: own.append(given) or read(*given))

    assert filled.results() == expected and len(own) == len(caplog.records) == 1


def test_a_strangers_seal_is_listed_only_once_the_key_is_trusted(filled, caplog):
    fill_results(filled, ["Too good"], key=key_at("stranger"))
    let_settle()

    assert titles(filled) == titles(filled) == TITLES and "trusted runner" in caplog.text
    filled.keys.add("stranger.pub", ["runner"])
    assert "Too good" in titles(filled)


def test_names_and_titles_stay_text_in_a_spreadsheet(store):
    risky = ['=HYPERLINK("http://x")', "+1", "-2+3", "@SUM(A1)", " =1", "1e5", "007", "TRUE", "Mar 1", "＝1", "1/2"]
    plain = ['a, "b"', "Маша", "March on", "true story"]
    store.keys.add(store.keys.own().public.openssh, ["runner"])
    fill_results(store, [*risky, *plain, "a;=1", "a\r\n=1\x1b"], models=("1e-4", "sept2"), data="2024-01")

    text = artstore("results", "--csv", encoding="utf-8").stdout

    assert text.encode().startswith(codecs.BOM_UTF8)
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["title"] for row in rows] == [*(f"'{each}" for each in risky), *plain, "a;'=1", r"a\r\n=1\x1b"]
    assert [rows[0][name] for name in ("baseline", "candidate", "slice")] == ["'1e-4", "'sept2", "'2024-01"]
    assert [float(rows[0][name]) for name in ("difference", "ci95_low")] == pytest.approx([-0.0105, -0.0115])


def test_results_of_the_first_release_have_their_dates_and_nothing_else_has_one_made_up(tmp_path, monkeypatch):
    monkeypatch.setenv("ARTSTORE_DIR", str(unpack(tmp_path / "old").store))

    lines, stored = (json.loads(run(command, "--json").output) for command in ("results", "ls"))

    assert lines and all(line["date"] and line["caveats"] for line in lines)
    assert {each["added"] for each in stored["artifacts"]} == {None}
    assert all(bool(each["date"]) == bool(each["result"]) for each in stored["specs"])


@pytest.fixture
def judged(lab):
    """Three versions of `run`, each stored with a file that loading does not need. Only the second beats the rest."""
    for number in range(3):
        write_checkpoint(Path(f"step{number}"), number + 1)
        Path(f"step{number}/README.md").write_text("notes")
        lab.store.add(f"step{number}", name="run", facts={"step": 5 * number})

    def judge(gate, models='run = "store:run@*"', name="artstore"):
        recipe = lab.write_recipe(models=["baseline"], name=name, gate=gate)
        recipe.write_text('title = "Which step?"\n' + recipe.read_text().replace("[models]\n", f"[models]\n{models}\n"))
        lab.store.approve(document := lab.store.prepare(recipe).document)
        return lab.store.eval(document).result

    return judge


def test_a_sweep_is_listed_and_only_the_version_that_met_its_gate_is_tagged_for_it(lab, judged):
    before = timestamp()
    bounds = {each.candidate: each.headline.ci95[1] for each in judged({}, name="ungated").comparisons}
    (winner, lowest), (loser, next_lowest), _ = sorted(bounds.items(), key=lambda pair: pair[1])
    limit, (good, bad) = (lowest + next_lowest) / 2, (each.replace(".", "@") for each in (winner, loser))
    strict, any_one = (
        judged({"max_delta_score": limit}, name="all"),
        judged({"max_delta_score": limit, "require": "any"}),
    )
    lab.store.add("baseline", name="base")
    write_checkpoint(Path("other"), 9)
    lab.store.add("other", name="other")

    lines = {line.candidate: line for line in lab.store.results() if line.spec == any_one.spec}
    # This gate was set after the numbers were known.
    assert {name: line.gate for name, line in lines.items() if line.gate != "not met"} == {winner: "met, with caveats"}
    assert (lines["run.v2"].step, lines["run.v2"].candidate_source) == (5, "store:run@v2")
    assert before <= lines[winner].date <= timestamp() and lines[winner].title == "Which step?"
    counts = {ref: len(lab.store.results(model=ref)) for ref in ("run@v1", "run@*", "base", "other", "run.v3")}
    assert counts == {"run@v1": 3, "run@*": 9, "base": 9, "other": 0, "run.v3": 3}
    assert len(lab.store.results(slice=lab.store.slice("rows.jsonl").digest)) == 9 and not lab.store.results(
        slice="run"
    )
    assert run("results", "--model", "nobody").code == 2
    for command in (["ls"], ["status"], ["results"], ["show", strict.spec], ["status", strict.spec]):
        assert all(words in run(*command).output for words in ("NOT MET", "Which step?", before[:4]))

    refused = [(good, "ungated.spec.json"), ("other", "spec.json"), (good, "all.spec.json"), (bad, "spec.json")]
    refused += [("base", "spec.json")]
    assert [run("tag", ref, "best", "--because", spec).code for ref, spec in refused] == [2, 2, 5, 5, 5]
    assert lab.store.tags("best") == []
    lab.store.tag(good, "best")
    assert run("tag", good, "best", "--because", "spec.json").code == 0
    assert [tag.because for tag in lab.store.tags("best")] == [None, any_one.spec]
    assert f"met the gate of spec {any_one.spec[7:19]}" in run("show", "best").output


def test_a_gate_that_was_met_with_other_settings_is_no_reason(lab, judged):
    lab.store.add(write_adapter("lora"), name="lora")
    judged({"max_delta_score": 1e9}, 'half = { base = "baseline", adapter = "store:lora", scale = 0.5 }')

    assert "with other settings" in run("tag", "lora", "best", "--because", "spec.json").error
