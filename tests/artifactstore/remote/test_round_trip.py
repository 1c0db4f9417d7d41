"""Push, lose the machine, pull: results stay checkable, and finished work is reused on a trusted key's word."""

import base64
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from artifactstore import Store
from artifactstore.approval.trust import Trust
from artifactstore.caveats import LATE_GATE
from artifactstore.remote.layout import RecordPath
from artifactstore.results.pulled import adopt_pulled
from artifactstore.store.specs import SpecPaths
from manifests.artifact import Entry, Manifest, Note
from manifests.codec import encode
from manifests.digest import digest_of
from manifests.errors import ArtstoreError, NotApprovedError
from tests.support.cli import artstore
from tests.support.hub.server import TOKEN
from tests.support.hub.xet import flipped
from tests.support.keys import key_at
from tests.support.stored import add_files, blob_path, contents, flip_byte, read_tree

REPO = "lab/backup"
TO = f"hf://{REPO}"


@pytest.fixture
def key(lab):
    return lab.store.keys.own().public


@pytest.fixture
def finished(lab):
    return lab.store.eval(lab.approved())


@pytest.fixture
def half_finished(lab):
    """The baseline's cell is finished, and the candidate's fails."""
    document = lab.approved(params={"trouble": "nan", "trouble_model": "candidate"})
    with pytest.raises(ArtstoreError, match="NaN"):
        lab.store.eval(document, jobs=1)
    assert [each.model for each in lab.traced()] == ["baseline", "baseline", "candidate"]
    return document


def wipe(lab):
    shutil.rmtree(lab.store.root)
    lab.store = Store(lab.store.root)


def everything_on(hub):
    return {path: hub.read(REPO, path) for path in hub.repos[REPO].files}


def test_a_gate_is_late_when_its_numbers_were_only_pulled(without_xet, lab, finished):
    without_xet("push", "spec.json", TO)
    wipe(lab)
    without_xet("pull", TO)

    sealed = lab.store.eval(lab.approved(gate={"max_delta_score": 1000}))

    assert [caveat.text for caveat in sealed.caveats] == [LATE_GATE]


def test_a_result_survives_the_loss_of_its_store(hub, run, lab, finished, key):
    files = contents(finished.artifact)
    run("push", "spec.json", TO)
    wipe(lab)

    run("pull", TO)

    run("get", finished.artifact.digest, "restored")
    assert read_tree("restored") == files
    audit = run.json("audit", "spec.json", "--trust", key.openssh)
    assert audit["pulled"]
    assert not any(each["hashed"] for each in audit["inputs"])
    assert "does not trust" in run("audit", "spec.json", code=4).stderr
    run("verify")
    assert lab.store.prepare().document.digest == finished.result.spec
    assert all(each.hashed for each in lab.store.audit("spec.json").inputs)


def test_inputs_travel_only_when_asked_for(hub, with_xet, lab, finished, key):
    weights = (lab.folder / "baseline/model.safetensors").read_bytes()
    with_xet("push", "spec.json", TO)
    sent = everything_on(hub)
    assert weights not in sent.values()
    assert not any(path.endswith("rows.jsonl") for path in sent)

    with_xet("push", "spec.json", TO, "--with-inputs")
    with_xet("pull", TO, "spec.json", "--store", "reader")

    assert all(each.hashed for each in Store("reader").audit("spec.json", [key.openssh]).inputs)


def test_a_backup_holds_no_token_path_log_or_private_key(hub, with_xet, lab, finished):
    with_xet("push", "--all", TO)

    sent = everything_on(hub)
    payloads = [json.loads(data)["payload"] for data in sent.values() if data.startswith(b'{"payload"')]
    text = b"".join([*sent.values(), *map(base64.b64decode, payloads), *map(str.encode, sent)])
    assert len(payloads) == 2
    for secret in (TOKEN, lab.folder.name, f'"{socket.gethostname()}"', "PRIVATE KEY", "/log"):
        assert secret.encode() not in text


