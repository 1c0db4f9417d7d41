"""`eval --sync`: a machine may vanish, and the remote may too."""

import logging
import shutil
import signal
import threading
from collections import Counter

import pytest

from artifactstore import Store
from artifactstore.approval.signing import SignedCell, SignedTime
from artifactstore.remote.folder import FolderRemote
from artifactstore.runs import sync
from manifests.attestation import Envelope
from manifests.codec import decode
from manifests.errors import ArtstoreError, BadInputError, DeadlineError
from tests.support.keys import key_at
from tests.support.lab import wait_for


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "artifactstore")
    return caplog


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(sync, "SHORTEST_GAP", 0.1)


def signed_at(remote, kind, statement):
    files = (data for path, data in remote.files().items() if path.startswith(f"records/{kind}/"))
    return [statement.verify(decode(data, Envelope, kind)) for data in files]


def chunks_at(remote):
    return {(each.facts.cell, int(number)) for each in signed_at(remote, "cells", SignedCell) for number in each.chunks}


def seconds_at(remote):
    return max(sum(one.seconds for one in each.facts.attempts) for each in signed_at(remote, "times", SignedTime))


def approved_by_file(lab, **recipe):
    document = lab.prepare(**recipe)
    lab.store.approve(document, key=key_at("lead").file, output="approval.json")
    lab.store.accept(document, "approval.json")
    return document


def next_machine(lab, monkeypatch, *, trusting):
    """Another store and another key, with the recipe, the inputs and the approval's file."""
    first = lab.store.keys.own().public.openssh
    shutil.rmtree(lab.store.root)
    monkeypatch.setenv("ARTSTORE_KEY", str(key_at(lab.folder / "next").file))
    lab.store = Store(lab.store.root)
    lab.store.accept(lab.store.prepare().document, "approval.json")
    for key in (first, "next.pub") if trusting else ():
        lab.store.keys.add(key, ["runner"])


def half_done(lab, remote, **recipe):
    """The baseline's two chunks are pushed, and the candidate's fail."""
    document = approved_by_file(lab, params={"trouble": "nan", "trouble_model": "candidate"}, **recipe)
    with pytest.raises(ArtstoreError, match="NaN"):
        lab.store.eval(document, sync=remote.address)
    assert len(chunks_at(remote)) == 2
    return document


@pytest.mark.parametrize("kind", ["folder", "minio"])
def test_a_machine_vanishes_and_another_does_only_what_was_not_pushed(request, kind, lab, monkeypatch):
    remote = request.getfixturevalue(kind)
    (alone := Store("alone")).approve(unbroken := alone.prepare(lab.write_recipe(rows=16)).document)
    expected = alone.eval(unbroken).result
    document = approved_by_file(lab, rows=16, params={"seconds": 0.4})
    worker = lab.start("eval", "spec.json", "--sync", remote.address)
    wait_for(lambda: chunks_at(remote))
    lab.kill_all()
    worker.communicate()
    pushed, used, before = chunks_at(remote), seconds_at(remote), len(lab.traced())
    next_machine(lab, monkeypatch, trusting=True)

    result = lab.store.eval(document, sync=remote.address).result

    assert [cell.metrics for cell in result.cells] == [cell.metrics for cell in expected.cells]
    assert result.comparisons == expected.comparisons
    cells = zip(document.spec.cells, document.spec.cell_keys, strict=True)
    lacking = [(cell.model, f"r{2 * n}") for cell, key in cells for n in range(cell.chunks) if (key, n) not in pushed]
    assert 0 < len(lacking) < 16
    assert Counter((each.model, each.row) for each in lab.traced()[before:]) == Counter(lacking)
    first, second = lab.store.audit(document).attempts
    assert (first.outcome, first.seconds, second.outcome) == ("lost", used, "done")
    assert lab.store.status(document).budget_left <= document.spec.limits.budget - used - second.seconds
    assert lab.store.verify().ok
    assert Store("reader").pull(remote.address).results[0].result == lab.store.result(document).artifact.digest


def test_a_budget_that_one_machine_spent_is_spent_on_the_next(folder, lab, monkeypatch):
    document = approved_by_file(lab, params={"trouble": "hang"}, limits={"budget": "3s"})
    with pytest.raises(DeadlineError):
        lab.store.eval(document, sync=folder.address)
    computed, attempts = lab.traced(), len(lab.store.logs(document))
    next_machine(lab, monkeypatch, trusting=True)

    with pytest.raises(DeadlineError):
        lab.store.eval(document, sync=folder.address)

    assert lab.traced() == computed
    assert len(lab.store.logs(document)) == attempts


class StoppedError(Exception):
    pass


def stop_here(*arguments):
    raise StoppedError


def test_time_is_counted_once_and_only_under_its_approval(folder, lab, monkeypatch):
    document = half_done(lab, folder)
    next_machine(lab, monkeypatch, trusting=True)
    monkeypatch.setattr("artifactstore.runs.supervisor.GuardianPool.start", stop_here)

    def left_after_a_start():
        with pytest.raises(StoppedError):
            lab.store.eval(document, sync=folder.address)
        return lab.store.status(document).budget_left

    assert left_after_a_start() == left_after_a_start() < document.spec.limits.budget
    lab.store.approve(document, key="lead", again=True)
    assert left_after_a_start() == document.spec.limits.budget


