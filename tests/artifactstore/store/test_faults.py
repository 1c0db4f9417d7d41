"""A fault at any I/O step leaves the source untouched and everything visible whole, and the retry succeeds."""

import errno
import multiprocessing
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from artifactstore import Store
from artifactstore.results.find import artifact_or_result
from artifactstore.space import encoding
from artifactstore.store import disk, ingest, locks
from artifactstore.store.blobs import open_blob, read_blob
from artifactstore.store.links import link_artifact
from artifactstore.store.specs import is_sealed, stored_specs
from manifests.digest import digest_of
from manifests.errors import ArtstoreError, BadInputError, StoreBusyError
from tests.support.faults import Trace, at_step, steps
from tests.support.packing import WEIGHTS, bases_of, checkpoint, store_format, weights_of
from tests.support.stored import (
    add_files,
    contents,
    exit_code,
    publish_result,
    read_tree,
    start_child,
    store_spec,
    write_tree,
)

OLD = {"shared": b"in both"}
NEW = {"shared": b"in both", "deep/streamed": b"large enough to be streamed"}


class Adding:
    def set_up(self, store):
        add_files(store, OLD, name="old")

    def run(self, store):
        store.add("source", name="new", parents=["old"])

    def check_whole(self, store):
        assert not store.history("new") or self.is_done(store)

    def is_done(self, store):
        new = store.resolve("new")
        return contents(new) == NEW and new.parents == (store.resolve("old").digest,) and len(store.history("new")) == 1


class Sealing:
    def set_up(self, store):
        self.spec = store_spec(store, add_files(store, OLD, name="old"))

    def run(self, store):
        publish_result(store, self.spec, "source")

    def check_whole(self, store):
        assert not is_sealed(store._volume, self.spec.digest) or self.is_done(store)

    def is_done(self, store):
        result = artifact_or_result(store._volume, self.spec.digest)
        return result.kind == "result" and contents(result) == NEW


class Collecting:
    """Removes a sealed spec and its checkpoint, which shares a blob with one that stays, and collects them."""

    def set_up(self, store):
        self.kept = store_spec(store, add_files(store, OLD, name="old"))
        self.checkpoint = add_files(store, OLD | {"weights": b"unwanted"})
        self.spec = store_spec(store, self.checkpoint)
        publish_result(store, self.spec, "source")

    def run(self, store):
        present = [*stored_specs(store._volume), *(artifact.digest for artifact in store.ls())]
        store.rm(*(digest for digest in (self.spec.digest, self.checkpoint.digest) if digest in present))
        store.gc()

    def check_whole(self, store):
        assert self.kept.digest in stored_specs(store._volume)
        assert read_blob(store._volume, digest_of(b"a chunk"))

    def is_done(self, store):
        return stored_specs(store._volume) == [self.kept.digest] and len(store.ls()) == 3


class Packing:
    """Packs two versions of a name, the second against the first."""

    FILES = [{WEIGHTS: checkpoint(step, elements=1024)[WEIGHTS]} for step in range(2)]

    def set_up(self, store):
        add_files(store, OLD, name="old")
        self.first, self.second = (add_files(store, files, name="run", kind="checkpoint") for files in self.FILES)

    def run(self, store):
        store.pack("run@*")

    def check_whole(self, store):
        store.gc()  # which must not take a half-done step for garbage
        first, second = (store.resolve(each.digest) for each in (self.first, self.second))
        assert contents(second) == self.FILES[1]
        assert (first.pruned and isinstance(self, Pruning)) or contents(first) == self.FILES[0]
        assert store_format(store) == 3 or not (first.pruned or list((store.root / "packed").glob("*")))

    def is_done(self, store):
        return len(store.packed()) == 2 and bases_of(store, self.second) == (weights_of(self.first),)


class Unpacking(Packing):
    def set_up(self, store):
        super().set_up(store)
        store.pack()

    def run(self, store):
        store.unpack("run@*")

    def is_done(self, store):
        return not store.packed()


class Pruning(Unpacking):
    """Prunes the first version, so that the second must be packed anew."""

    def run(self, store):
        store.prune("run@v1")

    def is_done(self, store):
        return store.resolve("run@v1").pruned and bases_of(store, self.second) == ()


