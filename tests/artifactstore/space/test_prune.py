import errno
import json
import os
from pathlib import Path

import pytest
from safetensors.numpy import load, save

from artifactstore import Store
from artifactstore.cli import upkeep
from artifactstore.models.standard import Overrides, Standardiser
from artifactstore.space import pack as packing
from artifactstore.space import prune as pruning
from artifactstore.store.artifacts import artifact_folder
from artifactstore.store.links import link_artifact
from artifactstore.store.specs import SpecPaths
from manifests.digest import short
from manifests.errors import ArtstoreError, BadInputError, IntegrityError, NewerFormatError
from tests.support.cli import in_this_process
from tests.support.midway import once_before
from tests.support.packing import (
    CONFIG,
    WEIGHTS,
    add_run,
    bases_of,
    checkpoint,
    packed_path,
    room,
    store_format,
    weights_of,
)
from tests.support.stored import (
    add_files,
    blob_path,
    contents,
    flip_byte,
    publish_result,
    read_tree,
    store_spec,
    write_tree,
)
from tests.support.weights import write_adapter, write_checkpoint


def digests(artifacts):
    return [each.digest for each in artifacts]


def reasons(pruned):
    return {each.digest: each.reason for each in pruned.passed_over}


def whole(store):
    return {each.digest for each in store.ls() if each.kind in ("checkpoint", "adapter") and not each.pruned}


def test_it_frees_the_files_and_keeps_the_records(store):
    run = add_run(store, 4)
    child = add_files(store, checkpoint(9), parents=[run[0]])
    before, lineage, names = room(store), store.lineage(child.digest), store.names()

    pruned = store.prune("run@*", keep_last=1)

    assert digests(pruned.pruned) == pruned.no_backup == digests(run[:3])
    assert reasons(pruned) == {run[3].digest: "is among the last 1 of run"}
    assert before - room(store) == pruned.bytes == 3 * run[0].entry(WEIGHTS).size  # the config is shared
    assert (store.lineage(child.digest), store.names(), store_format(store)) == (lineage, names, 3)
    assert (store.verify().ok, set(store.verify().pruned), store.gc().bytes) == (True, set(digests(run[:3])), 0)
    assert (contents(run[3]), contents(child)) == (checkpoint(3), checkpoint(9))
    assert "Pruned, with no files to check: 3 artifacts" in in_this_process("verify").output
    assert in_this_process("ls").output.count("pruned") == 3
    assert ", pruned" in in_this_process("show", "run@v1").output


def test_a_pruned_checkpoint_says_so_and_adding_it_brings_it_back(store, caplog):
    first, _ = add_run(store, 2)
    store.prune("run@v1")

    uses = [
        lambda: store.get("run@v1", "copy"),
        lambda: first.get("copy"),  # as it was read before
        lambda: store.average(["run@v1", "run"]),
        lambda: store.pack("run@v1"),
        lambda: store.resolve("run@v1").open("config.json"),
    ]
    for use in uses:
        with pytest.raises(BadInputError, match=f"checkpoint {short(first.digest)} was pruned"):
            use()
    assert (store.diff("run@v1", "run").changed, "its tensors are not compared" in caplog.text) == ([WEIGHTS], True)

    add_files(store, checkpoint(0))
    store.gc()
    assert contents(store.resolve("run@v1")) == checkpoint(0)


def test_a_dry_run_and_a_refusal_write_nothing(store):
    def decline(plan):
        assert plan == planned
        raise KeyboardInterrupt

    add_run(store, 3)
    before = read_tree(store.root)

    planned = store.prune("run@*", dry_run=True)
    with pytest.raises(KeyboardInterrupt):
        store.prune("run@*", confirm=decline)

    assert read_tree(store.root) == before
    assert store.prune("run@*").bytes == planned.bytes > 0
    assert room(store) == 0


@pytest.mark.parametrize(("answer", "code"), [(None, 2), (False, 1), (True, 0)], ids=["no terminal", "no", "yes"])
def test_the_command_lists_what_has_no_backup_and_asks(store, monkeypatch, answer, code):
    run, shown = add_run(store, 2), []
    monkeypatch.setattr(upkeep, "is_terminal", lambda stream: answer is not None)
    monkeypatch.setattr(upkeep, "ask", lambda question, default: answer and not default)
    monkeypatch.setattr(upkeep, "printable", lambda line: shown.append(line))

    done = in_this_process("prune", "run@v1")

    assert done.code == code
    assert shown[1].split() == [short(run[0].digest), "run@v1", "16.2", "KiB", "NONE", "VERIFIED"]
    assert shown[2] == "Would prune 1 artifact (1 with no verified backup) and free 16.2 KiB"
    assert store.resolve("run@v1").pruned == bool(answer)


