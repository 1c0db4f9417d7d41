"""A model runs only with exactly its own tensors, and no code that came with it."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from pytest import approx
from safetensors.torch import load_file, save_file
from safetensors.torch import save_model as save_tied

from evaluators.engine.survey import survey
from manifests.errors import BadInputError
from manifests.spec import Loader
from tests.support.scoring import engine_scores, mixed_rows, plain_scores
from tests.support.tiny_models import SHAPES, model_files, reference_model, save_model, tiny_model

ROWS = mixed_rows()
NORM = "transformer.h.1.ln_2.weight"


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return model_files(folder)


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return model_files(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: {k: v for k, v in found.items() if k != NORM}, f"1 missing tensor: {NORM}"),
        (lambda found: found | {"value_head.weight": torch.ones(1)}, "1 unused tensor: value_head.weight"),
        (lambda found: found | {NORM: torch.ones(7)}, rf"1 misshapen tensor: {NORM} \(is \[7\], should be \[32\]\)"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name_at_plan_and_at_load(tmp_path, change, message):
    files = rewrite(save_model(tmp_path), change)

    with pytest.raises(BadInputError, match=message):
        survey([files], "float32")
    with pytest.raises(BadInputError, match=message):
        engine_scores(files, ROWS)


def test_an_old_checkpoint_with_masks_and_no_prefix_is_accepted(tmp_path):
    expected, _ = plain_scores(reference_model(save_model(tmp_path)), ROWS)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    files = rewrite(tmp_path, lambda found: {k.removeprefix("transformer."): v for k, v in found.items()} | masks)

    survey([files], "float32")
    assert engine_scores(files, ROWS)[0] == approx(expected, rel=1e-5)


def test_a_head_that_was_saved_apart_from_its_tied_embedding_is_used(tmp_path):
    files = rewrite(save_model(tmp_path), lambda found: found | {"lm_head.weight": torch.randn(320, 32)})

    survey([files], "float32")
    assert engine_scores(files, ROWS)[0] == approx(plain_scores(reference_model(tmp_path), ROWS)[0], rel=1e-5)


def test_shards_in_half_precision_are_loaded_as_asked(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")

    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    losses, _, _ = engine_scores(model_files(tmp_path), ROWS)
    assert losses == approx(plain_scores(reference_model(tmp_path), ROWS)[0], rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_survey_knows_context_and_memory_without_the_weights(tmp_path, shape):
    outline = survey([model_files(save_model(tmp_path, shape, tokenizer_size=None))], "bfloat16").outlines["model"]

    assert all(parameter.is_meta for parameter in outline.module.parameters())
    assert (outline.context, outline.memory_bytes) == (128, 2 * tiny_model(shape).num_parameters())


def test_code_that_comes_with_a_checkpoint_is_never_run(tmp_path):
    (save_model(tmp_path) / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}

    engine_scores(configure(tmp_path, auto_map=remote, attn_implementation="nobody/no-kernel"), ROWS)
    with pytest.raises(BadInputError, match="no causal language model of type `own`"):
        survey([configure(tmp_path, model_type="own")], "float32")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_is_never_read(tmp_path):
    torch.save(load_file(save_model(tmp_path) / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()

    with pytest.raises(BadInputError, match="missing tensors"):
        engine_scores(model_files(tmp_path), ROWS)


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_published_checkpoints_pass_the_check_and_take_the_fast_paths(name):
    if not isinstance(weights := try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not downloaded")
    files, rows = model_files(Path(weights).parent), ROWS[:4]

    survey([files], "float32")
    losses, _, path = engine_scores(files, rows)

    assert losses == approx(plain_scores(reference_model(files.checkpoint), rows)[0], rel=1e-4)
    assert path.startswith("prefix tree") and path.endswith("tiled head")


RECURRENT = """
import torch

class Recurrent(torch.nn.Module):
    def __init__(self, vocabulary, both_ways):
        super().__init__()
        self.embed = torch.nn.Embedding(vocabulary, 16)
        self.cell = torch.nn.GRU(16, 8 if both_ways else 16, batch_first=True, bidirectional=both_ways)
        self.out = torch.nn.Linear(16, vocabulary)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.cell(self.embed(ids))[0])

def build(config):
    return Recurrent(config["vocab_size"], config["both_ways"])
"""


def own_architecture(folder, source=RECURRENT, both_ways=False):
    config, names = {"vocab_size": 320, "block_size": 200, "both_ways": both_ways}, {}
    exec(RECURRENT, names)
    torch.manual_seed(0)
    model = names["build"](config)
    save_tied(model, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return model, model_files(folder, loader=Loader("build", source))


def test_a_loader_s_model_is_scored_by_its_own_logits(tmp_path):
    model, files = own_architecture(tmp_path)

    losses, correct, path = engine_scores(files, ROWS)

    expected = plain_scores(model, ROWS)
    assert (losses, correct) == (approx(expected[0], rel=1e-5), expected[1])
    assert "the model's own logits" in path


def test_a_loader_runs_in_compute_and_never_at_plan(tmp_path):
    _, files = own_architecture(tmp_path, "raise KeyError('it ran')")

    assert survey([files], "float32").windows(None, None) == (200, 200)
    with pytest.raises(BadInputError, match="The loader failed: KeyError: 'it ran'"):
        engine_scores(files, ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.cell", "self.core", "4 missing tensors: core.bias_hh_l0.*\n4 unused tensors: cell.bias_hh_l0"),
        ("return self.out(", "return 1, self.out(", "returned a tuple"),
    ],
)
def test_a_loader_that_does_not_fit_is_refused(tmp_path, old, new, message):
    with pytest.raises(BadInputError, match=message):
        engine_scores(own_architecture(tmp_path, RECURRENT.replace(old, new))[1], ROWS)


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="not causal"):
        engine_scores(own_architecture(tmp_path, both_ways=True)[1], ROWS)


def test_no_kernel_is_fetched_for_a_model_that_asks_for_one_as_it_is_imported(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("kernels.get_kernel", lambda name, **options: asked.append(name))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neo"}))

    with pytest.raises(BadInputError, match="missing tensors"):
        survey([model_files(tmp_path)], "float32")
    assert asked == []
