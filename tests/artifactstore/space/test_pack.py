import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from artifactstore import Store
from artifactstore.space import encoding
from artifactstore.space import pack as packing
from artifactstore.store import weight_codec
from artifactstore.store.blobs import blob_stamp, open_blob
from artifactstore.store.chains import LONGEST_CHAIN, Chains
from artifactstore.store.links import link_artifact
from manifests.digest import short
from manifests.errors import BadInputError, IntegrityError
from tests.support.cli import in_this_process
from tests.support.midway import once_before
from tests.support.packing import (
    CONFIG,
    WEIGHTS,
    add_run,
    bases_of,
    checkpoint,
    packed_path,
    renewing,
    room,
    safetensors,
    store_format,
    tensors_at,
    weights_of,
)
from tests.support.stored import add_files, blob_path, contents, flip_byte, read_tree, write_tree


def share_left(store, artifact, path=WEIGHTS):
    return store.packed()[artifact.entry(path).digest] / artifact.entry(path).size


def flip_inside(file, where=0.5):
    data = bytearray(file.read_bytes())
    data[int(len(data) * where)] ^= 16
    file.chmod(0o600)
    file.write_bytes(data)


def test_a_run_takes_a_fraction_of_its_room_and_unpacks_to_the_same_files(store):
    run = add_run(store, 6, elements=32768)
    before, plain = room(store), read_tree(store.root / "blobs")
    assert store_format(store) == 1

    packed = store.pack("run@*")

    assert room(store) == before - packed.before + packed.after < 0.3 * before
    assert [bases_of(store, each) for each in run] == [(), *[(weights_of(run[0]),)] * 5]
    assert [contents(each) for each in run] == [checkpoint(step, elements=32768) for step in range(6)]
    assert (store_format(store), store.verify().ok, store.gc().bytes, store.pack().files) == (3, True, 0, [])

    assert store.unpack().after == packed.before
    assert (read_tree(store.root / "blobs"), store.packed()) == (plain, {})


def test_only_what_is_named_is_packed_and_its_base_may_stay_plain(store):
    first, second, third = add_run(store, 3)

    store.pack("run@v2")

    assert [bases_of(store, each) for each in (first, second, third)] == [None, (weights_of(first),), None]
    store.pack("run@v1", "run")
    store.unpack("run@v1")
    assert [bases_of(store, each) for each in (first, second, third)] == [None, *[(weights_of(first),)] * 2]
    assert contents(third) == checkpoint(2)


def test_a_parent_serves_however_it_is_sharded_or_prefixed(store):
    shards = {
        f"model-0000{number}-of-00002.safetensors": safetensors({name.removeprefix("model."): tensor})
        for number, (name, tensor) in enumerate(tensors_at(0).items(), 1)
    }
    parent = add_files(store, shards, kind="checkpoint")
    child = add_files(store, checkpoint(1), parents=[parent])

    store.pack()

    assert set(bases_of(store, child)) == {entry.digest for entry in parent.manifest.files}
    assert share_left(store, child) < 0.2
    assert contents(child) == checkpoint(1)


def test_each_tensor_goes_against_the_parent_only_where_that_is_smaller(store):
    ones = {"model.layers.0.self_attn.q_proj.weight": ("BF16", (64, 64), b"\x80\x3f" * 4096)}
    parent = add_files(store, checkpoint(0))
    child = add_files(store, CONFIG | {WEIGHTS: safetensors(tensors_at(0) | ones)}, parents=[parent])
    stranger = add_files(store, checkpoint(0, seed=1), parents=[parent])

    store.pack()

    assert share_left(store, child) < 0.05  # one tensor is the parent's, and the other is nothing like it
    assert bases_of(store, stranger) == ()


def test_a_pickle_is_packed_alone_and_what_would_not_shrink_stays_plain(store):
    weights = np.random.default_rng(0).normal(0, 0.1, 50_000).astype("<f4").tobytes()
    files = {"model.pt": b"PK" * 32 + weights, "noise.bin": os.urandom(50_000), "notes.txt": bytes(50_000)}
    artifact = add_files(store, files, kind="files")
    add_files(store, {"rows.bin": bytes(50_000)[1:]}, kind="slice")

    packed = store.pack()

    assert [(file.path, file.left) for file in packed.left] == [("noise.bin", "it would be no smaller")]
    assert list(store.packed()) == [artifact.entry("model.pt").digest]
    assert share_left(store, artifact, "model.pt") < 0.87
    assert contents(artifact) == files


def test_a_store_with_nothing_worth_packing_keeps_its_format(store):
    add_files(store, {"noise.bin": os.urandom(5000)}, kind="files")

    store.pack()

    assert (store_format(store), (store.root / "packed").exists()) == (1, False)


@pytest.mark.parametrize("order", [range(1, 10), range(9, 0, -1), [5, 1, 9, 3, 7, 2, 8, 4, 6]])
def test_chains_stay_short_in_whatever_order_they_are_made(store, order):
    versions = [add_files(store, files, name="run") for files in renewing(9)]

    for number in order:
        store.pack(f"run@v{number}")

    chains = Chains(store._volume)
    assert max(chains.depth_on(bases) for bases in chains.bases.values()) == LONGEST_CHAIN
    assert [contents(each) for each in versions] == renewing(9)