def test_a_result_that_holds_inputs_needs_with_inputs(hub, with_xet, lab):
    lab.plugin.write_text(lab.plugin.read_text().replace("], comparisons)", "], comparisons, contains_inputs=True)"))
    lab.write_recipe()
    for command in (["prepare"], ["approve", "spec.json", "--yes"], ["eval", "spec.json"]):
        artstore(*command)

    assert "--with-inputs" in with_xet("push", "spec.json", TO, code=2).stderr
    assert not hub.calls
    with_xet("push", "spec.json", TO, "--with-inputs")


def test_a_result_that_was_never_signed_is_not_taken_for_the_signed_one(hub, with_xet, lab, finished):
    other = add_files(lab.store, contents(finished.artifact) | {"more.txt": b"only here"}, kind="result")

    assert "not the signed result" in with_xet("push", other.digest, TO, code=3).stderr


def test_a_backup_holds_a_result_even_if_it_has_an_origin(hub, with_xet, lab, finished, add_with_origin):
    files = contents(finished.artifact)
    add_with_origin(lab.store, files, f"hf://lab/paper@{hub.write('lab/paper', files)}")
    with_xet("push", "--all", "--leave-to-origins", TO)

    with_xet("pull", TO, "--store", "new")

    assert contents(Store("new").resolve(finished.artifact.digest)) == files


def test_a_removed_key_vouches_for_no_pulled_result(hub, with_xet, lab, finished, key):
    with_xet("push", "spec.json", TO)
    wipe(lab)
    with_xet("pull", TO)
    Trust(lab.store._volume).add(key, ["approver", "runner"])
    assert lab.store.audit("spec.json")

    Trust(lab.store._volume).remove(key.fingerprint)

    assert not lab.store.audit("spec.json")


def test_a_pulled_result_counts_as_ones_own_only_once_its_signers_are_trusted(hub, with_xet, lab, finished, key):
    with_xet("push", "spec.json", TO)
    wipe(lab)
    with_xet("pull", TO)

    paths = SpecPaths(finished.result.spec)
    assert not any((lab.store.root / path).exists() for path in (paths.seal, paths.grants, paths.prepared, "trust"))
    assert "not adopted" in with_xet("result", "spec.json", code=4).stderr
    with pytest.raises(NotApprovedError):
        lab.store.eval("spec.json")
    for role in ("approver", "runner"):
        Trust(lab.store._volume).add(key, [role])
        with pytest.raises(NotApprovedError):
            lab.store.result(finished.artifact.digest)
        Trust(lab.store._volume).remove(key.fingerprint)
    Trust(lab.store._volume).add(key, ["approver", "runner"])
    Trust(lab.store._volume).set_separate(True)
    with pytest.raises(NotApprovedError):
        lab.store.result("spec.json")
    Trust(lab.store._volume).set_separate(False)

    assert lab.store.eval("spec.json") == finished
    assert len(lab.traced()) == 4


def test_a_half_finished_spec_resumes_after_the_round_trip(hub, run, lab, half_finished):
    assert "finished work of spec" in run("push", "--check", TO, code=1).stdout
    run("push", "--all", TO)
    run("push", "--check", TO)
    wipe(lab)

    run("pull", TO)
    lab.store.gc()
    run("push", "--check", TO)
    lab.store.approve(again := lab.store.prepare().document)
    with pytest.raises(ArtstoreError, match="NaN"):
        lab.store.eval(again, jobs=1)

    assert again.digest == half_finished.digest
    assert [each.model for each in lab.traced()[3:]] == ["candidate"]


