"""A real run, killed halfway."""

import numpy as np
import zarr
from pytest import approx

from tests.support.cli import artstore, artstore_json
from tests.support.in_process import evaluated
from tests.support.lab import wait_for
from tests.support.tiny_models import VOCABULARY, save_model


def test_a_run_killed_and_resumed_gives_the_same_arrays(lab):
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(2000, 100))
    rows = [{"tokens": tokens, "answer_start": 60, "group": number % 7} for number, tokens in enumerate(ids.tolist())]
    models = {"base": save_model("base"), "new": save_model("new", seed=1)}
    unbroken = evaluated(lab.store, "activations", models, rows, pool=["answer_mean", "last_prompt"])
    lab.store.approve("spec.json")

    run = lab.start("eval", "spec.json")
    wait_for(lambda: len([file for file in (lab.store.root / "chunks").rglob("[0-9]") if file.is_file()]) >= 3, 200)
    lab.kill_all()
    run.communicate()
    cells = artstore_json("eval", "spec.json")["cells"]

    artstore("get", "spec.json", "resumed")
    assert 3 <= sum(cell["reused_chunks"] for cell in cells) < sum(cell["chunks"] for cell in cells)
    expected, found = (
        zarr.open_group(folder / "activations.zarr") for folder in (unbroken.folder, lab.folder / "resumed")
    )
    written = sum(file.stat().st_size for file in (lab.folder / "resumed").rglob("*") if file.is_file())
    assert unbroken.spec.output_bytes == approx(written, rel=0.1)
    assert found["new/s/id"][:].tolist() == [str(number) for number in range(len(rows))]
    for name in ("base/s/answer_mean", "new/s/last_prompt", "new/s/answer_mean_by_group", "new/s/last_prompt_cosine"):
        errors = np.linalg.norm(found[name][:] - expected[name][:], axis=-1)
        assert (errors <= 1e-6 * np.linalg.norm(expected[name][:], axis=-1)).all()