def test_a_stranger_gives_no_chunks_and_takes_no_time_and_that_is_said(folder, lab, monkeypatch, said):
    document, first = half_done(lab, folder), lab.store.keys.own().public.openssh
    next_machine(lab, monkeypatch, trusting=False)
    monkeypatch.setattr("artifactstore.runs.supervisor.GuardianPool.start", stop_here)

    with pytest.raises(StoppedError):
        lab.store.eval(document, sync=folder.address)

    status = lab.store.status(document)
    assert (status.budget_left, [cell.finished_chunks for cell in status.cells]) == (status.budget, [0, 0])
    assert f"artstore keys add --runner '{first}'" in said.text


def test_the_result_is_pushed_without_the_inputs_and_the_next_machine_computes_nothing(remote, lab, monkeypatch):
    approved_by_file(lab)
    result = remote.json("eval", "spec.json", "--sync", remote.address)
    computed = lab.traced()
    next_machine(lab, monkeypatch, trusting=True)

    assert remote.json("eval", "spec.json", "--sync", remote.address) == result
    assert lab.traced() == computed
    assert not [path for path in remote.files() if path.endswith((".safetensors", ".jsonl"))]


@pytest.mark.parametrize("fault", ["down", "hangs"])
def test_a_remote_that_fails_stops_no_run_and_what_is_not_there_is_said(folder, lab, monkeypatch, said, fault):
    released = threading.Event()

    def fail(remote):
        if fault == "hangs":
            released.wait()
        raise ArtstoreError("The mount is gone")

    document = lab.approved()
    with monkeypatch.context() as broken:
        broken.setattr(FolderRemote, "head", fail)
        broken.setattr(sync, "IDLE_TIMEOUT", 0.3)
        error = folder.run("eval", "spec.json", "--sync", folder.address, code=1)
        released.set()

    assert f"The result is sealed here, and is not pushed to {folder.address}" in error
    assert "The run goes on" in said.text
    sealed = lab.store.result(document)
    assert lab.store.eval(document, sync=folder.address).artifact == sealed.artifact
    assert lab.store.check_backup(folder.address, ["spec.json"])


def test_a_remote_that_answers_late_still_gives_its_work_and_its_time(folder, lab, monkeypatch, eager, said):
    document = half_done(lab, folder)
    next_machine(lab, monkeypatch, trusting=True)
    head = FolderRemote.head

    def down_until_the_run_starts(remote):
        if not lab.store.status(document).workers and "answers again" not in said.text:
            raise ArtstoreError("The mount is gone")
        return head(remote)

    monkeypatch.setattr(FolderRemote, "head", down_until_the_run_starts)
    with pytest.raises(ArtstoreError, match="NaN"):
        lab.store.eval(document, sync=folder.address)

    assert "was used elsewhere" in said.text
    assert "another machine" in lab.store.logs(document)[0].title


def test_chunks_that_could_not_be_pushed_are_counted_when_a_run_fails(folder, lab, monkeypatch, said):
    def fail(*arguments):
        raise ArtstoreError("The disk is full")

    monkeypatch.setattr(FolderRemote, "upload", fail)
    with pytest.raises(ArtstoreError, match="NaN"):
        lab.store.eval(lab.approved(params={"trouble": "nan", "trouble_model": "candidate"}), sync=folder.address)

    assert f"2 finished chunks and the latest time used are not pushed to {folder.address}: The disk" in said.text


def test_what_the_remote_lost_during_a_run_is_pushed_again_at_its_end(folder, lab, monkeypatch):
    finish = sync.Sync._finish

    def lose_and_finish(self):
        self._catch_up()
        shutil.rmtree(folder.folder)
        finish(self)

    monkeypatch.setattr(sync.Sync, "_finish", lose_and_finish)
    half_done(lab, folder)

    assert Store("reader").pull(folder.address).downloaded_files == 2


def test_work_from_other_libraries_is_done_again_and_that_is_said(folder, lab, monkeypatch, said):
    document = half_done(lab, folder)
    next_machine(lab, monkeypatch, trusting=True)
    monkeypatch.setattr("artifactstore.runs.environment.versions", lambda libraries: {"python": "4"})
    monkeypatch.setattr("artifactstore.runs.supervisor.GuardianPool.start", stop_here)

    with pytest.raises(StoppedError):
        lab.store.eval(document, sync=folder.address)

    assert "the run has 0 of 4 chunks, and" in said.text
    assert "other libraries" in said.text


def test_a_worker_that_is_told_to_stop_pushes_first(folder, lab):
    document = lab.approved(params={"trouble": "hang", "trouble_model": "candidate"})
    worker = lab.start("eval", "spec.json", "--sync", folder.address)
    wait_for(lambda: len(lab.traced()) == 3)

    worker.send_signal(signal.SIGTERM)

    assert "The finished work is at" in worker.communicate()[1]
    assert worker.returncode == 143
    assert chunks_at(folder) == {(document.spec.cell_keys[0], 0), (document.spec.cell_keys[0], 1)}


def test_a_place_that_is_wrong_or_public_is_refused_before_anything_is_spent(folder, lab, monkeypatch):
    document = lab.approved()
    assert "Mount its disk" in folder.run("eval", "spec.json", "--sync", "/mnt/not-mounted/run", code=2)
    assert "one SPEC" in folder.run("eval", "--worker", "--sync", folder.address, code=2)
    monkeypatch.setattr(FolderRemote, "is_public", lambda remote: True)
    with pytest.raises(BadInputError, match="is public"):
        lab.store.eval(document, sync=folder.address)

    assert not lab.traced()


def test_an_evaluator_is_not_given_the_buckets_keys(minio, lab):
    lab.plugin.write_text(lab.plugin.read_text() + "\nprint('has key:', 'AWS_SECRET_ACCESS_KEY' in os.environ)\n")

    lab.store.eval(document := lab.approved(), sync=minio.address)

    assert "has key: False" in lab.store.logs(document)[0].text
