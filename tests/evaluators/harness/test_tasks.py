"""What is refused, what is bound, and what the rest of artstore does with a task."""

import json
import socket
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from artifactstore import extras
from artifactstore.remote.consent import require_no_inputs
from artifactstore.slices.stored import read_rows
from evaluators.harness import tasks
from evaluators.harness.catalogue import Catalogue, tasks_folder
from manifests.errors import ArtstoreError, BadInputError
from manifests.references import references
from tests.support.cli import artstore
from tests.support.dataset_repos import write_repo
from tests.support.in_process import evaluated, write_recipe
from tests.support.slices import write_jsonl
from tests.support.task_data import write_task_data
from tests.support.tiny_models import SENTENCES, save_adapter, save_model

CATALOGUE = Catalogue(tasks_folder())
QUIZ = {
    "dataset_path": "someone/quiz",
    "output_type": "multiple_choice",
    "test_split": "test",
    "doc_to_text": "question",
    "doc_to_target": "label",
    "doc_to_choice": ["yes", "no"],
    "metric_list": [{"metric": "acc"}],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_task_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=512)


@pytest.fixture
def arc(data):
    return {"task": "arc_easy", "source": data / "allenai/ai2_arc", "shots": 2, "first": 10}


@pytest.fixture
def own_tasks(tmp_path, monkeypatch):
    """A folder in place of lm-eval's, with the tasks `short` and `long`. Gives a slice's keys for one of its names."""
    folder = tmp_path / "tasks" / "quiz"
    folder.mkdir(parents=True)
    monkeypatch.setattr(tasks, "tasks_folder", lambda: folder.parent)
    rows = [{"question": sentence[:length], "label": length % 2} for sentence in SENTENCES for length in range(9, 14)]
    write_repo("repo", {"short": {"test": rows[:3]}, "long": {"test": rows[3:]}})

    def write(task, code="", **keys):
        for name in ("short", "long"):
            lines = [f"{k}: {json.dumps(v)}" for k, v in (QUIZ | {"task": name, "dataset_name": name} | keys).items()]
            (folder / f"{name}.yaml").write_text("\n".join([*lines, "process_docs: !function steps.keep"]))
        (folder / "steps.py").write_text(f"def keep(docs):\n    return docs\n{code}\n")
        rule = "aggregate_metric_list: [{metric: acc, weight_by_size: false}]"
        (folder / "both.yaml").write_text(f"group: both\ntask: [short, long]\n{rule}")
        return {"task": task, "source": "repo"}

    return write


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("humaneval", "runs the code that a model writes"),
        ("humaneval_infilling", "in `humaneval_infilling`, is not run: it runs the code"),
        ("mmmu_val", "needs images or audio"),
        ("common_voice_en", "needs images or audio"),
        ("squadv2", "code of its own"),
        ("ruler", "code of its own"),
        ("kobest_boolq", "would be downloaded"),
    ],
)
def test_a_task_that_must_not_run_is_refused_before_any_of_it_is_imported(name, reason):
    with pytest.raises(BadInputError, match=reason):
        CATALOGUE.select(name)

    assert not [each for each in sys.modules if each.startswith("lm_eval.tasks.humaneval")]


def test_an_unknown_task_suggests_the_nearest():
    with pytest.raises(BadInputError, match="no task, group or tag `arc-easy`") as refusal:
        CATALOGUE.select("arc-easy")

    assert refusal.value.hint == "Did you mean `arc_easy`?"


def test_a_missing_extra_names_its_command(store, model, arc, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)

    with pytest.raises(BadInputError, match="needs the `lm-eval` extra") as refusal:
        store.prepare(write_recipe("lm-eval", {"baseline": model}, arc))

    assert 'pip install ".[lm-eval]"' in refusal.value.hint


@pytest.mark.parametrize(
    ("evaluator", "keys", "message"),
    [
        ("matched-nll", {"task": "arc_easy"}, "`task` names a task of lm-eval"),
        ("lm-eval", {"task": "arc_easy", "sample": 5}, "line 4: slices.s: `sample` does not apply to a `task`"),
        ("lm-eval", {"task": "arc_easy", "source": "nowhere"}, "allenai/ai2_arc: nowhere is not a folder"),
        ("lm-eval", {"task": "lambada_openai_mt_de", "source": "rows.jsonl"}, "rows.jsonl is not a folder"),
        ("lm-eval", {"task": "openllm", "source": "."}, "is not in ., and the task reads"),
        ("lm-eval", {"source": "rows.jsonl"}, "Slice s names no `task`"),
        ("lm-eval", {"first": 3}, "missing key `source`"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(store, model, evaluator, keys, message):
    write_jsonl("rows.jsonl", [{"text": "hello"}])

    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe(evaluator, {"baseline": model}, keys))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("quiz.py", "open('ran', 'w')", "made by the script quiz.py, which is not run"),
        ("README.md", "---\nconfigs: [{config_name: short, data_files: ../rows.jsonl}]\n---", "outside the repo"),
    ],
)
def test_a_repo_with_a_script_or_with_files_elsewhere_is_refused(store, model, own_tasks, file, text, message):
    Path("repo", file).write_text(text)

    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe("lm-eval", {"baseline": model}, own_tasks("short")))


def test_a_metric_is_never_downloaded(store, model, own_tasks):
    keys = own_tasks("short", metric_list=[{"metric": "meteor", "aggregation": "mean"}])

    with pytest.raises(BadInputError, match="the code of its metric `meteor` would be downloaded"):
        store.prepare(write_recipe("lm-eval", {"baseline": model}, keys))


