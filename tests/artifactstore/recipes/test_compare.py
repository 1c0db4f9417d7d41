"""`compare`, with the toy evaluator: its recipe, its approval, its files and its errors."""

import json
import os
import shutil
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from artifactstore.cli.compare import compare_command
from artifactstore.recipes import compare
from artifactstore.recipes.saving import toml_value
from manifests.errors import BadInputError, NotApprovedError
from tests.support.cli import artstore, in_this_process, on_a_terminal
from tests.support.slices import write_jsonl
from tests.support.weights import write_adapter, write_checkpoint

TOY = ("--evaluator", "toy", "--data", "rows.jsonl")
BOTH = ("compare", "baseline", "candidate", *TOY)


@pytest.fixture(autouse=True)
def inputs(lab):
    lab.write_recipe().rename("by-hand.toml")


class DeclinedError(Exception):
    pass


def spec_of(lab, *models, **options):
    """The spec that `compare` would have approved."""

    def decline(review):
        raise DeclinedError(review.document)

    with pytest.raises(DeclinedError) as declined:
        lab.store.compare(*models, **{"data": "rows.jsonl", "evaluator": "toy"} | options, confirm=decline)
    return declined.value.args[0]


def recipe_of(lab, monkeypatch, *models, **options):
    """The recipe that `compare` would have prepared."""

    def stop(recipe):
        raise DeclinedError(recipe)

    monkeypatch.setattr(compare, "read_recipe", stop)
    with pytest.raises(DeclinedError) as stopped:
        lab.store.compare(*models, **{"data": "rows.jsonl"} | options)
    return stopped.value.args[0]


def test_it_leaves_the_spec_and_prints_the_result_of_the_three_commands(lab):
    before = set(os.listdir())

    done = artstore(*BOTH, "--yes", "--json")

    assert set(os.listdir()) == before
    by_hand = lab.store.prepare("by-hand.toml").document
    assert f"Spec {by_hand.digest}" in done.stderr
    assert json.loads(done.stdout) == json.loads(json.dumps(lab.store.result(by_hand).to_json()))
    assert lab.store.audit(by_hand).ok


def test_without_a_terminal_nothing_is_approved_unasked(lab, capsys):
    done = artstore(*BOTH, code=2, stdin=None, input="y\n")
    with pytest.raises(BadInputError, match="yes=True"):
        lab.store.compare("baseline", "candidate", data="rows.jsonl", evaluator="toy")

    assert "--yes" in done.stderr
    assert "Budget" in done.stderr
    assert "Budget" in capsys.readouterr().err
    assert ([each.state for each in lab.store.status()], lab.traced()) == (["unapproved"], [])


def test_on_a_terminal_only_a_yes_runs_it(lab):
    assert (on_a_terminal(*BOTH, typed="\n")[0], lab.traced()) == (4, [])

    code, shown = on_a_terminal(*BOTH, typed="y\n")

    assert code == 0
    assert shown.index("Budget") < shown.index("Approve this spec?") < shown.index("candidate differs by")


def test_where_two_people_are_needed_it_stops_until_the_other_has_approved(lab, tmp_path_factory):
    other = lab.store.keys.new(tmp_path_factory.mktemp("keys") / "other")
    lab.store.keys.add(other.public.openssh, ["approver"])
    lab.store.keys.add(lab.store.keys.own().public.openssh, ["approver", "runner"])
    lab.store.keys.separate = True

    stopped = in_this_process(*BOTH, "--yes")

    (status,) = lab.store.status()
    assert (stopped.code, status.state) == (4, "unapproved")
    assert f"artstore approve {status.spec[7:19]}" in stopped.error
    lab.store.approve(status.spec, key=other.file)
    assert in_this_process(*BOTH).code == 0