def test_only_what_was_agreed_to_and_can_still_go_is_taken(store):
    def meanwhile(plan):
        assert digests(plan.pruned) == digests(run[:2])
        add_files(store, checkpoint(7), name="run")
        store.tag("run@v1", "best")
        store.untag("spared")

    run = add_run(store, 4)
    store.tag("run@v3", "spared")

    assert digests(store.prune("run@*", keep_last=1, confirm=meanwhile).pruned) == [run[1].digest]


def test_what_has_another_name_is_passed_over_unless_that_is_given_too(store):
    run = add_run(store, 3)
    store.tag("run@v1", "best")
    store.tag("run@v2", "best")
    store.tag("run@v3", "other")
    store.untag("other")

    assert reasons(store.prune("run@*", dry_run=True)) == {
        run[0].digest: "is also called best@v1",
        run[1].digest: "is also called best",
    }
    assert "Passed over run@v2, which is also called best\n" in in_this_process("prune", "run@*", "-n").output
    assert reasons(store.prune(run[1].digest)) == {run[1].digest: "is also called best, run@v2"}
    assert digests(store.prune(run[2].digest, "run@v1", "store:best@v1").pruned) == [run[2].digest, run[0].digest]


def test_those_that_are_passed_over_for_one_reason_share_a_line(store):
    add_run(store, 3)

    said = in_this_process("prune", "run@*", "--keep-last", "2", "--dry-run").output

    assert "Passed over run@v2, run, each of which is among the last 2 of run\n" in said


def test_an_old_version_is_kept_if_it_is_also_a_recent_one(store):
    first, _ = add_run(store, 2)
    store.tag(first.digest, "run")

    assert reasons(store.prune("run@v1")) == {first.digest: "is also called run"}
    store.prune("run@*", keep_last=1)
    assert whole(store) == {first.digest}


def test_keep_last_counts_only_versions_that_have_their_files(store):
    run = add_run(store, 4)
    store.prune("run")
    store.rm("run@v3")

    store.prune("run@*", keep_last=1)

    assert whole(store) == {run[1].digest}


def test_what_an_unfinished_spec_needs_is_passed_over_until_it_has_a_result(store):
    (artifact,) = add_run(store, 1)
    spec = store_spec(store, artifact)

    assert reasons(store.prune("run")) == {artifact.digest: f"is needed by an unfinished spec: {short(spec.digest)}"}
    assert store_format(store) == 1

    publish_result(store, spec, write_tree("result", {"result.json": b"{}"}))
    assert digests(store.prune("run").pruned) == [artifact.digest]


def test_the_base_of_an_adapter_goes_only_with_the_adapter(store):
    base = store.add(write_checkpoint("base"), name="base")
    adapter = store.add(write_adapter("lora"), name="lora", parents=[base])
    store.tag("lora", "best")

    pruned = store.prune("base", "lora")

    assert reasons(pruned)[base.digest] == f"is the base of adapter {short(adapter.digest)} (best, lora)"
    assert digests(store.prune("base", "lora", "best").pruned) == [base.digest, adapter.digest]


def test_what_is_in_use_is_passed_over(store):
    (artifact,) = add_run(store, 1)

    with link_artifact(store._volume, artifact.digest):
        assert reasons(store.prune("run")) == {artifact.digest: f"is in use by process {os.getpid()} on this machine"}


def test_a_shared_blob_stays_for_as_long_as_a_kept_artifact_holds_it(store):
    (artifact,) = add_run(store, 1)
    keepers = [
        add_files(store, checkpoint(0) | {"notes.txt": b"mine"}, parents=[artifact]),
        add_files(store, {"copy.bin": checkpoint(0)[WEIGHTS]}, kind="files"),
    ]

    pruned = store.prune("run")
    store.gc()

    assert ([each.shared_with for each in pruned.pruned], pruned.bytes) == ([sorted(digests(keepers))], 0)
    assert all(contents(each) for each in keepers)
    store.rm(*digests(keepers))
    store.gc()
    assert (room(store), store.verify().ok) == (0, True)


def test_only_checkpoints_and_adapters_can_be_pruned(store):
    add_run(store, 1)
    rows = add_files(store, {"rows.jsonl": b"rows"}, kind="slice", name="run")

    with pytest.raises(BadInputError, match="only checkpoints and adapters"):
        store.prune("run@v1", "run")
    with pytest.raises(BadInputError, match="Nothing was named"):
        store.prune()
    assert reasons(store.prune("run@*")) == {rows.digest: "is of the kind slice"}


def test_what_was_packed_against_a_pruned_checkpoint_is_packed_anew(store):
    run = add_run(store, 5)
    store.pack()
    before = room(store)

    pruned = store.prune("run@*", keep_last=2)

    assert (pruned.recoded, pruned.bytes) == (2, before - room(store))
    assert [bases_of(store, each) for each in run] == [None, None, None, (), (weights_of(run[3]),)]
    assert [contents(each) for each in run[3:]] == [checkpoint(3), checkpoint(4)]