def test_two_packers_cannot_make_each_the_base_of_the_other(store, monkeypatch):
    first, second = add_run(store, 2)
    store.tag(first.digest, "run")  # now each is the version before the other
    once_before(monkeypatch, packing, "adopt_packed", lambda: Store().pack(second.digest))

    store.pack(first.digest)

    assert (bases_of(store, first), bases_of(store, second)) == ((), (weights_of(first),))
    assert [contents(first), contents(second)] == [checkpoint(0), checkpoint(1)]


def test_two_packers_cannot_join_two_chains_into_a_long_one(store, monkeypatch):
    versions = [add_files(store, files, name="run") for files in renewing(5)]
    store.pack("run@v4", "run@v5")
    once_before(monkeypatch, packing, "adopt_packed", lambda: Store().pack("run@v2"))

    store.pack("run@v3")

    chains = Chains(store._volume)
    assert len(chains.bases) == 4
    assert max(chains.depth_on(bases) for bases in chains.bases.values()) <= LONGEST_CHAIN
    assert [contents(each) for each in versions] == renewing(5)


@pytest.mark.parametrize("removed", ["run@v1", "run@v2"])
def test_a_blob_or_its_base_may_be_collected_while_it_is_packed(store, monkeypatch, removed):
    run = add_run(store, 2)
    once_before(monkeypatch, packing, "adopt_packed", lambda: (Store().rm(removed), Store().gc()))

    store.pack("run@v2")

    (left,) = store.ls()
    assert contents(left) == checkpoint(run.index(left))
    assert Chains(store._volume).bases == ({weights_of(left): ()} if removed == "run@v1" else {})


def test_gc_keeps_the_base_of_a_packed_blob_for_just_as_long_as_that(store):
    first, second = add_run(store, 2)
    store.pack()
    store.rm("run@v1")

    assert store.gc().blobs == 0
    assert (contents(second), store.verify().ok) == (checkpoint(1), True)

    size = packed_path(store, first).stat().st_size
    store.unpack()
    assert store.gc(dry_run=True).bytes == store.gc().bytes == size
    assert (store.packed(), contents(second)) == ({}, checkpoint(1))


def test_gc_frees_nothing_while_it_cannot_read_what_a_kept_blob_is_packed_against(store):
    first, second = add_run(store, 2)
    store.pack()
    store.rm("run@v1")
    flip_byte(packed_path(store, second))

    with pytest.raises(IntegrityError, match="gc stopped"):
        store.gc()
    assert packed_path(store, first).exists()

    store.rm("run@v2")
    store.gc()
    assert room(store) == 0


def test_the_plain_file_stays_unless_the_packed_one_decodes_to_it(store, monkeypatch):
    (artifact,) = add_run(store, 1)
    encode = encoding.encode_block
    monkeypatch.setattr(encoding, "encode_block", lambda data, *rest: encode(bytes(data)[::-1], *rest))

    with pytest.raises(IntegrityError, match="did not come back the same"):
        store.pack()

    assert (store.packed(), store_format(store), contents(artifact)) == ({}, 1, checkpoint(0))


def test_nothing_is_packed_against_a_damaged_blob_even_if_its_stamp_hides_that(store):
    first, second = add_run(store, 2)
    flip_byte(blob_path(store, weights_of(first)))

    with pytest.raises(IntegrityError, match=r"run@v1\) is damaged in the store .* The rest is packed"):
        store.pack()

    assert (bases_of(store, first), bases_of(store, second)) == (None, ())
    add_files(store, checkpoint(0))
    assert (contents(second), store.verify().ok) == (checkpoint(1), True)


def test_a_packed_base_whose_damage_shows_only_midway_is_not_used(store, caplog, monkeypatch):
    monkeypatch.setattr(encoding, "SAMPLES", 1)  # which lies in the first tensor
    first, second = add_run(store, 2)
    store.pack("run@v1")
    flip_inside(packed_path(store, first), 0.8)

    store.pack()

    assert (bases_of(store, second), contents(second)) == ((), checkpoint(1))
    assert "nothing is packed against it" in caplog.text


def test_what_is_in_use_stays_plain_even_if_its_use_begins_meanwhile(store, monkeypatch):
    first, second = add_run(store, 2)
    link = link_artifact(Store()._volume, first.digest)
    folders = []
    once_before(monkeypatch, packing, "adopt_packed", lambda: folders.append(link.__enter__().folder))

    packed = store.pack()

    assert [(file.artifact, file.left) for file in packed.left] == [(first.digest, "it is in use")]
    assert (folders[0] / WEIGHTS).read_bytes() == checkpoint(0)[WEIGHTS]
    link.__exit__(None, None, None)
    assert len(store.pack().files) == 1
    assert contents(second) == checkpoint(1)


