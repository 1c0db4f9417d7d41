"""Models and rows in memory are stored as their files would be, and are left as they were."""

import copy
import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from manifests.errors import BadInputError
from tests.support.slices import write_jsonl
from tests.support.tiny_models import SENTENCES, save_model, tiny_model, tiny_tokenizer

CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": 2}}}
ROWS = {
    "text": [{"id": number, "text": text, "topic": "é" if number else None} for number, text in enumerate(SENTENCES)],
    "tokens": [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, {"input_ids": [4, 5], "labels": [4, 5]}],
    "chat": [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]},
        {"messages": [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]},
    ],
}
CONTAINERS = {
    "list": list,
    "pandas": pd.DataFrame,
    "arrow": pa.Table.from_pylist,
    "dataset": datasets.Dataset.from_list,
}
IDS = torch.arange(3, 15)[None]


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_rows_have_the_digest_of_the_same_rows_in_a_file(store, container, kind):
    keys = {"keep": ["topic"]} if kind == "text" else {}

    stored = store.slice(CONTAINERS[container](ROWS[kind]), **keys)

    assert stored.digest == store.slice(write_jsonl("rows.jsonl", ROWS[kind]), **keys).digest
    assert store.ls() == [stored]  # and no column that was not asked for is kept


def test_a_dataset_is_read_as_training_would_read_it(store):
    whole = datasets.Dataset.from_list(ROWS["text"])
    picked = whole.select([2, 0]).with_format("torch")
    shouted = whole.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})

    assert store.slice(picked) == store.slice([ROWS["text"][2], ROWS["text"][0]])
    assert store.slice(shouted) == store.slice([{"text": text.upper()} for text in SENTENCES])
    assert store.slice([{"tokens": np.arange(3)}, {"tokens": torch.ones(2, dtype=int)}]) == store.slice(
        [{"tokens": [0, 1, 2]}, {"tokens": [1, 1]}]
    )


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([{"text": "a"}, {"text": ["b"]}], "The rows of the source, row 2: "),
        (pa.table({"page": ["a"]}), "The rows of the source, row 1: no column is named text"),
        ([{"text": "a"}, "b"], "Row 2 is a str"),
        ([{"text": b"a"}], "Row 1 has no JSON form: it holds a bytes"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "Two columns are named `text`"),
        (iter(ROWS["text"]), "cannot be read as rows"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS["text"])), "A DatasetDict cannot be read"),
        (datasets.Dataset.from_list(ROWS["text"]).to_iterable_dataset(), "cannot be read as rows"),
        ([], "no rows"),
    ],
)
def test_wrong_rows_are_refused_in_the_callers_terms(store, rows, said):
    with pytest.raises(BadInputError, match=said) as refused:
        store.slice(rows)

    assert str(store.root) not in refused.value.message + refused.value.hint


def adapted(shape="llama", **lora):
    model = get_peft_model(tiny_model(shape), LoraConfig(r=4, target_modules="all-linear", **lora))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def state_of(model, tokenizer):
    tensors = {name: (id(tensor), tensor._version, tensor.requires_grad) for name, tensor in model.named_parameters()}
    settings = copy.deepcopy([model.config.to_dict(), model.generation_config.to_dict(), model.peft_config])
    return (
        repr(model),
        model.training,
        tensors,
        settings,
        tokenizer.backend_tokenizer.to_str(),
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3, 4]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
    ],
    ids=str,
)
def test_a_stored_adapter_on_its_stored_base_is_the_live_model_which_is_unchanged(store, lora):
    model, tokenizer = adapted(**lora), tiny_tokenizer()
    wanted = model(IDS).logits
    tokenizer(SENTENCES, truncation=True, max_length=3)
    before = state_of(model.train(), tokenizer)

    (base,) = store.add(model, tokenizer=tokenizer, name="lora").parents

    assert state_of(model, tokenizer) == before
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(store.folder(base)), store.folder("lora"))
    torch.testing.assert_close(loaded(IDS).logits, wanted)
    assert AutoTokenizer.from_pretrained(store.folder(base))(SENTENCES[0]) == tiny_tokenizer()(SENTENCES[0])


