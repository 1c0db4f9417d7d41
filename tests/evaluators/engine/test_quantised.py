"""Each quantised format against its own package's forward pass, from the recipe to the rows' losses."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from artifactstore import extras
from artifactstore.caveats import caveats_of
from evaluators.engine.loading import load_models
from manifests.errors import BadInputError
from tests.support.in_process import evaluated, write_recipe
from tests.support.quantised import as_block_fp8, own_model, requantised, save_bitsandbytes, save_compressed
from tests.support.sampling import draw
from tests.support.scoring import checked, engine_scores, mixed_rows, plain_scores, records
from tests.support.tiny_models import model_files, reference_model, save_adapter, save_model

ROWS = mixed_rows()[1:9]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}  # a whole number of groups and blocks
FAST, ALONE = "prefix tree", "one row at a time, torch's own kernels"
FP8 = {"num_bits": 8, "type": "float"}


def compressed(preset, **settings):
    return partial(save_compressed, presets={preset: ["Linear"]}, **settings)


def scheme(**fields):
    return partial(save_compressed, presets={"group": {"targets": ["Linear"]} | fields})


nf4 = partial(save_bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
int8 = partial(save_bitsandbytes, load_in_8bit=True, llm_int8_threshold=2.5)  # so that a tiny model has outliers
mixed = partial(save_compressed, presets={"W4A16": ["re:.*mlp.*_proj"], "W8A16": ["re:.*self_attn.*_proj"]})


def block_fp8(folder, source):
    return as_block_fp8(compressed("FP8_BLOCK")(folder, source))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("plain"), "llama", **WIDE)


def prepared(store, model, **params):
    return store.prepare(write_recipe("matched-nll", {"q": model}, records(ROWS), **params)).document.spec


@pytest.mark.parametrize(
    ("save", "name", "path"),
    [
        (compressed("W4A16"), "compressed-tensors W4A16", FAST),
        (compressed("W4A16_ASYM"), "compressed-tensors W4A16", FAST),
        (mixed, "compressed-tensors W4A16 and W8A16", FAST),
        (scheme(weights=FP8 | {"strategy": "channel"}), "compressed-tensors FP8 W8A16", FAST),
        (compressed("FP8"), "compressed-tensors FP8 W8A8", ALONE),
        (compressed("FP8_DYNAMIC"), "compressed-tensors FP8 W8A8", ALONE),
        (compressed("W8A8", ignore=()), "compressed-tensors W8A8", ALONE),
        (scheme(weights=FP8, input_activations=FP8 | {"dynamic": True}), "compressed-tensors FP8 W8A8", ALONE),
        (nf4, "bitsandbytes NF4", FAST),
        (partial(save_bitsandbytes, load_in_4bit=True), "bitsandbytes FP4", FAST),
        (int8, "bitsandbytes int8", ALONE),
    ],
)
def test_a_scheme_equals_its_own_package_however_rows_are_chunked(store, plain, save, name, path):
    folder = save("quantised", plain)

    outcome = evaluated(store, "matched-nll", {"q": folder}, records(ROWS), chunk_rows=5)

    (model,), (metrics,), losses = outcome.spec.models, outcome.summary.metrics, outcome.lines("q")["loss"]
    assert losses == approx(plain_scores(own_model(folder), ROWS)[0], rel=2e-6)
    assert losses != approx(plain_scores(reference_model(plain), ROWS)[0], rel=1e-4)
    assert metrics["path"].startswith(path)
    assert model.parameters == reference_model(plain).num_parameters() == store.add(folder).facts["parameters"]
    assert model.quantisation.scheme == name and ("read alone" in model.quantisation.measured) == (path == ALONE)
    assert f"stored in {name}, run in float32" in model.description
    assert caveats_of(outcome.spec)[-1].text == f"The weights of q are in {name}, {model.quantisation.measured}."
    quantisers = {"bitsandbytes", "compressed_tensors", "gguf"} & set(outcome.spec.evaluator.libraries)
    assert quantisers == {name.split()[0].replace("-", "_")}


@pytest.mark.parametrize("preset", ["NVFP4A16", "NVFP4", "MXFP4A16"])
def test_floats_of_four_bits_equal_their_package(store, plain, preset):
    folder = compressed(preset)("quantised", plain)
    own = own_model(folder)  # its weights come out in bfloat16, whatever the model's type

    outcome = evaluated(store, "matched-nll", {"q": folder}, records(ROWS))

    for layer in own.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = layer.weight.data.float()
    assert outcome.lines("q")["loss"] == approx(plain_scores(own, ROWS)[0], rel=2e-6)
    assert outcome.spec.models[0].parameters == reference_model(plain).num_parameters()


def test_block_fp8_is_transformers_weights_with_the_activations_that_it_leaves_out_on_a_cpu(store, plain):
    folder, same_numbers = block_fp8("block", plain), compressed("FP8_BLOCK")("same", plain)

    outcome = evaluated(store, "matched-nll", {"q": folder}, records(ROWS))

    losses, weights_only = outcome.lines("q")["loss"], own_model(folder)
    assert losses == approx(plain_scores(own_model(same_numbers), ROWS)[0], rel=2e-6)
    assert losses != approx(plain_scores(weights_only, ROWS)[0], rel=1e-4)
    (model,) = load_models([model_files(folder)], "float32", "cpu")
    torch.testing.assert_close(model.module.state_dict(), weights_only.state_dict(), rtol=0, atol=0)
    assert outcome.spec.models[0].parameters == weights_only.num_parameters()


def test_int8_would_depend_on_its_batch_and_its_check_stays_as_strict_as_any(plain):
    folder, ids = int8("int8", plain), torch.tensor([ROWS[3].tokens[:17].tolist(), ROWS[1].tokens.tolist()])
    own = own_model(folder)
    assert not torch.allclose(own(ids).logits[0], own(ids[:1]).logits[0], atol=1e-3)

    (together, _, _), check = checked(engine_scores, model_files(folder), ROWS)

    assert together == approx([engine_scores(model_files(folder), [row])[0][0] for row in ROWS], rel=1e-6)
    assert check.worst_error < check.tolerance < 1e-4 and not check.gave_way


@pytest.mark.parametrize("save", [nf4, int8, compressed("W4A16"), compressed("FP8_DYNAMIC")])
def test_loras_on_a_quantised_base_equal_peft_and_leave_it_as_it_was(store, plain, save):
    base, adapters = save("base", plain), [save_adapter("one", plain), save_adapter("two", plain, seed=1, r=2)]
    models = {each.name: {"base": "base", "adapter": each} for each in adapters} | {"base": base}

    outcome = evaluated(store, "matched-nll", models, records(ROWS))

    for name, adapter in zip(models, [*adapters, None], strict=True):
        assert outcome.lines(name)["loss"] == approx(plain_scores(own_model(base, adapter), ROWS)[0], rel=2e-6)


def test_an_adapter_that_reads_the_weights_of_a_quantised_base_is_refused(store, plain):
    with pytest.raises(BadInputError, match="On a quantised base, only a LoRA"):
        prepared(store, {"base": nf4("base", plain), "adapter": save_adapter("dora", plain, use_dora=True)})


@pytest.mark.parametrize("save", [nf4, int8])
def test_bitsandbytes_turns_the_layers_of_gpt2(store, save):
    folder = save("quantised", save_model("gpt2", n_embd=64))

    outcome = evaluated(store, "matched-nll", {"q": folder}, records(ROWS))

    assert outcome.lines("q")["loss"] == approx(plain_scores(own_model(folder), ROWS)[0], rel=2e-6)


def test_experts_in_w4a16_are_the_weights_that_their_package_gives_and_rounded_activations_are_refused(store):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    plain, folder = (save_model(name, "qwen3_moe", **WIDE, **sizes) for name in ("plain", "quantised"))
    scheme, packer = (
        preset_name_to_scheme("W4A16", ["Linear"]),
        BaseCompressor.get_value_from_registry("pack-quantized"),
    )
    dense, stored = (load_file(plain / "model.safetensors") for _ in range(2))
    for name in [name for name in dense if "_proj" in name]:
        scale = dense[name].abs().amax(1, keepdim=True) / 7
        packed = packer.compress({"weight": stored.pop(name), "weight_scale": scale}, scheme)
        stored |= {name.removesuffix("weight") + key: value for key, value in packed.items()}
        dense[name] = packer.decompress(packed, scheme)["weight"]
    save_file(dense, plain / "model.safetensors"), save_file(stored, folder / "model.safetensors")
    group = scheme.model_dump(mode="json")
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    requantised(folder, **settings, quantization_status="frozen", config_groups={"all": group})

    outcome = evaluated(store, "matched-nll", {"q": folder}, records(ROWS))

    assert outcome.lines("q")["loss"] == approx(plain_scores(reference_model(plain), ROWS)[0], rel=2e-6)
    with pytest.raises(BadInputError, match="quantised activations in a mixture of experts"):
        prepared(store, requantised(folder, config_groups={"all": group | {"input_activations": FP8}}))


def test_greedy_samples_with_quantised_activations_are_those_of_generate(store, plain):
    folder = compressed("FP8_DYNAMIC")("quantised", plain)

    own = own_model(folder)
    (folder / "generation_config.json").write_text('{"cache_implementation": "quantized"}')

    drawn = draw(store, {"q": folder}, temperature=0, stop=[], max_new_tokens=6)

    assert "cache_implementation" in " ".join([*drawn.outcome.spec.notes, *drawn.outcome.spec.caveats])
    for row, sample in zip(drawn.outcome.token_rows["q"], drawn.samples, strict=True):
        expected = own.generate(torch.tensor(row.tokens)[None].long(), max_new_tokens=6, do_sample=False)
        assert sample["completion_ids"] == expected[0, len(row.tokens) :].tolist()
    assert "own cache" in drawn.outcome.summary.metrics[0]["path"]


@pytest.mark.parametrize("save", [nf4, int8, compressed("W4A16"), block_fp8])
def test_the_memory_that_is_planned_is_that_of_the_loaded_weights(store, plain, save):
    folder = save("quantised", plain)

    spec = prepared(store, folder, dtype="bfloat16")

    (model,) = load_models([model_files(folder)], "bfloat16", "cpu")
    assert spec.memory_bytes == sum(parameter.nbytes for parameter in model.module.parameters())
    assert engine_scores(model_files(folder), ROWS, "bfloat16")[0] == approx(
        plain_scores(own_model(folder), ROWS)[0], rel=0.05
    )


@pytest.mark.parametrize(
    ("save", "settings", "message"),
    [
        (compressed("W4A16"), {"quant_method": "gptq"}, "quantised by `gptq`"),
        (compressed("FP8"), {"kv_cache_scheme": FP8}, "FP8 W8A8 with a quantised KV cache"),
        (compressed("W4A16"), {"transform_config": {"config_groups": {}}}, "with transforms"),
        (compressed("W4A16"), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse format"),
        (compressed("W4A16"), {"config_groups": {"g": {"format": "marlin-24"}}}, "the format `marlin-24`"),
        (compressed("W4A16"), {"config_groups": 7}, "no `config_groups`"),
        (block_fp8, {"activation_scheme": "static"}, 'activation_scheme = "static"'),
        (block_fp8, {"weight_block_size": None}, "FP8 with no blocks"),
        (block_fp8, {"weight_block_size": [192, 128]}, "not a whole number of blocks"),
        (lambda folder, _: save_model(folder), {"load_in_8bit": True}, "no tensor is quantised"),
    ],
)
def test_a_scheme_that_cannot_be_measured_is_refused_by_name_and_can_be_stored(store, plain, save, settings, message):
    folder = requantised(save("quantised", plain), **settings)

    with pytest.raises(BadInputError, match=message):
        prepared(store, folder)
    assert store.add(folder).kind == "checkpoint"


def test_a_weight_without_its_scales_is_refused(store, plain):
    file = block_fp8("quantised", plain) / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if "0.mlp.up_proj.weight_s" not in name}, file)

    with pytest.raises(BadInputError, match=r"0\.mlp\.up_proj\.weight is quantised, and its scales are missing"):
        prepared(store, file.parent)


def test_a_mean_of_quantised_checkpoints_is_refused(store, plain):
    stored = store.add(block_fp8("quantised", plain)).digest

    with pytest.raises(BadInputError, match="is in block FP8"):
        store.average([stored, stored])


def test_a_missing_extra_names_its_install_command_at_prepare_and_on_a_worker(store, plain, monkeypatch):
    folder = nf4("quantised", plain)
    prepared(store, folder)
    store.approve("spec.json")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)

    with pytest.raises(BadInputError, match="of this spec needs the `bitsandbytes` extra"):
        store.eval("spec.json")
    with pytest.raises(BadInputError, match="bitsandbytes NF4 needs the `bitsandbytes` extra") as caught:
        prepared(store, folder)
    assert 'pip install ".[bitsandbytes]"' in caught.value.hint
    assert not {"bitsandbytes", "compressed_tensors", "gguf"} & set(prepared(store, plain).evaluator.libraries)


def test_planning_an_adapter_imports_bitsandbytes_without_asking_for_a_kernel(plain):
    """peft imports it wherever it is installed, and on some processors it then asks the Hub for code."""
    script = f"""
import kernels, sys
from pathlib import Path
kernels.get_kernel = lambda *arguments, **options: sys.exit("asked for a kernel")
from artifactstore.plugin import ModelFiles
from evaluators.engine.survey import survey
from manifests.spec import Weights
survey([ModelFiles("m", Weights("a", "b"), Path("{plain}"), Path("{save_adapter("lora", plain)}"))], "float32")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path.cwd())

    assert (done.returncode, done.stderr) == (0, "")
