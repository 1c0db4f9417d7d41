"""What a push refuses or leaves out unless it is asked: secrets, paths, files' names, and text in old results."""

import json
import shlex

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from artifactstore import Store
from artifactstore.sources import compose
from artifactstore.store.blobs import put_blob
from manifests.artifact import Entry
from tests.support.cli import artstore
from tests.support.format_1 import EVALUATORS, unpack
from tests.support.hub.server import TOKEN, UPLOADS
from tests.support.slices import write_jsonl
from tests.support.stored import add_files, write_tree

REPO = "lab/backup"
TO = f"hf://{REPO}"
KEY = ec.derive_private_key(5, ec.SECP256R1())
PRIVATE = KEY.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
PUBLIC = KEY.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
SECRETS = {
    ".env": b"A=1",
    "run/.env.local": b"A=1",
    "code/.git/config": b"[remote]",
    ".aws/credentials": b"[default]",
    ".cache/huggingface/token": b"x",
    "id_rsa": b"x",
    "notes.txt": b"Mine:\r\n" + PRIVATE.replace(b"\n", b"\r\n"),
    "account.json": json.dumps({"private_key": PRIVATE.decode()}).encode(),
    "saved-by-windows.txt": PRIVATE.decode().encode("utf-16"),
    "train.log": b"step\n" * 100_000 + b"login hf_" + b"aB" * 17 + b"\n",
    "run.sh": f"export HF_TOKEN={TOKEN}".encode(),
}
HARMLESS = {
    **dict.fromkeys(("tokenizer.json", "special_tokens_map.json", "token", "tokens.txt", "keys.json"), b"{}"),
    ".env.example": b"HF_TOKEN=hf_" + b"x" * 34,
    "server.pem": PUBLIC,
    "model.key": b"layers.0.weight",
    "id_rsa.pub": b"ssh-rsa AAAA",
    "README.md": b"A key starts with -----BEGIN PRIVATE KEY----- and is kept at home. Call hf_hub_download.",
}


def as_stored_before(store, files, **options):
    """With every file, as `add` once took them."""
    with store._volume.writing():
        entries = [Entry(path, len(data), put_blob(store._volume, data)) for path, data in files.items()]
        return compose(store._volume, entries, kind="files", **options)


def sent(hub):
    return b"\n".join(path.encode() + hub.read(REPO, path) for path in hub.repos[REPO].files)


@pytest.mark.parametrize("name", SECRETS)
def test_a_secret_is_refused_until_it_is_allowed_by_name(hub, with_xet, store, name):
    digest = as_stored_before(store, {name: SECRETS[name], "weights.bin": b"\0"}).digest

    for what in ([digest], ["--all"], [digest, "--with-inputs", "--allow", "another"]):
        assert f"--allow {name}" in with_xet("push", *what, TO, code=2).stderr
    assert not hub.repos
    hub.write(REPO, {})
    with_xet("push", "--all", TO, code=2)
    assert not any(hub.calls[route] for route in UPLOADS)

    with_xet("push", "--all", TO, "--allow", name)
    with_xet("push", "--check", TO)


def test_public_keys_and_look_alikes_go(hub, with_xet, store):
    add_files(store, HARMLESS | {"key.pub": store.keys.own().public.openssh.encode()}, name="harmless", kind="files")

    with_xet("push", "harmless", TO)


def test_the_signing_key_never_goes_and_the_way_on_works(hub, with_xet, store):
    key = store.keys.own().file.read_bytes()
    add_files(store, {"etc/my [key]": key.replace(b"\n", b"\r\n"), "a.txt": b"a"}, name="run", kind="files")

    refusal = with_xet("push", "--all", TO, "--allow", "etc/my [key]", code=2).stderr
    assert "your signing key" in refusal

    for command in " ".join(refusal.split()).split("`")[1::2]:
        artstore(*shlex.split(command)[1:])
    with_xet("push", "--all", TO)
    assert b"a.txt" in sent(hub) and key.splitlines()[2] not in sent(hub)


def test_a_models_settings_that_hold_a_path_go_only_when_asked_for(hub, with_xet, store):
    for name, base in {"local": "/home/ada/base", "hub": "openai-community/gpt2"}.items():
        files = {"adapter_config.json": json.dumps({"base_model_name_or_path": base}).encode()}
        add_files(store, files, name=name, kind="adapter")

    assert "/home/ada/base" in with_xet("push", "local", TO, code=2).stderr
    with_xet("push", "hub", TO)
    with_xet("push", "local", TO, "--with-inputs")