def test_an_adapter_that_transformers_added_is_stored_like_pefts(store):
    (model := tiny_model("llama")).add_adapter(LoraConfig(init_lora_weights=False), "other")

    (base,) = (adapter := store.add(model)).parents

    assert store.add(tiny_model("llama")).digest == base
    loaded = PeftModel.from_pretrained(tiny_model("llama"), store.folder(adapter.digest))
    torch.testing.assert_close(loaded(IDS).logits, model.eval()(IDS).logits)


def test_equal_models_have_equal_digests_wherever_they_came_from(store):
    digests = set()
    for folder, options in (("here", {}), ("private/there", {"local_files_only": True})):
        model = AutoModelForCausalLM.from_pretrained(save_model(folder, "llama"))
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        if options:
            tokenizer(SENTENCES, truncation=True, max_length=3)
        checkpoint = store.add((torch.compile(model) if options else model, tokenizer))
        torch.manual_seed(0)
        adapter = store.add(get_peft_model(model, LoraConfig(target_modules="all-linear")), tokenizer=tokenizer)
        digests.add((checkpoint.digest, adapter.digest, *adapter.parents))

    ((checkpoint, adapter, base),) = digests
    assert base == checkpoint != store.add((tiny_model("llama", seed=1), tokenizer)).digest
    settings = json.loads((store.folder(adapter) / "adapter_config.json").read_text())
    assert settings["target_modules"] == sorted(settings["target_modules"])  # a set's order differs between processes
    assert store.add("here").entry("model.safetensors") == store.resolve(base).entry("model.safetensors")


def test_a_recipe_with_a_lora_and_its_base_stores_that_base_once(store):
    model, tokenizer = adapted(), tiny_tokenizer()
    models = {
        "baseline": (model.get_base_model(), tokenizer),
        "tuned": {"source": model, "trained_on": ROWS["text"][:2]},
        "halved": {"base": "baseline", "adapter": model, "scale": 0.5},
    }
    recipe = {"evaluator": "matched-nll", "models": models, "slices": {"val": ROWS["text"][2:]}}
    before = state_of(model, tokenizer)

    spec = store.prepare(recipe).document.spec

    assert state_of(model, tokenizer) == before
    (base,) = store.ls("checkpoint")
    assert base == store.add(tiny_model("llama"), tokenizer=tokenizer)
    assert [(each.weights.checkpoint, bool(each.weights.adapter)) for each in spec.models] == [
        (base.digest, is_adapted) for is_adapted in (False, True, True)
    ]
    assert spec.models[1].trained_on == (store.slice(ROWS["text"][:2]).digest,)
    assert list(Path().iterdir()) == [Path(".artstore")]


def merged():
    (model := adapted()).merge_adapter()
    return [model]


def with_its_base(**lora):
    return [(model := adapted(**lora)).get_base_model(), model]


def disabled():
    (model := adapted()).base_model.disable_adapter_layers()
    return [model]


@pytest.mark.parametrize(
    ("models", "said"),
    [
        (lambda: [inject_adapter_in_model(LoraConfig(), tiny_model("llama"))], "may mean the base or the adapted"),
        (lambda: with_its_base(init_lora_weights="pissa"), "changed this model's own weights"),
        (lambda: with_its_base(shape="gpt_neox", bias="all"), "changed this model's own weights"),
        (merged, "merged into its base"),
        (disabled, "exactly one adapter"),
        (lambda: [torch.nn.Linear(2, 2)], "not a model of transformers"),
        (lambda: [tiny_tokenizer()], "is not a model"),
        (lambda: [(tiny_model(), tiny_model())], "is not a tokenizer"),
        (lambda: [tiny_model().to("meta")], "cannot be saved"),
        (lambda: [tiny_model()], "no tokenizer"),
    ],
)
def test_a_model_that_would_be_mistaken_is_refused(store, models, said):
    with pytest.raises(BadInputError, match=said):
        store.compare(*models(), data=ROWS["text"])


def test_a_stored_slice_loads_into_datasets(store, tmp_path):
    store.slice(ROWS["text"], name="val")

    loaded = datasets.Dataset.from_json(str(store.folder("val") / "rows.jsonl"), cache_dir=str(tmp_path / "cache"))

    assert loaded["text"] == SENTENCES
    assert store.slice(loaded) == store.slice(ROWS["text"])
