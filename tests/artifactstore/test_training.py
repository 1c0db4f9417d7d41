import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerState, TrainingArguments

from artifactstore.store.specs import stored_specs
from artifactstore.training import StoreCheckpoints
from manifests.errors import BadInputError
from tests.support.binding import bind_one, paths_in
from tests.support.cli import artstore
from tests.support.packing import WEIGHTS, bases_of
from tests.support.tiny_models import save_model

ROWS = [list(range(start, start + 8)) for start in range(10, 20)]
EXAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]
RECIPE = """
evaluator = "matched-nll"
[models]
baseline = "base"
tuned = {{ base = "baseline", adapter = "{adapter}" }}
[slices.validation]
source = "validation.jsonl"
"""


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(EXAMPLES)


@pytest.fixture(autouse=True)
def inputs(isolated):
    save_model("base", "llama")
    write_rows("train.jsonl", ROWS)
    write_rows("validation.jsonl", [[5, 4, 3, 2], [9, 7, 5, 3]])


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps({"tokens": row}) + "\n" for row in rows))


def trainer_with(callback, *, lora=False, examples=EXAMPLES, **settings):
    model = AutoModelForCausalLM.from_pretrained("base")
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01} | settings
    arguments = TrainingArguments("out", use_cpu=True, disable_tqdm=True, report_to=[], **settings)
    return Trainer(model, arguments, train_dataset=examples, callbacks=[callback])


@pytest.mark.parametrize("container", [list, Dataset.from_list])
def test_the_trainers_own_rows_can_be_what_it_is_trained_on(store, container):
    examples = container(EXAMPLES)

    trainer_with(StoreCheckpoints("run", trained_on=examples), examples=examples, max_steps=1).train()

    assert store.resolve("run").parents == (store.slice("train.jsonl").digest,)


def test_a_lora_run_leaves_the_lineage_that_the_held_out_audit_uses(store):
    Path("artstore.toml").write_text(RECIPE.format(adapter="store:run"))
    callback = StoreCheckpoints("run", trained_on="train.jsonl", base="base", recipe="artstore.toml", max_epochs=1)

    (trainer := trainer_with(callback, lora=True)).train()

    versions = [store.resolve(digest) for digest in store.history("run")]
    assert [(version.kind, version.facts["step"]) for version in versions] == [("adapter", 2), ("adapter", 4)]
    logged = {line["step"]: line.get("loss") for line in reversed(trainer.state.log_history)}
    assert [(version.facts["run"], version.facts["training_loss"]) for version in versions] == [
        ("run", logged[2]),
        ("run", logged[4]),
    ]
    assert "step 4, training loss " in artstore("ls").stdout
    assert paths_in(store, versions[-1].digest) == ["adapter_config.json", "adapter_model.safetensors"]
    spec = store.spec("spec.json").spec
    base, training = versions[-1].parents
    assert (spec.models[1].weights.checkpoint, spec.models[1].weights.adapter) == (base, versions[-1].digest)
    assert (spec.slices[0].held_out.training, spec.slices[0].held_out.equal_rows) == ((training,), 0)
    assert len(stored_specs(store._volume)) == 2
    artstore("eval", "spec.json", code=4)

    write_rows("validation.jsonl", [[5, 4, 3, 2], ROWS[3]])
    Path("artstore.toml").write_text(RECIPE.format(adapter="out/checkpoint-4"))
    with pytest.raises(BadInputError, match="training"):
        store.prepare(Path("artstore.toml"))


@pytest.mark.parametrize("examples", [EXAMPLES, Stream()], ids=["sized", "streamed"])
def test_a_run_that_the_data_cannot_supply_is_refused_before_its_first_step(store, examples):
    callback = StoreCheckpoints("run", trained_on="train.jsonl", max_epochs=2)
    trainer = trainer_with(callback, examples=examples, max_steps=7, gradient_accumulation_steps=2)

    with pytest.raises(BadInputError, match=r"7 steps.* supplies 6 "):
        trainer.train()

    assert trainer.state.global_step == 0
    trainer_with(callback, examples=examples, max_steps=6, gradient_accumulation_steps=2).train()


def test_a_resumed_run_keeps_the_data_of_its_first_part(store):
    trainer_with(StoreCheckpoints("run", trained_on="train.jsonl"), max_steps=2).train()

    trainer_with(StoreCheckpoints("run", trained_on="validation.jsonl")).train(resume_from_checkpoint=True)

    assert [len(bind_one(store, f"out/checkpoint-{step}").trained_on) for step in (2, 4)] == [1, 2]


def test_a_mistake_in_the_recipe_does_not_end_training(store, caplog):
    Path("artstore.toml").write_text(RECIPE.format(adapter="nowhere"))

    trainer_with(StoreCheckpoints("run", trained_on="train.jsonl", recipe="artstore.toml")).train()

    assert len(store.history("run")) == 2
    assert "Step 4 is stored, but no spec is" in caplog.text


def test_versions_can_be_packed_as_they_are_saved_and_are_prepared_as_if_plain(store):
    Path("artstore.toml").write_text(RECIPE.replace('{{ base = "baseline", adapter = "{adapter}" }}', '"store:run"'))
    callback = StoreCheckpoints("run", trained_on="train.jsonl", base="base", pack=True)

    trainer_with(callback, learning_rate=2e-5, save_total_limit=1).train()

    assert not Path("out/checkpoint-2").exists()
    assert [version.step for version in callback.saved] == [2, 4]
    assert (store.get("run@v1", "first") / WEIGHTS).exists()
    assert all(bases_of(store, version) for version in callback.saved)
    assert (store.get("run", "copy") / WEIGHTS).read_bytes() == Path("out/checkpoint-4", WEIGHTS).read_bytes()
    packed = store.prepare().document
    store.unpack()
    assert store.prepare().document.digest == packed.digest


def test_a_missing_recipe_is_refused_before_training():
    with pytest.raises(BadInputError, match="no recipe at"):
        StoreCheckpoints("run", trained_on="train.jsonl", recipe="artstore.toml")


def test_only_the_main_process_writes():
    callback = StoreCheckpoints("run", trained_on="train.jsonl", base="base")
    arguments = trainer_with(callback).args
    save_model("out/checkpoint-0")

    for event in (callback.on_train_begin, callback.on_save):
        event(arguments, TrainerState(is_world_process_zero=False), None)

    assert not Path(".artstore").exists()
