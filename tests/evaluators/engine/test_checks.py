"""Faults that a few tokens cannot show are planted in the fast paths. Each is caught, and the numbers come right."""

import numpy as np
import pytest
import torch
from pytest import approx

from artifactstore.checking import CellChecks
from evaluators import activations, drift
from evaluators.drift import divergence
from evaluators.engine import check_rows, cpu_kernels, kv_cache, model
from evaluators.engine.attention import TreeAttention
from evaluators.engine.check_rows import Candidates, Coverage
from evaluators.engine.loading import load_models
from evaluators.engine.pieces import Pair
from evaluators.engine.sampling import Completion, Sampler
from manifests.errors import ArtstoreError
from tests.support.scoring import checked, chunk_of, engine_scores, mixed_rows, plain_scores, token_row
from tests.support.tiny_models import VOCABULARY, model_files, reference_model, save_model, tiny_model

ROWS = mixed_rows()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return model_files(save_model(tmp_path_factory.mktemp("llama"), "llama", tokenizer_size=None))


@pytest.fixture(scope="module")
def exact(llama):
    return plain_scores(reference_model(llama.checkpoint), ROWS)[0]


def plant_in_tree(monkeypatch, where, factor=1.05):
    """`where` picks among a tree's lines."""
    attend = TreeAttention.__call__

    def faulty(self, *given):
        output = attend(self, *given)
        output[torch.from_numpy(where(self._tree)[self._tree.carried :])] *= factor
        return output

    monkeypatch.setattr(TreeAttention, "__call__", faulty)


def past_100(tree):
    return tree.positions > 100


def under_a_shared_prefix(tree):
    """The first line of a branch that leaves a prefix of 20 tokens or more."""
    return (np.diff(tree.positions, prepend=-1) != 1) & (tree.positions >= 20)


def test_the_result_says_what_was_checked(llama):
    (_, _, path), check = checked(engine_scores, llama, ROWS)

    assert path.startswith("prefix tree")
    assert (check.rows, check.shared_prefix) == ((4, 8, 12), 40)
    assert (check.longest, check.precision, check.gave_way) == (119, "float32", ())
    assert 0 < check.worst_error <= check.tolerance < 1e-4


@pytest.mark.parametrize("where", [past_100, under_a_shared_prefix])
def test_a_fault_in_the_tree_is_caught(llama, exact, monkeypatch, where):
    plant_in_tree(monkeypatch, where)
    reported = []

    (losses, _, path), check = checked(engine_scores, llama, ROWS, advance=reported.append)

    assert losses == approx(exact, rel=1e-5)
    assert path.startswith("padded batches") and check.gave_way == ("prefix tree",)
    assert sum(reported) == sum(len(row.tokens) for row in ROWS)