@pytest.mark.parametrize(("trusted", "computed"), [(True, 0), (False, 2)])
def test_another_spec_reuses_pulled_cells_only_from_a_trusted_runner(
    hub, with_xet, lab, half_finished, key, monkeypatch, trusted, computed
):
    with_xet("push", "--all", TO)
    wipe(lab)
    monkeypatch.setenv("ARTSTORE_KEY", str(key_at("another.key").file))
    with_xet("pull", TO)
    smaller = lab.approved(models=("baseline",), params={"trouble": "nan", "trouble_model": "candidate"})
    Trust(lab.store._volume).add(lab.store.keys.own().public, ["runner"])
    Trust(lab.store._volume).add(key, ["runner" if trusted else "approver"])

    (cell,) = lab.store.eval(smaller).result.cells

    assert (len(lab.traced()) - 3, cell.reused_chunks) == (computed, 2 - computed)


def test_a_pulled_cell_that_was_changed_here_is_not_adopted(hub, with_xet, lab, half_finished, key):
    with_xet("push", "--all", TO)
    wipe(lab)
    with_xet("pull", TO)
    Trust(lab.store._volume).add(key, ["runner"])
    (pulled,) = lab.store.root.glob("specs/*/offers/*")
    envelope = json.loads(pulled.read_text())
    swapped = base64.b64decode(envelope["payload"]).replace(b'"name":"0"', b'"name":"2"').replace(b'"1"', b'"0"')
    pulled.unlink()
    pulled.write_text(json.dumps(envelope | {"payload": base64.b64encode(swapped).decode()}))

    adopt_pulled(lab.store._volume, half_finished)

    assert not list(lab.store.root.glob("chunks/*/*/*"))


def test_any_changed_or_missing_file_on_the_hub_stops_the_pull_before_anything_shows(hub, without_xet, lab, finished):
    without_xet("push", "spec.json", TO, "--with-inputs")
    sent = everything_on(hub)
    del sent[".gitattributes"]
    # One file of each kind: the artifacts' files by name, and the records by folder.
    kinds = {path.split("/")[1 if path.startswith("records/") else -1]: path for path in sent}
    changes = [(path, flipped(sent[path])) for path in kinds.values() if not path.endswith("config.json")]
    changes += [(kinds[kind], None) for kind in ("approvals", "manifests", "result.json")]

    for number, (path, content) in enumerate(changes):
        hub.write(REPO, {path: content})
        without_xet("pull", TO, "--store", f"reader-{number}", code=3)
        hub.write(REPO, {path: sent[path]})

        assert not [*Path(f"reader-{number}").glob("artifacts/*"), *Path(f"reader-{number}").glob("specs/*")]


@pytest.mark.parametrize("flaw", ["a path that leaves", "a manifest spelt otherwise", "a note about another"])
def test_a_record_that_push_would_not_write_stops_the_pull_before_anything_shows(hub, with_xet, model, flaw):
    with_xet("push", "model", TO)
    manifest = Manifest((Entry("../x" if flaw == "a path that leaves" else "x", 0, digest_of(b"")),)).to_bytes()
    manifest += b" " * (flaw == "a manifest spelt otherwise")
    hub.write(REPO, {str(RecordPath("inputs", (), digest_of(manifest))): manifest})
    if flaw == "a note about another":
        note = encode(Note(model.digest, "slice"))
        hub.write(REPO, {str(RecordPath("notes", (digest_of(manifest),), digest_of(note))): note})

    with_xet("pull", TO, "--store", "new", code=3)

    assert not list(Path("new").glob("blobs/*/*"))
    assert not Store("new").ls()


def test_a_record_that_was_edited_on_the_hub_and_still_reads_well_is_refused(hub, with_xet, model):
    with_xet("push", "model", TO)
    (note,) = (path for path in hub.repos[REPO].files if path.startswith("records/notes/"))
    hub.write(REPO, {note: encode(Note(model.digest, "slice"))})

    assert "the digest in its name" in with_xet("pull", TO, "--store", "new", code=3).stderr


def test_signed_statements_travel_as_the_bytes_that_were_stored(hub, with_xet, lab, finished):
    folder = lab.store.root / SpecPaths(finished.result.spec).folder
    files = [folder / "provenance.json", *folder.glob("approvals/*")]
    for file in files:
        indented = json.dumps(json.loads(file.read_text()), indent=1)
        file.unlink()
        file.write_text(indented)
    stored = {file.read_bytes() for file in files}

    with_xet("push", "spec.json", TO)
    with_xet("pull", TO, "--store", "new")

    assert len(stored) == 2
    assert stored <= set(everything_on(hub).values())
    assert stored <= set(read_tree("new/specs").values())


