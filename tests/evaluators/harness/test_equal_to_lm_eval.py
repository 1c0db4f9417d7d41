"""One suite of tasks on two tiny models, beside lm-eval's own run of each with its own model class."""

import json
from contextlib import chdir

import pyarrow.parquet as pq
import pytest

from artifactstore import Store
from artifactstore.privacy import has_path, strings_in
from evaluators.harness.catalogue import Catalogue, tasks_folder
from tests.support.in_process import evaluated
from tests.support.task_data import SUBJECTS, write_task_data
from tests.support.tiny_models import save_model, tiny_tokenizer

CAP = 24
CATALOGUE = Catalogue(tasks_folder())
SUITE = {
    "s": ("allenai/ai2_arc", {"task": "ai2_arc", "shots": 2, "first": 12}),
    "mmlu": ("cais/mmlu", {"task": "mmlu_social_sciences", "shots": 2, "chat": True}),
    "winogrande": ("allenai/winogrande", {"task": "winogrande"}),
    "gsm8k": ("openai/gsm8k", {"task": "gsm8k", "chat": True}),
    "mrpc": ("nyu-mll/glue", {"task": "mrpc"}),
    "gpqa": ("Idavidrein/gpqa", {"task": "gpqa_main_zeroshot", "shots": 3}),
    "wikitext": ("EleutherAI/wikitext_document_level", {"task": "wikitext"}),
}
OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ '>' * add_generation_prompt }}"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("suite")


@pytest.fixture(scope="module")
def models(work):
    """They differ in weights, vocabulary, context and template."""
    other = tiny_tokenizer(300)
    other.chat_template = OTHER_TEMPLATE
    other.save_pretrained(save_model(work / "other", "gpt2", 1, None, vocab_size=300, max_position_embeddings=200))
    return {"baseline": save_model(work / "one", "llama", max_position_embeddings=512), "other": work / "other"}


@pytest.fixture(scope="module")
def ours(work, models):
    data = write_task_data(work / "data")
    slices = {name: keys | {"source": data / repo} for name, (repo, keys) in SUITE.items()}
    with chdir(work):
        first = slices.pop("s")
        return evaluated(Store("store"), "lm-eval", models, first, more_slices=slices, max_gen_toks=CAP, samples=True)


@pytest.fixture(scope="module")
def manager():
    from lm_eval.tasks import TaskManager

    return TaskManager()


@pytest.fixture
def theirs(work, models, manager, ours, monkeypatch):
    """From the data's folder, `datasets` takes a repo's name for a path."""
    import datasets
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM

    monkeypatch.chdir(work / "data")
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)  # it takes seconds

    def run(model, task, shots=None, first=None, chat=False):
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", work / "cache" / model / task)
        return evaluator.simple_evaluate(
            HFLM(str(models[model]), device="cpu", dtype="float32"),
            tasks=[task],
            task_manager=manager,
            num_fewshot=shots,
            limit=first,
            apply_chat_template=chat,
            gen_kwargs={"max_gen_toks": CAP},
            bootstrap_iters=0,
        )

    return run


def metrics_of(ours, model, name):
    cells = zip(ours.spec.cells, ours.summary.metrics, strict=True)
    return next(metrics for cell, metrics in cells if (cell.model, cell.slice) == (model, name))


def comparison_on(ours, name):
    return next(each for each in ours.summary.comparisons if each.slice == name)


def figures(results):
    return {key.removesuffix(",none"): value for key, value in results.items() if "," in key and "_stderr" not in key}


@pytest.mark.parametrize(("model", "name"), [*(("other", name) for name in SUITE), ("baseline", "gsm8k")])
def test_each_document_and_each_figure_is_that_of_lm_eval(ours, theirs, model, name):
    expected = theirs(model, **SUITE[name][1])

    table = pq.read_table(ours.folder / "rows.parquet", filters=[("model", "=", model), ("slice", "=", name)])
    lines = {line["id"]: line for line in table.to_pylist()}
    samples = [(f"{task}/{each['doc_id']}", each) for task, own in expected["samples"].items() for each in own]
    assert set(lines) == {document for document, _ in samples}
    for document, sample in samples:
        responses = [each[0] if isinstance(each, tuple) else each for (each,) in sample["resps"]]
        if isinstance(responses[0], str):
            assert lines[document]["texts"] == responses
        else:
            assert lines[document]["logprobs"] == pytest.approx(responses, rel=1e-5)
        for metric in (each for each in sample["metrics"] if not isinstance(sample[each], tuple)):
            assert lines[document][f"{metric},{sample['filter']}".removesuffix(",none")] == sample[metric]
    published = json.loads((ours.folder / "lm-eval" / name / f"{model}.json").read_text())
    assert published["results"].keys() == expected["results"].keys()
    for task, results in expected["results"].items():
        assert figures(published["results"][task]) == pytest.approx(figures(results), rel=1e-4)
    assert (published["n-shot"], published["n-samples"]) == (expected["n-shot"], expected["n-samples"])
    if whole := figures(expected["results"].get(SUITE[name][1]["task"], {})):
        assert {key: metrics_of(ours, model, name)[key] for key in whole} == pytest.approx(whole, rel=1e-4)