def test_ancestors_names_and_facts_stay_but_for_a_backup(hub, with_xet, store):
    raw = add_files(store, {"patients/ada.txt": b"1"}, kind="files")
    base = add_files(store, {"best.pt": b"2"}, kind="files", facts={"step": 7, "owner": "grace"})
    add_files(store, {"a": b"3"}, name="a", parents=[raw, base], kind="files", facts={"in": "/home/joan/x", "by": "me"})

    with_xet("push", "a", TO)
    with_xet("pull", TO, "--store", "reader")

    assert not any(word in sent(hub) for word in (b"patients", b"grace", b"joan"))
    assert {each.digest: each.facts for each in Store("reader").ls()} == {
        store.resolve("a").digest: {"by": "me"},
        base.digest: {"step": 7},
    }
    with_xet("push", "--all", TO)
    assert all(word in sent(hub) for word in (b"patients", b"grace", b"joan"))


# Makes the evaluator's process draft as it once did, without looking at the labels or taking anything out.
AS_BEFORE = b"""
import sys
if "artifactstore.runs.compute" in sys.orig_argv:
    from artifactstore.runs import draft
    draft._publishable = lambda ledger, result, caveats, alive: result.to_json()
"""


@pytest.mark.parametrize("as_before", [False, True])
@pytest.mark.parametrize("route", ["id", "reason", "path"])
def test_a_result_that_gives_a_row_or_a_path_away(hub, with_xet, lab, route, as_before):
    text = "the patient had a cough"
    said = {"id": "No", "reason": f"Cannot score {text[4:]}", "path": "Cannot read /home/ada/cough.txt"}[route]
    toy = lab.plugin.read_text().replace("The loss of row r0 is NaN", said)
    lab.plugin.write_text(toy.replace("row.tokens", "[1, 2]", 2))
    recipe = lab.write_recipe(
        params={"trouble": "nan", "trouble_model": "candidate"},
        limits={"max_dropped": 1},
        slices_rows={"source": "rows.jsonl", "id": "about" if route == "id" else False},
    )
    write_jsonl("rows.jsonl", [{"text": text, "about": text}])
    if as_before:
        write_tree(lab.plugin.parent, {"sitecustomize.py": AS_BEFORE})
    lab.store.approve(document := lab.store.prepare(recipe).document)
    result = lab.store.eval(document).result

    assert result.contains_inputs == (route == "id" and not as_before)
    report = lab.store.report(document)
    assert "cough" not in report.html() + report.markdown()
    if as_before or route == "id":
        assert "--with-inputs" in with_xet("push", "spec.json", TO, code=2).stderr
    else:
        with_xet("push", "spec.json", TO)
        assert b"cough" not in sent(hub)


@pytest.mark.parametrize(
    ("recipe", "held"),
    [
        ({"params": {"trouble_model": "/home/ada/words.txt"}}, "the parameter `trouble_model`"),
        ({"evidence": {"notes": "ada"}}, "the evidence `notes`"),
        ({}, "a local path, in rows.txt"),
    ],
)
def test_a_spec_or_a_results_file_that_names_local_things(hub, with_xet, lab, recipe, held):
    write_tree("ada", {"ada.txt": b"1", "grace.txt": b"2"})
    if not recipe:
        lab.plugin.write_text(lab.plugin.read_text().replace('"".join(ids)', "str(finished.folder)"))
    lab.store.eval(lab.approved(**recipe))

    assert held in " ".join(with_xet("push", "spec.json", TO, code=2).stderr.split())
    assert "ada" not in lab.store.report("spec.json").html().partition("<h2>What was run")[2]
    with_xet("push", "spec.json", TO, "--with-inputs")


def test_the_releases_results_with_plain_labels_still_go_also_from_a_reader(hub, with_xet, tmp_path):
    old = unpack(tmp_path / "old")
    specs = [old.expected["specs"][role] for role in EVALUATORS if role not in ("generate", "activations")]

    with_xet("push", *specs, TO, "--store", old.store)
    with_xet("pull", TO, "--store", "reader")
    with_xet("push", *specs, "hf://lab/mirror", "--store", "reader")