def test_a_gate_that_is_not_met_exits_5_and_the_report_is_still_written(lab):
    done = in_this_process(*BOTH, "--gate", "rows.min_delta_score=1e6", "--title", "<Why>", "--report", "r.md", "-y")

    assert (done.code, "NOT MET" in done.output) == (5, True)
    assert "Gate NOT met" in Path("r.md").read_text()


def test_a_repeat_is_neither_asked_nor_planned_unless_something_has_changed(lab, monkeypatch):
    Path("note").write_text("one")
    options = {"data": "rows.jsonl", "evaluator": "toy", "params": {"trouble_model": "note"}}
    first = lab.store.compare("baseline", "candidate", yes=True, **options)
    monkeypatch.setattr("toy.plan", Mock(side_effect=DeclinedError))

    assert lab.store.compare("baseline", "candidate", **options) == first

    def is_planned(**changes):
        try:
            lab.store.compare("baseline", "candidate", **options | changes)
        except DeclinedError:
            return True
        return False

    assert is_planned(gate={"max_delta_score": 0})
    assert is_planned(budget="1m")
    for file in ("rows.jsonl", "candidate/config.json", lab.plugin, "note"):
        assert not is_planned()
        before = Path(file).read_text()
        Path(file).write_text(before + ('{"id": "more", "tokens": [1, 2]}' if file == "rows.jsonl" else " \n"))
        assert is_planned(), file
        Path(file).write_text(before)


@pytest.mark.parametrize("file", ["saved.toml", "deep/er/saved.toml", "link/saved.toml"])
def test_a_saved_recipe_gives_the_same_spec_from_wherever_it_lies(lab, file, monkeypatch):
    Path("deep/er").mkdir(parents=True)
    Path("link").symlink_to("deep/er")
    odd = "a \"b\" \\ 'c' = [d] #é\x7f"
    shutil.copytree("candidate", odd)
    shutil.copy("rows.jsonl", "v1.2 rows.jsonl")
    options = {"title": f'{odd}"\n[gate]', "budget": "5m", "params": {"chunk_rows": 3}, "where": {"id": ["r1", "r2"]}}

    spec = spec_of(
        lab, "baseline", odd, data="v1.2 rows.jsonl", gate={"v1.2-rows.max_delta_score": 1}, save=file, **options
    )

    recipe = Path(file).absolute()
    monkeypatch.chdir("deep")
    assert lab.store.prepare(recipe).document.digest == spec.digest
    assert (spec.spec.limits.budget, spec.spec.slices[0].rows) == (300, 2)


def test_a_saved_recipe_names_rows_that_were_in_memory_and_gives_the_same_spec(lab):
    rows = [{"tokens": [1, 2, n], "odd": n % 2} for n in range(6)]
    options = {"data": rows, "where": {"odd": 1}, "overlap": "drop", "set": {"baseline.trained_on": rows[:2]}}

    spec = spec_of(lab, "baseline", save="saved.toml", **options)

    lab.store.gc()
    assert lab.store.prepare("saved.toml").document.digest == spec.digest == spec_of(lab, "baseline", **options).digest
    assert spec.spec.slices[0].left_out == {"also in the training data": 1, "not matching `where`": 3}


def test_the_advice_on_rows_that_were_trained_on_can_be_followed(lab):
    write_jsonl("seen.jsonl", [{"tokens": [1, 0, 0]}])
    command = (*BOTH, "--set", "candidate.trained_on=seen.jsonl", "--yes")

    assert "--overlap drop or --overlap allow" in " ".join(in_this_process(*command).error.split())
    assert "1 also in the training data" in artstore(*command, "--overlap", "drop").stderr


@pytest.mark.parametrize("keys", [{"tokens": "idz"}, {"by": "idz"}, {"cross": {"source": "rows.jsonl", "text": "idz"}}])
def test_a_wrong_column_is_refused_before_any_model_is_stored(lab, keys):
    with pytest.raises(BadInputError, match="no column `idz`"):
        spec_of(lab, "baseline", "candidate", **keys)

    assert lab.store.ls() == []