class BringingBack(Pruning):
    def set_up(self, store):
        super().set_up(store)
        super().run(store)
        write_tree("again", self.FILES[0])

    def run(self, store):
        store.add("again", kind="checkpoint", name="back")

    def is_done(self, store):
        return not (first := store.resolve("back")).pruned and contents(first) == self.FILES[0]


JOBS = [Adding, Sealing, Collecting, Packing, Unpacking, Pruning, BringingBack]


def set_up(kind, monkeypatch):
    monkeypatch.setattr(ingest, "LARGE", 20)
    monkeypatch.setattr(encoding, "SAMPLES", 1)  # further samples would only repeat the same reads
    write_tree("source", NEW)
    job = kind()
    job.set_up(Store("before"))
    return job


@pytest.fixture(params=JOBS)
def job(request, monkeypatch):
    return set_up(request.param, monkeypatch)


@pytest.fixture
def impatient(monkeypatch):
    """Leases left in this process's name, or from before a reboot, end when their holder does not answer."""
    monkeypatch.setattr(locks, "SILENCE_LIMIT", dict.fromkeys(locks.SILENCE_LIMIT, 0))


def fresh_store():
    shutil.rmtree("store", ignore_errors=True)
    return Store(shutil.copytree("before", "store", copy_function=os.link))


def count_steps(job, reads=False):
    store, names = fresh_store(), []
    with steps(names.append, reads=reads):
        job.run(store)
    return len(names)


def check_and_retry(job, store):
    with steps():
        assert read_tree("source") == NEW
        assert store.verify().ok
        assert contents(store.resolve("old")) == OLD
        job.check_whole(store)
        job.run(store)
        assert job.is_done(store)
        assert store.verify().ok


def visible(files):
    return frozenset((path, data) for path, data in files.items() if not path.startswith("leases/"))


