"""What `add` stores, what it refuses, and what it need not read again."""

import hashlib
import mmap
import os
import shutil
import threading
from pathlib import Path

import pytest
from psutil import disk_partitions

from artifactstore.sources import compose, subset
from artifactstore.store import blobs, cache, ingest
from artifactstore.store.artifacts import admit
from artifactstore.store.blobs import absorb, has_blob
from artifactstore.store.hashing import LARGE
from artifactstore.store.links import link_artifact
from manifests.artifact import Entry, Manifest, Note
from manifests.codec import encode
from manifests.digest import digest_of
from manifests.errors import BadInputError, IntegrityError
from tests.support.stored import add_files, blob_path, contents, flip_byte, write_tree
from tests.support.weights import write_checkpoint

FILES = {"a.txt": b"alpha", "deep/ü ber/b": b"beta", "empty": b"", "large": b"x" * (LARGE + 1), "twin": b"alpha"}


def test_the_digest_is_the_hash_of_paths_sizes_and_content_alone(store):
    artifact = store.add(write_tree("source", {"a": b"alpha"}), name="any", kind="slice", facts={"rows": 1})

    blob = hashlib.sha256(b"alpha").hexdigest()
    manifest = f'{{"files":[{{"digest":"sha256:{blob}","path":"a","size":5}}],"format":1}}'
    assert artifact.digest == "sha256:" + hashlib.sha256(manifest.encode()).hexdigest()
    assert store.add("source/a").digest == artifact.digest
    several = store.add(write_tree("several", dict.fromkeys(["b", "a/z", "c", "a.b"], b"")))
    assert [entry.path for entry in several.manifest.files] == ["a.b", "a/z", "b", "c"]


def test_equal_files_are_stored_once_and_apart_from_the_source(store):
    artifact = store.add(write_tree("source", FILES | {"large twin": FILES["large"]}))
    Path("source/large").write_bytes(b"overwritten in place")

    assert contents(artifact) == FILES | {"large twin": FILES["large"]}
    assert len(list(store.root.glob("blobs/*/*"))) == 4


def test_notes_accumulate_and_the_most_telling_kind_wins(store):
    first, second = add_files(store, {"1": b""}), add_files(store, {"2": b""})
    add_files(store, FILES, parents=[first], kind="slice", facts={"rows": 3})
    artifact = compose(
        store._volume, add_files(store, FILES).manifest.files, parents=[second], origin="hf://org/repo@commit"
    )

    assert (artifact.kind, artifact.facts, artifact.origins) == ("slice", {"rows": 3}, ("hf://org/repo@commit",))
    assert set(artifact.parents) == {first.digest, second.digest}
    assert artifact.digest not in add_files(store, FILES, parents=[artifact]).parents


def test_a_checkpoint_is_described_and_a_truncated_one_is_not_stored(store):
    assert store.add(write_checkpoint("whole")).facts["parameters"] == 272
    os.truncate(write_checkpoint("cut", seed=1) / "model.safetensors", 500)

    with pytest.raises(BadInputError, match="truncated"):
        store.add("cut")
    assert [artifact.kind for artifact in store.ls()] == ["checkpoint"]


def test_what_is_not_selected_is_never_opened(store):
    os.mkfifo(write_tree("source", {"keep": b"kept"}) / "pipe")
    assert contents(store.add("source", select=lambda paths: paths[:1])) == {"keep": b"kept"}


def test_a_subset_is_a_child_with_the_digest_that_adding_those_files_gives(store):
    whole = add_files(store, FILES)
    part = subset(store._volume, whole, lambda paths: paths[:1])

    assert (part.digest, part.parents) == (add_files(store, {"a.txt": b"alpha"}).digest, (whole.digest,))
    assert subset(store._volume, whole, list) == whole


def test_a_store_inside_the_source_is_left_out(store):
    assert contents(store.add(write_tree(".", {"a": b"alpha"}))) == {"a": b"alpha"}


