"""`like`, and `dtype`, `chat_template` and `system` for one model, against plain transformers."""

from pathlib import Path

import pytest
import torch
from pytest import approx

from artifactstore.caveats import caveats_of
from evaluators.engine import loading
from manifests.errors import BadInputError
from tests.support.in_process import evaluated, write_recipe
from tests.support.scoring import plain_scores
from tests.support.tiny_models import (
    CHAT_TEMPLATE,
    SENTENCES,
    reference_model,
    save_adapter,
    save_model,
    tiny_tokenizer,
)

TEXTS = [{"text": each} for each in SENTENCES]
TURNS = [
    [{"role": "user", "content": each[:12]}, {"role": "assistant", "content": each[12:].strip()}] for each in SENTENCES
]
CHATS = [{"messages": each} for each in TURNS]


@pytest.fixture
def base(monkeypatch):
    monkeypatch.setattr(loading, "_held", [])
    return save_model(Path("base"), "llama")


def spec_for(store, models, rows=CHATS, evaluator="matched-nll", **params):
    return store.prepare(write_recipe(evaluator, models, rows, **params)).document.spec


def system(text):
    return {"role": "system", "content": text}


def test_a_model_runs_in_its_own_dtype_and_every_reader_is_told(store, base):
    found = evaluated(
        store, "matched-nll", {"baseline": base, "half": {"like": "baseline", "dtype": "bfloat16"}}, TEXTS
    )

    whole, half = (found.lines(name)["loss"] for name in ("baseline", "half"))
    as_run = evaluated(store, "matched-nll", {"half": base}, TEXTS, dtype="bfloat16").lines("half")["loss"]
    assert whole == approx(plain_scores(reference_model(base), found.token_rows["baseline"])[0], rel=1e-6)
    assert half == approx(plain_scores(reference_model(base).to(torch.bfloat16), found.token_rows["half"])[0], 1e-3)
    assert half == as_run != approx(whole, rel=1e-6)
    assert found.spec.models[1].description == "LlamaForCausalLM, stored in float32, run in bfloat16"
    assert [caveat.text for caveat in caveats_of(found.spec)] == [
        "The weights of half are stored in float32, and run in bfloat16.",
        "The figures of half come from running in bfloat16.",
    ]


def test_drift_holds_two_dtypes_at_once(store, base):
    models = {"baseline": base, "half": {"like": "baseline", "dtype": "bfloat16"}}

    (metrics,) = evaluated(store, "drift", models, TEXTS).summary.metrics

    assert 1e-9 < metrics["kl"] < 1e-2


def test_the_dtype_that_all_have_makes_a_copy(store, base):
    spec = spec_for(store, {"baseline": base, "same": {"like": "baseline", "dtype": "float32"}})

    assert spec.models[0].weights == spec.models[1].weights


def test_two_system_prompts_give_one_paired_verdict_in_nats_per_token(store, base):
    models = {"baseline": {"source": base, "system": "hello"}, "terse": {"like": "baseline", "system": "the old mill"}}
    rows = [{"messages": [system("the river"), *TURNS[0]]}, *CHATS[1:]]

    found = evaluated(store, "matched-nll", models, rows, gate={"max_delta_nll": 0})

    for name, prompt in (("baseline", "hello"), ("terse", "the old mill")):
        written = [tiny_tokenizer().apply_chat_template([system(prompt), *each], tokenize=False) for each in TURNS]
        assert [tiny_tokenizer().decode(row.tokens).strip() for row in found.token_rows[name]] == [
            each.strip() for each in written
        ]
    losses = [sum(plain_scores(reference_model(base), found.token_rows[name])[0]) for name in models]
    (comparison,) = found.summary.comparisons
    assert comparison.metric == "delta_nll" and comparison.headline.ci95
    assert comparison.headline.value == approx((losses[1] - losses[0]) / sum(found.lines("terse")["targets"]), abs=1e-6)
    assert [caveat.text for caveat in caveats_of(found.spec)] == [
        "In 1 row of s, the system prompt of baseline takes the place of the row's own.",
        "In 1 row of s, the system prompt of terse takes the place of the row's own.",
        'The figures of baseline come from the system prompt "hello".',
        'The figures of terse come from the system prompt "the old mill".',
    ]


@pytest.mark.parametrize(
    ("template", "metric"),
    [("Hello. " + CHAT_TEMPLATE, "delta_nll"), (CHAT_TEMPLATE.replace("<|over|>", "<|end|>"), "delta_bits_per_byte")],
)
def test_another_template_pairs_by_token_only_if_the_targets_are_the_same(store, base, template, metric):
    Path("other.jinja").write_text(template)
    models = {"baseline": base, "other": {"like": "baseline", "chat_template": "other.jinja"}}

    found = evaluated(store, "matched-nll", models, CHATS)

    assert found.spec.models[1].weights.chat_template == template
    assert found.summary.comparisons[0].metric == metric
    for name, source in (("baseline", CHAT_TEMPLATE), ("other", template)):
        written = tiny_tokenizer().apply_chat_template(TURNS[0], chat_template=source, tokenize=False)
        assert tiny_tokenizer().decode(found.token_rows[name][0].tokens).strip() == written.strip()


def test_a_model_may_keep_its_own_template_or_take_anothers(store, base):
    tuned = save_model(Path("tuned"), "llama", seed=1)
    (tuned / "chat_template.jinja").write_text(own := "Hello. " + CHAT_TEMPLATE)
    models = {
        "baseline": base,
        "tuned": {"source": tuned, "chat_template": "tuned"},
        "swapped": {"like": "baseline", "chat_template": "tuned"},
    }

    spec = spec_for(store, models)

    assert [model.weights.chat_template for model in spec.models] == [None, own, own]
    assert spec.cells[0].tokens.artifact != spec.cells[1].tokens.artifact == spec.cells[2].tokens.artifact


def test_like_follows_chains_and_globs_and_an_adapter_has_its_bases_settings(store, base):
    for seed in (1, 2):
        save_adapter(Path(f"sweep/{seed}"), base, seed)
    models = {
        "baseline": {"source": base, "system": "hello"},
        "half": {"like": "run", "dtype": "bfloat16"},
        "run": {"base": "baseline", "adapter": "sweep/*"},
        "other": {"like": "half", "system": "world"},
    }

    found = {model.name: model.weights for model in spec_for(store, models).models}

    assert found["other.2"].adapter == found["run.2"].adapter != found["run.1"].adapter
    assert [(found[name].dtype, found[name].system) for name in ("run.1", "half.1", "other.1")] == [
        (None, "hello"),
        ("bfloat16", "hello"),
        ("bfloat16", "world"),
    ]


@pytest.mark.parametrize(
    ("keys", "recipe", "words"),
    [
        ({"like": "basline"}, {}, "like `basline`, which is no model"),
        ({"like": "other"}, {}, "leads back to `other`"),
        ({"like": "baseline", "source": "base"}, {}, "another model's weights"),
        ({"like": "baseline", "dtype": "bf16"}, {}, "line 4: models.other.dtype"),
        ({"like": "baseline", "system": "hello"}, {"rows": TEXTS}, "`system` would have no effect"),
        ({"like": "baseline", "chat_template": "baseline"}, {"rows": TEXTS}, "`chat_template` would have no effect"),
        ({"like": "baseline", "chat_template": "missing.jinja"}, {}, "missing.jinja cannot be read"),
        ({"like": "baseline", "system": "hello"}, {"evaluator": "drift"}, "must agree"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(store, base, keys, recipe, words):
    with pytest.raises(BadInputError, match=words):
        spec_for(store, {"baseline": base, "other": keys}, **recipe)
