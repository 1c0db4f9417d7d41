"""Whatever befalls one file of a store, `verify` names it if any command can tell, and its advice works."""

import json
import re
import shlex
import shutil
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path

import pytest

from artifactstore import Store
from manifests.digest import to_hex
from tests.support import harms
from tests.support.cli import in_this_process as run
from tests.support.format_1 import EVALUATORS, unpack
from tests.support.harms import Snapshot, change_digit, cut_short, delete, flip, one_of_each_kind, put_folder
from tests.support.stored import add_files

THREAT_MODEL = Path(__file__).parents[3] / "docs" / "reference" / "threat-model.md"
HARMS = [cut_short, flip, change_digit, delete, put_folder]

# What cannot be seen, each with the words in which the threat model says so.
UNSEEN = {
    "any": {"*/log": "logs and heartbeats", "*/beat": "logs and heartbeats"},
    "delete": {
        "*/note-*": "an artifact's note",
        "*/added-*": "an artifact's date",
        "names/*": "the newest version of a name",
        "chunks/*": "a chunk's record",
        "*/revoked": "a revocation",
        "*/cancels/*": "the last entry of a numbered log",
        "*/failures/*": "the last entry of a numbered log",
        "*/runs/*/draft.json": "a draft",
        "*/offers/*": "a pulled statement",
    },
    "old": {"*/provenance.json": "the provenance of a result that 0.1.0 sealed"},
}


def excuse(kind, *cases):
    listed = {pattern: words for case in ("any", *cases) for pattern, words in UNSEEN.get(case, {}).items()}
    return next((words for pattern, words in listed.items() if fnmatch(kind, pattern)), None)


def answers(specs):
    commands = [["ls"], ["status"], ["keys"], ["gc", "--dry-run"], ["show", "notes"], ["lineage", "notes"]]
    commands += [[command, spec] for spec in specs for command in ("result", "audit", "logs")]
    return {" ".join(command): run(*command, "--json") for command in commands}


def findings():
    done = run("verify", "--json")
    found = json.loads(done.output)["findings"]
    assert done.code == (3 if found else 0)
    return found


def is_named(file, root, found):
    """A folder stands for its only record, and a manifest for the artifact's mark."""
    text = json.dumps(found)
    if file.name == "only-named":
        return file.parent.name in text
    return str(file.relative_to(root)) in text or (
        not file.exists() and str(file.parent) in [each["file"] for each in found]
    )


def follow_the_advice():
    """As somebody would who has no copy of anything."""
    for _ in range(20):
        if not (found := findings()):
            return
        advice = min((each["repair"] for each in found), key=lambda text: "artstore repair" not in text)
        commands = re.findall(r"`artstore ((?:repair|rm|keys add --)[^`]*)`", advice)
        command = shlex.split(commands[0 if advice.startswith("`") else -1])
        while "still needed by" in (done := run(*command)).error:
            command += re.findall(r"\b[0-9a-f]{12}\b", done.error.partition("still needed by")[2])
    pytest.fail(f"Still damaged: {found}")


def check_each_kind(root, kinds, specs, harms, *cases):
    """A finding that names the file makes good whatever the commands say, so they must only run for the others."""
    before = answers(specs)
    assert findings() == []
    for (kind, file), harm in product(kinds.items(), harms):
        data = file.read_bytes()
        harm(file)
        if not is_named(file, root, found := findings()) and not excuse(kind, harm.__name__, *cases):
            assert (found, answers(specs)) == ([], before), (kind, harm.__name__)
        (file.rmdir if file.is_dir() else partial(file.unlink, missing_ok=True))()
        file.write_bytes(data)


def check_advice(root, kinds, specs, harm):
    """Also that no command crashes, and that those which do not need the file work."""
    snapshot = Snapshot(root)
    for kind, file in kinds.items():
        print(kind)
        harm(file)
        now = answers(specs)
        if kind != "store.json":
            assert now["ls"].code == now["status"].code == 0
            assert run("get", "zzz", "copy").code == run("add", "copy", "--name", "new").code == 0
            shutil.rmtree("copy")
        follow_the_advice()
        assert run("gc").code == 0
        snapshot.restore()