def test_links_within_the_folder_are_stored_as_content(store):
    write_tree("source", {"step-9/weights": b"w"})
    os.symlink("step-9", "source/latest")
    os.symlink("step-9/weights", "source/best")
    assert contents(store.add("source")) == dict.fromkeys(["best", "latest/weights", "step-9/weights"], b"w")


def test_a_hub_cache_snapshot_is_stored_as_content_but_cannot_lead_further(store):
    snapshot = write_tree("hub/models--org--name", {"blobs/123": b"text", "snapshots/abc/.keep": b""}) / "snapshots/abc"
    os.symlink("../../blobs/123", snapshot / "vocab.txt")
    assert contents(store.add(snapshot))["vocab.txt"] == b"text"

    os.symlink(write_tree("home", {"secret": b"key"}).absolute() / "secret", snapshot / "../../blobs/456")
    os.symlink("../../blobs/456", snapshot / "merges.txt")
    with pytest.raises(BadInputError, match=r"merges\.txt is a link to .*secret"):
        store.add(snapshot)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("../home/secret", "is outside"),
        ("../home", "is outside"),
        (".", "a loop"),
        ("gone", "not exist"),
        ("link", "not exist"),
    ],
)
def test_any_other_link_is_named_and_refused(store, target, words):
    write_tree(".", {"home/secret": b"key", "source/a": b"alpha"})
    os.symlink(target, "source/link")

    with pytest.raises(BadInputError, match=f"source/link is a link to .*{words}"):
        store.add("source")
    assert not (store.root / "blobs").exists()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: None, "holds no files"),
        (lambda: os.rmdir("source"), "does not exist"),
        (lambda: os.mkfifo("source/pipe"), "pipe, a socket"),
    ],
)
def test_a_source_that_cannot_be_stored_is_refused(store, make, words):
    os.mkdir("source")
    make()
    with pytest.raises(BadInputError, match=words):
        store.add("source")


@pytest.mark.parametrize(
    "change",
    [lambda: flip_byte("source/a"), lambda: os.unlink("source/c"), lambda: Path("source/d").touch()],
    ids=["rewritten", "deleted", "created"],
)
def test_a_source_that_changes_while_it_is_added_is_refused(store, change, monkeypatch):
    def read_and_meddle(path):
        if path.endswith("/b"):
            change()
        return Path(path).read_bytes()

    write_tree("source", {"a": b"1", "b": b"2", "c": b"3"})
    cache.let_settle()
    monkeypatch.setattr(ingest, "read_file", read_and_meddle)

    with pytest.raises(BadInputError, match="changed while it was being read"):
        store.add("source")
    assert store.ls() == []


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of bytes read")
def test_a_source_is_read_once(store):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    add_files(store, FILES)  # so that nothing is left to import
    write_tree("source", {"large": bytes(8 * LARGE)})
    before = bytes_read()
    store.add("source")
    assert 8 * LARGE <= bytes_read() - before < 9 * LARGE


