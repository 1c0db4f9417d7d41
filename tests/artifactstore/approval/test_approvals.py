"""Nothing runs unapproved."""

import base64
import json
import os
import pty
import shutil
import signal
import subprocess
import time

import pytest

from artifactstore.approval.approvals import approved_spec, grant, sign_approval
from artifactstore.approval.trust import Trust
from artifactstore.runs.seal import seal
from artifactstore.store.specs import SpecPaths
from manifests.errors import BadInputError, IntegrityError, NotApprovedError
from tests.support.cli import ARTSTORE, artstore, artstore_json
from tests.support.keys import key_at
from tests.support.lab import wait_for


def on_a_terminal(*arguments, answers):
    """Run a command on a real terminal, typing each answer after the next question."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen([ARTSTORE, *arguments], stdin=theirs, stdout=theirs, stderr=theirs)
    screen = b""
    for asked, answer in enumerate(answers):
        while screen.lower().count(b"[y/n]") <= asked:
            screen += os.read(ours, 4096)
        answer = answer() if callable(answer) else answer
        os.write(ours, answer.encode() + b"\n")
    return process.wait(timeout=60), screen.decode()


def edit_spec(lab, change):
    spec = json.loads((lab.folder / "spec.json").read_text())
    change(spec)
    (lab.folder / "spec.json").write_text(json.dumps(spec))


def public(lab, name):
    return key_at(lab.folder / name).public


def test_a_spec_without_an_approval_does_not_run(lab):
    lab.prepare()

    artstore("eval", "spec.json", code=4)
    artstore("eval", "--worker", code=4)
    assert "--yes" in artstore("approve", "spec.json", code=2).stderr
    artstore("eval", "spec.json", code=4)
    assert not lab.traced()


def test_the_approver_sees_the_whole_run_and_may_say_no(lab):
    lab.prepare(
        limits={"budget": "88h"}, gate={"max_delta_score": 0.5}, slices_rows={"source": "rows.jsonl", "role": "test"}
    )

    code, screen = on_a_terminal("approve", "spec.json", answers=["n"])

    assert code == 4
    for shown in ("toy", "baseline", "candidate", "4 rows", "8 targets", "chunk_rows = 2", "max_delta_score = 0.5"):
        assert shown in screen
    for shown in ("88 GPU-hours, about 11 h on 8", "not checked", "evaluated it 0 times"):
        assert shown in screen
    artstore("eval", "spec.json", code=4)


def test_what_is_signed_is_what_was_shown(lab):
    shown = lab.prepare()
    others = []

    def swap_the_file_then_agree():
        others.append(lab.prepare(limits={"budget": "9h"}))
        return "y"

    assert on_a_terminal("approve", "spec.json", answers=[swap_the_file_then_agree])[0] == 0
    assert [lab.store.status(spec).state for spec in (shown, *others)] == ["queued", "unapproved"]


def test_approve_offers_to_revoke_the_recipes_earlier_spec(lab):
    earlier, other_recipe = lab.approved(), lab.approved(name="other", limits={"budget": "3h"})
    later = lab.prepare(limits={"budget": "2h"})

    assert on_a_terminal("approve", "spec.json", answers=["y", "y"])[0] == 0
    assert [lab.store.status(spec).state for spec in (earlier, other_recipe, later)] == [
        "unapproved",
        "queued",
        "queued",
    ]


def test_an_edited_spec_is_refused_with_what_differs(lab):
    lab.approved()
    edit_spec(lab, lambda spec: spec["limits"].update(budget=999_999))

    assert "limits.budget: 3600 -> 999999" in artstore("eval", "spec.json", code=4).stderr
    artstore("eval", "--worker", "spec.json", code=4)
    artstore("approve", "spec.json", "--yes", code=4)
    artstore("approve", "spec.json", "--yes", "-o", "approval.json")
    artstore("eval", "spec.json", "--approval", "approval.json", code=4)
    assert not lab.traced()


def test_reindenting_a_spec_changes_nothing(lab):
    document = lab.approved()
    edit_spec(lab, lambda spec: spec["limits"].update(budget=3600.0))

    assert lab.store.eval("spec.json").result.spec == document.digest


@pytest.mark.parametrize("edited", ["FACTOR = 2\n", "FACTOR = (\n"])
def test_changed_evaluator_source_is_refused_even_in_a_lazily_imported_helper(lab, edited):
    helper = lab.plugin.with_name("toy_helper.py")
    helper.write_text("FACTOR = 1\n")
    lab.plugin.write_text(lab.plugin.read_text() + "\n\ndef later():\n    import toy_helper\n")
    document = lab.approved()

    helper.write_text(edited)

    assert "toy_helper" in artstore("eval", "spec.json", code=3).stderr
    assert lab.store.status(document).budget_left == 3600


@pytest.mark.parametrize("step", ["compute", "summarise"])
def test_source_that_is_edited_during_a_run_and_imported_late_publishes_nothing(lab, step):
    helper = lab.plugin.with_name("toy_helper.py")
    helper.write_text("FACTOR = 1\n")
    lab.plugin.write_text(
        f"{lab.plugin.read_text()}\n\n"
        f"def {step}(given, params, plain={step}):\n"
        f"    open({str(helper)!r}, 'w').write('FACTOR = 22')\n"
        "    import toy_helper\n"
        "    return plain(given, params)\n"
    )
    document = lab.approved()

    with pytest.raises(IntegrityError, match="toy_helper"):
        lab.store.eval(document)

    assert [cell.finished_chunks for cell in lab.store.status(document).cells] == [2 * (step == "summarise")] * 2
    assert not list(lab.store.root.glob("specs/*/runs/*/draft.json"))


def test_source_that_is_edited_between_two_attempts_does_not_start(lab):
    lab.approved(params={"trouble": "hang"})
    running = lab.start("eval", "spec.json")
    (first,) = wait_for(lab.traced)

    lab.plugin.write_text(lab.plugin.read_text() + "\ntrace('chunk', 'edited', '-')\n")
    os.kill(int(first.pid), signal.SIGKILL)

    assert running.wait(timeout=20) == 3
    assert lab.traced() == [first]


def test_a_second_person_is_not_trusted_until_added(lab):
    lab.approved(name="first", rows=6)
    lab.prepare()

    artstore("keys", "new", "second")
    artstore("approve", "spec.json", "--yes", "--key", "second", code=4)
    artstore("approve", "spec.json", "--yes", "--key", "second", "-o", "approval.json")
    artstore("eval", "spec.json", "--approval", "approval.json", code=4)
    artstore("eval", "first.spec.json", "--key", "second", code=4)
    assert not lab.traced()

    artstore("keys", "add", "second.pub", "--name", "lead")
    artstore("eval", "spec.json", "--approval", "approval.json")


def test_an_approver_elsewhere_needs_only_the_spec_and_sees_the_same_screen(lab, tmp_path_factory):
    lab.prepare()
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "spec.json").write_bytes((lab.folder / "spec.json").read_bytes())

    artstore("keys", "new", "k", cwd=elsewhere, env={"PATH": ""})
    there = artstore("approve", "spec.json", "--yes", "--key", "k", "-o", "ok.json", cwd=elsewhere, env={"PATH": ""})
    here = artstore("approve", "spec.json", "--yes", "-o", "unused.json")

    assert there.stdout.splitlines()[:-1] == here.stdout.splitlines()[:-1]
    assert sorted(os.listdir(elsewhere)) == ["k", "k.pub", "ok.json", "spec.json"]
    artstore("eval", "spec.json", "--approval", elsewhere / "ok.json")


def test_an_approval_covers_only_its_own_spec_and_its_own_bytes(lab):
    lab.prepare()
    artstore("approve", "spec.json", "--yes", "-o", "approval.json")
    larger = lab.prepare(limits={"budget": "9h"})
    with pytest.raises(NotApprovedError, match="is for spec"):
        lab.store.accept(larger, "approval.json")

    envelope = json.loads((lab.folder / "approval.json").read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    statement["subject"][0]["digest"]["sha256"] = larger.digest.removeprefix("sha256:")
    envelope["payload"] = base64.b64encode(json.dumps(statement).encode()).decode()
    (lab.folder / "approval.json").write_text(json.dumps(envelope))

    with pytest.raises(IntegrityError, match="signature"):
        lab.store.accept(larger, "approval.json")


def test_an_approval_survives_windows_and_another_file_is_not_taken_for_one(lab):
    document, file = lab.prepare(), lab.folder / "approval.json"
    artstore("approve", "spec.json", "--yes", "-o", file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))

    assert "is not an approval" in artstore("eval", "spec.json", "--approval", "spec.json", code=2).stderr
    assert lab.store.accept(document, file)


def test_approving_into_a_file_replaces_only_an_approval_by_the_same_key(lab):
    document, notes = lab.prepare(), lab.folder / "notes.md"
    notes.write_text('An envelope has a "payloadType".')
    for _ in range(2):
        lab.store.approve(document, key=key_at("lead").file, output="theirs.json")

    for file in (notes, lab.folder / "theirs.json"):
        before = file.read_bytes()
        with pytest.raises(BadInputError, match="not an approval by your key"):
            lab.store.approve(document, output=file)
        assert file.read_bytes() == before


def test_a_revoked_approval_does_not_come_back_with_its_file(lab):
    document = lab.prepare()
    artstore("approve", "spec.json", "--yes", "--again", "-o", "approval.json")
    lab.store.accept(document, "approval.json")
    lab.store.revoke(document)

    assert "revoked" in artstore("eval", "spec.json", "--approval", "approval.json", code=4).stderr


@pytest.mark.parametrize("use", ["eval", "revoke"])
def test_removing_a_spec_and_preparing_it_again_does_not_renew_its_approval(lab, use):
    document = lab.prepare()
    artstore("approve", "spec.json", "--yes", "-o", "approval.json")
    lab.store.accept(document, "approval.json")
    getattr(lab.store, use)(document)

    lab.store.rm(document.digest)
    lab.store.gc()

    with pytest.raises(NotApprovedError, match="removed"):
        lab.store.accept(lab.prepare(), "approval.json")
    assert lab.store.approve(document)


@pytest.mark.parametrize(("key", "lasts", "message"), [(None, -1, "expired"), ("stranger", 600, "not a trusted")])
def test_a_worthless_file_does_not_displace_a_live_approval(lab, key, lasts, message):
    document = lab.approved()
    worthless = sign_approval(document, key_at(key) if key else lab.store.keys.own(), lasts, again=True)

    with pytest.raises(NotApprovedError, match=message):
        grant(lab.store._volume, document, worthless)

    assert lab.store.status(document).state == "queued"


def test_a_replaced_approval_does_not_come_back_with_its_file(lab):
    document = lab.prepare()
    first = sign_approval(document, lab.store.keys.own(), lasts=600, again=True)
    grant(lab.store._volume, document, first)
    lab.store.approve(document, again=True)
    lab.store.revoke(document)

    assert not grant(lab.store._volume, document, first)
    assert lab.store.status(document).state == "unapproved"


def test_revoking_and_approving_does_not_reset_a_used_budget(lab):
    document = lab.approved(params={"trouble": "nan"})
    artstore("eval", "spec.json", code=1)
    lab.store.revoke(document)

    refused = artstore("approve", "spec.json", "--yes", code=4)
    assert "--again" in refused.stderr
    assert not refused.stdout  # nobody is asked about what would be refused


def test_an_unused_approval_expires_and_may_be_replaced(lab):
    document = lab.prepare()
    lab.store.approve(document, expires="1s")
    time.sleep(1.1)

    with pytest.raises(NotApprovedError, match="expired"):
        lab.store.eval(document)
    assert lab.store.approve(document)


def test_removing_a_key_stops_new_work_and_leaves_old_results_valid(lab):
    finished = lab.store.eval(lab.approved(name="old"))
    lab.approved(params={"trouble": "hang"})
    running = lab.start("eval", "spec.json")
    wait_for(lambda: len(lab.traced()) > 4)

    artstore("keys", "remove", artstore_json("keys")["fingerprint"])

    running.communicate(timeout=20)
    assert running.returncode == 4
    assert lab.store.result("old.spec.json").artifact.digest == finished.artifact.digest
    with pytest.raises(NotApprovedError):  # an empty list of keys does not make the store new again
        lab.store.approve(lab.prepare(rows=8), key=key_at("newcomer").file)


def test_removing_the_approver_stops_a_runner_who_is_still_trusted(lab):
    document = lab.approved()
    Trust(lab.store._volume).add(public(lab, "runner"), ["runner"])

    Trust(lab.store._volume).remove(lab.store.keys.own().public.fingerprint)

    with pytest.raises(NotApprovedError, match="not a trusted approver"):
        lab.store.eval(document, key="runner")


def test_an_empty_name_removes_no_key(lab):
    lab.approved()

    with pytest.raises(BadInputError):
        Trust(lab.store._volume).remove("")


def test_a_store_can_require_two_people(lab):
    artstore("keys", "separate", "on")
    lab.approved()
    Trust(lab.store._volume).add(public(lab, "runner"), ["runner"])

    assert "two people" in artstore("eval", "spec.json", code=4).stderr
    artstore("eval", "spec.json", "--key", "runner")


def test_an_approval_cannot_be_copied_to_another_spec(lab):
    approved, other = lab.approved(), lab.prepare(limits={"budget": "9h"})
    source, target = (lab.store.root / SpecPaths(each.digest).folder for each in (approved, other))
    for folder in ("grants", "approvals"):
        shutil.copytree(source / folder, target / folder)

    with pytest.raises(IntegrityError, match="another spec"):
        lab.store.eval(other)


def test_a_result_cannot_be_moved_to_another_spec(lab):
    finished, other = lab.approved(), lab.approved(rows=6)
    lab.store.eval(finished)
    seals = [lab.store.root / "specs" / each.digest[7:] / "provenance.json" for each in (finished, other)]
    seals[1].write_bytes(seals[0].read_bytes())

    with pytest.raises(IntegrityError):
        lab.store.result(other)


def test_a_result_that_an_untrusted_key_sealed_is_refused(lab):
    document = lab.approved()
    lab.store.eval(document)
    (lab.store.root / SpecPaths(document.digest).seal).unlink()

    seal(approved_spec(lab.store._volume, document), key_at("stranger"))

    with pytest.raises(IntegrityError, match="trusted runner"):
        lab.store.result(document)
