import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

from artifactstore import Store
from manifests.errors import BadInputError, IntegrityError
from manifests.spec import Model
from tests.support.binding import bind_all, bind_one, paths_in
from tests.support.hub.server import Hub
from tests.support.stored import blob_path
from tests.support.weights import LAYER, write_adapter, write_checkpoint, write_safetensors

CLUTTER = ("optimizer.pt", "README.md", "pytorch_model.bin", "training_args.bin", "model.onnx", "modeling.py")
LOADER = "def build(config): ...\nraise RuntimeError('never run at prepare')\n"


def cluttered(folder):
    for name in CLUTTER:
        (folder / name).write_text(name)
    return folder


def sha256(file):
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def test_only_what_loading_needs_is_stored(store):
    folder = cluttered(write_checkpoint("model"))
    (folder / "tokenizer.json").write_text("{}")
    write_checkpoint("model/checkpoint-1", seed=1)

    model = bind_one(store, "model")

    assert paths_in(store, model.weights.checkpoint) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert [artifact.digest for artifact in store.ls()] == [model.weights.checkpoint]
    assert (model.description, model.parameters) == ("toy, float32", 272)


def test_a_model_is_the_same_from_a_folder_a_stored_name_and_another_store(store):
    whole = store.add(cluttered(write_checkpoint("model")), name="whole", facts={"owner": "lab"})
    shutil.copytree("model", "elsewhere/copy")

    model = bind_one(store, "model")

    assert bind_one(store, "store:whole") == bind_one(store, whole.digest) == model
    assert bind_one(Store("other"), "elsewhere/copy") == model


def test_new_weights_at_an_old_path_are_a_new_digest(store):
    before = bind_one(store, write_checkpoint("model", seed=0))

    assert bind_one(store, write_checkpoint("model", seed=1)).weights != before.weights


def test_shards_left_by_an_earlier_save_are_not_bound(store):
    folder = write_checkpoint("model")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    write_safetensors(folder / "model-00001-of-00003.safetensors", {"stale": (9,)})
    index = {"weight_map": {f"{LAYER}.weight": "model-00001-of-00001.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    model = bind_one(store, "model")

    assert "model-00001-of-00003.safetensors" not in paths_in(store, model.weights.checkpoint)
    assert model.parameters == 272


def test_config_and_tokenizer_supply_what_a_lone_file_lacks(store):
    (write_checkpoint("model") / "tokenizer_config.json").write_text("{}")
    (Path("model") / "tokenizer.json").write_text("{}")
    write_safetensors("best.safetensors", {"weight": (2, 2)})
    lone = {"source": "best.safetensors", "config": "model/config.json", "tokenizer": "first"}

    _, model = bind_all(store, {"first": "model", "lone": lone})

    expected = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert paths_in(store, model.weights.checkpoint) == expected
    with pytest.raises(BadInputError, match="which architecture"):
        bind_one(store, "best.safetensors")


def test_damage_in_the_store_is_reported_as_damage(store):
    blob = blob_path(store, store.add(write_checkpoint("model"), name="m").entry("model.safetensors").digest)
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-1])

    with pytest.raises(IntegrityError):
        bind_one(store, "store:m")


def test_expect_pins_a_hash_and_a_parameter_count(store):
    digest = bind_one(store, write_checkpoint("model")).weights.checkpoint

    bind_one(store, "model", expect={"sha256": sha256("model/model.safetensors").upper(), "parameters": 272})
    bind_one(store, "model", expect={"sha256": digest})
    with pytest.raises(IntegrityError, match=sha256("model/model.safetensors")):
        bind_one(store, "model", expect={"sha256": sha256("model/config.json")})
    with pytest.raises(BadInputError, match=r"272 parameters.* 1,000"):
        bind_one(store, "model", expect={"parameters": 1000})


@pytest.mark.parametrize(
    "record",
    [
        lambda digits: {"dataset_sha256": digits},
        lambda digits: {"dataset_manifest_hash": f"sha256:{digits}"},
        lambda digits: {"dataset": {"sha256": digits}},
        lambda digits: {"hashes": {"dataset": digits}},
    ],
)
def test_a_recorded_hash_is_checked_against_the_evidence_named_for_it(store, record):
    Path("right").write_text("what it was trained on")
    Path("wrong").write_text("something else")
    write_checkpoint("model", **record(sha256("right")))

    assert "hash matches" in bind_one(store, "model", {"dataset": store.add("right")}).description
    assert "hash not checked" in bind_one(store, "model", {"review": store.add("wrong")}).description
    with pytest.raises(IntegrityError, match="evidence `dataset`"):
        bind_one(store, "model", {"dataset": store.add("wrong")})


