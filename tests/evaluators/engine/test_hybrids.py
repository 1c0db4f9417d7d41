"""Convolutions, the delta rule, attention sinks and reused keys share prefixes and are sampled in batches."""

import dataclasses

import numpy as np
import pytest
import torch
from pytest import approx

from evaluators.engine import cpu_kernels, devices, experts, kv_cache, recurrence, sampling
from evaluators.engine.loading import load_models
from evaluators.engine.sampling import Completion, Sampler
from evaluators.generate.teacher_forcing import ForcedSampler
from tests.support.families import save_family
from tests.support.scoring import checked, engine_scores, mixed_rows, plain_scores, token_row
from tests.support.tiny_models import VOCABULARY, model_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REUSED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHAPES = {
    "qwen3_5": {},
    "lfm2": {"conv_bias": True},
    "gpt_oss": {},
    "gemma4_text": REUSED_KEYS | {"num_kv_shared_layers": 2},
}
STOPS = list(range(0, VOCABULARY, 12))


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Several batches, and sequences that enter a running one."""
    sizes = devices.Sizes(batch_tokens=64, short_tile=8, tall_tile=32, attention_keys=64, head_rows=50, head_columns=96)
    monkeypatch.setattr(devices, "_CPU", sizes)
    monkeypatch.setitem(sampling.SLOTS, "cpu", 5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each shape's files and its own model. A random delta rule would forget within a token, and hide a wrong state."""
    found = {}
    for shape, overrides in SHAPES.items():
        own = save_family(folder := tmp_path_factory.mktemp(shape), shape, **overrides)
        for name, tensor in own.named_parameters():
            if name.endswith(("A_log", "sinks", "conv.bias")):
                tensor.normal_(-4 if name.endswith("A_log") else 1)
        own.save_pretrained(folder)
        found[shape] = folder, own
    return found


def branching_rows():
    """Of three tokens, so that they part at every depth, often within a convolution's reach of each other."""
    random = np.random.default_rng(0)
    return [token_row(20 + n, random.integers(1, 4, size=random.integers(2, 14))) for n in range(40)]


def own_scores(own, rows):
    return plain_scores(lambda ids: own(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False), rows)[0]


def draw(folder, rows, temperature, dtype="float32", sampler=None):
    (model,) = load_models([model_files(folder)], dtype, "cpu")
    drawn = [Completion(row, 8, row.row) for row in rows]
    sampler = sampler or Sampler(temperature, 1.0, STOPS)
    path, check = checked(sampler.complete, model, drawn, lambda finished: None)
    return drawn, path, check


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tree_gives_the_model_s_own_losses(saved, shape):
    (folder, own), rows = saved[shape], mixed_rows() + branching_rows()

    (losses, _, path), check = checked(engine_scores, model_files(folder), rows)

    assert losses == approx(own_scores(own, rows), rel=2e-5)
    assert path.startswith("prefix tree") and not check.gave_way


@pytest.mark.parametrize("shape", SHAPES)
def test_batched_greedy_samples_are_those_of_generate(saved, shape):
    (folder, own), rows = saved[shape], [*mixed_rows()[3:], *branching_rows()[:6], token_row(99, [7], spans=())]

    drawn, path, check = draw(folder, rows, temperature=0.0)

    assert path.startswith("paged cache") and not check.gave_way
    for each in drawn:
        ids = torch.tensor(each.row.tokens[None]).long()
        options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": STOPS, "pad_token_id": 0}
        assert each.tokens == own.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_seed_gives_the_same_sample_alone_and_to_a_reader(saved, shape, monkeypatch):
    folder, rows = saved[shape][0], mixed_rows()[-6:]
    together, *_ = draw(folder, rows, temperature=1.0)
    forced = ForcedSampler(1.0, 1.0, STOPS, {each.row.row: [each.ids] for each in together})

    followed, path, _ = draw(folder, rows, 1.0, sampler=forced)
    monkeypatch.setattr(kv_cache, "_free_bytes", lambda device: 0)
    alone, *_ = draw(folder, rows, temperature=1.0)

    assert [each.ids for each in alone] == [each.ids for each in together]
    assert path.startswith("prefix tree") and not any(map(any, forced.misses))
    for ours, theirs in zip(together, followed, strict=True):
        assert ours.logprobs == approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype"), [("qwen3_5", "bfloat16"), ("qwen3_5", "bf16-mixed"), ("gpt_oss", "bfloat16")]
)
def test_half_precision_and_a_gpu_s_branches_stay_on_the_fast_paths(saved, shape, dtype, monkeypatch):
    monkeypatch.setattr(devices, "_CPU", dataclasses.replace(devices._CPU, gpu=dtype == "bf16-mixed"))

    _, path, check = draw(saved[shape][0], mixed_rows()[-5:], 1.0, dtype)

    assert path.startswith("paged cache") and not check.gave_way


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_experts_on_the_engine_s_products_give_their_own_output(tmp_path, family):
    own = save_family(tmp_path, family)
    module = next(filter(experts.is_gated_experts, own.modules()))
    given = torch.randn(200, 32), torch.rand(200, 4).argsort(1)[:, :2], torch.rand(200, 2)
    expected = module(*given)

    forward = experts.experts_forward(module, cpu_kernels.linear)

    for rows in (1, 200):
        torch.testing.assert_close(forward(*(each[:rows] for each in given)), expected[:rows])
    torch.testing.assert_close(module(*given), expected)


def test_a_state_that_is_lost_is_caught(saved, monkeypatch):
    folder, rows = saved["qwen3_5"][0], mixed_rows()[-5:]
    sound, *_ = draw(folder, rows, temperature=1.0)
    add = recurrence.States.add
    monkeypatch.setattr(recurrence.States, "add", lambda self, owner, held: add(self, owner, [held[0], held[1] * 0]))

    again, _, check = draw(folder, rows, temperature=1.0)

    assert check.gave_way == ("paged cache",)
    assert [each.ids for each in again] == [each.ids for each in sound]


def test_a_recurrence_that_the_engine_does_not_know_takes_no_tree(tmp_path):
    save_family(tmp_path, "bamba")

    assert load_models([model_files(tmp_path)], "float32", "cpu")[0].batching == "padded batches"


def test_reused_keys_are_cached_once(saved):
    (model,) = load_models([model_files(saved["gemma4_text"][0])], "float32", "cpu")
    with model.running():
        *_, last = kv_cache._prefilled(model, [Completion(row, 1, 0) for row in mixed_rows()], 5)

    pages = kv_cache.Pages(last.keys_and_values, capacity=1)

    assert (len(pages.by_layer), len(pages.pools)) == (8, 4)
