import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from tests.support import nanogpt
from tests.support.cli import artstore, artstore_json

SHAPE = {"vocab_size": 40, "block_size": 16, "n_embd": 16, "n_layer": 2, "n_head": 4, "bias": False}
RECIPE = f"""
evaluator = "matched-nll"
[models]
converted = "ckpt.pt"
own = {{ source = "ckpt.pt", loader = "{nanogpt.__file__}:build" }}
[slices.ids]
source = "ids.jsonl"
"""


def test_a_pickle_scores_as_the_model_that_was_saved_both_converted_and_through_its_loader():
    torch.manual_seed(0)
    model = nanogpt.build(SHAPE)
    torch.save({"model": model.state_dict(), "model_args": SHAPE}, "ckpt.pt")
    rows = [torch.randint(40, (length,)) for length in (2, 7, 16)]
    Path("ids.jsonl").write_text("".join(json.dumps({"tokens": row.tolist()}) + "\n" for row in rows))
    Path("artstore.toml").write_text(RECIPE)

    artstore("prepare")
    artstore("approve", "spec.json", "--yes")
    artstore("eval", "--worker")

    losses = torch.cat([F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="none") for row in rows])
    scores = {cell["model"]: cell["metrics"]["nll"] for cell in artstore_json("result", "spec.json")["cells"]}
    assert scores == pytest.approx(dict.fromkeys(("converted", "own"), losses.mean().item()), rel=1e-5)