@given(
    st.recursive(
        st.text() | st.integers(-9, 9) | st.booleans(), lambda of: st.lists(of) | st.dictionaries(st.text(), of)
    )
)
def test_any_value_is_saved_as_toml_that_reads_back(value):
    assert tomllib.loads(f"value = {toml_value(value)}") == {"value": value}


def test_only_its_own_unedited_recipe_is_replaced(lab):
    spec_of(lab, "baseline", save="saved.toml")
    spec_of(lab, "baseline", "candidate", save="saved.toml")
    Path("saved.toml").write_text(edited := "# mine\n" + Path("saved.toml").read_text())

    for file in ("saved.toml", "by-hand.toml"):
        assert "was left as it is" in in_this_process(*BOTH, "--save", file, "--yes").error
    assert (
        "rows.jsonl exists, and is not an earlier report"
        in in_this_process(*BOTH, "--report", "rows.jsonl", "--yes").error
    )
    assert Path("saved.toml").read_text() == edited
    assert "candidate" in edited


def test_models_are_named_after_what_tells_them_apart(lab, monkeypatch):
    for seed, folder in enumerate(["a/best", "b/best", "Qwen2.5-0.5B", "old/baseline", "sweep/1", "sweep/2"], start=2):
        write_checkpoint(Path(folder), seed)
    digest = lab.store.add("sweep/1", name="run").digest
    lab.store.add("sweep/2", name="run")
    given = ["a/best", "./b/best/", "Qwen2.5-0.5B", "old/baseline", "sweep/*", "run@v1", "store:run@*", digest]

    spec = spec_of(lab, "baseline", *given, digest[7:17], {300: "candidate"}).spec

    assert [model.name for model in spec.models] == [
        *("baseline", "a-best", "b-best", "Qwen2.5-0.5B", "baseline-2", "sweep.1", "sweep.2"),
        *("run@v1", "run.v1", "run.v2", digest[7:19], digest[7:17], "300"),
    ]


def test_a_new_name_is_the_baseline_with_a_key_and_a_known_one_is_changed(lab, monkeypatch):
    write_checkpoint(Path("v1.5"), 3)
    settings = {
        "half.dtype": "bfloat16",
        "half.system": "Hi.",
        "v1.5.config.n_ctx": 8,
        "terse": {"system": "Be brief."},
    }

    assert recipe_of(lab, monkeypatch, "baseline", "v1.5", set=settings)["models"] == {
        "baseline": "baseline",
        "v1.5": {"source": "v1.5", "config": {"n_ctx": 8}},
        "half": {"like": "baseline", "dtype": "bfloat16", "system": "Hi."},
        "terse": {"like": "baseline", "system": "Be brief."},
    }


def test_an_adapter_takes_the_base_that_its_lineage_names_and_else_the_baseline(lab):
    for seed, name in enumerate(["orphan", "of-baseline", "of-candidate"]):
        write_adapter(Path(name), seed)
    bases = {name: lab.store.add(name).digest for name in ("baseline", "candidate")}
    for name, base in bases.items():
        lab.store.add(f"of-{name}", parents=[base])

    def found(*models):
        return [model.weights.checkpoint for model in spec_of(lab, *models).spec.models]

    assert found("baseline", "orphan", "of-baseline", "of-candidate") == [*[bases["baseline"]] * 3, bases["candidate"]]
    assert found("of-candidate", "orphan") == [bases["candidate"]] * 2
    assert "--set baseline.base=" in in_this_process("compare", "orphan", *TOY).error