def test_a_loader_is_carried_and_not_run_however_its_file_was_saved(store):
    write_safetensors("own.safetensors", {"weight": (2, 2)})
    Path("model.py").write_text(LOADER, encoding="utf-8-sig", newline="\r\n")

    loader = bind_one(store, "own.safetensors", loader="model.py:build").weights.loader

    assert (loader.function, loader.source) == ("build", LOADER)


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        (LOADER, "model.py", "a file and a function"),
        (LOADER, "model.py:make", "does not define `make`"),
        ("def build(:", "model.py:build", "line 1"),
        ("import os\nfrom layers import Block\n" + LOADER, "model.py:build", "line 2: it imports `layers`"),
        ("#" * 300_000, "model.py:build", "too long"),
    ],
    ids=["no function", "wrong function", "syntax", "sibling", "long"],
)
def test_a_loader_that_is_sure_to_fail_is_refused(store, source, reference, message):
    Path("model.py").write_text(source)
    Path("layers.py").touch()

    with pytest.raises(BadInputError, match=message):
        bind_one(store, write_checkpoint("model"), loader=reference)


def test_an_adapter_is_bound_unmerged_with_the_recipes_scale(store):
    write_checkpoint("base")
    (cluttered(write_adapter("lora")) / "chat_template.jinja").write_text("{{ messages }}")
    tuned = {"base": "baseline", "adapter": "lora"}

    own, scaled, base = bind_all(store, {"own": tuned, "scaled": tuned | {"scale": 0.5}, "baseline": "base"})

    assert own.weights.checkpoint == base.weights.checkpoint
    assert (scaled.weights.adapter, scaled.weights.scale, own.weights.scale) == (own.weights.adapter, 0.5, None)
    assert scaled.description == "LoRA (rank 2, scale 0.5 in place of 2) on toy, float32"
    expected = ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"]
    assert paths_in(store, own.weights.adapter) == expected


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        ({"width": 8}, r"q_proj.weight to be \[8, 8\], not \[4, 4\]"),
        ({"module": "model.layers.1.self_attn.q_proj"}, "has no model.layers.1"),
        ({"r": 8}, "rank 2.*r = 8"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 8}, "virtual tokens"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(store, adapter, message):
    write_checkpoint("base")
    write_adapter("lora", **adapter)

    with pytest.raises(BadInputError, match=message):
        bind_one(store, base="base", adapter="lora")


@pytest.mark.parametrize(
    ("tensor", "message"), [("weight", "holds no LoRA weights"), ("lora_A.weight", "lacks one of the two")]
)
def test_an_adapter_that_would_change_nothing_is_refused(store, tensor, message):
    write_checkpoint("base")
    write_safetensors(write_adapter("lora") / "adapter_model.safetensors", {f"{LAYER}.{tensor}": (4, 4)})

    with pytest.raises(BadInputError, match=message):
        bind_one(store, base="base", adapter="lora")


@pytest.mark.parametrize(
    ("names", "shapes", "message"),
    [
        (["best", "last"], {"weight": (2,)}, "several files that may be the weights"),
        (["model-1-of-2", "model-2-of-2"], {"weight": (2,)}, "shards have no model.safetensors.index.json"),
        (["model"], {"inv_freq": (2,)}, "holds no parameters"),
    ],
)
def test_weights_that_are_not_one_model_are_refused(store, names, shapes, message):
    (write_checkpoint("model") / "model.safetensors").unlink()
    for name in names:
        write_safetensors(f"model/{name}.safetensors", shapes)

    with pytest.raises(BadInputError, match=message):
        bind_one(store, "model")


def with_header(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "not a JSON object"),
        ("model.safetensors", b"<!DOCTYPE html>", "not a safetensors file"),
        ("model.safetensors", with_header(b"[]"), "not a safetensors file"),
        (
            "model.safetensors",
            with_header(b'{"a": {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]}}') + b"ab",
            "out of place",
        ),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(store, name, saved, message):
    (write_checkpoint("model") / name).write_bytes(saved)

    with pytest.raises(BadInputError, match=message):
        bind_one(store, "model")