def test_an_interrupt_stops_the_threads_that_copy_large_files(store, monkeypatch):
    def endless(disk, staging, blocks, advance):
        started.set()
        while True:
            advance(1)

    def interrupt(path):
        started.wait()
        raise KeyboardInterrupt

    started = threading.Event()
    monkeypatch.setattr(ingest, "stage_stream", endless)
    monkeypatch.setattr(ingest, "read_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add_files(store, FILES)
    assert os.listdir(store.root / "leases") == []


def test_absorbed_files_become_sound_blobs(store):
    with store._volume.writing(), store._volume.scratch() as folder:
        entries = absorb(store._volume, {path: write_tree(folder, FILES) / path for path in FILES})
        assert contents(compose(store._volume, entries)) == FILES
    assert has_blob(store._volume, digest_of(b"beta"))
    flip_byte(blob_path(store, digest_of(b"beta")))
    assert not has_blob(store._volume, digest_of(b"beta"))


def test_a_manifest_is_never_written_over_blobs_that_are_not_there(store):
    manifest = Manifest((Entry("a", 5, digest_of(b"alpha")),))
    with pytest.raises(IntegrityError, match="missing"):
        compose(store._volume, manifest.files)
    with pytest.raises(IntegrityError, match="missing"):
        admit(store._volume, manifest, [])
    with pytest.raises(IntegrityError, match="about another artifact"):
        admit(store._volume, manifest, [encode(Note(digest_of(b""), "files"))], only_named=True)
    assert store.ls() == []


def test_an_artifact_that_is_only_named_is_no_damage_and_becomes_whole_when_added(store):
    manifest = Manifest((Entry("a", 5, digest_of(b"alpha")),))
    note = Note(digest_of(manifest.to_bytes()), "files", origin="hf://org/repo@commit")
    named = admit(store._volume, manifest, [encode(note)], only_named=True)
    store.gc()
    assert (store.verify().ok, store.verify().only_named) == (True, [named.digest])
    with pytest.raises(BadInputError, match="only named") as refusal:
        named.get("copy")
    assert note.origin in refusal.value.hint

    add_files(store, {"a": b"alpha"})
    admit(store._volume, manifest, [encode(note)], only_named=True)
    blob_path(store, digest_of(b"alpha")).unlink()
    assert not store.verify().ok


class TestHashCache:
    @pytest.fixture
    def reads(self, store, monkeypatch):
        """The files that are read after a first `add` of a source that is large enough to be cached."""
        monkeypatch.setattr(cache, "WORTH_FILES", 1)
        write_tree("source", FILES)
        cache.let_settle()
        self.first, reads = store.add("source"), []

        def spy_on(module, name):
            read = getattr(module, name)
            monkeypatch.setattr(module, name, lambda path, *rest: reads.append(path) or read(path, *rest))

        spy_on(ingest, "read_file")
        spy_on(ingest, "stage_stream")
        spy_on(blobs, "hash_file")
        return reads

    def test_an_unchanged_folder_is_not_read_again(self, store, reads):
        assert store.add("source") == self.first
        with link_artifact(store._volume, self.first.digest) as view:
            view.verify(quick=True)
        assert reads == []

    def test_a_rewritten_source_with_the_same_size_and_time_is_seen(self, store, reads):
        flip_byte("source/large")
        assert contents(store.add("source"))["large"] == Path("source/large").read_bytes()

    def test_a_later_write_through_a_memory_map_is_seen(self, store, reads):
        if any(part.fstype == "tmpfs" and Path.cwd().is_relative_to(part.mountpoint) for part in disk_partitions(True)):
            pytest.skip("tmpfs does not stamp such writes")
        with open("source/large", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            for byte in b"12":
                mapped[0] = byte
                cache.let_settle()
                assert contents(store.add("source"))["large"][0] == byte

    def test_a_rewritten_blob_with_the_same_size_and_time_is_repaired(self, store, reads):
        flip_byte(blob_path(store, self.first.entry("large").digest))
        assert contents(store.add("source")) == FILES

    def test_rot_that_leaves_no_trace_is_repaired_once_verify_has_seen_it(self, store, reads, monkeypatch):
        blob = blob_path(store, self.first.entry("large").digest)
        before, fresh_stat = os.stat(blob), blobs.fresh_stat
        flip_byte(blob)
        monkeypatch.setattr(blobs, "fresh_stat", lambda path: before if path == str(blob) else fresh_stat(path))

        assert not store.verify().ok
        assert contents(store.add("source")) == FILES

    @pytest.mark.parametrize("spoil", [shutil.rmtree, lambda cache: [os.truncate(file, 9) for file in cache.iterdir()]])
    def test_losing_the_cache_only_costs_time(self, store, reads, spoil):
        spoil(store.root / "cache" / "stamps")
        assert store.add("source") == self.first
        assert reads

    def test_a_file_written_in_the_clocks_last_tick_is_not_remembered(self, store, reads, monkeypatch):
        flip_byte("source/a.txt")
        monkeypatch.setattr(cache.time, "time_ns", lambda: os.stat("source/a.txt").st_ctime_ns + 1)
        store.add("source")
        reads.clear()
        store.add("source")
        assert any(path.endswith("source/a.txt") for path in reads)