@pytest.mark.parametrize(
    ("row", "keys", "evaluator"),
    [
        ({"text": "a"}, {}, "matched-nll"),
        ({"prompt": "a", "Choices": ["b", "c"], "gold": 0}, {}, "choice"),
        ({"chosen": "a", "rejected": "b"}, {}, "choice"),
        ({"text": "a", "chosen": True}, {}, "matched-nll"),
        ({"prompt": "a", "options": ["b", "c"]}, {"choices": "options"}, "choice"),
        ({"question": "a", "choices": ["b", "c"]}, {"text": "question"}, "matched-nll"),
    ],
)
def test_the_columns_choose_the_evaluator(lab, monkeypatch, row, keys, evaluator):
    import pyarrow as pa

    for data in (write_jsonl("data.jsonl", [row]), pa.Table.from_pylist([row])):
        assert recipe_of(lab, monkeypatch, "baseline", data=data, **keys)["evaluator"] == evaluator
    assert recipe_of(lab, monkeypatch, "baseline", cross={"source": "data.jsonl"} | keys)["evaluator"] == evaluator


@pytest.mark.parametrize(
    ("arguments", "cause", "fix"),
    [
        (["--data", "absent.jsonl"], "no file, folder or stored name absent.jsonl", "Paths start from"),
        (["candidate/absent", *TOY], "no file, folder or stored name candidate/absent", "ORG/REPO"),
        ([], "nothing to compare", "--data or --task"),
        (["--data", "pages.jsonl"], "the columns are page", "`--text page`"),
        (["--data", "pages.jsonl", "--text", "pag"], "no column `pag`", "Did you mean `page`?"),
        ([*TOY, "--param", "chunk_row=1"], "--param chunk_row: unknown key", "`chunk_rows`"),
        ([*TOY, "--param", "chunk_rows=many"], "--param chunk_rows: expected", "artstore compare --help"),
        ([*TOY, "--param", "chunk_rows"], "KEY=VALUE", "--help"),
        ([*TOY, "--set", "half.dtyp=bfloat16"], "--set half.dtyp: unknown key", "`dtype`"),
        ([*TOY, "--set", "dtype=bfloat16"], "which model", "MODEL.dtype"),
        ([*TOY, "--system", "Be brief."], "no column `Be brief.`", "--set baseline.system="),
        ([*TOY, "--dtype", "bfloat16"], "--param dtype=bfloat16", "--help"),
        (["candidate", *TOY, "--gate", "max_delta_scor=0"], "--gate max_delta_scor:", "`max_delta_score`"),
        (["candidate", *TOY, "--gate", "row.max_delta_score=0"], "--gate row:", "`rows`"),
        ([*TOY, "--gate", "rows=1", "--gate", "rows.max_score=1"], "`rows`", "SLICE.RULE"),
        ([*TOY, "--gate", "max_score=low"], "--gate max_score: expected a number, got 'low'", "such as 0.5"),
        ([*TOY, "--task", "arc_easy"], "one evaluator", "once with only --data and once with only --task"),
        (["--task", "arc_easy", "--evaluator", "toy"], "a task of lm-eval", "with --evaluator lm-eval"),
        (["--task", "arc_easy=candidate"], "needs the `lm-eval` extra", 'pip install ".[lm-eval]"'),
        ([*TOY, "--title", "\udcff"], "non-UTF-8", "text in UTF-8"),
        ([*TOY, "--set", "terse.system=\udcff"], "non-UTF-8", "text in UTF-8"),
        ([*TOY, "--budget", "soon"], '--budget: "soon" is not a duration', '"10m"'),
        ([*TOY, "--title", "x" * 201], "--title:", "200"),
        ([*TOY, "--seed", "1"], "`seed` has no effect without `sample`", "--help"),
        (["--data", "rows.jsonl", "--evaluator", "tay"], "--evaluator: There is no evaluator", "`toy`"),
    ],
)
def test_a_mistake_names_the_option_and_the_fix(lab, monkeypatch, arguments, cause, fix):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    write_jsonl("pages.jsonl", [{"page": "a"}])

    done = in_this_process("compare", "baseline", *arguments, "--yes")

    assert done.code == 2
    assert cause in done.error
    assert fix in done.error
    assert "recipe" not in done.error


