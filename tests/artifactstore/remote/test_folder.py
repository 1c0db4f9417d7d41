"""A folder as a remote: where it may be, who may read it, and disks that cannot do much or do it wrong."""

import errno
import os
import stat
import tempfile
from pathlib import Path

import pytest

from artifactstore import Store
from artifactstore.remote import folder as back_end
from artifactstore.remote.layout import artifact_folder
from artifactstore.remote.plain import OWN
from tests.support.midway import once_before
from tests.support.stored import add_files, contents, exit_code, read_tree, start_child, write_tree


@pytest.fixture
def open_folder():
    """One that every user can reach, unlike the test's own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as made:
        os.chmod(made, 0o755)
        yield Path(made)


@pytest.mark.parametrize(
    ("address", "error"),
    [
        ("other", "is something in this store"),
        ("my-lab/results", "hf://ORG/REPO"),
        ("/mnt/not-mounted/backup", "Mount its disk"),
        ("thesis", "such as chapter.tex"),
        (".", "holds other things"),
        ("thesis/chapter.tex", "is not a folder"),
        (".artstore", "is a store"),
        (".artstore/blobs/backup", "is a store"),
        ("second", "is a store"),
        ("link", "is a store"),
    ],
)
def test_a_mistyped_destination_is_refused_and_nothing_is_written(folder, store, model, tmp_path, address, error):
    add_files(store, {"a": b"a"}, name="other")
    write_tree("thesis", {"chapter.tex": b"text"})
    Store("second")
    os.symlink(".artstore/blobs", "link")
    before = read_tree(tmp_path)

    assert error in folder.run("push", "model", address, code=2)

    assert read_tree(tmp_path) == before


def test_a_disks_own_litter_is_no_obstacle_nor_are_notes_beside_a_push(folder, store, model):
    write_tree(folder.folder, {"lost+found/x": b"", ".DS_Store": b""})
    store.push(["model"], folder.folder)
    (folder.folder / "README").write_text("our backups")
    (folder.folder / OWN).rmdir()  # as a copy loses it

    assert store.back_up(folder.folder).commit is None


def test_a_new_folder_is_private_and_ones_own_hands_its_permissions_down(store, model, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o2770)

    for place, folders, files in ((tmp_path / "new", 0o700, 0o400), (shared, 0o2770, 0o440)):
        store.back_up(place)
        found = {(each.is_dir(), stat.S_IMODE(each.stat().st_mode)) for each in (place, *place.rglob("*"))}
        assert found == {(True, folders), (False, files)}


def test_a_folder_that_shows_everyone_what_the_store_hides_is_public(folder, model, open_folder):
    assert "--public" in folder.run("push", "model", open_folder, code=2)
    assert not read_tree(open_folder)

    folder.run("push", "model", open_folder / "new")
    (open_folder / "open").mkdir(0o755)
    folder.run("push", "model", open_folder / "open", "--public")


def test_it_is_not_if_the_store_is_as_open(open_folder):
    add_files(store := Store(open_folder / "store"), {"a": b"a"}, name="a")
    store.root.chmod(0o755)
    (open_folder / "backup").mkdir(0o755)

    assert store.back_up(open_folder / "backup").uploaded_files


def test_a_mount_needs_no_links_permissions_or_flushes(folder, store, model, model_files, monkeypatch):
    def refusing(call):
        def refuse(target, *arguments, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)
            if path.startswith(folder.address):
                raise OSError(errno.EPERM, "Operation not permitted")
            return call(target, *arguments, **options)

        return refuse

    for name in ("link", "symlink", "chmod", "fchmod", "fsync"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))

    store.back_up(folder.address)
    Store("new").pull(folder.address)

    assert contents(Store("new").resolve("model")) == model_files


@pytest.mark.parametrize(("bad_writes", "code"), [(1, 0), (99, 3)])
def test_a_bad_copy_never_gets_a_name(folder, store, monkeypatch, bad_writes, code):
    add_files(store, {"weights": b"good"}, name="model")
    left, write = iter(range(bad_writes)), back_end.write_all
    monkeypatch.setattr(
        back_end, "write_all", lambda to, data: write(to, data if next(left, None) is None else b"evil")
    )

    folder.run("push", "model", folder.address, code=code)

    found = read_tree(folder.folder).values()
    assert (b"good" in found, b"evil" in found) == (not code, False)


def test_a_full_disk_is_named_and_leaves_nothing_behind(folder, model, monkeypatch):
    def fail(to, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(back_end, "write_all", fail)

    assert "Make room on its disk" in folder.run("push", "model", folder.address, code=1)
    assert not read_tree(folder.folder)


def test_a_push_that_is_killed_at_any_rename_shows_only_whole_things_and_goes_on(store, model, model_files, tmp_path):
    def push_until(renames, place):
        left, rename = iter(range(renames)), os.rename

        def rename_or_die(source, target):
            if str(target).startswith(str(place)) and next(left, None) is None:
                os._exit(9)
            rename(source, target)

        os.rename = rename_or_die
        store.back_up(place)

    total = len(store.back_up(tmp_path / "whole").files)
    for renames in range(total):
        place = tmp_path / f"cut-{renames}"
        assert exit_code(start_child(push_until, renames, place)) == 9
        if list(place.glob("records/*/*/*")):
            reader = Store(f"reader-{renames}")
            reader.pull(place)
            assert [contents(each) for each in reader.ls()] in ([], [model_files])
        for left_behind in (place / OWN).iterdir():
            os.utime(left_behind, (0, 0))
        assert store.back_up(place).uploaded_files == total - renames
        assert not list((place / OWN).iterdir())


def test_writers_at_once_lose_no_name(folder, model_files):
    for number in range(4):
        add_files(Store(f"store-{number}"), model_files, name=f"name-{number}")

    writers = [start_child(Store(f"store-{number}").back_up, folder.address) for number in range(4)]

    assert list(map(exit_code, writers)) == [0] * 4
    assert len(Store("new").pull(folder.address).names) == 4


def test_what_goes_missing_during_a_check_exists_only_here(folder, store, model, monkeypatch):
    store.back_up(folder.address)
    confirm = back_end.FolderRemote.confirm

    def confirm_and_lose(*arguments, **options):
        confirmed = confirm(*arguments, **options)
        for file in folder.folder.rglob("weights.bin"):
            file.unlink()
        return confirmed

    monkeypatch.setattr(back_end.FolderRemote, "confirm", confirm_and_lose)

    assert not store.check_backup(folder.address)


def test_a_file_is_flushed_before_it_gets_its_name(folder, store, model, monkeypatch):
    flushed, named, rename = set(), [], os.rename

    def checked_rename(source, target):
        if str(target).startswith(folder.address):
            named.append(os.stat(source).st_ino in flushed)
        rename(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "rename", checked_rename)
    store.back_up(folder.address)

    assert named and all(named)


def test_a_file_that_appears_during_a_push_is_not_replaced(folder, store, monkeypatch):
    def rival():
        path.parent.mkdir(parents=True)
        path.write_bytes(b"theirs")

    path = folder.folder / artifact_folder(add_files(store, {"weights": b"ours"}).digest) / "weights"
    once_before(monkeypatch, back_end, "write_all", rival)

    assert "holds other bytes" in folder.run("push", "--all", folder.address, code=3)
    assert path.read_bytes() == b"theirs"
