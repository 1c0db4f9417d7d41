import pytest

from artifactstore import Store
from tests.support.packing import add_run, checkpoint, room
from tests.support.stored import contents, flip_byte

REPO = "hf://lab/runs"
SIZE = {"elements": 1 << 16}


def test_packed_files_go_up_plain_and_leave_no_copy(store, run):
    add_run(store, 2, **SIZE)
    store.pack()
    before = room(store)

    run("push", "--all", REPO)
    run("push", "--check", REPO)
    run("pull", REPO)
    run("pull", REPO, "--store", "other")

    other = Store("other")
    assert (room(store), other.packed()) == (before, {})
    assert [contents(other.resolve(f"run@v{step + 1}")) for step in (0, 1)] == [
        checkpoint(step, **SIZE) for step in (0, 1)
    ]


@pytest.mark.parametrize("receipt", ["sound", "damaged"])
def test_a_push_is_a_backup_from_which_a_pruned_checkpoint_comes_back(store, without_xet, receipt):
    first, second, _ = add_run(store, 3)
    without_xet("push", "run@v1", REPO)
    if receipt == "damaged":
        flip_byte(next((store.root / "receipts").iterdir()))

    pruned = store.prune("run@*", keep_last=1)

    if receipt == "damaged":
        assert pruned.no_backup == [first.digest, second.digest]
        return
    assert (pruned.no_backup, pruned.pruned[0].backup.startswith(f"{REPO}@")) == ([second.digest], True)
    assert "was pruned" in without_xet("push", "run@v2", REPO, code=2).stderr
    without_xet("push", "--all", REPO)
    without_xet("pull", REPO, "run@v1")
    store.gc()
    assert (contents(store.resolve("run@v1")), store.resolve("run@v2").pruned) == (checkpoint(0), True)
