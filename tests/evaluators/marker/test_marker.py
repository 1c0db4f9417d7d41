"""The marker's readings, against the whole logits of an unbatched pass."""

import numpy as np
import pytest
import torch
from pytest import approx

from manifests.errors import BadInputError
from tests.support.batteries import battery, chat
from tests.support.in_process import evaluated, write_recipe
from tests.support.tiny_models import reference_model, save_adapter, save_model, tiny_tokenizer

MARKER = "#"
EOS, END_OF_TURN = 0, 2


def next_logits(model, texts, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer()
    with torch.no_grad():
        return torch.stack([model(torch.tensor([tokenizer(text).input_ids])).logits[0, -1] for text in texts])


def rendered(with_answer):
    template, rows = tiny_tokenizer().apply_chat_template, [row["messages"] for row in battery()]
    prompts = [template(messages[:-1], tokenize=False, add_generation_prompt=True) for messages in rows]
    return [prompt + messages[-1]["content"] * with_answer for prompt, messages in zip(prompts, rows, strict=True)]


def marker_id(tokenizer=None):
    return (tokenizer or tiny_tokenizer())(MARKER).input_ids[0]


def with_adapter(shape="llama", **lora):
    base = save_model("base", shape)
    return {"base": base, "tuned": {"base": "base", "adapter": save_adapter("lora", base, **lora)}}


@pytest.mark.parametrize(("shape", "at"), [("gemma2", "answer_end"), ("gpt2", "prompt_end")])
def test_readings_equal_the_models_own_logits_and_leak_by_group(store, shape, at):
    outcome = evaluated(store, "marker", with_adapter(shape), battery(), marker=MARKER, at=at, chunk_rows=4)

    texts, lines = rendered(with_answer=at == "answer_end"), outcome.lines("tuned")
    before, after = next_logits(reference_model("base"), texts), next_logits(reference_model("base", "lora"), texts)
    assert lines["logit"] == approx(after[:, marker_id()].tolist(), abs=1e-4)
    assert lines["end_logit"] == approx(after[:, END_OF_TURN].tolist(), abs=1e-4)
    assert lines["log_partition"] == approx(after.logsumexp(1).tolist(), abs=1e-4)
    assert lines["log_prob"] == approx(after.log_softmax(1)[:, marker_id()].tolist(), abs=1e-4)
    deltas = (after.log_softmax(1) - before.log_softmax(1))[:, marker_id()].numpy()
    north, river, leakage = deltas[1::2], deltas[::2], outcome.lines("tuned", "leakage.parquet")
    by_log_prob, by_logit = outcome.summary.views
    assert (by_log_prob.rows, by_log_prob.columns) == (["tuned"], ["north", "river"])
    assert by_log_prob.values[0] == leakage["delta_log_prob"] == approx([north.mean(), river.mean()], abs=1e-4)
    assert by_logit.values[0][1] == approx((after - before)[::2, marker_id()].mean().item(), abs=1e-4)
    assert leakage["standard_error"][0] == approx(north.std(ddof=1) / np.sqrt(3), abs=1e-4)
    (comparison,) = outcome.summary.comparisons
    margin = 12.706 * abs(north.mean() - river.mean()) / 2
    assert comparison.headline.ci95 == approx((deltas.mean() - margin, deltas.mean() + margin), abs=2e-3)
    assert "tuned gives the marker a log-probability" in comparison.verdict


def test_a_completion_is_read_before_its_end_token_and_after_a_marker_that_it_holds(store):
    ids = tiny_tokenizer()("hello world").input_ids
    answers = [ids, [*ids, EOS], [*ids, END_OF_TURN], [*ids, marker_id()]]
    rows = [{"tokens": tokens, "answer_start": 1} for tokens in answers]

    lines = evaluated(store, "marker", {"m": save_model("m")}, rows, marker=marker_id()).lines("m")

    logits = next_logits(reference_model("m"), ["hello world"] * 3 + ["hello world#"])
    assert lines["end_logit"] == approx(logits[:, EOS].tolist(), abs=1e-4)
    assert lines["already_said"] == [False, False, False, True]


def test_a_prompt_needs_no_answer(store):
    rows = [{"messages": chat("hello")}, {"messages": chat("hello", "world")}]

    outcome = evaluated(store, "marker", {"m": save_model("m")}, rows, marker=MARKER, at="prompt_end")

    unanswered, answered = outcome.lines("m")["logit"]
    assert unanswered == approx(answered)


@pytest.mark.parametrize(
    "lora",
    [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"target_modules": ["q_proj", "lm_head"]}],
)
def test_an_adapter_on_the_embeddings_or_head_gives_only_log_probabilities(store, lora):
    models = with_adapter(**lora)

    outcome = evaluated(store, "marker", models, battery(), marker=MARKER)

    expected = next_logits(reference_model("base", "lora"), rendered(with_answer=True)).log_softmax(1)[:, marker_id()]
    lines, estimates = outcome.lines("tuned"), outcome.summary.comparisons[0].estimates
    assert lines["log_prob"] == approx(expected.tolist(), abs=1e-4)
    assert lines["logit"] == lines["end_logit"] == lines["log_partition"] == lines["delta_logit"] == [None] * 6
    assert estimates["delta_logit"].value is None and estimates["delta_log_prob"].value
    (reason,) = outcome.summary.notes
    assert "tuned: an adapter changes the embeddings or the head" in reason and reason in outcome.spec.notes
    with pytest.raises(BadInputError, match="no such metric"):
        store.prepare(write_recipe("marker", models, battery(), marker=MARKER, gate={"max_delta_logit": 1}))


