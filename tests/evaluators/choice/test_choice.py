"""`choice`, against lm-eval's own tasks and model class."""

import random

import numpy as np
import pytest
from scipy.special import softmax

from manifests.errors import BadInputError
from manifests.result import Examples, Flips
from tests.support.in_process import evaluated, write_recipe
from tests.support.slices import write_jsonl
from tests.support.tiny_models import CONTEXT, SENTENCES, reference_model, save_model, tiny_model, tiny_tokenizer

WORDS = " ".join(SENTENCES).split()
TEMPLATE = "Q: {{ question }}\nAnswer:"


def questions(number, seed=0):
    draw = random.Random(seed)
    rows = []
    for at in range(number):
        choices = [" ".join(draw.sample(WORDS, draw.randint(1, 2))) for _ in range(draw.randint(2, 5))]
        choices[-1] = choices[0] if at % 5 == 0 else choices[-1]
        question = " ".join(draw.sample(WORDS, 3))
        rows.append({"question": question, "choices": choices, "gold": draw.randrange(len(choices)), "topic": at % 2})
    return rows


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    other = save_model(folder / "other", "llama", tokenizer_size=290)
    return {"baseline": save_model(folder / "baseline", "gpt2"), "other": other}


def by_lm_eval(folder, rows, shots, chat):
    import datasets
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    splits = {"test": datasets.Dataset.from_list(rows), "dev": datasets.Dataset.from_list(questions(4, seed=1))}
    config = {
        "task": "quiz",
        "custom_dataset": lambda **_: splits,
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "dev",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": shots,
        "doc_to_text": TEMPLATE,
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    model, tasks = HFLM(str(folder), device="cpu", batch_size=32), {"quiz": ConfigurableTask(config=config)}
    found = evaluate(model, tasks, apply_chat_template=chat, fewshot_as_multiturn=chat, bootstrap_iters=0)
    return found["samples"]["quiz"]


@pytest.mark.parametrize(("shots", "chat"), [(0, False), (2, False), (2, True)])
def test_every_question_has_the_acc_and_acc_norm_that_lm_eval_gives(store, models, shots, chat):
    rows = questions(40)
    rows[1]["question"] = " ".join(SENTENCES * 2)
    keys = {"source": write_jsonl("quiz.jsonl", rows), "template": TEMPLATE, "chat": chat}
    keys |= {"shots": {"source": write_jsonl("dev.jsonl", questions(4, seed=1)), "n": shots}} if shots else {}

    outcome = evaluated(store, "choice", {"m": models["baseline"]}, keys, chunk_rows=16)

    ours, theirs = outcome.lines("m"), by_lm_eval(models["baseline"], rows, shots, chat)
    logprobs = [np.array([each[0] for each in sample["filtered_resps"]]) for sample in theirs]
    assert np.concatenate(ours["logprobs"]) == pytest.approx(np.concatenate(logprobs), abs=1e-4)
    for name in ("acc", "acc_norm"):
        assert ours[name] == [sample[name] for sample in theirs]
        assert outcome.summary.metrics[0][name] == pytest.approx(np.mean(ours[name]))
    assert ours["acc"] != ours["acc_norm"]
    golds = list(zip(logprobs, (row["gold"] for row in rows), strict=True))
    assert ours["probability"] == pytest.approx([softmax(of)[at] for of, at in golds], abs=1e-4)
    assert ours["margin"] == pytest.approx([of[at] - np.delete(of, at).max() for of, at in golds], abs=1e-4)
    assert f"exceed {CONTEXT} tokens and lose their start" in outcome.spec.caveats[-1]


def test_a_tie_goes_to_the_earliest_choice(store):
    model = tiny_model("gpt2")
    model.transformer.wte.weight.data.zero_()
    model.save_pretrained("flat")
    tiny_tokenizer().save_pretrained("flat")
    rows = [{"prompt": f"{gold}\n", "choices": ["x", "y", "z"], "gold": gold} for gold in range(3)]
    rows.append({"prompt": "?", "choices": ["", "zq"], "gold": 1})

    outcome = evaluated(store, "choice", {"m": "flat"}, rows)

    assert outcome.lines("m")["acc"] == [True, False, False, False]
    assert outcome.lines("m")["acc_norm"] == [True, False, False, True]
    assert outcome.summary.metrics[0]["ties"] == 3
    assert "In 1 row of s a choice is empty, and is scored as white space." in outcome.spec.notes


def test_a_space_stands_before_a_choice_unless_there_is_white_space_or_a_new_turn(store, models):
    prompts = ["is", "is\n", [{"role": "user", "content": "?"}]]
    prompts.append([*prompts[-1], {"role": "assistant", "content": "It is"}])
    rows = [{"prompt": each, "choices": ["five", " six"], "gold": 0} for each in prompts]

    lines = evaluated(store, "choice", {"m": models["baseline"]}, rows).token_rows["m"]

    decode, turn = tiny_tokenizer().decode, "<|turn|>user\n?<|over|>\n<|turn|>assistant"
    assert [[decode(line.tokens[at:end]) for at, end in ((0, line.spans[0][0]), *line.spans)] for line in lines] == [
        ["is", " five", " six"],
        ["is", "\nfive", "\n six"],
        [turn, "\nfive", "\n six"],
        [f"{turn}\nIt is", " five", " six"],
    ]


@pytest.mark.parametrize(
    ("prompt", "params", "text"),
    [("", {}, "<|end|>ab"), ("is", {"bos": True}, "<|end|>is a b"), ("is", {"eos": True}, "is a<|end|> b<|end|>")],
)
def test_start_and_end_tokens_are_added_as_asked(store, models, prompt, params, text):
    rows = [{"prompt": prompt, "choices": ["a", "b"], "gold": 0}]

    (line,) = evaluated(store, "choice", {"m": models["baseline"]}, rows, **params).token_rows["m"]

    assert tiny_tokenizer().decode(line.tokens) == text


def test_the_margin_of_a_pair_of_chats_is_that_of_its_whole_answers(store, models):
    asked, reference, tokenizer = (
        [{"role": "user", "content": "The river?"}],
        reference_model(models["baseline"]),
        tiny_tokenizer(),
    )
    pair = {
        side: [*asked, {"role": "assistant", "content": text}]
        for side, text in (("chosen", "It runs"), ("rejected", "It runs past"))
    }

    def logprob(turns):
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"][:, :-1]  # through the end of turn
        return -reference(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    (margin,) = evaluated(store, "choice", {"m": models["baseline"]}, [pair]).lines("m")["margin"]

    assert margin == pytest.approx(logprob(pair["chosen"]) - logprob(pair["rejected"]), abs=1e-3)


def test_models_with_other_tokenizers_are_paired_and_their_flips_counted(store, models):
    rows = questions(50)
    rows += [
        row | {"choices": row["choices"][::-1], "gold": len(row["choices"]) - 1 - row["gold"]} for row in rows[1:4]
    ]
    rows.append(rows[1] | {"choices": [*rows[1]["choices"], "another"]})
    keys = {"source": write_jsonl("quiz.jsonl", rows), "prompt": "question", "by": "topic"}

    outcome = evaluated(store, "choice", models, keys, gate={"min_delta_acc": -1, "min_acc_norm": 0})

    (comparison,), (before, after) = outcome.summary.comparisons, map(outcome.lines, models)
    change = np.subtract(after["acc"], before["acc"], dtype=int)
    assert (comparison.metric, comparison.headline.value) == ("delta_acc", pytest.approx(change.mean()))
    assert comparison.flips["delta_acc"] == Flips((change > 0).sum(), (change < 0).sum()) != Flips(0, 0)
    assert comparison.units == 51 and all(each.ci95 for each in comparison.estimates.values())
    assert [each.metrics["other"]["acc"] for each in outcome.summary.breakdowns] == [
        pytest.approx(np.mean([acc for acc, row in zip(after["acc"], rows, strict=True) if row["topic"] == topic]))
        for topic in (0, 1)
    ]
    lost, gained = (view for view in outcome.summary.views if isinstance(view, Examples))
    assert set(lost.rows) == set(np.flatnonzero(change < 0)) and set(gained.rows) == set(np.flatnonzero(change > 0))
    assert lost.picks == {
        "baseline": [rows[at]["gold"] for at in lost.rows],
        "other": [after["picked"][at] for at in lost.rows],
    }


def test_questions_are_compared_with_the_training_data_in_tokens_too(store, models):
    rows = [{"prompt": f"Row {n}:", "choices": [" ".join(WORDS[n : n + 30]), "no"], "gold": 0} for n in (0, 19)]
    trained = [{"tokens": tiny_tokenizer().encode(f"So {rows[0]['choices'][0]}")}]
    model = {"source": models["baseline"], "trained_on": [write_jsonl("train.jsonl", trained)]}

    with pytest.raises(BadInputError, match="not held out: it shares 1 row"):
        store.prepare(write_recipe("choice", {"m": model}, rows))


def test_correcting_gold_computes_nothing_again(store, models):
    def key(gold):
        rows = [{"prompt": "?", "choices": ["a", "b"], "gold": gold}]
        return store.prepare(write_recipe("choice", models, rows)).document.spec.cell_keys

    assert key(0) == key(1)


def test_a_stored_slice_without_choices_is_refused(store, models):
    store.slice(write_jsonl("plain.jsonl", [{"text": "No question here."}]), name="plain")

    with pytest.raises(BadInputError, match=r"row 0: no column is named choices.*has kept no other columns"):
        store.prepare(write_recipe("choice", models, {"source": "store:plain"}))


def test_rows_without_choices_are_refused(store, models):
    with pytest.raises(BadInputError, match="line 1: no column is named choices, or chosen and rejected"):
        store.prepare(write_recipe("choice", models, [{"prompt": "?", "options": ["a", "b"], "gold": 0}]))
