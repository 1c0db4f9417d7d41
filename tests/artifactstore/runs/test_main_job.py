"""prepare, approve, eval: one result, made once and reused."""

import json
import os
import signal

import pytest

from artifactstore.approval.approvals import approved_spec
from artifactstore.runs.seal import seal
from artifactstore.store.refs import identify
from manifests.errors import BadInputError
from manifests.spec import Cell
from tests.support.cli import artstore, artstore_json
from tests.support.keys import key_at
from tests.support.lab import wait_for
from tests.support.stored import blob_path, read_tree
from tests.support.toy_evaluator import weight_of


def scores(result):
    return [cell["metrics"]["score"] for cell in result["cells"]]


def expected_scores(lab, rows, models=("baseline", "candidate")):
    mean = sum(1 + row % 60 + row // 60 for row in range(rows)) / rows
    return pytest.approx([mean * weight_of(lab.folder / model) for model in models], rel=1e-9)


def test_three_commands_give_one_sealed_result(lab):
    lab.write_recipe(rows=5)

    artstore("prepare")
    artstore("approve", "spec.json", "--yes")
    artstore("eval", "--worker")

    result = artstore_json("result", "spec.json")
    assert scores(result) == expected_scores(lab, rows=5)
    assert {"spec", "result", "evaluator"} <= result.keys()
    (comparison,) = result["comparisons"]
    assert comparison["ci95"][0] < comparison["delta_score"] < comparison["ci95"][1]
    artstore("get", "spec.json", "out")
    assert json.loads((lab.folder / "out/result.json").read_text())["cells"] == result["cells"]


def test_a_finished_spec_prints_its_result_and_computes_nothing(lab):
    lab.approved()
    first = artstore_json("eval", "spec.json")
    computed = lab.traced()

    assert artstore_json("eval", "spec.json") == first
    assert "Nothing to run" in artstore("eval", "--worker").stderr
    assert lab.traced() == computed


def test_eight_simultaneous_evals_share_the_chunks_and_the_result(lab):
    lab.approved(rows=24, params={"seconds": 0.1})

    evals = [lab.start("eval", "spec.json", "--json") for _ in range(8)]
    results = [json.loads(each.communicate()[0]) for each in evals]

    assert len({result["result"] for result in results}) == 1
    chunks = [(each.model, each.row) for each in lab.traced()]
    assert len(chunks) == len(set(chunks)) == 24
    assert len(lab.traced("summary")) == 1


def test_what_a_fellow_worker_finished_first_is_not_called_reused(lab):
    lab.approved(models=["baseline"], rows=6, params={"seconds": 2})  # three chunks, so the later worker ends last
    first = lab.start("eval", "spec.json", "--json")
    wait_for(lambda: len(lab.traced()) >= 2)
    second = lab.start("eval", "spec.json", "--json")

    results = [json.loads(each.communicate()[0]) for each in (first, second)]

    assert [cell["reused_chunks"] for result in results for cell in result["cells"]] == [0, 0]


def test_a_killed_run_resumes_without_redoing_finished_chunks(lab):
    lab.approved(rows=8, params={"seconds": 0.2})
    lab.start("eval", "spec.json")
    wait_for(lambda: len(lab.traced()) >= 4)
    lab.kill_all()
    started = len(lab.traced())

    result = artstore_json("eval", "spec.json")

    assert scores(result) == expected_scores(lab, rows=8)
    assert len(lab.traced()) <= 8 + 1
    assert sum(cell["reused_chunks"] for cell in result["cells"]) >= started - 1
    assert [log["outcome"] for log in artstore_json("logs", "spec.json")] == ["lost", "done"]


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_an_interrupt_saves_the_chunk_in_hand(lab, stop, code):
    document = lab.approved(rows=20, params={"seconds": 0.5})
    running = lab.start("eval", "spec.json")
    wait_for(lab.traced)

    os.kill(running.pid, stop)

    assert "Traceback" not in running.communicate()[1]
    assert running.returncode == code
    assert sum(cell.finished_chunks for cell in lab.store.status(document).cells) == len(lab.traced())
    assert not lab.processes()


def test_one_more_candidate_and_a_larger_budget_compute_only_the_new_cell(lab):
    lab.store.eval(lab.approved())

    larger = lab.approved(models=("baseline", "candidate", "third"), limits={"budget": "2h"})
    result = lab.store.eval(larger).result

    assert [each.model for each in lab.traced()[4:]] == ["third", "third"]
    assert [cell.reused_chunks for cell in result.cells] == [2, 2, 0]


def test_other_parameters_or_weights_never_reuse_a_chunk(lab):
    lab.store.eval(lab.approved(models=("a", "b")))
    lab.store.eval(lab.approved(models=("a", "b"), params={"seconds": 0.001}))
    assert len(lab.traced()) == 8

    result = lab.store.eval(lab.approved(models=("x", "y", "a"))).to_json()  # new weights at the path `a`

    assert scores(result) == expected_scores(lab, rows=4, models=("x", "y", "a"))
    assert [each.model for each in lab.traced()[8:]] == ["a", "a"]


def test_a_cells_key_follows_its_rows_and_not_its_labels(lab):
    first, renamed, other_rows = lab.prepare(), lab.prepare(models=("baseline", "other")), lab.prepare(rows=6)

    assert renamed.spec.cell_keys == first.spec.cell_keys
    assert len({*first.spec.cell_keys, *other_rows.spec.cell_keys}) == 4


def test_a_damaged_chunk_is_computed_again(lab):
    lab.store.eval(lab.approved())
    record = json.loads(next(lab.store.root.glob("chunks/*/*/0")).read_text())
    blob = blob_path(lab.store, record["blob"])
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-1] + b"!")

    result = lab.store.eval(lab.approved(limits={"attempts": 2})).to_json()

    assert scores(result) == expected_scores(lab, rows=4)
    assert len(lab.traced()) == 5


