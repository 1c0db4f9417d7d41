"""`store:NAME@*` is a model for each version, with its step, and says which it leaves out."""

from pathlib import Path

import pytest

from manifests.errors import BadInputError
from tests.support.weights import write_checkpoint


@pytest.fixture
def sweep(lab):
    for number in range(1, 7):
        write_checkpoint(Path(f"out/checkpoint-{10 * number}"), 10 + number)
        lab.store.add(f"out/checkpoint-{10 * number}", name="run", facts={"step": 10 * number})

    def prepare(source):
        recipe = lab.write_recipe(models=["baseline"])
        recipe.write_text(recipe.read_text().replace("[models]\n", f'[models]\nlr = "{source}"\n'))
        return lab.store.prepare(recipe).document.spec

    return prepare


def test_each_version_is_a_model_with_its_step(lab, sweep):
    spec = sweep("store:run@*")

    expected = [(f"lr.v{number}", 10 * number, digest) for number, digest in enumerate(lab.store.history("run"), 1)]
    assert [(each.name, each.step, each.weights.checkpoint) for each in spec.models[1:]] == expected
    assert (spec.baseline, spec.models[0].step, spec.caveats) == ("baseline", None, ())


def test_a_trainers_folders_give_their_steps_too(sweep):
    assert [each.step for each in sweep("out/checkpoint-*").models[1:]] == [10, 20, 30, 40, 50, 60]


def test_versions_that_are_gone_are_left_out_by_name(lab, sweep):
    lab.store.rm("run@v1", "run@v2", "run@v3", "run@v5")

    spec = sweep("store:run@*")

    assert [each.name for each in spec.models[1:]] == ["lr.v4", "lr.v6"]
    assert spec.caveats == ("Left out of lr: run@v1 to run@v3, run@v5 (removed, or never pulled).",)


def test_a_name_without_versions_is_refused(lab, sweep):
    with pytest.raises(BadInputError, match="Model `lr`: Nothing in the store") as refusal:
        sweep("store:rnu@*")
    assert "`run`" in refusal.value.hint

    lab.store.rm(*lab.store.history("run"))
    with pytest.raises(BadInputError, match=r"No version of store:run@\* has its files: run@v1 to run@v6"):
        sweep("store:run@*")
