"""A spec that an upgrade has outdated, and a record that a newer artstore wrote, hold up nothing else."""

import base64
import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from artifactstore import Store
from artifactstore.specs.registry import why_outdated
from manifests.codec import encode
from manifests.digest import digest_of, short, to_hex
from manifests.errors import NewerFormatError
from manifests.spec import SpecDocument
from tests.support.cli import artstore, artstore_json
from tests.support.format_1 import files_in
from tests.support.stored import add_files

REPOSITORY = Path(__file__).parents[3]


def rewrite(file, change):
    record = json.loads(file.read_text())
    change(record)
    file.unlink()
    file.write_text(json.dumps(record))


def make_newer(file):
    def raise_format(record):
        if "payload" not in record:
            return record.update(format=99)
        statement = json.loads(base64.b64decode(record["payload"]))
        statement["predicate"]["format"] = 99
        return record.update(payload=base64.b64encode(json.dumps(statement).encode()).decode())

    rewrite(file, raise_format)


def plant_newer_spec(store, like):
    """As a newer artstore would leave it: prepared here, with a field that this one has never heard of."""
    data = json.dumps(json.loads(like.data) | {"format": 99, "title": "From next year"}).encode()
    folder = store.root / "specs" / to_hex(digest_of(data))
    shutil.copytree(store.root / "specs" / to_hex(like.digest), folder)
    (folder / "spec.json").unlink()
    (folder / "spec.json").write_bytes(data)
    return digest_of(data)


def test_the_format_of_the_store_goes_up_with_its_first_spec_and_not_before(lab):
    add_files(lab.store, {"notes": b"text"}, name="notes")
    assert json.loads((lab.store.root / "store.json").read_text()) == {"format": 1}

    lab.prepare()

    assert json.loads((lab.store.root / "store.json").read_text()) == {"format": 2}


def test_gc_stops_when_the_format_was_raised_after_the_store_was_opened(store):
    store.rm(add_files(store, {"notes": b"text"}).digest)
    make_newer(store.root / "store.json")

    with pytest.raises(NewerFormatError, match="newer artstore"):
        store.gc()


def test_provenance_names_the_version_of_artstore(lab):
    lab.store.eval(lab.approved())

    assert f"run by artstore {version('artstore')} on cpu" in artstore("audit", "spec.json").stdout


def test_an_upgrade_outdates_a_spec_which_then_holds_up_no_worker_and_loses_no_chunk(lab, monkeypatch):
    lab.plugin.write_text(
        lab.plugin.read_text() + "\n\ndef words():\n    import evaluators.verdicts\n\nEXAMPLE = words\n"
    )
    lab.store.eval(lab.approved(name="first", models=("baseline",)))
    outdated = lab.approved()
    for package in ("artifactstore", "evaluators", "manifests"):
        shutil.copytree(REPOSITORY / package, Path("upgraded", package))
    with open("upgraded/evaluators/verdicts.py", "a") as verdicts:
        verdicts.write("\nNEW_WORDS = 'at last'\n")
    monkeypatch.setenv("PYTHONPATH", str(Path("upgraded").resolve()), prepend=os.pathsep)

    status = artstore_json("status", "spec.json")
    assert (status["state"], status["next_step"]) == ("outdated", "artstore prepare artstore.toml")
    assert "evaluators.verdicts" in status["reason"]
    assert "Next: artstore prepare artstore.toml" in artstore("status").stderr
    for command in (["approve", "spec.json", "--yes", "--again"], ["eval", "spec.json"], ["eval", "--worker"]):
        assert "is outdated" in artstore(*command, code=4).stderr

    artstore("prepare")
    assert "still approved" not in artstore("approve", "spec.json", "--yes").stderr
    done = artstore("eval", "--worker", "--json")
    assert f"Spec {short(outdated.digest)} is outdated" in done.stderr
    assert [cell["reused_chunks"] for cell in json.loads(done.stdout)["cells"]] == [2, 0]