@pytest.mark.parametrize("harm", [flip_inside, flip_byte, os.unlink], ids=["a frame", "the tail", "deleted"])
@pytest.mark.parametrize("ref", [None, "run@v1", "run@v3"])
def test_verify_names_all_that_one_blob_breaks_and_a_good_copy_of_it_mends_them(store, harm, ref):
    run = add_run(store, 3)
    add_files(store, checkpoint(0, seed=1), name="other")
    store.pack()
    harm(packed_path(store, run[0]))

    found = store.verify(ref)

    assert [(bad.blob, bad.needed_by[0].digest) for bad in found.bad_blobs] == [(weights_of(run[0]), run[0].digest)]
    assert {need.digest for need in found.findings[0].needed_by} == {each.digest for each in run}
    assert "(run), which is packed against it" in in_this_process("verify").output
    with pytest.raises(IntegrityError, match=r"model.safetensors is (damaged in|missing from) the store"):
        store.get("run", "copy")
    assert not Path("copy").exists()

    add_files(store, checkpoint(0))
    store.gc()
    assert (store.verify().ok, list(store.packed()).count(weights_of(run[0]))) == (True, 0)
    assert not packed_path(store, run[0]).exists()
    assert [contents(each) for each in run] == [checkpoint(step) for step in range(3)]


def test_a_good_copy_mends_a_blob_whose_base_is_lost_for_good(store):
    first, second = add_run(store, 2)
    store.pack()
    store.rm("run@v1")
    flip_inside(packed_path(store, first))
    assert [need.digest for need in store.verify().findings[0].needed_by] == [second.digest]

    add_files(store, checkpoint(1))
    store.gc()

    assert (store.verify().ok, store.packed(), contents(second)) == (True, {}, checkpoint(1))


def test_of_a_blob_in_both_forms_the_sound_one_is_kept(store):
    (artifact,) = add_run(store, 1)
    plain = blob_path(store, weights_of(artifact))
    shutil.copy(plain, "spare")
    store.pack()
    shutil.copy("spare", plain)
    flip_byte(plain)

    assert store.gc().bytes == 0
    assert store.repair().repaired == [str(plain)]
    assert contents(artifact) == checkpoint(0)


def test_the_hash_cache_does_not_vouch_for_a_blob_whose_base_has_changed(store):
    size = {"elements": 1 << 20}
    first, second = add_run(store, 2, **size)
    store.pack()
    store.add(folder := write_tree("again", checkpoint(1, **size)))
    assert len(store.packed()) == 2  # adding again does not undo the saving
    flip_inside(packed_path(store, first))

    store.add(folder)

    assert contents(second) == checkpoint(1, **size)


def test_diff_average_and_listings_work_as_before(store):
    add_run(store, 3)
    difference, mean = store.diff("run@v1", "run"), store.average(["run@v1", "run@v2", "run"])
    store.pack()
    before = room(store)

    assert (store.diff("run@v1", "run"), store.average(["run@v1", "run@v2", "run"])) == (difference, mean)
    assert room(store) == before == json.loads(in_this_process("ls", "--json").output)["stored"]
    shown = json.loads(in_this_process("show", "run", "--json").output)
    assert shown["stored"] < shown["size"] / 4
    assert ", packed into " in in_this_process("show", "run").output


def test_a_decoded_copy_that_changes_is_noticed(store):
    (artifact,) = add_run(store, 1)
    store.pack()

    with link_artifact(store._volume, artifact.digest) as linked:
        flip_byte(linked.folder / WEIGHTS)
        with pytest.raises(IntegrityError, match=f"copy of {WEIGHTS} in {short(artifact.digest)} changed"):
            linked.require_unchanged()


def test_the_commands_say_what_they_did(store):
    add_run(store, 2)

    assert in_this_process("pack", "run@*").output.startswith("Packed 2 files from 32.4 KiB to 1")
    assert in_this_process("pack").output == "Nothing to pack\n"
    assert len(json.loads(in_this_process("unpack", "run", "--json").output)["files"]) == 1
    with pytest.raises(BadInputError, match="Nothing in the store"):
        store.pack("rum@*")


def test_weights_that_decode_to_other_bytes_are_neither_loaded_nor_unpacked(store, monkeypatch):
    (artifact,) = add_run(store, 1)
    store.pack()
    monkeypatch.setattr(weight_codec, "decode_block", lambda frame, length, *rest: memoryview(bytes(length)))

    for use in (store.folder, store.unpack):
        with pytest.raises(IntegrityError, match="damaged"):
            use(artifact.digest)
    assert packed_path(store, artifact).exists()


def test_a_packed_file_under_another_blobs_name_is_not_read_even_in_part(store):
    first, second = (add_files(store, checkpoint(0, seed=seed)) for seed in range(2))
    store.pack()
    packed_path(store, first).replace(packed_path(store, second))

    with pytest.raises(IntegrityError, match="damaged"):
        open_blob(store._volume, weights_of(second))


def test_a_packed_blobs_stamp_moves_with_that_of_its_base(store):
    first, second = add_run(store, 2)
    store.pack()
    before = blob_stamp(store._volume, weights_of(second))

    os.utime(packed_path(store, first), (0, 0))

    assert blob_stamp(store._volume, weights_of(second)) != before
