"""What `rm` refuses, and what gc keeps and frees."""

import errno
import os
import shutil

import pytest

from artifactstore.approval.signing import SignedProvenance
from artifactstore.results.pulled import pulled_record
from artifactstore.store import gc, removal
from artifactstore.store.artifacts import artifact_folder
from artifactstore.store.blobs import has_blob, put_blob, read_blob
from artifactstore.store.links import link_artifact
from artifactstore.store.specs import SpecPaths
from manifests.digest import digest_of, short
from manifests.errors import ArtstoreError, BadInputError, IntegrityError
from tests.support.cli import in_this_process
from tests.support.faults import steps
from tests.support.stored import (
    APPROVAL,
    add_files,
    blob_path,
    contents,
    envelope_over,
    flip_byte,
    publish_result,
    read_tree,
    store_spec,
    write_tree,
)

BASE = {"weights": b"base", "vocab": b"shared"}


@pytest.fixture
def base(store):
    return add_files(store, BASE, name="base")


@pytest.fixture
def spec(store, base):
    document = store_spec(store, base)
    publish_result(store, document, write_tree("result", {"result.json": b"{}"}))
    return document


def kinds(store):
    return sorted(artifact.kind for artifact in store.ls())


def test_what_was_added_stays_until_it_is_removed(store, base):
    unnamed = add_files(store, {"weights": b"other", "vocab": b"shared"})
    assert store.gc().bytes == 0

    store.rm(unnamed.digest)
    freed = store.gc()
    assert (freed.blobs, freed.bytes) == (1, len(b"other"))
    assert [contents(artifact) for artifact in store.ls()] == [BASE]


def test_rm_and_gc_work_on_a_full_disk(store, monkeypatch):
    def full_while_the_reserve_is_held(step):
        if step == "mkdir" and (store.root / gc.RESERVE).exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gc, "WORTH_RESERVING", 1)
    add_files(store, BASE, name="base")
    assert (store.root / gc.RESERVE).exists()
    with steps(full_while_the_reserve_is_held):
        store.rm("base")
        assert store.gc().blobs == 2


@pytest.mark.parametrize("command", [["rm", "base"], ["gc"]])
def test_with_no_room_at_all_rm_and_gc_do_not_advise_themselves(store, base, command):
    def full(step):
        if step == "mkdir":
            raise OSError(errno.ENOSPC, "No space left on device")

    with steps(full):
        done = in_this_process(*command)

    assert done.code == 1
    assert "any small file" in done.error and "artstore rm" not in done.error


def test_a_dry_run_makes_the_same_plan_and_writes_nothing(store, spec):
    store.rm(spec.digest)
    before = read_tree(store.root)
    assert store.rm("base", dry_run=True) == [store.resolve("base").digest]
    planned = store.gc(dry_run=True)

    assert read_tree(store.root) == before
    done = store.gc()
    assert (planned.artifacts, planned.blobs, planned.bytes) == (done.artifacts, 3, done.bytes)


def test_rm_names_what_still_needs_an_artifact(store, base, spec):
    child = add_files(store, {"weights": b"tuned"}, name="tuned", parents=["base"])
    result = store.ls("result")[0]

    with pytest.raises(BadInputError, match=rf"files {short(child.digest)} \(tuned\), spec {short(spec.digest)}"):
        store.rm("base")
    with pytest.raises(BadInputError, match="still needed by spec"):
        store.rm("tuned", result.digest)
    assert store.resolve("tuned") == child
    assert len(store.rm("base", "tuned", spec.digest)) == 3


def test_removing_one_name_does_not_silently_take_another(store, base):
    add_files(store, BASE, name="precious")
    with pytest.raises(BadInputError, match="also called precious"):
        store.rm("base")
    assert store.rm(short(base.digest)) == [base.digest]


def test_a_spec_keeps_its_tokens_chunks_and_result_until_it_is_removed(store, base, spec):
    sharing_chunks = store_spec(store, base, budget=120.0)
    assert store.gc().bytes == 0

    store.rm(spec.digest)
    store.gc()
    assert (kinds(store), read_blob(store._volume, digest_of(b"a chunk"))) == (["files", "slice", "tokens"], b"a chunk")

    store.rm(sharing_chunks.digest)
    store.gc()
    assert kinds(store) == ["files", "slice"]
    assert not has_blob(store._volume, digest_of(b"a chunk"))
    assert os.listdir(store.root / "specs") == os.listdir(store.root / "chunks") == []


