"""Nothing outlives its deadline, and no restart resets the budget."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from msgspec.structs import replace

from artifactstore import Store
from artifactstore.approval.approvals import approved_spec
from artifactstore.runs.devices import Device
from artifactstore.runs.environment import join
from artifactstore.runs.ledger import Budget, open_ledger
from artifactstore.runs.messages import LaunchArgs
from artifactstore.runs.supervisor import GuardianPool
from artifactstore.store import records
from manifests.errors import NotApprovedError
from manifests.run import PinnedEnvironment
from tests.support.cli import artstore, artstore_json
from tests.support.keys import key_at
from tests.support.lab import wait_for

BUDGET = 6


def start_stubborn(lab, budget=f"{BUDGET}s"):
    """An evaluator that ignores SIGTERM and has two grandchildren. Gives the command and when the budget began."""
    lab.approved(params={"trouble": "stubborn"}, limits={"budget": budget})
    command = lab.start("eval", "spec.json")
    first_ticket = wait_for(lambda: next(lab.store.root.glob("specs/*/runs/*/tickets/0"), None))
    wait_for(lambda: lab.traced("stubborn"))
    assert len(lab.processes("time.sleep(600)")) == 2
    return command, first_ticket.stat().st_mtime


def evaluator_tree(lab):
    return lab.processes("runs.compute") + lab.processes("time.sleep(600)")


def test_a_stubborn_tree_is_gone_at_the_deadline(lab):
    command, began = start_stubborn(lab)

    wait_for(lambda: not evaluator_tree(lab))

    assert BUDGET - 0.5 < time.time() - began < BUDGET + 2
    assert "ran out" in command.communicate()[1]
    assert command.returncode == 124
    assert [log.outcome for log in lab.store.logs("spec.json")] == ["deadline"]


@pytest.mark.parametrize("victim", ["command", "guardian", "keeper", "command and guardian"])
def test_the_tree_dies_at_once_when_a_process_above_it_is_killed(lab, victim):
    command, _ = start_stubborn(lab, budget="1h")
    tree = evaluator_tree(lab)
    pids = {"command": command.pid, "guardian": lab.guardians()[0].pid, "keeper": lab.processes("keeper.py")[0].pid}

    for name in victim.split(" and "):
        os.kill(pids[name], signal.SIGKILL)

    wait_for(lambda: not set(tree) & set(lab.processes()), seconds=2)


@pytest.mark.parametrize("kills", [1, 2])
def test_the_tree_dies_when_its_guardian_is_killed_halfway_through_ending_it(lab, monkeypatch, kills):
    monkeypatch.setenv("KILLS", str(kills))
    lab.inject("killed_halfway", "sitecustomize")
    command, _ = start_stubborn(lab, budget="1h")

    command.kill()

    wait_for(lambda: not lab.processes(), seconds=2)
    assert [log.outcome for log in lab.store.logs("spec.json")] == ["running"]  # it did not live to record an end


def test_a_frozen_keeper_does_not_hold_up_its_guardian(lab):
    command, _ = start_stubborn(lab, budget="1h")
    lab.processes("keeper.py")[0].suspend()

    command.kill()

    wait_for(lambda: not lab.processes(), seconds=5)


@pytest.mark.parametrize("victim", ["command", "guardian"])
def test_the_tree_dies_when_a_process_above_it_is_frozen(lab, victim):
    command, _ = start_stubborn(lab, budget="3m")

    os.kill(command.pid if victim == "command" else lab.guardians()[0].pid, signal.SIGSTOP)

    wait_for(lambda: not evaluator_tree(lab), seconds=5 + 2)


def test_a_guardian_that_wakes_late_does_not_pay_for_the_time_that_it_was_frozen(lab):
    document = lab.approved(params={"trouble": "hang"}, limits={"budget": "3m"})
    lab.start("eval", "spec.json")
    wait_for(lab.traced)
    (guardian,) = lab.guardians()
    attempt = LaunchArgs.parse(guardian.cmdline()[-1]).attempt

    def tickets():
        return sum(attempt in file.read_text() for file in lab.store.root.glob("specs/*/runs/*/tickets/*"))

    guardian.suspend()
    bought = tickets()
    time.sleep(5)
    guardian.resume()

    wait_for(lambda: open_ledger(approved_spec(lab.store._volume, document)).attempts.ending(attempt))
    assert tickets() <= bought + 1  # one may have been on its way


def test_approving_again_as_an_attempt_begins_moves_the_run_to_the_new_approval(lab):
    document = lab.approved()
    running = lab.start("eval", "spec.json")
    wait_for(lambda: list(lab.store.root.glob("specs/*/runs/*/environment.json")))

    lab.store.approve(document, again=True)

    assert running.wait(timeout=60) == 0


def test_only_approving_again_grants_more_time_and_finished_work_is_kept(lab):
    lab.approved(rows=12, params={"seconds": 0.4}, limits={"budget": "4s"})
    artstore("eval", "spec.json", code=124)
    computed = lab.traced()

    artstore("eval", "--worker", code=124)
    assert "approved already" in artstore("approve", "spec.json", "--yes").stdout
    artstore("eval", "spec.json", code=124)
    assert lab.traced() == computed
    assert artstore_json("status", "spec.json")["state"] == "out of budget"

    artstore("approve", "spec.json", "--yes", "--again")
    lab.start("eval", "spec.json").communicate()
    assert len(lab.traced()) > len(computed) > 0
    assert len({(each.model, each.row) for each in lab.traced()}) == len(lab.traced())


def test_buyers_together_get_exactly_the_budget(lab):
    approved = approved_spec(lab.store._volume, lab.approved(limits={"budget": "40.5s"}))

    def spend(buyer):
        budget = Budget(approved)
        return sum(iter(lambda: budget.buy(str(buyer)), 0.0))

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(spend, range(8))) == 40.5


def test_the_evaluator_refuses_to_start_without_a_guardian(lab):
    document = lab.approved(params={"trouble": "hang"})
    lab.start("eval", "spec.json")
    wait_for(lab.traced)
    args = LaunchArgs.parse(lab.guardians()[0].cmdline()[-1])
    assert args.spec == document.digest

    by_hand = subprocess.run([*args.command("compute"), "1"], capture_output=True, text=True, timeout=30)

    assert by_hand.returncode == 4
    assert "only under a guardian" in by_hand.stderr
    assert not by_hand.stdout  # no event, which would end a whole run whose keeper was killed as it began
    assert len(lab.traced()) == 1


def test_the_guardian_loads_no_torch(lab):
    lab.approved(params={"trouble": "hang"})
    lab.start("eval", "spec.json")
    wait_for(lab.traced)
    guardian = lab.guardians()[0]
    if not hasattr(guardian, "memory_maps"):
        pytest.skip("this system does not list a process's libraries")

    assert not [each.path for each in guardian.memory_maps() if "libtorch" in each.path]


def test_the_evaluator_has_no_hub_access_or_token(lab, monkeypatch):
    (lab.folder / "hf").mkdir()
    (lab.folder / "hf" / "token").write_text("hf_from_a_file")
    monkeypatch.setenv("HF_HOME", str(lab.folder / "hf"))
    monkeypatch.setenv("HF_TOKEN", "hf_from_a_variable")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)

    lab.store.eval(lab.approved(params={"trouble": "snoop"}))

    assert "token: None offline: True" in artstore("logs", "spec.json").stdout


@pytest.mark.parametrize(("stopper", "code"), [("cancel", 143), ("revoke", 4)])
def test_cancel_and_revoke_stop_a_running_spec(lab, stopper, code):
    lab.approved(params={"trouble": "hang"})
    running = lab.start("eval", "--worker")
    wait_for(lab.traced)

    artstore(stopper, "spec.json")

    running.communicate(timeout=20)
    assert running.returncode == code
    assert not lab.processes()
    artstore("eval", "--worker", code=0 if stopper == "cancel" else 4)
    assert len(lab.traced()) == 1


@pytest.mark.parametrize(
    ("stop", "outcome"),
    [(Store.cancel, "cancelled"), (Store.revoke, "revoked"), (partial(Store.approve, again=True), "revoked")],
    ids=["cancel", "revoke", "approve again"],
)
def test_a_guardian_obeys_even_while_its_supervisor_is_not_looking(lab, stop, outcome):
    document = lab.approved(params={"trouble": "hang"})
    ledger, devices = join(approved_spec(lab.store._volume, document), [Device("cpu", "cpu", 2**30, {})])
    with GuardianPool(ledger, devices, ledger.approved.approval.approver, silence_limit=30) as pool:
        pool.start()
        wait_for(lab.traced)

        stop(lab.store, document)

        assert [guardian.outcome for guardian in pool.wait(lambda tokens: None, timeout=15)] == [outcome]


def test_eval_resumes_a_cancelled_spec(lab):
    document = lab.approved()
    lab.store.cancel(document)
    assert lab.store.status(document).state == "cancelled"

    assert lab.store.eval(document).result.spec == document.digest


def test_only_a_key_that_may_run_a_spec_resumes_it(lab):
    document = lab.approved()
    lab.store.cancel(document)

    with pytest.raises(NotApprovedError):
        lab.store.eval(document, key=key_at("stranger").file)

    assert lab.store.status(document).state == "cancelled"


def test_a_spec_that_was_removed_has_no_approval_in_force(lab):
    document = lab.approved()
    held_by_a_waiting_worker = approved_spec(lab.store._volume, document)

    lab.store.rm(document.digest)

    assert held_by_a_waiting_worker.replaced


def test_a_slow_worker_keeps_its_claim_and_a_frozen_one_loses_it(lab):
    document = lab.approved(params={"trouble": "hang"})
    lab.start("eval", "spec.json")
    wait_for(lab.traced)
    attempts = open_ledger(approved_spec(lab.store._volume, document)).attempts

    def live_after_watching(seconds):
        for _ in range(20):
            attempts.end_the_dead(silence_limit=seconds / 2.5)
            time.sleep(seconds / 20)
        return attempts.live()

    assert live_after_watching(3)
    lab.guardians()[0].suspend()
    wait_for(lambda: not live_after_watching(1), seconds=10)


def test_status_stops_showing_a_worker_whose_machine_went_down(lab, monkeypatch):
    document = lab.approved()
    ledger, _ = join(approved_spec(lab.store._volume, document), [Device("cpu", "cpu", 2**30, {})])
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("artifactstore.runs.ledger.this_machine", lambda: "another")
        ledger.attempts.begin("0-a", "cpu")
    assert lab.store.status(document).state == "running"

    an_hour_ago = time.time() - 3600
    os.utime(lab.store._volume.path(ledger.attempts.file("0-a", "started.json")), (an_hour_ago, an_hour_ago))

    assert lab.store.status(document).state == "queued"


def test_each_process_of_a_run_checks_its_runner_and_its_approval_for_itself(lab):
    approved = approved_spec(lab.store._volume, document := lab.approved())
    runner = approved.approval.approver.openssh
    args = LaunchArgs(str(lab.store.root), document.digest, approved.approval.digest, runner, "0", "cpu", 0)
    assert args.approved().approval == approved.approval

    with pytest.raises(NotApprovedError, match="not a trusted runner"):
        replace(args, runner=key_at("stranger").public.openssh).approved()
    lab.store.approve(document, again=True)
    with pytest.raises(NotApprovedError, match="was replaced"):
        args.approved()


def test_an_evaluator_whose_libraries_changed_since_its_worker_began_computes_nothing(lab):
    approved = approved_spec(lab.store._volume, lab.approved())
    records.create(approved.store, approved.paths.environment, PinnedEnvironment("cpu", {"python": "2.7"}))
    devices = [Device("cpu", "cpu", 2**30, {})]

    with GuardianPool(open_ledger(approved), devices, approved.approval.approver, silence_limit=30) as pool:
        pool.start()
        (guardian,) = pool.wait(lambda tokens: None, timeout=60)

    assert not lab.traced()
    assert "began in another environment" in guardian.aborted.message