def test_an_envelope_with_spare_bits_set_stops_the_pull(hub, with_xet, lab, finished):
    with_xet("push", "spec.json", TO)
    (path,) = (path for path in hub.repos[REPO].files if path.startswith("records/approvals/"))
    envelope = json.loads(hub.read(REPO, path))
    signature = envelope["signatures"][0]["sig"]
    envelope["signatures"][0]["sig"] = f"{signature[:-3]}{chr(ord(signature[-3]) + 1)}=="
    assert base64.b64decode(envelope["signatures"][0]["sig"]) == base64.b64decode(signature)
    changed = encode(envelope)
    hub.write(REPO, {path: None, str(RecordPath.parse(path)._replace(digest=digest_of(changed))): changed})

    assert "not as `push` writes it" in with_xet("pull", TO, "--store", "new", code=3).stderr


def test_a_pull_leaves_this_stores_own_result_in_place(hub, with_xet, lab, finished, key):
    with_xet("push", "spec.json", TO)
    wipe(lab)
    lab.store.eval(document := lab.approved())
    seal = lab.store.root / SpecPaths(document.digest).seal
    own = seal.read_bytes()

    with_xet("pull", TO)
    lab.store.eval(document)

    assert len(list(lab.store.root.glob("specs/*/offers/result-*"))) == 1
    assert seal.read_bytes() == own


def test_a_backup_restores_names_versions_and_lineage(hub, run, store, model, model_files):
    for step in (b"1", b"2"):
        add_files(
            store, {"step": step}, name="runs/Best", parents=[model], kind="checkpoint", facts={"step": int(step)}
        )
    run("push", "--all", TO)

    run("pull", TO, "--store", "new")

    new = Store("new")
    assert [(each.digest, each.notes) for each in new.ls()] == [(each.digest, each.notes) for each in store.ls()]
    assert new.history("runs/Best") == store.history("runs/Best")
    assert contents(new.resolve("model")) == model_files
    flip_byte(blob_path(new, model.entry("weights.bin").digest))
    assert run.json("pull", TO, "--store", "new")["downloaded_files"] == 1
    assert new.verify()


def test_a_pull_takes_no_digest_of_fewer_than_8_digits(hub, run, store, model):
    run("push", "--all", TO)

    assert "at least 8 digits" in run("pull", TO, model.digest[7:14], "--store", "new", code=2).stderr
    assert run.json("pull", TO, model.digest[7:15], "--store", "new")["artifacts"][0]["digest"] == model.digest


def test_a_backup_repairs_a_result_whose_signatures_have_no_copy(hub, run, lab):
    sealed = lab.store.eval(document := lab.approved())
    run("push", "--all", TO)
    next(lab.store.root.glob("specs/*/signatures.json")).unlink()
    for pattern in ("specs/*/provenance.json", "specs/*/approvals/*"):
        flip_byte(next(lab.store.root.glob(pattern)))
    assert "pull the result again" in lab.store.repair().verification.findings[0].repair

    run("pull", TO)

    assert lab.store.repair() and lab.store.result(document) == sealed


@pytest.mark.parametrize("ref", ["best@v1", "digest"])
def test_a_pull_of_one_ref_brings_its_ancestors_manifests_and_no_more(hub, with_xet, store, model, ref):
    first, _ = (add_files(store, {"step": step}, name="best", parents=[model], kind="files") for step in (b"1", b"2"))
    with_xet("push", "--all", TO)

    with_xet("pull", TO, first.digest[7:19] if ref == "digest" else ref, "--store", "new")

    assert {each.digest: each.only_named for each in Store("new").ls()} == {first.digest: False, model.digest: True}


