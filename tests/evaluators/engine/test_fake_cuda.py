"""The fast paths on tensors that say they are on a GPU and hold no numbers.

torch then raises for a tensor left on the CPU, and for any step that would make the host wait for a value.
"""

from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from evaluators.engine import kv_cache, long_rows
from evaluators.engine.attention import Rule
from evaluators.engine.forward import Batch
from evaluators.engine.model import Head, Model
from evaluators.engine.pieces import Prefixes, padded, windows
from tests.support.scoring import mixed_rows, token_row
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
GPU = torch.device("cuda", 0)


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # torch has no fake of it
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield


def on_the_gpu(module, precision="float32"):
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            tensors |= {name: torch.empty_like(each, device=GPU) for name, each in tensors.items() if each is not None}
    return Model(module, GPU, precision, 64, head=Head.described_by(module.get_output_embeddings(), module.config))


def assert_scores_stay_on_the_gpu(model, rows, lay_out):
    pieces, carry = [piece for row in rows for piece in windows(row, 4096, 4096)], defaultdict(deque)
    scored = 0
    for layout in lay_out([piece.tokens for piece in pieces]):
        batch = Batch(pieces, layout, carry)
        with model.running():
            scores = batch.scores(model)
        assert {(each.device, each.shape) for each in scores} == {(GPU, batch.targets.shape)}
        scored += len(batch.targets)
    assert scored == sum(row.targets for row in rows)


@pytest.mark.parametrize("shape", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize(
    "lay_out", [lambda rows: padded(rows, 256), lambda rows: Prefixes(rows).trees(64)], ids=["padded", "tree"]
)
def test_scores(request, shape, lay_out):
    module = tiny_model(shape)
    request.getfixturevalue("fake")
    rows = [row for row in mixed_rows() if row.targets > 1]  # torch computes a tensor of one element for real

    assert_scores_stay_on_the_gpu(on_the_gpu(module), rows, lay_out)


def test_a_long_row_in_blocks(request):
    module = tiny_model("gemma2", max_position_embeddings=2048)
    request.getfixturevalue("fake")
    model = on_the_gpu(module)
    model.attends_in_blocks = True

    assert_scores_stay_on_the_gpu(
        model, [token_row(0, [1] * (long_rows.LONGEST_WHOLE + 9))], lambda rows: padded(rows, 1)
    )


@pytest.mark.parametrize(("window", "cap"), [(None, None), (8, 30.0)])
def test_the_paged_cache(fake, window, cap):
    query, keys, values = (torch.empty(size, device=GPU) for size in [(2, 4, 16), (40, 2, 16), (40, 2, 16)])
    pages = kv_cache.Pages([keys, values], capacity=6)
    for name in "abc":
        pages.add(name, [keys, values], np.arange(40))
    pages.remove(["a"])

    found = kv_cache.PagedAttention(pages, {"b": 39, "c": 39})(query, keys[:2], values[:2], Rule(0.25, window, cap))

    assert (found.device, found.shape) == (GPU, query.shape)
