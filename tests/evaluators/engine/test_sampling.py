import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from evaluators.engine import kv_cache, sampling
from evaluators.engine.loading import load_models
from evaluators.engine.sampling import Completion, Sampler
from manifests.errors import ArtstoreError
from tests.support.scoring import mixed_rows, token_row
from tests.support.tiny_models import (
    CONTEXT,
    SHAPES,
    VOCABULARY,
    model_files,
    reference_model,
    save_adapter,
    save_model,
    tiny_model,
)

STOPS = list(range(0, VOCABULARY, 25))  # so that lengths vary
PAGED, OWN, NONE = "paged cache", "the model's own cache, one sample at a time", "no cache"


@pytest.fixture(autouse=True)
def few_slots(monkeypatch):
    """Fewer than the rows, so that sequences enter a running batch."""
    monkeypatch.setitem(sampling.SLOTS, "cpu", 5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", tokenizer_size=None)


def prompts():
    return [*mixed_rows(), token_row(99, [7], spans=())]


def complete(files, rows, *, cap=40, temperature=0.0, top_p=1.0, seeds=None, stop=STOPS, dtype="float32"):
    (model,) = load_models([files], dtype, "cpu")
    seeds = seeds or [row.row for row in rows]
    drawn = [Completion(row, min(cap, CONTEXT - len(row.tokens)), seed) for row, seed in zip(rows, seeds, strict=True)]
    return drawn, Sampler(temperature, top_p, stop).complete(model, drawn, lambda tokens: None)


def generated(model, row, cap=40):
    ids = torch.tensor(row.tokens, dtype=torch.long)[None]
    limit = min(cap, CONTEXT - len(row.tokens))
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=limit, eos_token_id=STOPS
    )
    return output[0, ids.shape[1] :].tolist()


def assert_greedy_equals_generate(files, reference, path, rows=None):
    rows = rows or prompts()
    drawn, taken = complete(files, rows)
    assert taken.startswith(path)
    assert [each.ids for each in drawn] == [generated(reference, row) for row in rows]
    return drawn


@pytest.mark.parametrize("shape", SHAPES)
def test_greedy_output_equals_generate_row_by_row(tmp_path, shape):
    folder = save_model(tmp_path / shape, shape, tokenizer_size=None)

    assert_greedy_equals_generate(model_files(folder), reference_model(folder), OWN if shape == "mamba" else PAGED)


def test_an_unmerged_adapter_samples_as_peft_does(tmp_path, llama):
    adapter = save_adapter(tmp_path / "adapter", llama)

    drawn = assert_greedy_equals_generate(model_files(llama, adapter), reference_model(llama, adapter), PAGED)

    assert [each.ids for each in drawn] != [each.ids for each in complete(model_files(llama), prompts())[0]]
    assert {each.stopped for each in drawn} == {True, False}


def test_attention_with_a_bias_of_its_own_uses_the_models_cache(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4})
    folder = save_model(tmp_path / "bloom", "bloom", tokenizer_size=None)

    assert_greedy_equals_generate(model_files(folder), reference_model(folder), OWN)


def test_a_cache_that_does_not_match_the_forward_pass_is_not_used(llama, monkeypatch):
    monkeypatch.setattr(kv_cache.PagedAttention, "_mask", lambda self, window: torch.zeros(1))
    assert_greedy_equals_generate(model_files(llama), reference_model(llama), OWN)

    monkeypatch.setattr(kv_cache, "deepcopy", lambda cache: None)
    assert_greedy_equals_generate(model_files(llama), reference_model(llama), NONE)


def test_longrope_is_not_cached_past_its_original_context(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    shape = SHAPES["llama"] | {"original_max_position_embeddings": 16, "rope_parameters": rope}
    monkeypatch.setitem(SHAPES, "phi3", shape)
    folder = save_model(tmp_path / "phi3", "phi3", tokenizer_size=None)
    row, reference = token_row(0, range(1, 11)), reference_model(folder)
    ids = row.tokens.tolist()
    for _ in range(12):
        ids.append(int(reference(torch.tensor([ids])).logits[0, -1].argmax()))

    for cap, path in ((6, OWN), (12, NONE)):
        (drawn,), taken = complete(model_files(folder), [row], cap=cap, stop=[])
        assert taken.startswith(path)
        assert drawn.tokens == ids[: 10 + cap]


def test_a_prompt_is_read_once_for_all_its_samples_and_finished_ones_cost_nothing(llama):
    (model,) = load_models([model_files(llama)], "float32", "cpu")
    drawn = [Completion(row, 8, seed) for row in (token_row(0, [1] * 50), token_row(1, [2] * 30)) for seed in range(12)]
    read, finished = [], []

    with (
        model.module.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())),
        model.running(),
    ):
        Sampler(1.0, 1.0, range(60))._follow(model, kv_cache.paged(model, drawn, 5), finished.append)

    prefill, *steps = read
    assert (prefill, sum(steps), sum(finished)) == (50 + 30, sum(len(each.ids) - 1 for each in drawn), len(drawn))
    assert len(finished) <= sum(len(each.ids) for each in drawn) // 5 + 8, (
        "a slot stood empty while samples were waiting"
    )


