"""Real runs of the toy evaluator on packed checkpoints, and what is left of a sweep once it is pruned."""

import signal
from pathlib import Path

import pytest

from artifactstore.specs.inputs import InputFiles
from manifests.errors import BadInputError
from tests.support.cli import in_this_process
from tests.support.lab import wait_for
from tests.support.packing import WEIGHTS, add_run, checkpoint, room, weights_of
from tests.support.stored import add_files, contents


def sweep(lab, **params):
    recipe = lab.write_recipe(models=["baseline"], params=params)
    recipe.write_text(recipe.read_text().replace("[models]\n", '[models]\nrun = "store:run@*"\n', 1))
    return recipe


def copies(store):
    return [file for file in (store.root / "leases").glob(f"*/*/{WEIGHTS}") if not file.is_symlink()]


def test_a_packed_sweep_is_run_its_best_is_tagged_the_rest_is_pruned_and_it_still_audits(lab):
    store = lab.store
    for step in range(3):  # with a file that `prepare` leaves out of its own copy
        add_files(store, checkpoint(step) | {"optimizer.pt": bytes([step]) * 999}, name="run")
    plain = store.prepare(sweep(lab)).document
    store.pack()
    document = store.prepare(sweep(lab)).document
    assert document.digest == plain.digest
    store.approve(document)

    sealed = store.eval(document)

    weights = [1 + sum(checkpoint(step)[WEIGHTS]) % 1000 / 1000 for step in range(3)]
    scores = [cell.metrics["score"] for cell in sealed.result.cells if cell.model.startswith("run")]
    assert scores == pytest.approx([2.5 * weight for weight in weights])
    assert list((store.root / "leases").iterdir()) == []
    assert all(each.hashed for each in store.audit(document).inputs)

    store.tag("run@v2", "best")
    store.prune("run@*")

    versions = [store.resolve(digest) for digest in store.history("run")]
    assert [weights_of(each) in store.packed() for each in versions] == [False, True, False]
    assert contents(store.resolve("best"))[WEIGHTS] == checkpoint(1)[WEIGHTS]
    audit = store.audit(document)
    assert (audit.ok, sum(each.pruned for each in audit.inputs)) == (True, 2)
    assert "(2 pruned)" in in_this_process("audit", document.digest).output
    assert "(2 pruned)" in store.report(document).html()
    assert (store.verify().ok, store.eval(document).result) == (True, sealed.result)
    Path("one.toml").write_text(sweep(lab).read_text().replace("run@*", "run@v1"))
    with pytest.raises(BadInputError, match="was pruned"):
        store.prepare("one.toml")


def test_a_run_holds_one_cells_copies_at_a_time_and_a_killed_one_leaves_none(lab):
    store = lab.store
    add_run(store, 3)
    store.pack()
    store.approve(store.prepare(sweep(lab, trouble="hang", trouble_model="run.v3")).document)
    before = room(store)
    worker = lab.start("eval", "--worker")
    wait_for(lambda: any(each.model == "run.v3" for each in lab.traced()))

    (copy,) = copies(store)
    assert copy.read_bytes() == checkpoint(2)[WEIGHTS]
    assert (store.unpack("run").after, store.gc().blobs, store.prune("run@*").pruned) == (copy.stat().st_size, 0, [])

    (evaluator,) = [each for each in lab.processes("runs.compute") if str(each.pid) == lab.traced()[-1].pid]
    worker.send_signal(signal.SIGTERM)
    evaluator.kill()
    worker.communicate()
    assert copies(store) == []
    store.pack()
    assert room(store) < before + 10_000  # the chunks


def test_planning_with_a_built_in_evaluator_decodes_only_headers(store):
    (artifact,) = add_run(store, 1, elements=1 << 16)
    data = checkpoint(0, elements=1 << 16)[WEIGHTS]
    header = 8 + int.from_bytes(data[:8], "little")
    store.pack()

    with InputFiles(store._volume, quick=True, headers_only=True) as files:
        assert (files.folder(artifact.digest) / WEIGHTS).read_bytes() == data[:header] + bytes(len(data) - header)