def test_a_newer_spec_is_named_and_stops_only_gc_and_what_needs_it(lab):
    known = lab.approved()
    newer = plant_newer_spec(lab.store, known)
    lab.store.rm(add_files(lab.store, {"garbage": b"unwanted"}).digest)
    before = files_in(lab.store.root)

    for command in (["gc"], ["verify"], ["eval", newer], ["show", newer], ["lineage", known.spec.slices[0].artifact]):
        done = artstore(*command, code=2)
        assert "is from a newer artstore" in done.stdout + done.stderr and "damaged" not in done.stderr
    assert files_in(lab.store.root) == before
    assert {each["spec"]: each["state"] for each in artstore_json("status")} == {
        newer: "unreadable",
        known.digest: "queued",
    }
    for command in (["ls"], ["status"], ["eval", "--worker"]):
        assert artstore(*command).stderr.count("is from a newer artstore") == 1
    assert lab.store.status(known).state == "finished"
    lab.store.eval(lab.approved(rows=6))
    artstore("audit", "spec.json")
    artstore("verify", known.digest)
    artstore("lineage", add_files(lab.store, {"unrelated": b"bytes"}).digest)


def test_what_a_newer_spec_names_cannot_be_removed_without_it(lab):
    known = lab.approved()
    newer, rows = plant_newer_spec(lab.store, known), known.spec.slices[0].artifact

    assert "from a newer artstore" in artstore("rm", known.digest, rows, code=2).stderr
    artstore("rm", known.digest, rows, newer)
    artstore("gc")


def test_a_newer_note_or_name_hides_only_its_own_artifact(lab):
    kept, noted = add_files(lab.store, {"a": b"a"}, name="kept"), add_files(lab.store, {"b": b"b"})
    add_files(lab.store, {"c": b"c"}, name="renamed")
    note = json.dumps({"format": 99, "about": noted.digest}).encode()
    (lab.store.root / "artifacts" / to_hex(noted.digest) / f"note-{to_hex(digest_of(note))}.json").write_bytes(note)
    make_newer(lab.store.root / "names" / "renamed" / "v1.json")

    listed = artstore("ls")
    assert short(kept.digest) in listed.stdout and listed.stderr.count("is from a newer artstore") == 2
    for command in (["show", noted.digest], ["get", "renamed", "copy"], ["gc"]):
        assert "is from a newer artstore" in artstore(*command, code=2).stderr
    artstore("get", "kept", "copy")
    lab.store.eval(lab.approved())


RUN_RECORDS = ["prepared/*", "grants/0", "approvals/*", "provenance.json", "runs/*/environment.json"]
RUN_RECORDS += ["runs/*/draft.json", "runs/*/attempts/*/started.json", "runs/*/attempts/*/ended.json"]


@pytest.mark.parametrize("record", RUN_RECORDS)
def test_a_newer_record_of_one_spec_stops_no_other_spec(lab, record):
    first = lab.approved(name="first", rows=2)
    lab.store.eval(first)
    make_newer(next((lab.store.root / "specs" / to_hex(first.digest)).glob(record)))

    second = lab.approved()

    assert [outcome.result.spec for outcome in lab.store.work()] == [second.digest]
    assert {each.spec for each in lab.store.status()} == {first.digest, second.digest}
    assert second.digest in [each.digest for each in lab.store.ls(kind="spec")]
    assert lab.store.audit(second).ok


@pytest.mark.parametrize("record", ["specs/*/provenance.json", "specs/*/runs/*/draft.json", "chunks/*/*/0"])
def test_gc_frees_nothing_while_a_record_that_names_blobs_is_newer(lab, record):
    lab.store.eval(lab.approved())
    lab.store.rm(add_files(lab.store, {"garbage": b"unwanted"}).digest)
    make_newer(next(lab.store.root.glob(record)))
    before = files_in(lab.store.root)

    with pytest.raises(NewerFormatError, match="gc stopped"):
        lab.store.gc()

    assert files_in(lab.store.root) == before


def test_a_newer_chunk_is_neither_deleted_nor_counted_as_a_failure(lab):
    lab.store.eval(lab.approved())
    make_newer(chunk := next(lab.store.root.glob("chunks/*/*/0")))
    lab.approved(limits={"budget": "2h"})

    assert "is from a newer artstore" in artstore("eval", "spec.json", code=2).stderr

    assert chunk.exists() and Store().status("spec.json").state == "queued"


def test_a_newer_trust_record_denies(lab):
    document = lab.approved()
    make_newer(lab.store.root / "trust" / "0")

    with pytest.raises(NewerFormatError):
        lab.store.eval(document)

    assert lab.traced() == []


def test_a_spec_of_the_first_release_is_outdated_even_if_its_evaluator_is_unchanged(lab):
    today = lab.prepare()
    first = SpecDocument.from_canonical(encode(json.loads(today.data) | {"format": 1}), "The spec")

    assert why_outdated(today) is None
    assert "an earlier artstore" in why_outdated(first).message