def warped(logits, temperature, top_p):
    return TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits)).log_softmax(-1)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.7, 0.9), (1.5, 0.5)])
def test_pairs_of_sampled_tokens_follow_the_models_distribution(tmp_path, monkeypatch, temperature, top_p):
    monkeypatch.setitem(sampling.SLOTS, "cpu", 500)
    folder = save_model(tmp_path / "model", "llama", tokenizer_size=None, vocab_size=12)
    samples, prompt = 6000, [3, 1, 4]
    logits = reference_model(folder)(torch.tensor([[*prompt, token] for token in range(12)])).logits.detach()
    chances = (warped(logits[:1, -2], temperature, top_p).T + warped(logits[:, -1], temperature, top_p)).exp().flatten()

    rows, seeds = [token_row(0, prompt)] * samples, range(samples)
    drawn, _ = complete(model_files(folder), rows, cap=2, temperature=temperature, top_p=top_p, seeds=seeds, stop=[])

    seen = np.bincount([12 * each.ids[0] + each.ids[1] for each in drawn], minlength=144)
    expected = chances.double().numpy() * samples
    assert not seen[expected == 0].any()
    bins = np.where(expected < 5, expected.argmax(), np.arange(144))
    seen, expected = (np.bincount(bins, counts)[np.unique(bins)] for counts in (seen, expected))
    assert chisquare(seen, expected * samples / expected.sum()).pvalue > 0.01


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 0.8), (2.0, 0.95)])
def test_log_probabilities_are_those_of_the_distribution_drawn_from(llama, temperature, top_p):
    reference = reference_model(llama)

    for each in complete(model_files(llama), prompts(), temperature=temperature, top_p=top_p)[0]:
        logits = reference(torch.tensor([each.tokens[:-1]])).logits[0, -len(each.ids) :].detach()
        places = range(len(each.ids)), each.ids
        assert each.logprobs == pytest.approx(warped(logits, temperature, top_p)[places].tolist(), abs=1e-4)
        assert each.model_logprobs == pytest.approx(logits.log_softmax(-1)[places].tolist(), abs=1e-4)


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_a_token_that_is_ruled_out_is_never_drawn(uniform):
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, [300, 700]] = 0

    token, logprob, _ = Sampler(1.0, 1.0, []).draw(logits, [uniform])[0].tolist()

    assert (token, logprob) == (700 if uniform else 300, pytest.approx(np.log(0.5)))


def test_a_seed_gives_the_same_sample_in_any_batch_and_under_any_cap(llama):
    rows, files = prompts(), model_files(llama)
    together = [each.ids for each in complete(files, rows, temperature=1.0)[0]]

    assert [complete(files, [row], temperature=1.0)[0][0].ids for row in rows] == together
    assert [each.ids for each in complete(files, rows, temperature=1.0, cap=3)[0]] == [ids[:3] for ids in together]


def test_little_memory_changes_no_sample(llama, monkeypatch):
    files = model_files(llama)
    expected = [each.ids for each in complete(files, prompts(), temperature=1.0)[0]]
    draw, calls = Sampler.draw, []

    def fails_once(self, logits, uniforms):
        calls.append(len(uniforms))
        if len(calls) == 10:
            raise torch.OutOfMemoryError
        return draw(self, logits, uniforms)

    monkeypatch.setattr(Sampler, "draw", fails_once)
    assert [each.ids for each in complete(files, prompts(), temperature=1.0)[0]] == expected
    assert max(calls[:10]) == 5 and max(calls[10:]) == 2

    monkeypatch.setattr(kv_cache, "_free_bytes", lambda device: 0)
    assert [each.ids for each in complete(files, prompts(), temperature=1.0)[0]] == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bf16-mixed"])
def test_half_precision_takes_the_fast_path_and_stays_close(llama, dtype):
    drawn, path = complete(model_files(llama), prompts(), temperature=1.0, dtype=dtype)

    assert path.startswith(PAGED)
    for each in drawn:
        logits = reference_model(llama)(torch.tensor([each.tokens[:-1]])).logits[0, -len(each.ids) :]
        assert each.logprobs == pytest.approx(logits.log_softmax(-1)[range(len(each.ids)), each.ids].tolist(), abs=0.2)


@pytest.mark.parametrize(("temperature", "top_p"), [(0.0, 1.0), (1.0, 0.9)])
def test_a_model_that_gives_nan_fails_instead_of_sampling(tmp_path, temperature, top_p):
    model = tiny_model("gpt2")
    model.transformer.wpe.weight.data[20] = torch.nan
    model.save_pretrained(tmp_path / "broken")

    with pytest.raises(ArtstoreError, match=r"NaN.*r3"):
        complete(model_files("broken"), [token_row(3, [1, 2, 3])], temperature=temperature, top_p=top_p, stop=[])