def test_a_task_has_no_secret_and_no_connection(store, model, own_tasks, monkeypatch):
    for name in ("HF_TOKEN", "ARTSTORE_KEY", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "the-secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = "import os, socket\nassert 'the-secret' not in os.environ.values()\n"
        keys = own_tasks("short", f"{code}socket.socket().connect({server.getsockname()})")

        with pytest.raises(BadInputError, match="A task runs offline"):
            store.prepare(write_recipe("lm-eval", {"baseline": model}, keys))


def test_a_task_that_is_not_the_same_twice_is_not_summarised(store, model, own_tasks):
    code = "import os\ndef keep(docs):\n    return docs.map(lambda doc: {'question': os.urandom(4).hex()})"

    with pytest.raises(ArtstoreError, match="the requests of document 0 of short are not those that were scored"):
        evaluated(store, "lm-eval", {"baseline": model}, own_tasks("short", code))


def test_a_group_counts_its_tasks_as_it_says_and_binds_their_files(store, model, own_tasks):
    outcome = evaluated(store, "lm-eval", {"baseline": model}, own_tasks("both"))

    published = json.loads((outcome.folder / "lm-eval/s/baseline.json").read_text())
    assert outcome.summary.metrics[0]["acc"] == pytest.approx(published["groups"]["both"]["acc,none"])
    assert outcome.summary.metrics[0]["acc"] != pytest.approx(sum(outcome.lines("baseline")["acc"]) / 20)

    task = outcome.spec.slices[0].task
    assert set(task.files) == {f"quiz/{name}" for name in ("both.yaml", "long.yaml", "short.yaml", "steps.py")}
    assert task.data["someone/quiz"] in {each.digest for each in references(outcome.spec)}
    with pytest.raises(ArtstoreError, match=r"prepared with lm-eval 0\.4\.0"):
        tasks.replay(replace(task, version="0.4.0"), {}, [], [], Path())
    own_tasks("both", "# edited")
    with pytest.raises(ArtstoreError, match=r"quiz/steps\.py has changed"):
        tasks.replay(task, {}, [], [], Path())


def test_scores_in_place_of_the_texts_give_the_same_results_under_each_filter(store, model, data, tmp_path):
    keys = {"task": "gsm8k", "source": data / "openai/gsm8k", "shots": 0, "first": 4}
    (bound,) = store.prepare(write_recipe("lm-eval", {"baseline": model}, keys)).document.spec.slices
    rows = list(read_rows(store.resolve(bound.artifact)))
    texts = [[rows[0].completion], [f"It is {rows[1].completion[-1]}"], [rows[2].completion], ["no number"]]
    right = [(1.0, 1.0), (0.0, 1.0), (1.0, 1.0), (0.0, 0.0)]
    scores = [{"exact_match,strict-match": strict, "exact_match,flexible-extract": loose} for strict, loose in right]

    of_texts, of_scores = tasks.replay(bound.task, {"openai/gsm8k": keys["source"]}, rows, [texts, scores], tmp_path)

    assert of_scores == of_texts and of_texts.results["results"]["gsm8k"]["exact_match,flexible-extract"] == 0.75


def test_documents_in_the_training_data_are_dropped_and_the_rest_keep_their_shots(store, model, arc):
    whole = evaluated(store, "lm-eval", {"baseline": model}, arc).lines("baseline")
    seen = pq.read_table(next(arc["source"].glob("ARC-Easy/test*"))).to_pylist()[3]
    answer = seen["choices"]["text"]["ABC".index(seen["answerKey"])]
    write_jsonl("train.jsonl", [{"prompt": f"Question: {seen['question']}\nAnswer:", "completion": f" {answer}"}])
    trained = {"baseline": {"source": model, "trained_on": ["train.jsonl"]}}

    outcome = evaluated(store, "lm-eval", trained, arc | {"overlap": "drop"})

    kept = outcome.lines("baseline")
    assert kept["id"] == [f"arc_easy/{number}" for number in range(10) if number != 3]
    assert kept["logprobs"] == [pytest.approx(each) for each in whole["logprobs"][:3] + whole["logprobs"][4:]]
    published = json.loads((outcome.folder / "lm-eval/s/baseline.json").read_text())
    assert published["results"]["arc_easy"]["acc,none"] == pytest.approx(sum(kept["acc"]) / 9)


def test_a_third_model_changes_no_other_cell_and_the_result_may_leave(store, model, arc):
    models = {"baseline": model, "tuned": {"base": "baseline", "adapter": save_adapter("lora", model)}}
    write_recipe("lm-eval", models, arc | {"chat": True}, gate={"min_delta_acc_norm": -1.0})
    spec = store.prepare("artstore.toml").document
    artstore("approve", "spec.json", "--yes")

    result = json.loads(artstore("eval", "spec.json", "--json").stdout)

    assert [check["met"] for check in result["gate"]] == [True]
    assert {"delta_acc", "delta_acc_norm"} <= result["comparisons"][0].keys()
    assert all(cell["check"]["shared_prefix"] for cell in result["cells"])
    require_no_inputs(store._volume, spec.spec, store.result(spec.digest).artifact)
    third = {"source": save_model("third", tokenizer_size=300), "system": "Be brief."}
    again = store.prepare(write_recipe("lm-eval", models | {"third": third}, arc | {"chat": True})).document.spec
    assert again.cell_keys[:2] == spec.spec.cell_keys
