"""Every fast path gives the numbers of a plain, unbatched forward pass."""

import dataclasses

import numpy as np
import pytest
import torch
from pytest import approx

from evaluators.engine import cpu_kernels, devices, forward
from evaluators.engine.loading import load_models
from evaluators.engine.model import Head
from evaluators.engine.pieces import Piece
from evaluators.engine.sampling import Completion, Sampler
from manifests.errors import ArtstoreError
from tests.support.scoring import checked, engine_scores, mixed_rows, plain_scores, token_row
from tests.support.tiny_models import SHAPES, model_files, reference_model, save_model, tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """Several batches, attention tiles and head tiles, even for tiny inputs."""
    sizes = devices.Sizes(batch_tokens=64, short_tile=8, tall_tile=32, attention_keys=64, head_rows=50, head_columns=96)
    monkeypatch.setattr(devices, "_CPU", sizes)
    monkeypatch.setattr(devices, "_GPU", dataclasses.replace(sizes, gpu=True))


def saved(folder, shape="gpt2", **overrides):
    return model_files(save_model(folder, shape, tokenizer_size=None, **overrides))


def assert_plain(files, rows, **options):
    losses, correct, path = engine_scores(files, rows, **options)
    expected = plain_scores(reference_model(files.checkpoint), rows)
    assert (losses, correct) == (approx(expected[0], rel=1e-5), expected[1])
    return path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_architecture_scores_as_its_own_forward_pass_does(tmp_path, shape, device):
    path = assert_plain(saved(tmp_path, shape), mixed_rows(), device=device)

    assert "tiled head" in path
    assert ("padded batches" if shape == "mamba" else "prefix tree") in path


@pytest.mark.parametrize("shape", ["gpt2", "gemma2"])
def test_padded_batches_score_the_same(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(forward, "LONG_ROW", 0)
    monkeypatch.setattr(forward, "WORTHWHILE_SAVING", 1)

    assert "padded batches" in assert_plain(saved(tmp_path, shape, pad_token_id=0), mixed_rows())


def test_a_wide_window_slides(tmp_path):
    assert "prefix tree" in assert_plain(saved(tmp_path, "mistral", sliding_window=40), mixed_rows())


def test_a_model_with_attention_of_its_own_falls_back_to_padding(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4})

    assert "padded batches" in assert_plain(saved(tmp_path, "bloom"), mixed_rows())


def test_a_tree_that_would_be_wrong_gives_way(tmp_path, monkeypatch):
    monkeypatch.setattr("evaluators.engine.probe._may_use_a_tree", lambda model, ids: True)

    assert "padded batches" in assert_plain(saved(tmp_path, "mamba"), mixed_rows())


def test_longrope_rows_do_not_feel_their_neighbours(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 1e4}
    files = saved(tmp_path, "llama", rope_parameters=rope | {"original_max_position_embeddings": 32, "factor": 4.0})

    assert "one row at a time" in assert_plain(files, mixed_rows())


def test_an_unknown_cap_is_noticed_even_when_the_probe_s_logits_are_small(tmp_path, monkeypatch):
    monkeypatch.setattr(Head, "described_by", lambda layer, config: Head(layer))
    files = saved(tmp_path, "gemma2", final_logit_softcapping=30.0, initializer_range=0.02)

    assert "the model's own logits" in assert_plain(files, mixed_rows())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("avx2_only", [False, True])
@pytest.mark.parametrize("shape", ["gpt2", "gemma2", "mamba"])
def test_each_processor_gets_its_kernels_for_scoring_and_for_decoding(tmp_path, monkeypatch, shape, avx2_only):
    """Packed weights replace the plain ones, unless the model reads them, as Mamba does."""
    monkeypatch.setattr(cpu_kernels, "AVX2_ONLY", avx2_only)
    files, onednn = saved(tmp_path, shape), "oneDNN products" if shape == "mamba" else "packed oneDNN weights"
    (model,), drawn = load_models([files], "float32", "cpu"), [Completion(mixed_rows()[2], 4, 0)]

    path, check = checked(Sampler(0, 1, []).complete, model, drawn, lambda finished: None)
    assert path.endswith(onednn) and not check.gave_way
    with model.running():
        emptied = [each for each in model.module.parameters() if each.untyped_storage().nbytes() == 4]
    assert bool(emptied) == (shape != "mamba")

    assert ("fused activations" if avx2_only else onednn) in assert_plain(files, mixed_rows())


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["bfloat16", "bf16-mixed"])
def test_a_product_through_float32_rounds_as_one_in_bfloat16_does(monkeypatch, weights):
    monkeypatch.setattr(cpu_kernels, "_onednn_has", lambda dtype: False)
    monkeypatch.setattr(cpu_kernels, "_MOST_WIDENED", 64 * 30)
    torch.manual_seed(0)
    given = [torch.randn(shape).to(weights) for shape in ((2, 20, 64), (100, 64), (100,))]
    exact = torch.nn.functional.linear(*(each.bfloat16().double() for each in given))

    with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
        found = cpu_kernels.linear(*given)

    assert found.dtype == torch.bfloat16
    assert (found == exact.bfloat16()).float().mean() > 0.999


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "bf16-mixed"])
def test_half_precision_is_close_to_float32_but_really_used(tmp_path, dtype, device):
    files, rows = saved(tmp_path, "llama"), mixed_rows()
    exact, _ = plain_scores(reference_model(tmp_path), rows)

    losses, _, path = engine_scores(files, rows, dtype, device=device)

    assert losses == approx(exact, rel=2e-2)
    assert losses != approx(exact, rel=1e-5)
    assert "prefix tree" in path