def kinds_in(store, first):
    """A file of each kind, of the spec `first` if it has one, and never of the artifact `zzz`."""
    bystander = store.resolve("zzz")
    spared = re.compile("|".join(to_hex(each.digest) for each in (bystander, *bystander.manifest.files)))
    files = [file for file in store.root.rglob("*") if file.is_file() and not spared.search(str(file))]
    return one_of_each_kind(store.root, sorted(files, key=lambda file: (to_hex(first) not in str(file), file)))


def test_verify_names_each_kind_of_file(lab):
    specs = [spec.digest for spec in harms.fill(lab).values()]

    check_each_kind(lab.store.root, kinds_in(lab.store, specs[0]), specs, HARMS)


@pytest.mark.parametrize("harm", [delete, put_folder])
def test_other_commands_work_and_so_does_the_advice(lab, harm):
    finished = harms.fill(lab)["finished"].digest

    check_advice(lab.store.root, kinds_in(lab.store, finished), [finished], harm)


def test_a_store_of_the_first_release(tmp_path, monkeypatch):
    old = unpack(tmp_path / "old")
    monkeypatch.setenv("ARTSTORE_DIR", str(old.store))
    store, specs = Store(), old.expected["specs"]
    store.rm(*(specs[role] for role in EVALUATORS if role != "drift"), specs["half_finished"], specs["unapproved"])
    store.gc()
    add_files(store, {"text": b"unharmed"}, name="zzz")
    kinds = kinds_in(store, specs["drift"])

    check_each_kind(old.store, kinds, [specs["drift"]], [cut_short])
    check_each_kind(old.store, kinds, [specs["drift"]], [delete], "old")
    others = {kind: file for kind, file in kinds.items() if re.search("receipts|jobs|offers|prov|approvals", kind)}
    check_advice(old.store, others, [], cut_short)


def test_a_file_in_each_folders_place(lab):
    specs, root = harms.fill(lab), lab.store.root
    snapshot, folders = Snapshot(root), sorted(folder for folder in root.rglob("*") if folder.is_dir())

    for kind, folder in one_of_each_kind(root, folders).items():
        print(kind)
        before = {blob.name for blob in root.glob("blobs/*/*")}
        harms.put_file(folder)
        run("audit", specs["finished"].digest)
        assert kind == "artifacts" or run("ls").code == run("status").code == 0
        assert kind.startswith("cache") or str(folder) in [each["file"] for each in findings()]
        if kind.startswith("artifacts") or kind in ("specs", "specs/*"):
            assert run("gc").code == 3 and {blob.name for blob in root.glob("blobs/*/*")} == before
        follow_the_advice()
        assert kind.startswith("cache") or [file.read_text() for file in root.rglob(".stray-*")] == ["mine"]
        snapshot.restore()


def test_stray_files_change_nothing(lab):
    specs, root = harms.fill(lab), lab.store.root
    digests = [spec.digest for spec in specs.values()]
    lab.store.gc()
    before = answers(digests)

    for path in list(root.rglob("*")):
        if path.is_file():
            for backup in (f"{path.name}~", f"{path.name}.bak", f"{path.name} (copy)", f".{path.name}.swp"):
                shutil.copy(path, path.with_name(backup))
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "Thumbs.db", "._0", "#0#", "²"):
            (folder / name).write_bytes(b"\0\0\0\1Bud1")
        (folder / "New folder").mkdir()

    assert findings() == [] and answers(digests) == before
    reusing = lab.approved(limits={"budget": "3h"})
    assert [cell.reused_chunks for cell in lab.store.eval(reusing).result.cells] == [2, 2]
    assert lab.store.gc().blobs == 0 and lab.store.rm(*digests)


def test_the_threat_model_lists_what_cannot_be_seen():
    text = " ".join(THREAT_MODEL.read_text().split())

    assert [words for case in UNSEEN.values() for words in case.values() if words not in text] == []