def test_a_pull_never_moves_a_name(hub, with_xet, store):
    first = add_files(store, {"step": b"1"}, name="best", kind="files")
    add_files(store, {"step": b"2"}, name="best", kind="files")
    with_xet("push", "best", TO)
    add_files(Store("behind"), {"step": b"1"}, name="best", kind="files")

    assert "best is left as it was" in with_xet("pull", TO, "--store", "behind").stdout
    assert Store("behind").history("best") == [first.digest]


def test_a_pulled_result_is_listed_only_once_its_signers_are_trusted(hub, with_xet, lab, caplog):
    lab.store.eval(lab.approved())
    with_xet("push", "spec.json", TO)
    with_xet("pull", TO, "--store", "reader")
    reader = Store("reader")

    assert reader.results() == [] and "Not listed: 1 pulled result" in caplog.text
    reader.keys.add(lab.store.keys.own().public.openssh, ["approver", "runner"])

    (ours,), (theirs,) = lab.store.results(), reader.results()
    assert (theirs.date, theirs.difference, theirs.result) == (ours.date, ours.difference, ours.result)


def test_a_withdrawn_name_stays_withdrawn_and_its_numbers_stay_used(hub, with_xet, store):
    first, _ = (add_files(store, {"step": step}, name="best", kind="files") for step in (b"1", b"2"))
    with_xet("push", "best@v1", TO)
    with_xet("pull", TO, "--store", "early")
    store.untag("best")
    with_xet("push", "best@v1", TO)

    assert "was withdrawn" in with_xet("pull", TO, "best", "--store", "new", code=2).stderr
    assert "best is left as it was" in with_xet("pull", TO, "--store", "early").stdout
    with_xet("pull", TO, "--store", "new")

    assert Store("new").tags("best") == store.tags("best") and Store("new").names() == {}
    assert Store("new").tag(first.digest, "best").ref == "best@v3"


def test_a_name_that_two_stores_gave_different_meanings_is_not_guessed(hub, with_xet):
    for store in ("one", "two"):
        add_files(Store(store), {"from": store.encode()}, name="best", kind="files")
        with_xet("push", "best", TO, "--store", store)

    assert "could mean" in with_xet("pull", TO, "best", code=2).stderr
    pulled = with_xet.json("pull", TO)
    assert (len(pulled["artifacts"]), pulled["names"], len(pulled["names_not_taken"]["best"])) == (2, {}, 2)


def test_what_was_never_pushed_is_bad_input(hub, with_xet, model):
    hub.write("lab/plain", {"config.json": b"{}"})
    with_xet("push", "model", TO)

    assert "artstore add" in with_xet("pull", "hf://lab/plain", code=2).stderr
    assert "Nothing in" in with_xet("pull", TO, "modle", code=2).stderr


def test_the_python_api_makes_the_same_round_trip(hub, model):
    script = f"""
from artifactstore import Store
store = Store()
assert not store.check_backup({TO!r})
assert store.push(["model"], {TO!r}).commit == store.back_up({TO!r}).commit == store.check_backup({TO!r}).commit
Store("new").pull({TO!r}, ["model"])
"""
    subprocess.run([sys.executable, "-c", script], check=True)

    assert contents(Store("new").resolve("model")) == contents(model)


def test_a_withdrawal_travels_and_no_pull_of_older_records_undoes_it(hub, without_xet, lab):
    parent = add_files(lab.store, {"a": b"a"}, kind="files")
    Path("child").write_text("b")
    lab.store.add("child", name="child", parents=[parent])
    without_xet("push", "child", TO)
    lab.store.withdraw_parent("child", parent.digest)

    without_xet("pull", TO)
    assert lab.store.resolve("child").parents == ()
    without_xet("push", "child", TO)
    wipe(lab)
    without_xet("pull", TO)

    child = lab.store.resolve("child")
    assert (child.parents, child.withdrawn_parents, lab.store._volume.read_format()) == ((), (parent.digest,), 2)