def test_a_fault_only_in_bfloat16_is_caught(llama, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_onednn_has", lambda dtype: False)  # so that every processor takes one path
    linear = cpu_kernels.linear
    sound, check = checked(engine_scores, llama, ROWS, "bfloat16")
    assert not check.gave_way

    def faulty(inputs, weight, bias):
        output = linear(inputs, weight, bias)
        return output * 1.03 if output.dtype == torch.bfloat16 else output

    monkeypatch.setattr(cpu_kernels, "linear", faulty)
    assert not checked(engine_scores, llama, ROWS)[1].gave_way
    (losses, _, path), check = checked(engine_scores, llama, ROWS, "bfloat16")

    assert check.gave_way == ("float32 products",) and "fused activations" in path
    assert losses == approx(sound[0], rel=1e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bf16-mixed"])
@pytest.mark.parametrize("shape", ["gpt2", "gemma2", "mixtral"])
def test_rounding_is_not_taken_for_a_fault(tmp_path, shape, dtype):
    _, check = checked(engine_scores, model_files(save_model(tmp_path, shape, tokenizer_size=None)), ROWS, dtype)

    assert (check.precision, check.gave_way) == (dtype, ())
    assert check.tolerance < (0.02 if dtype == "float16" else 0.2)


def test_rows_of_a_few_tokens_keep_the_tree_when_attention_scores_are_in_the_thousands(tmp_path):
    """Pythia's are. torch rounds them less in a row of a few tokens alone than in any batch."""
    tiny, random = tiny_model("gpt_neox", hidden_size=256, num_attention_heads=2), np.random.default_rng(0)
    for layer in tiny.gpt_neox.layers:
        layer.attention.query_key_value.weight.data.view(2, 3, -1)[:, 1] *= 0.02  # so that the keys are all alike
        layer.attention.query_key_value.bias.data.view(2, 3, -1)[:, :2, 32:] = 30  # where RoPE does not turn them
    tiny.save_pretrained(tmp_path)
    files = model_files(tmp_path)

    for number in range(20):
        _, check = checked(engine_scores, files, [token_row(number, random.integers(VOCABULARY, size=5))])
        assert not check.gave_way and check.tolerance < 1e-2


def test_logits_so_large_that_bfloat16_rounds_them_by_nats_are_still_sampled_in_pages(tmp_path):
    tiny = tiny_model("gpt_neox")
    tiny.get_output_embeddings().weight.data += 30 * torch.randn(32)  # the same for every token, as Pythia has learnt
    tiny.save_pretrained(tmp_path)
    (loaded,) = load_models([model_files(tmp_path)], "bfloat16", "cpu")
    drawn = [Completion(row, 8, row.row) for row in ROWS]

    path, check = checked(Sampler(1.0, 1.0, []).complete, loaded, drawn, lambda finished: None)

    assert path.startswith("paged cache") and not check.gave_way


def test_the_check_makes_no_copy_of_the_head(tmp_path):
    """That of a large model is a gigabyte."""
    folder = save_model(tmp_path, "llama", tokenizer_size=None, vocab_size=8192, hidden_size=256)
    (loaded,) = load_models([model_files(folder)], "bfloat16", "cpu")

    with loaded.untouched(), torch.profiler.profile(profile_memory=True) as profile:
        loaded.own_outputs(torch.arange(40)[None], np.arange(40), last=16)

    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < loaded.head.layer.weight.nbytes


def test_a_fault_in_the_head_is_caught(llama, exact, monkeypatch):
    load_models([llama], "float32", "cpu")
    linear = model.linear
    monkeypatch.setattr(model, "linear", lambda *given: linear(*given) * 1.001)

    (losses, _, path), check = checked(engine_scores, llama, ROWS)

    assert losses == approx(exact, rel=1e-5)
    assert check.gave_way == ("tiled head",) and path.endswith("the model's own logits")


def test_a_nan_that_only_a_fast_path_gives_is_computed_again(llama, exact, monkeypatch):
    rows = [*ROWS, token_row(13, [9] * 5)]
    plant_in_tree(monkeypatch, lambda tree: (tree.positions == 3) & (np.roll(tree.positions, -1) == 0), torch.nan)

    assert engine_scores(llama, rows)[0][:-1] == approx(exact, rel=1e-5)


def test_a_model_that_gives_other_numbers_on_long_rows_each_time_fails(llama):
    (loaded,) = load_models([llama], "float32", "cpu")
    loaded.module.model.norm.register_forward_hook(lambda _, inputs, output: output + torch.randn_like(output))

    with pytest.raises(ArtstoreError, match="different numbers each time"):
        engine_scores(llama, ROWS)


def test_hidden_states_are_checked(llama, monkeypatch):
    def pooled():
        return activations.compute(chunk_of(ROWS, llama), activations.Params(pool=("last",)))["last"].to_pylist()

    sound = pooled()
    plant_in_tree(monkeypatch, past_100)

    found, check = checked(pooled)

    np.testing.assert_allclose(found, sound, atol=1e-4)
    assert check.gave_way == ("prefix tree",)


@pytest.mark.parametrize("fault", ["prefix tree", "KL by tiles"])
def test_kl_is_checked(llama, tmp_path, monkeypatch, fault):
    other = model_files(save_model(tmp_path, "llama", seed=1, tokenizer_size=None))

    def kl():
        return drift.compute(chunk_of(ROWS, llama, other), drift.Params(context=128, stride=128))["kl"].to_pylist()

    (sound, check), diverge = checked(kl), divergence.diverge
    assert not check.gave_way
    if fault == "prefix tree":
        plant_in_tree(monkeypatch, under_a_shared_prefix)
    else:
        monkeypatch.setattr(divergence, "diverge", lambda *given: (d := diverge(*given))._replace(kl=d.kl * 1.01))

    found, check = checked(kl)

    assert found == approx(sound, rel=1e-5)
    assert check.gave_way == (fault,)


@pytest.mark.parametrize("fault", ["past 100", "shared prefix"])
def test_samples_are_checked_and_drawn_again(llama, monkeypatch, fault):
    def draw():
        drawn = [Completion(row, 128 - len(row.tokens), row.row) for row in (ROWS[3], *ROWS[-2:])]
        Sampler(1.0, 1.0, []).complete(*load_models([llama], "float32", "cpu"), drawn, lambda finished: None)
        return [each.ids for each in drawn], np.concatenate([each.logprobs for each in drawn])

    (ids, logprobs), check = checked(draw)
    assert (check.longest, check.shared_prefix, check.gave_way) == (127, 49, ())
    if fault == "past 100":
        mask = kv_cache.PagedAttention._mask
        monkeypatch.setattr(kv_cache.PagedAttention, "_mask", lambda self, window: mask(self, 100))
    else:
        plant_in_tree(monkeypatch, under_a_shared_prefix, 2)

    (again, their_logprobs), check = checked(draw)

    assert check.gave_way == ("paged cache",)
    assert again == ids and their_logprobs == approx(logprobs, abs=1e-4)


def test_a_later_chunk_is_checked_only_for_what_is_new_in_it(llama):
    cell, random = CellChecks(), np.random.default_rng(0)

    def chunk(length, shared=0):
        prefix = random.integers(VOCABULARY, size=shared).tolist()
        rows = [token_row(n, [*prefix, n, *random.integers(VOCABULARY, size=length)]) for n in range(3)]
        return checked(engine_scores, llama, rows, cell=cell)[1]

    assert chunk(30).longest == 30
    assert chunk(30) is None
    assert chunk(10, shared=15).shared_prefix == 15
    assert chunk(10, shared=15) is None
    assert chunk(100).longest == 100


@pytest.mark.parametrize(
    ("lengths", "least", "checked"),
    [([420, 430, 480, 410], [1] * 4, {1: 422, 2: 480}), ([900, 990, 940, 950], [800, 890, 840, 850], {2: 840, 3: 850})],
    ids=["scored", "generated"],
)
def test_questions_after_the_same_shots_are_checked_in_two_passes(lengths, least, checked):
    pairs = [Pair(0, 1, 400), Pair(1, 2, 390), Pair(2, 3, 380)]

    choice = Coverage(sum(lengths), 1).choose(Candidates(np.array(lengths), np.array(least), pairs, work=1))

    assert choice.lengths == checked
    assert choice.reach >= min(max(lengths), check_rows.ALWAYS)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("chunks", [1, 10, 300])
@pytest.mark.parametrize("order", ["rising", "equal"])
def test_beyond_its_least_the_check_stays_within_its_share(order, chunks, passes):
    longest = np.linspace(600, 8000, chunks).astype(int) if order == "rising" else np.full(chunks, 8000)
    coverage, tokens = Coverage(int(4 * longest.sum()), passes), 0

    for length in longest:
        choice = coverage.choose(Candidates(np.full(4, length), np.ones(4, int), [Pair(0, 1, 20)], work=1))
        coverage.add(choice)
        tokens += sum(choice.lengths.values())

    least = check_rows.ALWAYS + 20 + check_rows.PAST_THE_FORK
    assert 0 <= (tokens - least) * passes * check_rows._PLAIN_COST <= 0.03 * 4 * longest.sum()
    assert chunks < 300 or coverage.reach > 2 * check_rows.ALWAYS


def test_a_row_that_would_not_be_checked_is_checked_if_it_gives_nan(llama, exact, monkeypatch):
    def faulty(self, ids, **inputs):
        output = states(self, ids, **inputs)
        if "position_ids" in inputs:  # in a tree
            output[(ids == 9) & (inputs["position_ids"] == 3)] = torch.nan
        return output

    load_models([llama], "float32", "cpu")
    states = model.Model.states
    monkeypatch.setattr(model.Model, "states", faulty)

    (losses, _, _), check = checked(engine_scores, llama, [*ROWS, token_row(13, [9] * 5)])

    assert losses[:-1] == approx(exact, rel=1e-5) and check.gave_way == ("prefix tree",)


def test_the_check_of_one_model_does_not_cover_another_in_the_same_cell(llama, tmp_path):
    other, cell = model_files(save_model(tmp_path / "other", "llama", seed=1, tokenizer_size=None)), CellChecks()

    checks = [checked(engine_scores, each, ROWS, cell=cell)[1] for each in (llama, llama, other)]

    assert [bool(check) for check in checks] == [True, False, True]