@pytest.mark.parametrize("kind", JOBS)
def test_a_kill_at_any_step(kind):
    """In a new process, since one that has imported torch takes three times as long over so many forks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        assert fresh.submit(kill_at_each_step, kind).result() > 10


def kill_at_each_step(kind):
    def run_until(step):
        with steps(at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL))):
            job.run(store)

    job = set_up(kind, pytest.MonkeyPatch())
    for step in range(total := count_steps(job)):
        store = fresh_store()
        assert exit_code(start_child(run_until, step)) == -signal.SIGKILL
        check_and_retry(job, store)
    return total


@pytest.mark.parametrize(("code", "reads"), [(errno.ENOSPC, False), (errno.EIO, True)], ids=["disk full", "I/O error"])
def test_an_error_at_any_step(job, code, reads, impatient):
    def fail():
        raise OSError(code, os.strerror(code))

    outcomes = set()
    for step in range(count_steps(job, reads)):
        store, claimed_success = fresh_store(), False
        with suppress(OSError, ArtstoreError), steps(at_step(step, fail), reads=reads):
            job.run(store)
            claimed_success = True
        assert not claimed_success or job.is_done(store)
        if (outcome := frozenset(read_tree("store").items())) not in outcomes:
            outcomes.add(outcome)
            check_and_retry(job, store)
    assert len(outcomes) > 3


def restored(files):
    shutil.rmtree("restored", ignore_errors=True)
    return Store(write_tree("restored", files), create=False)


@pytest.mark.parametrize("big_batch", [disk.BIG_BATCH, 1], ids=["fsync", "syncfs"])
def test_a_power_cut_at_any_step(job, big_batch, monkeypatch, impatient):
    monkeypatch.setattr(disk, "BIG_BATCH", big_batch)
    store, chance = fresh_store(), random.Random(0)
    with closing(Trace(store.root)) as trace:
        with steps(trace.note, trace.flushed):
            job.run(store)
        trace.note()

    fates = [lambda: False, *[lambda: chance.random() < 0.8] * 3]
    wrecks = [trace.after_power_cut(moment, survives) for moment in trace.moments for survives in fates]
    distinct = {visible(files): files for files in wrecks}
    assert len(distinct) > 3
    for files in distinct.values():
        check_and_retry(job, restored(files))
    assert job.is_done(restored(trace.after_power_cut(trace.moments[-1])))


def interrupted_at_each_flush(run, then):
    """For each flush of `run`, the store and its trace once `run` was interrupted there and `then` has followed."""

    def interrupt_flush(inode):
        interrupt(inode)
        trace.flushed(inode)

    def die():
        raise KeyboardInterrupt

    flushes, store = [], fresh_store()
    with steps(flushed=flushes.append):
        run(store)
    for number in range(len(flushes)):
        store, interrupt = fresh_store(), at_step(number, die)
        with closing(Trace(store.root)) as trace:
            with steps(flushed=interrupt_flush):
                with pytest.raises(KeyboardInterrupt):
                    run(store)
                then(store)
            yield store, trace


def test_a_retry_flushes_what_the_interrupted_try_did_not(job, impatient):
    for _, trace in interrupted_at_each_flush(job.run, then=job.run):
        trace.note()
        after = restored(trace.after_power_cut(trace.moments[-1]))
        assert job.is_done(after)
        assert after.verify().ok


@pytest.mark.parametrize("job", [Unpacking], indirect=True)
@pytest.mark.parametrize("command", ["prune", "rm"])
def test_a_base_is_not_freed_on_the_strength_of_a_plain_file_that_was_never_flushed(job, command, impatient):
    def free_the_base(store):
        getattr(store, command)("run@v1")
        if command == "rm":
            store.gc()

    for store, trace in interrupted_at_each_flush(lambda store: store.unpack("run@v2"), then=free_the_base):
        trace.flushed((store.root / "packed").stat().st_ino)  # the disk may save a deletion whenever it likes
        trace.note()
        assert contents(restored(trace.after_power_cut(trace.moments[-1])).resolve("run@v2")) == job.FILES[1]


@pytest.mark.parametrize("job", [Packing, Unpacking, Pruning], indirect=True)
def test_gc_and_the_start_of_a_run_at_any_step(job, monkeypatch):
    def intrude():
        with suppress(StoreBusyError):  # each would wait, since the job holds a lock
            rival.gc()
        for artifact, files in zip((job.first, job.second), job.FILES, strict=True):
            with suppress(StoreBusyError, BadInputError):  # or it has been pruned
                linked = runs.enter_context(link_artifact(rival._volume, artifact.digest))
                inputs.append((linked, files))

    monkeypatch.setattr(locks, "WAIT_LIMIT", 0)
    monkeypatch.setattr(locks, "DRAIN_LIMIT", 0)
    begun = 0
    for step in range(count_steps(job)):
        store, rival, inputs = fresh_store(), Store("store"), []
        with ExitStack() as runs, steps(at_step(step, intrude)):
            job.run(store)
            for linked, files in inputs:
                assert read_tree(linked.folder) == files
                linked.require_unchanged()
            begun += len(inputs)
        check_and_retry(job, store)
    assert begun > 3


@pytest.mark.parametrize("job", [Packing, Unpacking, Pruning], indirect=True)
def test_the_whole_job_at_any_step_of_a_reader_who_holds_no_pin(job):
    def read():
        with open_blob(store._volume, weights_of(job.second)) as blob:
            return blob.read()

    store, names = fresh_store(), []
    with steps(names.append, reads=True):
        read()
    for step in range(len(names)):
        store = fresh_store()
        with steps(at_step(step, lambda: job.run(Store("store"))), reads=True):
            assert read() == job.FILES[1][WEIGHTS]


def test_a_failed_write_that_only_an_early_flush_hears_of_fails_the_add(store, monkeypatch):
    def fail(root):
        failed.set()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    failed, read = threading.Event(), ingest.read_file
    monkeypatch.setattr(disk, "FLUSH_AHEAD_FILES", 1)
    monkeypatch.setattr(disk, "flush_file_system", fail)
    monkeypatch.setattr(ingest, "read_file", lambda file: failed.wait(60) and read(file))

    with pytest.raises(OSError, match="Input/output"):
        add_files(store, OLD)

    assert read_tree(store.root / "blobs") == {}


def test_a_kill_while_a_store_is_being_made_does_not_spoil_the_folder():
    def make_until(step):
        with steps(at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL))):
            Store(f"store-{step}")

    step = 0
    while exit_code(start_child(make_until, step)):
        with steps():
            assert contents(add_files(Store(f"store-{step}"), OLD)) == OLD
        assert Path(f"store-{step}/.gitignore").read_text() == "*\n"
        step += 1
    assert step > 10