def test_a_name_never_silently_stands_in_for_a_spec_file(lab):
    document = lab.prepare()
    named = lab.store.add("rows.jsonl", name="spec.json")
    lab.store.add("rows.jsonl", name="rows.jsonl")

    with pytest.raises(BadInputError, match="both a spec file and a name"):
        lab.store.get("spec.json", "out")

    assert identify(lab.store._volume, "./spec.json") == document.digest
    assert identify(lab.store._volume, "store:spec.json") == identify(lab.store._volume, "rows.jsonl") == named.digest


def test_an_unmet_gate_exits_5_and_keeps_the_result(lab):
    lab.approved(gate={"max_delta_score": -100.0, "min_delta_score": -100.0})

    assert "NOT MET" in artstore("eval", "--worker", code=5).stdout

    gate = artstore_json("result", "spec.json", code=5)["gate"]
    assert [(check["rule"], check["met"]) for check in gate] == [("max_delta_score", False), ("min_delta_score", True)]


def test_a_worker_goes_on_after_a_failure_and_exits_with_its_code(lab):
    lab.approved(name="bad", params={"trouble": "nan"})
    good = lab.approved(name="good")

    assert "NaN" in artstore("eval", "--worker", code=1).stderr
    assert lab.store.status(good).state == "finished"


def test_a_watching_worker_takes_specs_as_they_are_approved(lab):
    lab.store.eval(lab.approved())
    worker = lab.start("eval", "--worker", "--watch")

    later = lab.approved(rows=6)

    wait_for(lambda: lab.store.status(later).state == "finished")
    assert worker.poll() is None


def test_folders_named_like_our_packages_are_neither_imported_nor_run(lab, monkeypatch):
    for name in ("evaluators", "manifests"):
        (lab.folder / name).mkdir()
        (lab.folder / name / "__init__.py").write_text("raise SystemExit('the wrong package ran')")
    (lab.folder / "psutil.py").write_text("raise SystemExit('the working directory is on the path')")
    lab.approved()
    artstore("eval", "spec.json")

    (lab.folder / "psutil.py").unlink()
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", os.environ["PYTHONPATH"]]))
    lab.approved(rows=6)
    artstore("eval", "spec.json")
    (lab.folder / "artstore.toml").unlink()
    artstore("init", "matched-nll")


def test_a_worker_that_seals_second_changes_nothing(lab):
    lab.store.eval(document := lab.approved(models=["baseline"]))
    before = read_tree(lab.store.root / "specs")

    seal(approved_spec(lab.store._volume, document), key_at("second"))

    assert read_tree(lab.store.root / "specs") == before


def test_chunks_of_another_size_have_another_key(lab, monkeypatch):
    first = lab.prepare()
    monkeypatch.setattr("toy.Cell", lambda models, name, tokens, chunk_rows: Cell(models, name, tokens, 3))

    assert set(first.spec.cell_keys).isdisjoint(lab.prepare().spec.cell_keys)