def test_the_tasks_of_a_group_are_its_breakdowns(ours):
    published = json.loads((ours.folder / "lm-eval/mmlu/other.json").read_text())["results"]

    parts = {each.value: each for each in ours.summary.breakdowns if each.slice == "mmlu"}

    assert list(parts) == [f"mmlu_{subject}" for subject in SUBJECTS]
    assert {name: each.metrics["other"]["acc"] for name, each in parts.items()} == pytest.approx(
        {name: published[name]["acc,none"] for name in parts}
    )
    assert {each.slice for each in ours.summary.breakdowns} == {"s", "mmlu"}


def test_a_tag_is_pooled_and_says_so(ours):
    published = json.loads((ours.folder / "lm-eval/s/other.json").read_text())["results"]

    right = 12 * published["arc_easy"]["acc,none"] + 9 * published["arc_challenge"]["acc,none"]

    assert metrics_of(ours, "other", "s")["acc"] == pytest.approx(right / 21)
    assert [note for note in ours.summary.notes if "as a whole" in note] == [
        "lm-eval has no figure for s as a whole, so it is the mean over all its documents."
    ]


def test_every_metric_has_its_difference_and_only_sums_have_intervals(ours):
    without = set()
    for comparison in ours.summary.comparisons:
        before, after = (metrics_of(ours, model, comparison.slice) for model in ("baseline", "other"))
        for key, estimate in comparison.estimates.items():
            name = key.removeprefix("delta_")
            assert estimate.value == pytest.approx(after[name] - before[name])
            without |= {name} if estimate.ci95 is None else set()

    assert without == {"f1", "word_perplexity", "byte_perplexity"}
    assert comparison_on(ours, "wikitext").metric == "delta_log_word_perplexity"
    assert comparison_on(ours, "gsm8k").metric == "delta_exact_match,strict-match"
    flips = comparison_on(ours, "s").flips["delta_acc"]
    assert (flips.gained - flips.lost) / 21 == pytest.approx(comparison_on(ours, "s").headline.value)
    assert any(view.title.endswith(" lost)") for view in ours.summary.views)


def test_the_approver_is_told_what_departs_from_the_recipe(ours):
    caveats = "\n".join(ours.spec.caveats)

    assert "In gpqa, lm-eval runs gpqa_main_zeroshot with no shots" in caveats
    assert "For other, the start is cut from 8 documents of gsm8k to fit 200 tokens" in caveats
    assert "each uses its own chat template" in caveats
    assert "At most 24 tokens are generated" in caveats
    assert "of wikitext" not in caveats


def test_the_published_results_name_no_place(ours):
    files = sorted(ours.folder.rglob("*.json"))

    texts = [text for file in files for text in strings_in(json.loads(file.read_text()))]

    assert len(files) == 2 * len(SUITE)
    assert {each.name for each in ours.folder.iterdir()} == {"lm-eval", "rows.parquet"}
    assert not [text for text in texts if has_path(text) or " at 0x" in text]


@pytest.mark.parametrize("name", ["mmlu", "blimp", "truthfulqa", "glue", "ai2_arc", "lambada", "math_word_problems"])
def test_a_name_means_what_it_means_in_the_index_of_lm_eval(manager, name):
    def leaves(name):
        entry = manager.task_index[name]
        members = {"TAG": entry.tags, "GROUP": (entry.cfg or {}).get("task")}.get(entry.kind.name)
        return {leaf for each in members for leaf in leaves(each)} if members else {name}

    selection = CATALOGUE.select(name)

    assert set(selection.tasks) == leaves(name)
    files = {str(manager.task_index[each].yaml_path.relative_to(tasks_folder())) for each in selection.tasks}
    assert files <= selection.files.keys()
