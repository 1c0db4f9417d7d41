"""GGUF files against the models that they were made from, transformers' own reader, and llama.cpp."""

import json
import os
import shutil
import struct
import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
from pytest import approx

from artifactstore.caveats import caveats_of
from artifactstore.checkpoints.gguf import TYPES, read_gguf
from manifests.errors import BadInputError
from tests.support.binding import bind_all, bind_one, paths_in
from tests.support.cli import artstore
from tests.support.hub.server import Hub
from tests.support.in_process import evaluated, write_recipe
from tests.support.quantised import own_model, save_gguf
from tests.support.scoring import mixed_rows, plain_scores, records, token_row
from tests.support.tiny_models import SENTENCES, VOCABULARY, reference_model, save_adapter, save_model

ROWS = mixed_rows()[2:5]
LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True}),
    "llama 3": (
        "llama",
        {"head_dim": 32, "rope_parameters": LLAMA_3 | {"rope_type": "llama3", "factor": 32.0, "rope_theta": 5e5}},
    ),
    "qwen2 with yarn": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}},
    ),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6}
        | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default"}}},
    ),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("plain"), "llama")


def losses(store, file, rows=ROWS):
    return evaluated(store, "matched-nll", {"m": file}, records(rows)).lines("m")["loss"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_in_float32_is_the_model_that_it_was_made_from(store, family):
    shape, settings = FAMILIES[family]
    folder = save_model("plain", shape, **settings)
    original, file = reference_model(folder), save_gguf("model-F32.gguf", folder)

    assert losses(store, file) == approx(plain_scores(original, ROWS)[0], rel=2e-6)
    model = bind_one(store, file)
    assert (model.parameters, model.quantisation) == (original.num_parameters(), None)


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_reads_the_file_as_the_same_model(store, family):
    shape, settings = FAMILIES[family]
    file = save_gguf("model.gguf", save_model("plain", shape, **settings))
    Path("text").write_text(" ".join(SENTENCES * 4))
    options = "-f text -c 128 -b 128 --chunks 1 -t 1 -fa off -ctk f32 -ctv f32 --kl-divergence-base logits"

    subprocess.run(["llama-perplexity", "-m", file, *options.split()], capture_output=True, check=True)

    # After the tokens, each position of the second half has a scale, an offset and log-probabilities in 16 bits.
    tokens = np.fromfile("logits", np.int32, 128, offset=20)
    saved = np.fromfile("logits", [("scale", "f4"), ("offset", "f4"), ("codes", "u2", VOCABULARY)], offset=20 + 4 * 128)
    theirs = -(saved["scale"] * saved["codes"][np.arange(63), tokens[65:]] + saved["offset"])
    ours = losses(store, file, [token_row(end, tokens[:end], end - 1) for end in range(66, 129)])
    assert ours == approx(theirs, abs=0.01)  # its GELU is a table in float16


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_quantised_file_equals_transformers_own_reading_and_says_what_is_measured(store, plain, kind):
    file = save_gguf(f"best-{kind}.gguf", plain, kind)
    models = {"baseline": plain, "q": {"source": file, "tokenizer": "baseline"}}

    outcome = evaluated(store, "matched-nll", models, records(ROWS))

    assert outcome.lines("q")["loss"] == approx(plain_scores(own_model(file), ROWS)[0], rel=2e-6)
    assert outcome.lines("q")["loss"] != approx(outcome.lines("baseline")["loss"], rel=1e-5)
    (caveat,), (baseline, quantised) = caveats_of(outcome.spec), outcome.spec.models
    assert caveat.weakens and caveat.text.startswith(
        f"The weights of q are in GGUF {kind}, dequantised and run in float32; llama.cpp also quantises activations"
    )
    assert quantised.parameters == baseline.parameters == outcome.spec.memory_bytes / 4
    assert "gguf" in outcome.spec.evaluator.libraries
    assert store.add(file).facts == {
        "architecture": "llama",
        "parameters": baseline.parameters,
        "quantisation": f"GGUF {kind}",
    }


def test_a_lora_runs_on_a_gguf_base(store, plain):
    base, adapter = save_gguf("base.gguf", plain, "Q4_0"), save_adapter("lora", plain)

    found = losses(store, {"base": base, "adapter": adapter})

    assert found == approx(plain_scores(own_model(base, adapter), ROWS)[0], rel=2e-6)


def test_a_bare_file_takes_the_tokenizer_and_the_end_tokens_of_the_model_that_has_its_vocabulary(store, plain):
    file, other = str(save_gguf("q.gguf", plain, "Q4_0")), str(save_model("other", tokenizer_size=280))
    tuned = {"base": "plain", "adapter": str(save_adapter("lora", plain))}
    named = {"named": {"source": file, "tokenizer": "tuned"}, "second": {"source": file, "tokenizer": "named"}}

    bare, *models = bind_all(store, {"bare": file} | named | {"baseline": other, "plain": str(plain), "tuned": tuned})

    assert bare.weights == models[0].weights == models[1].weights
    assert {"model.gguf", "tokenizer.json", "generation_config.json"} < set(paths_in(store, bare.weights.checkpoint))
    for models in ({"q": file, "other": other}, {"q": {"source": file, "tokenizer": other}}):
        with pytest.raises(BadInputError, match="made with another tokenizer: id 280 is"):
            bind_all(store, models)
    with pytest.raises(BadInputError, match="the model has no tokenizer"):
        store.prepare(write_recipe("matched-nll", {"q": file}, [{"text": "hello world"}]))


def test_a_file_beside_its_source_changes_nothing_and_several_must_be_told_apart(store, plain):
    folder, before = Path(shutil.copytree(plain, "run")), bind_one(store, plain)
    save_gguf("run/a.gguf", plain), save_gguf("run/b.gguf", plain, "Q8_0")

    assert bind_one(store, folder) == before
    assert [each.name for each in bind_all(store, {"q": "run/*.gguf"})] == ["q.a", "q.b"]
    (folder / "model.safetensors").unlink()
    with pytest.raises(BadInputError, match=r"several files that may be the weights: a\.gguf, b\.gguf"):
        bind_one(store, folder)
    assert store.add(folder).kind == "files"


def test_one_file_of_a_repository_on_the_hub_is_the_same_model(store, plain, tmp_path):
    file = save_gguf("best-Q4_0.gguf", plain, "Q4_0")
    with closing(Hub()) as hub:
        hub.write("lab/model-GGUF", {file.name: file.read_bytes(), "best-Q8_0.gguf": os.urandom(100_000)})
        environment = os.environ | hub.environment(tmp_path / "home", xet=False)
        artstore("add", f"hf://lab/model-GGUF/{file.name}", "--name", "q4", env=environment)

    assert "GGUF Q4_0" in artstore("show", "q4").stdout
    assert bind_one(store, "store:q4") == bind_one(store, file)


def test_the_table_of_types_is_the_packages_and_it_can_dequantise_each():
    for number, (name, elements, size) in TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert (kind.name, *gguf.GGML_QUANT_SIZES[kind]) == (name, elements, size)
        assert gguf.dequantize(np.zeros((1, size), np.uint8), kind).shape == (1, elements)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-100], "is truncated: it has"),
        (lambda data: data[:500], "ends inside its header"),
        (lambda data: b"", "ends inside its header"),
        (lambda data: b"<!DOCTYPE html>" + data, "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "of version 1"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
    ],
)
def test_a_file_that_is_not_whole_is_neither_stored_nor_bound(store, plain, change, message):
    file = save_gguf("q.gguf", plain, "Q4_0")
    file.write_bytes(change(file.read_bytes()))

    for use in (store.add, lambda source: bind_one(store, source)):
        with pytest.raises(BadInputError, match=f"q.gguf .*{message}"):
            use(file)


