"""What `push`, `push --check` and `pull` promise, on the Hub, in a folder, on MinIO and on rclone alike."""

import shutil

import pytest

from artifactstore import Store
from artifactstore.remote.layout import artifact_folder
from tests.support.stored import add_files, blob_path, contents, flip_byte


def other(data):
    return bytes([data[0] ^ 1]) + data[1:]


def test_a_result_is_pushed_lost_pulled_and_audited(remote, lab):
    finished, key = lab.store.eval(lab.approved()), lab.store.keys.own().public.openssh
    files = contents(finished.artifact)
    remote.run("push", "spec.json", remote.address, "--with-inputs")
    shutil.rmtree(lab.store.root)

    remote.run("pull", remote.address)

    audit = remote.json("audit", "spec.json", "--trust", key)
    assert audit["pulled"]
    assert all(each["hashed"] for each in audit["inputs"])
    assert contents(Store().resolve(finished.artifact.digest)) == files
    assert Store().verify().ok


def test_a_backup_has_one_layout_and_restores_names_and_odd_files(remote, store, model, model_files):
    odd = {"a b+c%20é#?&.txt": b"signs", ".gitignore": b"git", "deep/" * 9 + "x": b"deep", "same.bin": b"signs"}
    add_files(store, odd, name="model", parents=[model])

    receipt = remote.json("push", "--all", remote.address)
    remote.run("pull", remote.address, "--store", "new")

    there = remote.files()
    assert {each["path"].removeprefix("team/") for each in receipt["files"]} == set(there)
    assert there[f"{artifact_folder(model.digest)}/weights.bin"] == model_files["weights.bin"]
    assert [contents(Store("new").resolve(ref)) for ref in ("model@v1", "model")] == [model_files, odd]
    assert remote.json("push", "--all", remote.address)["uploaded_files"] == 0


def test_check_is_safe_only_while_all_is_there(remote, store, model):
    assert "only here" in remote.run("push", "--check", remote.address, code=1)
    assert not remote.files()
    remote.run("push", "--all", remote.address)
    assert "safe to delete" in remote.run("push", "--check", remote.address)

    remote.write(f"{artifact_folder(model.digest)}/config.json", None)

    assert "only here" in remote.run("push", "--check", remote.address, code=1)
    assert remote.json("push", "--all", remote.address)["uploaded_files"] == 1
    deeply = remote.json("push", "--all", "--deep", remote.address)
    assert {each["confirmed_by"] for each in deeply["files"]} == {"read back"}


def test_other_bytes_are_never_verified_overwritten_or_pulled(remote, model, model_files, monkeypatch):
    monkeypatch.setattr("artifactstore.remote.s3.remote.WAITS_FOR_A_RIVAL", (0,))
    remote.run("push", "--all", remote.address)
    path, wrong = f"{artifact_folder(model.digest)}/weights.bin", other(model_files["weights.bin"])
    remote.write(path, wrong)

    for option in ("--all", "--check"):
        assert "holds other bytes" in remote.run("push", option, remote.address, code=3)
    assert "does not match" in remote.run("pull", remote.address, "--store", "new", code=3)

    assert remote.files()[path] == wrong
    assert not Store("new").ls()


def test_a_damaged_blob_never_arrives_nor_does_its_manifest(remote, store, model):
    flip_byte(blob_path(store, model.entry("weights.bin").digest))

    assert "damaged" in remote.run("push", "model", remote.address, code=3)

    assert not [path for path in remote.files() if path.endswith("weights.bin") or path.startswith("records/")]


def test_a_secret_stops_the_push_before_anything_is_sent(remote, store):
    add_files(store, {".env": b"KEY=1", "notes.txt": b"fine"}, name="run")

    assert "--allow .env" in remote.run("push", "run", remote.address, code=2)

    assert not remote.files()


def test_names_from_two_stores_are_all_kept(remote):
    for writer in ("first", "second"):
        add_files(Store(writer), {"own": writer.encode()}, name="best")
        add_files(Store(writer), {"shared": b"both"}, name=writer)
        remote.run("push", "--all", remote.address, "--store", writer)

    pulled = remote.json("pull", remote.address, "--store", "new")

    assert set(pulled["names"]) == {"first", "second"}
    assert set(pulled["names_not_taken"]["best"]) == {
        Store(each).resolve("best").digest for each in ("first", "second")
    }


def test_a_pull_of_nothing_makes_no_store(remote, tmp_path):
    remote.run("pull", remote.address, "--store", "new", code=2)

    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("address", ["gs://me:hunter2@bucket/x", "me@host:backup", "hf:/lab/backup", "S3://bucket", ""])
def test_an_address_of_no_known_kind_is_not_taken_for_a_folder(folder, model, tmp_path, address):
    error = folder.run("push", "model", address, code=2)

    assert "s3://BUCKET/PREFIX" in error
    assert "hunter2" not in error
    assert [each.name for each in tmp_path.iterdir()] == [".artstore"]
