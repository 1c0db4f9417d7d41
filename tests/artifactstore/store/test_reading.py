"""What is read is checked, and no manifest writes outside its folder."""

import fcntl
import os
from pathlib import Path

import pytest

from artifactstore.store import artifacts, blobs
from artifactstore.store.artifacts import admit
from artifactstore.store.blobs import put_blob, read_blob
from artifactstore.store.hashing import LARGE
from artifactstore.store.links import link_artifact
from manifests.artifact import Entry, Manifest
from manifests.digest import digest_of
from manifests.errors import BadInputError, IntegrityError
from tests.support.stored import add_files, blob_path, contents, flip_byte, read_tree, write_tree

FILES = {"a": b"alpha", "deep/b": b"beta", "large": b"x" * LARGE}


@pytest.fixture
def artifact(store):
    return add_files(store, FILES, name="best")


def test_get_gives_the_user_copies_of_their_own(store, artifact):
    assert read_tree(store.get("best", "new/folder")) == FILES
    for path in FILES:
        with open(f"new/folder/{path}", "r+b") as file:
            file.write(b"edited")
    assert contents(artifact) == FILES


def test_get_fills_an_empty_folder_in_place(artifact, monkeypatch):
    os.mkdir("here")
    monkeypatch.chdir("here")
    artifact.get(".")
    assert sorted(os.listdir()) == ["a", "deep", "large"]


@pytest.mark.parametrize("dest", ["mine", "mine/a", "dangling", ".artstore/copy"])
def test_get_never_overwrites(artifact, dest):
    write_tree("mine", {"a": b"mine"})
    os.symlink("nowhere", "dangling")
    with pytest.raises(BadInputError, match=r"never overwrites|inside the store"):
        artifact.get(dest)
    assert read_tree("mine") == {"a": b"mine"}


def test_a_reflinked_file_is_checked_too(store, artifact, monkeypatch):
    def clone(target, request, source):
        assert request == blobs.FICLONE
        os.pwrite(target, os.pread(source, LARGE, 0)[:-1] + b"?", 0)
        return 0

    monkeypatch.setattr(fcntl, "ioctl", clone)
    monkeypatch.setattr(blobs.sys, "platform", "linux")
    with pytest.raises(IntegrityError, match="large is damaged"):
        artifact.get("copy")


@pytest.mark.parametrize("path", ["a", "large"])
@pytest.mark.parametrize(("harm", "word"), [(flip_byte, "damaged"), (os.unlink, "missing")])
def test_every_reader_refuses_a_bad_blob_and_adding_it_again_repairs_it(store, artifact, path, harm, word):
    blob = artifact.entry(path).digest
    harm(blob_path(store, blob))

    with link_artifact(store._volume, artifact.digest) as view:
        for read in (
            lambda: artifact.get("copy"),
            lambda: artifact.open(path),
            lambda: read_blob(store._volume, blob),
            lambda: store.folder(artifact.digest),
            view.verify,
        ):
            with pytest.raises(IntegrityError, match=word):
                read()
    assert os.listdir() == [".artstore"]

    add_files(store, {"another name": FILES[path]})
    assert contents(artifact) == FILES
    assert len(list(store.root.glob("damaged/*"))) == (word == "damaged")


def test_put_repairs_a_damaged_blob(store):
    flip_byte(blob_path(store, put_blob(store._volume, b"chunk")))
    assert read_blob(store._volume, put_blob(store._volume, b"chunk")) == b"chunk"


@pytest.mark.parametrize("pattern", ["manifest.json", "note-*"])
def test_an_edited_record_is_refused_and_adding_again_repairs_it(store, artifact, pattern):
    (record,) = store.root.glob(f"artifacts/*/{pattern}")
    record.chmod(0o600)
    record.write_bytes(record.read_bytes().replace(b'"format":1', b'"format": 1'))
    with pytest.raises(IntegrityError, match="does not match its digest"):
        store.resolve("best")

    add_files(store, FILES)
    assert store.verify().ok


def test_a_view_notices_a_blob_that_changes_while_it_is_in_use(store, artifact):
    with link_artifact(store._volume, artifact.digest) as view:
        view.verify()
        view.require_unchanged()
        assert read_tree(view.folder) == FILES
        flip_byte(view.folder / "deep/b")
        with pytest.raises(IntegrityError, match="deep/b is damaged"):
            view.require_unchanged()
    assert not view.folder.exists()


def planted(store, paths):
    """A manifest put into the store behind its back."""
    manifest = Manifest(tuple(Entry(path, len(path), put_blob(store._volume, path.encode())) for path in paths))
    return artifacts.record_artifact(store._volume, manifest, "files", {})


@pytest.mark.parametrize(
    "paths",
    [["../out"], ["a/../../out"], ["{here}/out"], [""], ["."], ["a//b"], ["a/"], ["a\0"], ["a", "a"], ["a", "a/b"]],
)
def test_a_manifest_cannot_write_outside_its_folder_or_over_its_own_files(store, paths, tmp_path):
    artifact = planted(store, [path.format(here=tmp_path) for path in paths])

    for use in (lambda: artifact.get("copy"), link_artifact(store._volume, artifact.digest).__enter__):
        with pytest.raises(IntegrityError, match="manifest"):
            use()
    with pytest.raises(IntegrityError, match="manifest"):
        admit(store._volume, artifact.manifest, [], only_named=True)
    assert os.listdir() == [".artstore"]


@pytest.mark.parametrize("paths", [["README", "readme"], ["Dir/a", "dir/b"], ["A", "a/b"]])
def test_names_that_collide_on_a_case_blind_disk_are_refused_there(store, paths, monkeypatch):
    def case_blind(call):
        def folded(path, *rest, **options):
            outside, mark, inside = os.fspath(path).partition(".artstore-get-")
            return call(outside + mark + inside.lower(), *rest, **options)

        return folded

    artifact = planted(store, paths)
    monkeypatch.setattr(os, "open", case_blind(os.open))
    monkeypatch.setattr(os, "mkdir", case_blind(os.mkdir))
    with pytest.raises(BadInputError, match="differs only in case"):
        artifact.get("copy")
    assert not Path("copy").exists()


def test_verify_names_each_bad_blob_with_every_artifact_that_needs_it(store, artifact):
    other, sound = add_files(store, {"same": b"alpha"}), add_files(store, {"c": b"gamma"})
    flip_byte(blob_path(store, digest_of(b"alpha")))
    blob_path(store, digest_of(b"beta")).unlink()

    for found in (store.verify(), store.verify("best")):
        assert not found
        assert {(bad.fault, need.digest, need.path) for bad in found.bad_blobs for need in bad.needed_by} == {
            ("damaged", artifact.digest, "a"),
            ("damaged", other.digest, "same"),
            ("missing", artifact.digest, "deep/b"),
        }
    assert store.verify(sound.digest).ok


def test_verify_against_a_folder_lists_missing_changed_and_extra_files(store, artifact):
    assert store.verify("best", against=artifact.get("copy")).ok
    os.rename("copy/a", "copy/moved")
    flip_byte("copy/large")

    found = store.verify("best", against="copy")
    assert not found.ok
    assert (found.against.missing, found.against.changed, found.against.extra) == (["a"], ["large"], ["moved"])
