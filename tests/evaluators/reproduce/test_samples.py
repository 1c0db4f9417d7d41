"""Each token of a sample must be the one that its seed draws."""

import json

import pytest
import torch

from evaluators.engine.sampling import Sampler
from evaluators.generate.teacher_forcing import ForcedSampler
from tests.support.in_process import write_recipe
from tests.support.reproducing import TEXTS, computed, findings_for, signed, summarised
from tests.support.sampling import draw, read_jsonl

PROMPTS = [{"prompt": text} for text in TEXTS[:6]]
WAYS = [{}, {"temperature": 0}, {"temperature": 0.7, "top_p": 0.8}]
NOT_DRAWN = "the tokens are not those that their seeds draw"


def prepared(store, models, **params):
    one = {"baseline": models["baseline"]}
    return store.prepare(write_recipe("generate", one, PROMPTS, **{"max_new_tokens": 12} | params)).document


def with_samples(folder, change):
    samples = read_jsonl(folder / "samples.jsonl")
    change(samples)
    (folder / "samples.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples))
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_the_models_own_samples_from_other_draws_are_caught(store, models, way, dtype):
    """Their log-probabilities are the model's, so only the seeds can tell."""
    document = prepared(store, models, dtype=dtype, **way)
    other = prepared(store, models, dtype=dtype, **way | {"seed": 1, "temperature": way.get("temperature") or 1})
    honest = summarised(store, document, computed(store, document))
    seeds = [each["seed"] for each in read_jsonl(honest / "samples.jsonl")]
    picked = summarised(store, document, computed(store, other))
    with_samples(picked, lambda samples: [each.update(seed=seed) for each, seed in zip(samples, seeds, strict=True)])

    assert findings_for(store, signed(store, document, honest)).outcome == "reproduced"
    assert NOT_DRAWN in findings_for(store, signed(store, document, picked)).differences[0]


def shorter(sample):
    for name in ("completion_ids", "logprobs", "model_logprobs"):
        sample[name].pop()


EDITS = {
    "`text` differs": lambda sample: sample.update(text="42"),
    "`prompt_ids` differs": lambda sample: sample["prompt_ids"].append(7),
    "`model_logprobs` differs": lambda sample: sample["model_logprobs"].__setitem__(3, -0.1),
    "`completion_ids` differs": shorter,
    NOT_DRAWN: lambda sample: sample["completion_ids"].__setitem__(-1, (sample["completion_ids"][-1] + 99) % 300),
    "`completion_ids` differs in": lambda sample: sample["completion_ids"].__setitem__(2, 10**12),
}


def test_one_change_to_one_sample_is_caught(store, models):
    document = prepared(store, models)
    chunks = computed(store, document)
    for words, change in EDITS.items():
        folder = with_samples(summarised(store, document, chunks), lambda samples, change=change: change(samples[4]))

        differences = findings_for(store, signed(store, document, folder)).differences

        assert any(words in each and each.endswith("1 row (5)") for each in differences), (words, differences)


def test_a_correction_round_and_drift_from_its_samples_reproduce(store, models):
    first = draw(store, models, n=2, temperature=0.5)
    retry = first.verdicts("v.jsonl", [("q0", 0)]) | {"template": "{{ prompt }} {{ feedback }}"}
    recorded = {"source": first.source}
    for evaluator, rows, params in (
        ("generate", retry, {"max_new_tokens": 4}),
        ("drift", recorded, {"logprobs": "logprobs"}),
    ):
        document = store.prepare(write_recipe(evaluator, models, rows, **params)).document
        result = signed(store, document, summarised(store, document, computed(store, document)))

        assert findings_for(store, result, rows=3).outcome == "reproduced"


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0, 1), (0.7, 0.9), (1.5, 0.5)])
def test_a_token_misses_by_no_more_than_the_logits_were_moved(temperature, top_p):
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(3000, 40, generator=generator)).bfloat16().float()  # with ties
    uniforms = torch.rand(3000, generator=generator).double()
    moved = logits + 0.05 * torch.randn(logits.shape, generator=generator).sign()
    tokens = Sampler(temperature, top_p, ()).draw(moved, uniforms.tolist())[:, 0]
    forced = ForcedSampler(temperature, top_p, (), {})

    misses = forced.rate(logits.clone(), tokens, uniforms)[:, 2]
    of_others = forced.rate(logits.clone(), tokens.roll(1), uniforms)[:, 2]

    assert 0 < misses.max() <= 0.05
    assert (of_others > 0.05).float().mean() > 0.85
