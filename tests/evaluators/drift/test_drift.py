"""Drift, against whole logits in float64."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from safetensors.torch import save_file

from evaluators.drift.divergence import diverge, diverge_whole
from evaluators.engine.model import Head
from evaluators.statistics import clustered_mean, clustered_share
from manifests.errors import BadInputError
from tests.support.batteries import battery, chat
from tests.support.in_process import evaluated, write_recipe
from tests.support.sampling import draw
from tests.support.scoring import mixed_rows, records
from tests.support.slices import encode_turns_apart
from tests.support.tiny_models import reference_model, save_adapter, save_model

THREE_TILES = 1200


def log_probs(model, row, temperature=1.0, vocabulary=None):
    """[targets, vocabulary], and the targets."""
    ids, scored = torch.tensor(row.tokens).long(), [position for span in row.spans for position in range(*span)]
    with torch.no_grad():
        logits = model(ids[None]).logits[0, np.array(scored) - 1, :vocabulary].double()
    return (logits / temperature).log_softmax(1), ids[scored, None]


def plain_drift(policy, reference, rows, **options):
    found = {"kl": [], "agrees": [], "log_ratio": [], "largest_log_ratio": []}
    for row in rows:
        (ours, targets), (theirs, _) = log_probs(policy, row, **options), log_probs(reference, row, **options)
        ratios = (ours - theirs).gather(1, targets)
        found["kl"].append((ours.exp() * (ours - theirs)).sum().item())
        found["agrees"].append((ours.argmax(1) == theirs.argmax(1)).sum().item())
        found["log_ratio"].append(ratios.sum().item())
        found["largest_log_ratio"].append(ratios.abs().max().item())
    return found


def assert_lines_equal(lines, expected):
    for name, values in expected.items():
        assert lines[name] == approx(values, rel=1e-4, abs=2e-4), name


@pytest.mark.parametrize(("shape", "temperature"), [("gpt2", 1.0), ("llama", 1.0), ("gemma2", 0.7)])
def test_kl_equals_that_of_whole_logits_and_is_zero_for_the_model_itself(store, shape, temperature):
    base, rows = save_model("base", shape, vocab_size=THREE_TILES), mixed_rows(vocabulary=THREE_TILES)
    models = {"base": base, "tuned": {"base": "base", "adapter": save_adapter("lora", base)}, "twin": base}

    outcome = evaluated(store, "drift", models, records(rows), temperature=temperature, chunk_rows=5)

    expected = plain_drift(reference_model(base, "lora"), reference_model(base), rows, temperature=temperature)
    (tuned, twin), targets = outcome.summary.metrics, sum(row.targets for row in rows)
    weights, past = np.exp(expected["log_ratio"]), int((np.abs(expected["log_ratio"]) > 2).sum())
    assert_lines_equal(outcome.lines("tuned"), expected)
    assert tuned["kl"] == approx(sum(expected["kl"]) / targets, rel=1e-5)
    assert 0 < tuned["top1_agreement"] == approx(sum(expected["agrees"]) / targets)
    assert tuned["ess"] == approx(weights.sum() ** 2 / np.square(weights).sum(), rel=1e-3)
    share = outcome.summary.comparisons[0].estimates["share_past_limit"]
    of_distinct = clustered_share(np.abs(expected["log_ratio"]) > 2, np.ones(13), np.r_[:5, 4:12], tail=0.025 / 2)
    assert (share.value, *share.ci95) == approx((past / len(rows), *of_distinct.ci95))
    assert [twin[name] for name in ("kl", "top1_agreement", "largest_log_ratio", "ess")] == [0, 1, 0, len(rows)]
    assert "has not drifted" in outcome.summary.comparisons[1].verdict
    histogram = outcome.summary.views[0].series
    assert sum(histogram["tuned"]) == histogram["twin"][20] == targets


def test_the_figures_that_judge_a_quantised_model_equal_those_of_whole_logits(store):
    base, rows = save_model("base", "llama", vocab_size=THREE_TILES, initializer_range=0.5), mixed_rows()[:5]
    models = {"base": base, "tuned": {"base": "base", "adapter": save_adapter("lora", base)}}
    lines = [line | {"cut": number == 2} for number, line in enumerate(records(rows))]
    gate = {"max_forward_kl": 1, "max_perplexity_ratio": 2, "max_share_past_kl_limit": 0.5, "max_rms_p_change": 1}

    outcome = evaluated(store, "drift", models, lines, gate=gate, truncated="cut", kl_limit=0.2, chunk_rows=2)

    by_row, pair = [], (reference_model(base, "lora"), reference_model(base))
    for row in rows[:2] + rows[3:]:
        (ours, targets), (theirs, _) = (log_probs(model, row) for model in pair)
        own, other = ours.gather(1, targets)[:, 0], theirs.gather(1, targets)[:, 0]
        by_row.append(torch.stack([(theirs.exp() * (theirs - ours)).sum(1), other - own, own.exp() - other.exp()]))
    (kl, added, change), (metrics,) = torch.cat(by_row, dim=1).numpy(), outcome.summary.metrics
    expected = {"forward_kl": kl.mean(), "largest_forward_kl": kl.max(), "share_past_kl_limit": (kl > 0.2).mean()}
    expected |= {"perplexity_ratio": np.exp(added.mean()), "mean_p_change": change.mean()}
    expected |= {"rms_p_change": np.sqrt(np.square(change).mean())}
    assert {name: metrics[name] for name in expected} == approx(expected, rel=1e-4)
    assert 0 < metrics["share_past_kl_limit"] < 1 and metrics["forward_kl"] != approx(metrics["kl"], rel=1e-3)
    tail = [metrics[f"forward_kl_{name}"] for name in ("p50", "p90", "p99", "p999")]
    assert tail == approx(np.percentile(kl, [50, 90, 99, 99.9], method="inverted_cdf"), rel=0.012)
    for percent, found in metrics["p_change_percentiles"].items():
        assert found == approx(np.percentile(change, float(percent), method="inverted_cdf"), rel=0.012, abs=1e-6)
    of_logs = clustered_mean([each[1].sum() for each in by_row], [each.shape[1] for each in by_row], np.arange(4))
    assert outcome.summary.comparisons[0].estimates["perplexity_ratio"].ci95 == approx(np.exp(of_logs.ci95), rel=1e-4)


def test_a_policy_that_rules_out_a_token_has_no_forward_kl_and_keeps_its_other_figures(store):
    Path("model.py").write_text(
        "import torch\n"
        "def build(config):\n"
        "    model = torch.nn.Embedding(8, 8)\n"
        "    ruled_out = torch.tensor([7] * config['masks'], dtype=torch.long)\n"
        "    model.register_forward_hook(lambda _, __, logits: logits.index_fill(2, ruled_out, -torch.inf))\n"
        "    return model\n"
    )
    save_file({"weight": torch.zeros(8, 8)}, "w.safetensors")
    models = {f"m{n}": {"source": "w.safetensors", "loader": "model.py:build", "config": {"masks": n}} for n in (0, 1)}

    outcome = evaluated(store, "drift", models, [{"tokens": [1, 2, 3]}, {"tokens": [4, 5]}])

    (metrics,) = outcome.summary.metrics
    assert (metrics["forward_kl"], metrics["largest_forward_kl"], metrics["share_past_kl_limit"]) == (None, None, 1)
    assert (metrics["kl"], metrics["perplexity_ratio"]) == approx((np.log(8 / 7), 7 / 8))
    assert "the forward KL is infinite" in outcome.summary.comparisons[0].verdict


def test_a_reference_of_another_shape_and_a_longer_vocabulary_is_compared_on_the_shared_ids(store):
    models = {"base": save_model("base", "llama", vocab_size=THREE_TILES), "small": save_model("small", n_embd=16)}

    outcome = evaluated(store, "drift", models, battery())

    rows = outcome.token_rows["small"]
    expected = plain_drift(reference_model("small"), reference_model("base"), rows, vocabulary=320)
    assert_lines_equal(outcome.lines("small"), expected)
    assert "ids that both have" in outcome.spec.caveats[-1]


def test_long_rows_are_read_in_windows_and_turns_rendered_apart_are_one_row(store, monkeypatch):
    encode_turns_apart(monkeypatch)
    plain = "{% for m in messages %}{{ m.content }}<|over|>{% endfor %}"
    models, rows = {"a": save_model("a"), "b": save_model("b", seed=1)}, [{"messages": chat("a", "b", "c", "#" * 200)}]

    outcome = evaluated(store, "drift", models, rows, chat_template=plain, chunk_rows=1)

    assert len(outcome.token_rows["b"]) == 2 and outcome.lines("b")["targets"] == [2 + 201]
    assert "there is no interval" in outcome.summary.comparisons[0].verdict


@pytest.mark.parametrize("diverge", [diverge, diverge_whole])
def test_tokens_that_are_ruled_out_add_nothing(diverge):
    logits = torch.tensor([[0.0, 1.0, -torch.inf, -torch.inf], [0.0, 0.0, -torch.inf, -torch.inf]])
    others = torch.tensor([[0.0, 1.0, 1.0, -torch.inf], [0.0, -torch.inf, 0.0, 0.0]])

    found = diverge(Head(), Head(), logits, others, torch.tensor([0, 0]))

    assert found.kl.tolist() == approx([np.log((1 + 2 * np.e) / (1 + np.e)), np.inf])
    exchanged = diverge(Head(), Head(), others, logits, torch.tensor([0, 0]))
    assert exchanged.forward_kl[0] == approx(found.kl[0])


def test_recorded_log_probabilities_masks_and_rewards(store):
    model, rows = save_model("m"), mixed_rows()[:6]
    offsets, rewards = [0.0, 0.5, 0.0, 0.0, 0.01, 9.0], [1, 1, 0, 1, 0.5, 0.5]
    lines = records(rows)
    for number, (line, row) in enumerate(zip(lines, rows, strict=True)):
        everything, targets = log_probs(reference_model(model), row)
        line |= {"sampled": (everything.gather(1, targets)[:, 0] - offsets[number]).tolist(), "group": number // 2}
        line |= {"finish": "length" if number == 5 else "stop", "score": rewards[number]}

    columns = {"logprobs": "sampled", "truncated": "finish", "reward": "score"}
    outcome = evaluated(store, "drift", {"m": model}, lines, **columns, max_log_ratio=1.1)

    (metrics,), (comparison,) = outcome.summary.metrics, outcome.summary.comparisons
    assert outcome.lines("m")["log_ratio"] == approx([0, 1, 0, 0, 1.19, 180], abs=1e-3)
    assert metrics["abs_log_ratio"] == approx(2.19 / metrics["targets"], rel=1e-3)
    assert [metrics[name] for name in ("rows", "masked_rows", "rows_past_limit")] == [5, 1, 1]
    assert (metrics["zero_advantage_groups"], metrics["groups"]) == (2, 3)
    assert "kl" not in metrics and sum(outcome.summary.views[0].series["m"]) == metrics["targets"]
    assert comparison.verdict.endswith("Advantage is zero in 2 of 3 groups.")
    assert "1 of 6 rows are masked" in outcome.spec.caveats[-1]
    gate = {f"max_{name}": 1 for name, estimate in comparison.estimates.items() if estimate.ci95}
    assert len(store.prepare(write_recipe("drift", {"m": model}, lines, gate, **columns)).document.spec.gate) == 5


def test_columns_read_the_same_from_a_csv_file(store):
    Path("rows.csv").write_text(
        'prompt,completion,group,lp,cut,won\nhi,#,a,[-1.5],FALSE,TRUE\nhi,##,a,"[-1, -2]",0,1.0\n'
    )

    outcome = evaluated(
        store,
        "drift",
        {"m": save_model("m")},
        {"source": "rows.csv", "group": "group"},
        logprobs="lp",
        truncated="cut",
        reward="won",
    )

    assert (outcome.lines("m")["reference_log_prob"], outcome.lines("m")["reward"]) == ([-1.5, -3], [1, 1])


@pytest.mark.parametrize(
    ("row", "params", "message"),
    [
        ({}, {}, "needs a policy and a reference"),
        ({"lp": [-1.0]}, {"logprobs": "lp"}, "`lp` of row 0 has 1 value for 2 targets"),
        ({"lp": [0.3, 0.9]}, {"logprobs": "lp"}, "not a list of log-probabilities"),
        ({"lp": [None, -1]}, {"logprobs": "lp"}, "not a list of log-probabilities"),
        ({"lp": [-1, -1], "cut": "maybe"}, {"logprobs": "lp", "truncated": "cut"}, "`cut` of row 0 is 'maybe'"),
        ({"lp": [-1, -1], "cut": True}, {"logprobs": "lp", "truncated": "cut"}, "every row is truncated"),
        ({"lp": [-1, -1], "r": 1}, {"logprobs": "lp", "reward": "r"}, "belongs to no group"),
        ({"lp": [-1, -1], "r": "nan", "group": "g"}, {"logprobs": "lp", "reward": "r"}, "`r` of row 0 is 'nan'"),
    ],
)
def test_columns_that_cannot_work_are_refused_at_prepare(store, row, params, message):
    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe("drift", {"m": save_model("m")}, [{"tokens": [5, 6, 7]} | row], **params))


def test_models_with_different_tokenizers_are_refused(store):
    models = {"a": save_model("a"), "b": save_model("b", tokenizer_size=280)}

    with pytest.raises(BadInputError, match="a cannot read the tokens of b"):
        store.prepare(write_recipe("drift", models, battery()))


@pytest.mark.parametrize("sampling", [{"temperature": 0.5}, {"temperature": 0.5, "top_p": 0.6}, {"temperature": 0}])
@pytest.mark.parametrize("column", ["logprobs", "model_logprobs"])
def test_a_model_does_not_drift_from_its_own_samples_however_they_were_drawn(store, sampling, column):
    models = {"baseline": save_model("base")}
    store.slice(draw(store, models, **sampling).source, name="answers")

    outcome = evaluated(store, "drift", models, {"source": "store:answers"}, logprobs=column)

    assert outcome.summary.metrics[0]["largest_log_ratio"] < 1e-4
    assert outcome.spec.params["temperature"] == (
        0.5 if (sampling, column) == ({"temperature": 0.5}, "logprobs") else 1
    )
    with pytest.raises(BadInputError, match="can be compared only at"):
        evaluated(store, "drift", models, {"source": "store:answers"}, logprobs=column, temperature=0.7)