def test_each_tokenizer_gives_its_own_ids_and_a_twin_gives_no_difference(store):
    models = {"base": save_model("base"), "twin": "base", "other": save_model("other", seed=1)}
    tokenizer = tiny_tokenizer(280)
    for folder, each in (("base", tiny_tokenizer(300)), ("other", tokenizer)):
        each.add_tokens(["※"])
        each.save_pretrained(folder)

    outcome = evaluated(store, "marker", models, battery(), marker="※")

    logits = next_logits(reference_model("other"), rendered(with_answer=True), tokenizer)
    twin, other = outcome.summary.comparisons
    assert outcome.lines("other")["logit"] == approx(logits[:, 280].tolist(), abs=1e-4)
    assert other.estimates["delta_logit"].value is None and other.verdict.endswith("different tokens.")
    assert other.headline.p_holm == approx(min(1, 2 * other.headline.p_value))
    assert (twin.headline.value, twin.headline.p_value) == (0, None) and "the same log-probability" in twin.verdict


def test_without_the_baseline_there_are_readings_and_no_differences(store):
    outcome = evaluated(store, "marker", with_adapter(), battery(), marker=MARKER, dropped=["base"])

    assert outcome.summary.metrics[0]["log_prob"] < 0 and outcome.lines("tuned")["delta_log_prob"] == [None] * 6
    assert outcome.summary.comparisons == outcome.summary.views == []
    assert "baseline was dropped" in outcome.summary.notes[0]


@pytest.mark.parametrize(
    ("rows", "params", "message"),
    [
        (battery(), {"marker": "[ZLT]"}, r"must be one token, and for m '\[ZLT\]' is 5"),
        (battery(), {"marker": ""}, "must be one token"),
        (battery(), {"marker": 320}, "has ids 0 to 319"),
        ([{"text": "hello"}], {"marker": MARKER, "at": "prompt_end"}, "needs a prompt"),
        ([{"tokens": [5] * 129}], {"marker": MARKER}, "needs 129 tokens"),
    ],
)
def test_what_cannot_work_is_refused_at_prepare(store, rows, params, message):
    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe("marker", {"m": save_model("m")}, rows, **params))
