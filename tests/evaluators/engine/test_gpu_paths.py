"""What only a GPU does, done on the CPU: its tile sizes and branches, long rows in linear memory, and TF32."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from evaluators import drift
from evaluators.engine import kv_cache, long_rows
from evaluators.engine.attention import Rule
from evaluators.engine.loading import load_models
from evaluators.engine.sampling import Completion, Sampler
from tests.support.families import save_family
from tests.support.scoring import checked, chunk_of, engine_scores, mixed_rows, plain_scores, token_row
from tests.support.tiny_models import VOCABULARY, model_files, reference_model, save_model

WIDE = {"vocab_size": 20_000, "max_position_embeddings": 2048}  # two of a GPU's tiles of the head


def random_rows(lengths, shared=0, vocabulary=VOCABULARY):
    random = np.random.default_rng(0)
    prefix = random.integers(vocabulary, size=shared).tolist()
    return [token_row(n, prefix + random.integers(vocabulary, size=size).tolist()) for n, size in enumerate(lengths)]


@pytest.mark.parametrize("shape", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("lengths", "shared", "batching"),
    [([20, 150, 140], 0, "padded batches"), ([20, 150, 7], 100, "prefix tree"), ([600, 30], 700, "prefix tree")],
    ids=["unshared", "short tiles", "tall tiles"],
)
def test_scores(tmp_path, as_on_a_gpu, shape, lengths, shared, batching):
    files = model_files(save_model(tmp_path, shape, tokenizer_size=None, **WIDE))
    rows = random_rows(lengths, shared, WIDE["vocab_size"])

    (losses, correct, path), check = checked(engine_scores, files, rows, context=2048)

    expected = plain_scores(reference_model(tmp_path), rows)
    assert (losses, correct) == (approx(expected[0], rel=1e-5), expected[1])
    assert (path, check.gave_way) == (f"{batching}, fused activations, tiled head", ())


def test_kl(tmp_path, as_on_a_gpu):
    folders = [save_model(tmp_path / str(seed), "llama", seed, tokenizer_size=None, **WIDE) for seed in (0, 1)]
    (row,) = random_rows([50], vocabulary=WIDE["vocab_size"])
    ids = torch.tensor(row.tokens[None, :-1]).long()
    ours, theirs = (reference_model(folder)(ids).logits.detach().log_softmax(-1) for folder in folders)

    chunk, params = chunk_of([row], *map(model_files, folders)), drift.Params(context=128, stride=128)
    table, check = checked(drift.compute, chunk, params)

    assert table["kl"].to_pylist() == approx([float((ours.exp() * (ours - theirs)).sum())], rel=1e-4)
    assert not check.gave_way


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.2)])
def test_samples(tmp_path, as_on_a_gpu, dtype, tolerance):
    (model,) = load_models([model_files(save_model(tmp_path, "mistral", tokenizer_size=None))], dtype, "cpu")
    drawn, reference = [Completion(row, 8, row.row) for row in mixed_rows()], reference_model(tmp_path)

    path = Sampler(1.0, 1.0, []).complete(model, drawn, lambda finished: None)

    assert path == "paged cache, fused activations"
    for each in drawn:
        logprobs = reference(torch.tensor([each.tokens[:-1]])).logits[0, -8:].log_softmax(-1)
        assert each.logprobs == approx(logprobs[range(8), each.ids].tolist(), abs=tolerance)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_paged_cache_keeps_large_attention_scores_in_float32(autocast):
    """Qwen 2.5's keys have a bias of some hundreds, so its scores are large and their differences small."""
    torch.manual_seed(0)
    query, keys, values = torch.randn(1, 4, 16) + 20, torch.randn(40, 2, 16) + 100, torch.randn(40, 2, 16)
    query, keys, values = query.bfloat16(), keys.bfloat16(), values.bfloat16()
    pages = kv_cache.Pages([keys, values], capacity=2)
    pages.add("one", [keys, values], np.arange(40))
    by_head = [each.double().transpose(0, 1) for each in (query, keys, values)]
    exact = F.scaled_dot_product_attention(*by_head, scale=0.07, enable_gqa=True).transpose(0, 1)

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = kv_cache.PagedAttention(pages, {"one": 39})(query, keys[-1:], values[-1:], Rule(0.07))

    assert (found - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    "message",
    ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"],
)
def test_each_of_cuda_s_ways_to_run_out_of_memory_halves_the_batch(tmp_path, as_on_a_gpu, message):
    files, rows = model_files(save_model(tmp_path, tokenizer_size=None)), random_rows([30] * 8)
    (model,) = load_models([files], "float32", "cpu")

    def allocate(module, inputs):
        if len(inputs[0]) > 2:
            raise RuntimeError(message)

    model.module.transformer.h[1].register_forward_pre_hook(allocate)

    assert engine_scores(files, rows)[0] == approx(plain_scores(reference_model(tmp_path), rows)[0], rel=1e-5)


def test_a_driver_s_error_is_not_blamed_on_a_fast_path(tmp_path):
    files, errors = model_files(save_model(tmp_path, tokenizer_size=None)), [RuntimeError("CUDA error: unknown error")]
    (model,) = load_models([files], "float32", "cpu")

    def fail_once(module, inputs):
        if errors:
            raise errors.pop()

    model.module.transformer.h[1].register_forward_pre_hook(fail_once)

    with pytest.raises(RuntimeError, match="CUDA error"):
        engine_scores(files, mixed_rows())


class LargestTensor(TorchFunctionMode):
    """It counts the scores of fused attention too, which some of CUDA's kernels hold."""

    elements = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        output = function(*arguments, **options or {})
        if function is F.scaled_dot_product_attention:
            self.elements = max(self.elements, arguments[0][..., 0].numel() * arguments[1].shape[-2])
        if isinstance(output, torch.Tensor):
            self.elements = max(self.elements, output.numel())
        return output


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gemma4_text", "lfm2"])
def test_a_row_twice_as_long_takes_twice_the_memory(tmp_path, as_on_a_gpu, family):
    own, largest = save_family(tmp_path, family, max_position_embeddings=4096), []
    load_models([model_files(tmp_path)], "float32", "cpu")

    for length in (2 * long_rows.LONGEST_WHOLE + 1, long_rows.LONGEST_WHOLE + 2):
        with LargestTensor() as seen:
            losses, _, _ = engine_scores(model_files(tmp_path), random_rows([length]), context=4096)
        largest.append(seen.elements)

    assert largest[0] <= 2.1 * largest[1]
    assert losses == approx(plain_scores(own, random_rows([length]))[0], rel=1e-5)


@pytest.mark.parametrize(("precision", "setting"), [("float32", "ieee"), ("bf16-mixed", "ieee"), ("tf32", "tf32")])
def test_tf32_is_on_only_when_asked_for_and_is_recorded(tmp_path, precision, setting):
    files, seen = model_files(save_model(tmp_path, tokenizer_size=None)), set()
    (model,) = load_models([files], precision, "cpu")
    assert model.precision == precision.replace("tf32", "float32"), "a CPU has no TF32"
    model.precision = precision  # as on a GPU
    settings = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    model.module.transformer.h[0].register_forward_hook(lambda *_: seen.update(s.fp32_precision for s in settings))
    torch.set_float32_matmul_precision("medium")  # as a loader might

    _, check = checked(engine_scores, files, mixed_rows(), precision)

    assert (seen, torch.backends.mkldnn.matmul.fp32_precision, check.precision) == ({setting}, "ieee", precision)
    torch.set_float32_matmul_precision("highest")