def test_a_draft_or_an_offer_keeps_its_subjects(store, spec):
    paths = SpecPaths(spec.digest)
    os.unlink(store._volume.path(paths.seal))
    offered = [
        add_files(store, {"result.json": b"[]"}, kind="result").digest,
        put_blob(store._volume, b"offered"),
        digest_of(b"absent"),
    ]
    for digest in offered:
        store._volume.publish(pulled_record(spec.digest, SignedProvenance.verify(envelope_over(digest))))

    assert store.gc().bytes == 0
    assert kinds(store).count("result") == 2


def test_a_result_stays_if_someone_added_named_or_built_on_it(store):
    added, named, parent = (add_files(store, {"result.json": bytes([n])}, kind="result") for n in range(3))
    add_files(store, contents(added))
    add_files(store, contents(named), kind="result", name="headline")
    add_files(store, {"plot": b""}, parents=[parent])
    assert store.gc().artifacts == []


def test_gc_keeps_an_artifact_whose_notes_are_lost(store, base):
    unnamed = add_files(store, {"weights": b"only copy"})
    for note in store.root.glob("artifacts/*/note-*"):
        note.unlink()
    store.gc()
    assert contents(store.resolve(unnamed.digest)) == {"weights": b"only copy"}


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("artifacts/*/manifest.json", flip_byte),
        ("artifacts/*/manifest.json", os.unlink),
        ("artifacts/*/note-*", flip_byte),
        ("artifacts/*", shutil.rmtree),
        ("names/*/*", flip_byte),
        ("specs/*/spec.json", flip_byte),
        ("specs/*/spec.json", os.unlink),
        ("specs/*/provenance.json", flip_byte),
        ("specs/*/runs/*/draft.json", flip_byte),
        ("chunks/*/*/0", flip_byte),
    ],
)
def test_gc_stops_and_verify_speaks_when_a_root_cannot_be_read(store, spec, pattern, harm):
    garbage = put_blob(store._volume, b"garbage")
    harm(min(store.root.glob(pattern)))

    with pytest.raises(IntegrityError, match="gc stopped"):
        store.gc()
    assert has_blob(store._volume, garbage)
    assert store.verify().bad_records


def test_damaged_records_can_be_given_up(store, base, spec):
    os.unlink(store._volume.path(SpecPaths(spec.digest).spec))
    os.unlink(store._volume.path(f"{artifact_folder(base.digest)}/manifest.json"))
    store.rm(short(spec.digest))
    store.rm("base")
    store.gc()
    assert store.verify().ok


def test_verifying_a_spec_covers_its_inputs_chunks_and_result(store, spec):
    flip_byte(blob_path(store, add_files(store, {"unrelated": b"?"}).entry("unrelated").digest))
    assert store.verify(spec.digest).ok

    for data in (b"base", b"ids", b"a chunk", b"{}"):
        flip_byte(blob_path(store, digest_of(data)))
    assert len(store.verify(spec.digest).bad_blobs) == 4


def test_a_spec_cannot_be_removed_while_its_heartbeat_goes_on(store, spec, monkeypatch):
    def wait_while_it_beats(seconds):
        beat.write(b".")

    with store._volume.open_log(f"{SpecPaths(spec.digest).run(APPROVAL).attempts}/1/beat") as beat:
        monkeypatch.setattr(removal.time, "sleep", wait_while_it_beats)
        with pytest.raises(ArtstoreError, match="is running"):
            store.rm(spec.digest)
        monkeypatch.setattr(removal.time, "sleep", lambda seconds: None)
        assert store.rm(spec.digest) == [spec.digest]


def test_views_and_scratch_outlast_gc_and_rm(store):
    tokens = add_files(store, {"tokens": b"ids"}, kind="tokens")
    with link_artifact(store._volume, tokens.digest) as view, store._volume.scratch() as folder:
        write_tree(folder, {"work": b"in progress"})
        store.gc()
        with pytest.raises(ArtstoreError, match="in use by process"):
            store.rm(tokens.digest)
        assert (read_tree(view.folder), read_tree(folder)) == ({"tokens": b"ids"}, {"work": b"in progress"})
    assert store.gc().artifacts == [tokens.digest]