def test_greedy_continuations_are_all_argmax(tmp_path):
    files = saved(tmp_path, "llama")
    ids = reference_model(tmp_path).generate(torch.tensor([[7, 8, 9]]), max_new_tokens=30, eos_token_id=None)

    assert engine_scores(files, [token_row(0, ids[0].tolist(), 3)])[1] == [30]


def test_among_equal_logits_only_the_lowest_id_is_the_argmax():
    layer = torch.nn.Linear(4, 300, bias=False).requires_grad_(False)
    layer.weight.zero_()[[100, 101, 200]] = 1

    scores = Head(layer).score(torch.ones(4, 4), np.array([200, 100, 101, 0]))

    assert scores.is_argmax.tolist() == [False, True, False, False]


@pytest.mark.parametrize("tiled", [True, False])
def test_a_line_that_is_asked_about_many_tokens_enters_the_head_once(monkeypatch, tiled):
    random, layer, heights = np.random.default_rng(0), torch.nn.Linear(8, 300).requires_grad_(False), []
    lines, states = random.integers(120, size=900) * 3, torch.from_numpy(random.normal(size=(360, 8))).float()
    logits = layer(states)[lines]
    tokens = np.where(random.random(900) < 0.3, logits.argmax(1), random.integers(300, size=900))
    score = Head._score_block
    monkeypatch.setattr(Head, "_score_block", lambda *given: heights.append(len(given[1])) or score(*given))

    scores = Head(layer).score(states[lines], tokens, lines) if tiled else Head().score(logits, tokens, lines)

    assert sum(heights) == len(set(lines))
    assert scores.loss.numpy() == approx(-logits.log_softmax(1)[range(900), tokens].numpy(), rel=1e-5)
    assert scores.is_argmax.tolist() == (logits.argmax(1).numpy() == tokens).tolist()


def test_a_shared_prefix_is_computed_once_and_the_head_never_whole(tmp_path, already_checked):
    files, prefix = saved(tmp_path), list(range(100))
    rows = [token_row(number, prefix + [200 + number] * 21, 100) for number in range(10)]
    (model,), computed = load_models([files], "float32", "cpu"), []
    model.module.transformer.h[0].register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].shape[1]))
    model.head_module.register_forward_hook(lambda *_: pytest.fail("whole logits were made"))

    assert_plain(files, rows)

    assert len(computed) > 2
    assert sum(computed) == 100 + 10 * 20


def test_progress_adds_up_to_the_rows_tokens(tmp_path):
    rows, reported = mixed_rows(), []

    engine_scores(saved(tmp_path), rows, context=32, stride=8, advance=reported.append)

    assert len(reported) > 2
    assert sum(reported) == sum(len(row.tokens) for row in rows)


def test_nan_fails_and_names_the_first_row_that_has_it(tmp_path):
    model = tiny_model("llama")
    model.model.embed_tokens.weight.data[319] = torch.nan
    model.save_pretrained(tmp_path)
    rows = [token_row(number, [1, token, 3, 4]) for number, token in enumerate([2, 5, 319, 6, 319])]

    with pytest.raises(ArtstoreError, match=r"NaN or infinity, first on the row with id r2$"):
        engine_scores(model_files(tmp_path), rows)


@pytest.mark.parametrize("device", DEVICES)
def test_out_of_memory_is_retried_with_smaller_batches(tmp_path, device):
    files = saved(tmp_path)
    rows = [token_row(number, [1, 2, 3, 4 + number, 5, 6, 7]) for number in range(40)]
    (model,), room = load_models([files], "float32", device), [20]

    def allocate(module, inputs):
        if inputs[0].shape[1] > room[0]:
            torch.empty(2**50, device=device)

    model.module.transformer.h[1].register_forward_pre_hook(allocate)
    assert_plain(files, rows, device=device)

    room[0] = 1
    with pytest.raises(RuntimeError, match="memory"):
        engine_scores(files, rows, device=device)


@pytest.mark.parametrize("batching", ["prefix tree", "padded batches"])
def test_taps_see_each_module_s_own_output_and_nothing_later_runs(tmp_path, batching):
    names = ["transformer.h.0.mlp.c_fc", "transformer.h.0.attn", "transformer.h.0"]
    (model,), reference = load_models([saved(tmp_path)], "float32", "cpu"), reference_model(tmp_path)
    model.batching = batching
    model.module.transformer.h[1].register_forward_pre_hook(lambda *_: pytest.fail("a later block ran"))
    pieces = [Piece(row, row.tokens, np.arange(len(row.tokens))) for row in mixed_rows()]
    expected = {name: [] for name in names}
    for name in names:
        reference.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: expected[name].append((output[0] if "attn" in name else output)[0])
        )
    with torch.no_grad():
        for piece in pieces:
            reference(torch.tensor(piece.tokens)[None])

    def read(batch):
        return batch.tap(model, [*map(model.module.get_submodule, names)], lambda lines: lines[batch.read_lines])

    found = forward.measure([model], pieces, read, lambda tokens: None).outputs

    for name, states in zip(names, found, strict=True):
        np.testing.assert_allclose(states, torch.cat(expected[name]), atol=1e-4)


@pytest.mark.gpu
def test_on_a_gpu_the_host_does_not_wait_for_each_batch(tmp_path, already_checked, recwarn):
    files = saved(tmp_path, "llama")
    load_models([files], "float32", "cuda")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        engine_scores(files, mixed_rows(), device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert sum("synchroniz" in str(each.message) for each in recwarn) <= torch.cuda.device_count()
