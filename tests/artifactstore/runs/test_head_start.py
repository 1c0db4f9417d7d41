"""An evaluator's process that starts before its spec is approved is guarded like any other, and never outstays."""

import subprocess
import sys

import psutil
import pytest

from artifactstore.runs.devices import DeviceRequest
from artifactstore.runs.head_start import head_start
from manifests.errors import DeadlineError, NotApprovedError
from tests.support.lab import wait_for

ONE_JOB = DeviceRequest(jobs=1)


@pytest.fixture(autouse=True)
def quick_imports(lab):
    (lab.plugin.parent / "transformers.py").touch()


def waiting(lab):
    def evaluators():
        return [each for each in lab.processes("runs.compute") if "keeper" not in " ".join(each.cmdline())]

    return wait_for(evaluators)[0]


def test_the_early_process_does_the_work_and_writes_its_attempts_log(lab):
    with head_start(ONE_JOB) as start:
        start()
        early = waiting(lab)
        lab.store.eval(document := lab.approved(), jobs=1)

    assert {line.pid for line in lab.traced()} == {str(early.pid)}
    (log,) = lab.store.logs(document)
    assert "Finished the summary" in log.text
    assert lab.processes() == []


def test_it_has_no_secrets_and_is_ended_with_the_budget(lab, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    document = lab.approved(params={"trouble": "stubborn"}, limits={"budget": "3s"})

    with head_start(ONE_JOB) as start:
        start()
        assert "HF_TOKEN" not in waiting(lab).environ()
        with pytest.raises(DeadlineError):
            lab.store.eval(document, jobs=1)

    assert lab.processes() == []


def test_without_an_approval_it_runs_nothing_and_ends(lab):
    with head_start(ONE_JOB) as start:
        start()
        waiting(lab)
        with pytest.raises(NotApprovedError):
            lab.store.eval(lab.prepare(), jobs=1)

    assert (lab.traced(), lab.processes()) == ([], [])


def test_one_that_has_died_meanwhile_costs_no_attempt(lab):
    with head_start(ONE_JOB) as start:
        start()
        keeper = (early := waiting(lab)).parent()
        early.kill()
        wait_for(lambda: keeper.status() == psutil.STATUS_ZOMBIE)
        lab.store.eval(document := lab.approved(), jobs=1)

    assert [log.outcome for log in lab.store.logs(document)] == ["done"]


def test_it_ends_when_its_caller_is_killed(lab):
    script = """
from artifactstore.runs.head_start import DeviceRequest, head_start
with head_start(DeviceRequest(jobs=1)) as start:
    start()
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as caller:
        waiting(lab)
        caller.kill()

    wait_for(lambda: not lab.processes())
