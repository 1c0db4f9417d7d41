"""Finding and making a store, publishing into it, and sharing it."""

import errno
import importlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from artifactstore import Store
from artifactstore.store import disk
from artifactstore.store.links import link_artifact
from manifests.errors import BadInputError
from tests.support.faults import steps
from tests.support.stored import add_files, blob_path, contents, exit_code, flip_byte, start_child, write_tree


def test_the_store_is_the_one_given_else_the_environments_else_the_nearest(tmp_path, monkeypatch):
    assert Store().root == tmp_path / ".artstore"
    monkeypatch.chdir(write_tree("a/b", {"file": b""}))
    assert Store().root == tmp_path / ".artstore"
    monkeypatch.setenv("ARTSTORE_DIR", str(tmp_path / "elsewhere"))
    assert Store().root == tmp_path / "elsewhere"
    assert Store(tmp_path / "given").root == tmp_path / "given"


def test_reading_makes_no_store():
    with pytest.raises(BadInputError, match="There is no store"):
        Store(create=False).ls()
    assert os.listdir() == []


@pytest.mark.parametrize("path", ["papers", "papers/thesis.tex"])
def test_a_path_that_holds_other_things_is_not_made_a_store(path):
    write_tree("papers", {"thesis.tex": b"text"})
    with pytest.raises(BadInputError, match="not a store"):
        Store(path)
    assert os.listdir("papers") == ["thesis.tex"]


def test_a_store_of_a_newer_format_is_refused():
    with pytest.raises(BadInputError, match="is in format 4"):
        Store(write_tree("future", {"store.json": b'{"format":4}'}))


def failing_with(code):
    def call(*arguments):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize(
    ("call", "stand_in", "words"),
    [
        ("link", failing_with(errno.EPERM), "has no hard links"),
        ("link", shutil.copyfile, "silently replace"),
        ("fsync", failing_with(errno.EINVAL), "cannot flush"),
    ],
)
def test_a_file_system_that_cannot_keep_the_promises_is_refused(call, stand_in, words, monkeypatch):
    monkeypatch.setattr(os, call, stand_in)
    with pytest.raises(BadInputError, match=words):
        Store("unfit")
    assert not Path("unfit/store.json").exists()


def test_many_processes_may_make_the_same_store_at_once():
    def make_stores(number):
        for round_ in range(5):
            Store(f"new-{round_}")._volume.publish({f"deep/down/{number}": b""})

    assert [exit_code(child) for child in [start_child(make_stores, number) for number in range(8)]] == [0] * 8
    assert [len(os.listdir(f"new-{round_}/deep/down")) for round_ in range(5)] == [8] * 5


def test_of_many_writers_of_one_path_exactly_one_wins_and_its_bytes_stay(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: store._volume.publish({"a/b/seal": bytes([number])}), range(16)))

    (winner,) = [number for number, created in enumerate(won) if created]
    assert (store.root / "a/b/seal").read_bytes() == bytes([winner])
    assert os.listdir(store.root / "leases") == []


def test_a_link_that_succeeded_but_was_reported_as_existing_counts_as_won(store, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: link(*paths) or link(*paths))
    assert store._volume.publish({"claim": b""}) == {"claim"}


def test_only_a_big_batch_flushes_the_whole_file_system(store):
    small, big = [], []
    with steps(small.append):
        store._volume.publish({"runs/ticket": b""})
    with steps(big.append):
        store._volume.publish({f"runs/{number}": b"" for number in range(disk.BIG_BATCH)})

    assert (small.count("fsync"), small.count("syncfs")) == (3, 0)
    assert big.count("syncfs") == (sys.platform == "linux")


def test_a_log_is_appended_to_and_a_heartbeat_can_be_written_in_place(store):
    for line in (b"one\n", b"two\n"):
        with store._volume.open_log("runs/log") as log:
            log.write(line)
            os.pwrite(log.fileno(), b"ONE", 0)
    assert (store.root / "runs/log").read_bytes() == b"ONE\ntwo\n"


def test_opening_a_store_imports_nothing_heavy():
    program = "import sys, artifactstore; artifactstore.Store().ls(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "torch", "pyarrow", "rich", "cryptography", "huggingface_hub"} & set(imported.split())


@pytest.mark.parametrize(("folder_mode", "umask"), [(0o2770, 0o077), (0o700, 0)])
def test_permissions_come_from_the_stores_folder_and_not_from_the_umask(folder_mode, umask):
    def write():
        os.umask(umask)
        add_files(Store("store"), {"file": b"bytes"}, name="name")

    os.mkdir("store")
    os.chmod("store", folder_mode)
    assert exit_code(start_child(write)) == 0
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in Path("store").rglob("*")}
    assert modes == {(True, folder_mode), (False, folder_mode & 0o444)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_two_users_share_a_store_through_their_group():
    group = 61_000

    def act_as(user, work):
        def become_and_work():
            os.setgroups([group])
            os.setgid(user)
            os.setuid(user)
            os.umask(0o077)
            work(Store(root))

        assert exit_code(start_child(become_and_work)) == 0

    def first(store):
        add_files(store, {"a": b"one", "b": b"shared"}, name="best")
        store._volume.open_log("runs/log").close()
        with store._volume.writing(), store._volume.scratch():
            os._exit(0)  # dies holding both

    def second(store):
        add_files(store, {"b": b"shared", "c": b"two"}, name="best")
        store._volume.open_log("runs/log").close()
        with link_artifact(store._volume, store.resolve("best@v1").digest) as view:
            assert (view.folder / "a").read_bytes() == b"one"
        store.rm("best@v1")
        assert store.gc().blobs == 1

    def repair(store):
        assert contents(add_files(store, {"c": b"two"})) == {"c": b"two"}

    # Python itself may lie where those users cannot read, so import now what the store would import later.
    for module in (
        "psutil",
        "artifactstore.checkpoints.describe",
        "artifactstore.store.ingest",
        "artifactstore.store.gc",
    ):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory(dir="/tmp") as root:  # pytest's own folders are closed to other users
        os.chown(root, 0, group)
        os.chmod(root, 0o770)
        act_as(61_001, first)
        act_as(61_002, second)
        store = Store(root)
        flip_byte(blob_path(store, store.resolve("best").entry("c").digest))
        act_as(61_001, repair)

        assert store.verify().ok
        assert os.listdir(store.root / "leases") == []