def test_on_a_full_disk_it_frees_what_it_can_and_goes_on_when_run_again(store, monkeypatch):
    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    run = add_run(store, 3)
    store.pack()
    once_before(monkeypatch, packing, "write_packed", fill_disk)

    with pytest.raises(ArtstoreError, match="still takes its room: No space left"):
        store.prune("run@*", keep_last=1)

    assert [packed_path(store, each).exists() for each in run] == [True, False, True]
    assert store.prune("run@*", keep_last=1).bytes > 0
    assert (list(store.packed()), contents(run[2])) == ([weights_of(run[2])], checkpoint(2))


def test_a_base_that_another_packer_takes_meanwhile_stays(store, monkeypatch):
    run = add_run(store, 3)
    once_before(monkeypatch, pruning, "gc_lock", lambda: Store().pack())

    store.prune("run@v1")
    store.gc()

    assert not packed_path(store, run[0]).exists()
    assert [contents(each) for each in run[1:]] == [checkpoint(1), checkpoint(2)]


@pytest.mark.parametrize("fault", ["note", "chunk", "name", "footer", "newer"])
def test_nothing_is_freed_while_a_record_cannot_be_read(store, fault):
    add_run(store, 1)
    other = add_files(store, checkpoint(0, seed=1), name="other")
    spec = store_spec(store, other)
    store.pack()
    if fault == "newer":
        store._volume.publish({SpecPaths(spec.digest).draft(spec.digest): b'{"format":99}'})
    else:
        patterns = {"note": f"{artifact_folder(other.digest)}/note-*", "chunk": "chunks/*/*/0", "name": "names/other/*"}
        flip_byte(next(store.root.glob(patterns[fault])) if fault in patterns else packed_path(store, other))
    before = read_tree(store.root)

    with pytest.raises(NewerFormatError if fault == "newer" else IntegrityError, match="prune stopped"):
        store.prune("run")

    assert read_tree(store.root) == before


def add_converted(store, seed=0):
    """A checkpoint that `prepare` converts without torch, and the model that it makes of it."""
    tensors = load((write_checkpoint(Path(f"saved-{seed}"), seed) / WEIGHTS).read_bytes())
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    original = add_files(store, CONFIG | {WEIGHTS: save(wrapped), "generation_config.json": b"{}"}, name="run")
    return original, Standardiser(store._volume).checkpoint(original, Overrides(as_saved=True)).artifact


def test_what_prepare_converted_goes_with_its_original_unless_it_has_a_name(store):
    (first, _), (second, named) = add_converted(store), add_converted(store, seed=1)
    fine_tuned = add_files(store, checkpoint(0), parents=[first])
    store.tag(named.digest, "best")

    pruned = store.prune("run@*")

    assert pruned.no_backup == [first.digest, second.digest]
    assert whole(store) == {named.digest, fine_tuned.digest}
    assert contents(named)


@pytest.mark.parametrize("by", ["the original", "the converted"])
def test_originals_frees_only_what_was_converted(store, by):
    original, model = add_converted(store)
    other = add_files(store, checkpoint(0), name="other")
    files = contents(model)
    if by == "the converted":
        assert reasons(store.prune(model.digest, originals=True)) == {original.digest: "is also called run"}
        store.untag("run")

    pruned = store.prune("run" if by == "the original" else model.digest, "other", originals=True)

    assert digests(pruned.pruned) == [original.digest]
    assert weights_of(store.resolve(pruned.pruned[0].converted)) == weights_of(model)
    assert reasons(pruned) == {other.digest: "has no converted checkpoint in this store"}
    assert not blob_path(store, weights_of(original)).exists()
    assert contents(store.resolve(model.digest)) == files


def test_a_version_that_lives_on_only_converted_is_still_kept_by_its_names(store):
    models = [add_converted(store, seed)[1] for seed in range(3)]
    store.prune("run@*", originals=True)
    store.tag("run@v1", "best")

    store.prune("run@*", keep_last=1)

    assert [store.resolve(each.digest).pruned for each in models] == [False, True, False]


def test_an_original_stays_if_what_it_was_converted_to_is_damaged(store):
    original, model = add_converted(store)
    flip_byte(blob_path(store, weights_of(model)))

    with pytest.raises(IntegrityError):
        store.prune("run", originals=True)

    assert contents(store.resolve(original.digest))


def test_json_has_all_that_went_and_stayed(store):
    add_run(store, 2)

    done = json.loads(in_this_process("prune", "run@*", "--keep-last", 1, "--yes", "--json").output)

    assert (done["dry_run"], done["pruned"][0]["names"], done["passed_over"][0]["names"]) == (
        False,
        ["run@v1"],
        ["run"],
    )
    assert in_this_process("prune", "run@v1").output == "Nothing to prune\n"


def test_what_is_brought_back_while_the_question_is_open_stays(store):
    first, second, _ = add_run(store, 3)
    store.prune("run@v1")

    pruned = store.prune("run@*", keep_last=1, confirm=lambda plan: add_files(store, checkpoint(0))).pruned

    assert digests(pruned) == [second.digest]
    assert contents(store.resolve(first.digest)) == checkpoint(0)