def test_a_glob_gives_one_model_for_each_match_in_natural_order(store):
    for step in (10, 9, 100):
        write_adapter(f"sweep/r{step}/final", step)
        write_checkpoint(f"run/checkpoint-{step}", step)
    Path("run/checkpoint-notes.txt").touch()
    fleet = {"base": "steps.checkpoint-9", "adapter": "sweep/*/final"}

    models = bind_all(store, {"fleet": fleet, "steps": "run/checkpoint-*"})

    names = [f"{prefix}{step}" for prefix in ("fleet.r", "steps.checkpoint-") for step in (9, 10, 100)]
    assert [model.name for model in models] == names
    assert len({model.weights for model in models}) == 6


def test_a_run_that_left_no_adapter_is_not_skipped_silently(store):
    write_checkpoint("base")
    write_adapter("sweep/good")
    Path("sweep/crashed").mkdir()
    Path("sweep/crashed/log.txt").touch()

    with pytest.raises(BadInputError, match=r"model\.crashed.*not an adapter"):
        bind_one(store, base="base", adapter="sweep/*")


@pytest.mark.parametrize("name", ["", "a/b", "..", "__x", "zarr.json", "a\nb", "=1+1", "a.", "a|b", "x" * 201, "BASE"])
def test_a_name_that_cannot_be_a_folder_or_a_cell_is_refused(store, name):
    write_checkpoint("model")

    with pytest.raises(BadInputError, match="folder in the result"):
        bind_all(store, {"base": "model", name: "model"})


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("lora", "needs a base"),
        ("out", "holds no weights.*checkpoint-1"),
        ("nothing/*", "matches no model"),
        ({"adapter": "lora"}, "both `base` and `adapter`"),
        ({"source": "model", "scale": 2}, "for adapters"),
        ({"base": "baselin", "adapter": "lora"}, "Did you mean `baseline`"),
        ({"base": "tuned", "adapter": "lora"}, "an adapter too"),
        ({"base": "baseline", "adapter": "lora", "config": {"a": 1}}, "belong to its base"),
        ({"source": "model", "tokenizer": "model/config.json"}, "not a tokenizer"),
        ({"source": "model", "tokenizer": "lora"}, "holds no tokenizer"),
        ({"source": "model", "config": "lora"}, "holds no config.json"),
        ({"source": "model", "expect": {"sha256": "abc"}}, "not a SHA-256"),
        ({"base": "baseline", "adapter": "ia3", "scale": 2}, "is for LoRA"),
        ("out/**", r"has `\*\*`"),
    ],
)
def test_a_mistake_in_the_recipe_names_the_model_and_the_next_step(store, recipe, message):
    write_checkpoint("model")
    write_checkpoint("out/checkpoint-1")
    write_adapter("lora")
    write_adapter("ia3", peft_type="IA3")

    with pytest.raises(BadInputError) as caught:
        bind_all(store, {"baseline": "model", "tuned": recipe})

    assert re.search(f"`tuned`.*{message}", f"{caught.value.message} {caught.value.hint}")


BIND_FROM_HUB = """
import msgspec, pathlib
from artifactstore import Store
from artifactstore.models.bind import bind_models
(model,) = bind_models(Store("fetched")._volume, {"model": "hf://lab/model"}, pathlib.Path(), {}, "float32").models
print(msgspec.json.encode(model).decode())
"""


def test_the_hub_gives_the_same_model_as_a_folder_and_is_asked_for_no_other_large_file(store, tmp_path):
    files = {file.name: file.read_bytes() for file in write_checkpoint("model").iterdir()}
    others = {name: name.encode() * 100 for name in ("pytorch_model.bin", "optimizer.pt", "onnx/model.onnx")}

    with closing(Hub()) as hub:
        hub.write("lab/model", files | others | {"README.md": b"A model"})
        environment = os.environ | hub.environment(tmp_path / "home", xet=False)
        printed = subprocess.check_output([sys.executable, "-c", BIND_FROM_HUB], env=environment)

    assert msgspec.json.decode(printed, type=Model) == bind_one(store, "model")
    assert hub.calls["download"] == 1


pytestmark = pytest.mark.real


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_a_public_model_has_the_parameter_count_that_transformers_gives(store, repository):
    weights = try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{repository} is not in the Hub cache")
    folder = Path(weights).parent

    assert bind_one(store, folder).parameters == AutoModelForCausalLM.from_pretrained(folder).num_parameters()