def test_a_damaged_header_is_read_or_refused_and_never_crashes(plain):
    from artifactstore.checkpoints.gguf_models import config_of, renamed_tensors

    file, random = save_gguf("q.gguf", plain, "Q4_0"), np.random.default_rng(0)
    data, refused = file.read_bytes(), 0
    end = min(tensor.start for tensor in read_gguf(file, "q").tensors.values())
    for place in [*random.integers(700, size=300), *random.integers(end - 1200, end, size=300)]:
        file.write_bytes(data[:place] + random.bytes(1) + data[place + 1 :])
        try:
            header = read_gguf(file, "q")
            json.dumps(config_of(header), allow_nan=False), renamed_tensors(header)
        except BadInputError:
            refused += 1
    assert 200 < refused < 600


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"metadata": {"general.architecture": "clip"}}, "architecture is `clip`, and only these"),
        ({"metadata": {"general.type": "adapter"}}, "holds llama.cpp's `adapter`"),
        ({"metadata": {"split.count": 3}}, "one part of a split model"),
        ({"metadata": {"llama.expert_count": 8}}, "sets llama.expert_count"),
        ({"metadata": {"llama.feed_forward_length": [64, 32]}}, r"feed_forward_length to \[64, 32\]"),
        ({"metadata": {"llama.rope.dimension_count": 4}}, "only a part of each head"),
        ({"metadata": {"llama.rope.scaling.type": "longrope", "llama.rope.scaling.factor": 2.0}}, "by `longrope`"),
        ({"tensors": {"rope_freqs.weight": np.full(4, 2, "f4")}}, "not Llama 3's"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4, "f4")}}, "1 unused tensor: model.layers.0.attn_sinks"),
    ],
)
def test_what_would_be_passed_over_is_refused_by_name_and_can_be_stored(store, plain, added, message):
    file = save_gguf("q.gguf", plain, **added)

    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe("matched-nll", {"q": file}, records(ROWS)))
    assert store.add(file).manifest.size == file.stat().st_size


def test_files_are_not_averaged(store, plain):
    stored = store.add(save_gguf("q.gguf", plain)).digest

    with pytest.raises(BadInputError, match="nor be averaged"):
        store.average([stored, stored])