def test_each_task_is_a_slice_for_lm_eval(lab, monkeypatch):
    recipe = recipe_of(lab, monkeypatch, "baseline", data=(), task=["piqa", "arc_easy=candidate"], shots=0, first=9)

    assert recipe["evaluator"] == "lm-eval"
    assert recipe["slices"] == {
        "piqa": {"task": "piqa", "shots": 0, "first": 9},
        "arc_easy": {"task": "arc_easy", "source": "candidate", "shots": 0, "first": 9},
    }


def test_a_command_with_every_kind_of_key_is_its_saved_recipe(lab):
    from tests.support.quantised import save_gguf
    from tests.support.tiny_models import save_model

    save_gguf(Path("best-Q8_0.gguf"), save_model("best", "llama"), "Q8_0")
    quiz = [{"q": f"Is {n} odd?", "choices": ["no", "yes"], "odd": n % 2, "size": n // 3} for n in range(6)]
    rows = ("--data", write_jsonl("quiz.jsonl", quiz), "--prompt", "q", "--gold", "odd", "--by", "size", "--chat")
    models = ("best", "best-Q8_0.gguf", "--set", "half.dtype=bfloat16", "--set", "terse.system=[Be] brief = good")
    gate = ("--gate", "quiz.min_delta_acc=-.5", "--gate", "require=any")

    assert "--yes" in in_this_process("compare", *models, *rows, *gate, "--save", "saved.toml").error

    (status,) = lab.store.status()
    document = lab.store.prepare("saved.toml").document
    assert (document.digest, document.spec.evaluator.name) == (status.spec, "choice")
    assert [model.name for model in document.spec.models] == ["baseline", "best-Q8_0", "half", "terse"]
    assert (document.spec.gate, document.spec.slices[0].by) == (
        {"quiz": {"min_delta_acc": -0.5}, "require": "any"},
        ("size",),
    )
    assert "[Be] brief = good" in document.data.decode()


def test_no_option_of_slice_clashes_with_one_of_compare():
    flags = [flag for option in compare_command.params for flag in option.opts]

    assert len(flags) == len(set(flags))


def test_a_missing_key_is_reported_before_a_store_is_made():
    refused = in_this_process(*BOTH, "--key", "absent", "--store", "new", "--yes")

    assert "There is no key" in refused.error and not Path("new").exists()


def test_the_result_says_which_model_is_the_baseline(lab):
    os.rename("baseline", "last-week")

    assert "(toy)\n  baseline is last-week\n\n" in artstore("compare", "last-week", *BOTH[2:], "--yes").stdout


def test_a_missing_file_makes_no_store(tmp_path):
    in_this_process("compare", "baseline", "--data", "absent.jsonl", "--store", "new")

    assert not Path("new").exists()


def test_a_dict_gives_the_spec_of_the_same_recipe_in_a_file_and_leaves_that_file_checked(lab):
    prepared = lab.store.prepare(tomllib.loads(Path("by-hand.toml").read_text()))

    assert (prepared.file, prepared.document.digest) == (None, lab.store.prepare("by-hand.toml").document.digest)
    Path("by-hand.toml").write_text('title = "new"\n' + Path("by-hand.toml").read_text())
    with pytest.raises(NotApprovedError, match="out of date"):
        lab.store.approve("by-hand.spec.json")
    with pytest.raises(BadInputError, match=r"slices\.rows\.frist: unknown key"):
        lab.store.prepare({"evaluator": "toy", "slices": {"rows": {"source": Path("rows.jsonl"), "frist": 1}}})


def test_a_repeat_whose_spec_was_removed_is_planned_again(lab):
    def decline(review):
        shown.append(review.document.digest)
        raise DeclinedError

    shown = []
    for _ in range(2):
        with pytest.raises(DeclinedError):
            lab.store.compare("baseline", "candidate", data="rows.jsonl", evaluator="toy", confirm=decline)
        lab.store.rm(shown[-1])

    assert shown[0] == shown[1]
