"""The audit passes on a sound chain, and names the link when one thing in it is broken."""

import base64
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import msgspec
import pytest
from securesystemslib.dsse import Envelope as TheirEnvelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from artifactstore import Store
from artifactstore.approval.approvals import sign_approval
from artifactstore.approval.signing import SignedProvenance, sign
from artifactstore.approval.trust import Trust
from artifactstore.results.pulled import SignedCell
from artifactstore.store.artifacts import artifact_folder
from artifactstore.store.specs import SpecPaths
from manifests.attestation import PROVENANCE_TYPE, Envelope, Resource
from manifests.codec import decode, encode
from manifests.digest import digest_of
from manifests.errors import BadInputError, IntegrityError
from manifests.references import references
from tests.support.cli import artstore, artstore_json
from tests.support.keys import key_at
from tests.support.lab import Lab
from tests.support.stored import add_files, blob_path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """One real run by two people, of a candidate with a parent, on a test slice."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        lab = Lab(tmp_path_factory.mktemp("finished"), monkeypatch)
        recipe = lab.write_recipe(slices_rows={"source": "rows.jsonl", "role": "test"})
        lab.store.add(lab.folder / "candidate", parents=[add_files(lab.store, {"log": b"start"}, kind="files")])
        document = lab.store.prepare(recipe).document
        approver, runner = (key_at(lab.folder / name) for name in ("approver", "runner"))
        Trust(lab.store._volume).add(runner.public, ["runner"])
        lab.store.approve(document, key=approver.file)
        lab.store.eval(document, key=runner.file)
    return lab.store.root, document, approver, runner


class Chain:
    def __init__(self, folder, root, document, approver, runner):
        self.store = Store(shutil.copytree(root, folder / ".artstore"))
        self.document, self.approver, self.runner = document, approver, runner
        self.result = self.store.result(document).artifact
        paths = SpecPaths(document.digest)
        self.spec_file, self.seal = self.store.root / paths.spec, self.store.root / paths.seal
        (self.approval,) = (self.store.root / paths.approvals).iterdir()

    def failed(self, ref=None):
        audit = self.store.audit(ref or self.document)
        assert not audit.ok
        return [step.name for step in audit.steps if step.status == "failed"]

    def files_of(self, digest):
        blobs = [blob_path(self.store, entry.digest) for entry in self.store.resolve(digest).manifest.files]
        return blobs + list((self.store.root / artifact_folder(digest)).glob("*.json"))  # the date is in no chain

    def resigned(self, key, result, **definition):
        """The seal as `key` would sign it over `result`, with other parts of its build definition."""
        provenance = msgspec.to_builtins(
            SignedProvenance.verify(decode(self.seal.read_bytes(), Envelope, "")).provenance
        )
        provenance["buildDefinition"]["internalParameters"]["runner"] = key.public.openssh
        provenance["buildDefinition"] |= definition
        return encode(sign(key, PROVENANCE_TYPE, [Resource.of("result", result)], provenance))


@pytest.fixture
def chain(tmp_path, finished):
    return Chain(tmp_path, *finished)


@contextmanager
def replaced(file, content):
    original = file.read_bytes()
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    yield
    file.write_bytes(original)


def with_bit_flipped(file, position):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    return replaced(file, content)


def test_a_sound_chain_passes_and_says_who_did_what(chain):
    audit = artstore_json("audit", chain.result.digest)
    text = artstore("audit", chain.document.digest).stdout

    assert (audit["ok"], audit["self_approved"], audit["pulled"]) == (True, False, False)
    assert (audit["approver"]["key"], audit["runner"]["key"]) == (
        chain.approver.public.openssh,
        chain.runner.public.openssh,
    )
    assert [attempt["outcome"] for attempt in audit["attempts"]] == ["done"]
    assert audit["seconds_used"] > 0
    assert {each["digest"] for each in audit["inputs"] if each["hashed"]} == {
        reference.digest for reference in references(chain.document.spec)
    }
    for words in ("model candidate was made from files", "this store has evaluated it 1 time"):
        assert words in text
    assert "not checked against its parent log" in text and "The audit passed, with caveats." in text


def test_one_key_in_both_roles_is_called_self_approved(lab):
    lab.store.eval(lab.approved())

    assert "self-approved" in artstore("audit", "spec.json").stdout


@pytest.mark.parametrize(("link", "name"), [("seal", "provenance"), ("approval", "approval"), ("spec_file", "spec")])
def test_changing_a_byte_of_a_record_names_its_link(chain, link, name):
    file = getattr(chain, link)
    size = file.stat().st_size
    for position in [*range(0, size, 41), *range(size - 12, size)]:
        with with_bit_flipped(file, position):
            assert chain.failed() == [name], position
    with with_bit_flipped(file, size // 2):
        assert f"failed at the {name}" in artstore("audit", chain.result.digest, code=3).stderr


def test_changing_the_spare_bits_of_a_signature_is_noticed(chain):
    envelope = json.loads(chain.seal.read_bytes())
    written = envelope["signatures"][0]["sig"]
    respelt = written[:-3] + chr(ord(written[-3]) + 1) + "=="
    assert base64.b64decode(respelt) == base64.b64decode(written)

    with replaced(chain.seal, chain.seal.read_bytes().replace(written.encode(), respelt.encode())):
        assert chain.failed() == ["provenance"]


def test_changing_or_removing_any_file_of_the_result_or_an_input_names_its_link(chain):
    links = {chain.result.digest: "result"} | {each.digest: "inputs" for each in references(chain.document.spec)}
    for digest, name in links.items():
        for file in chain.files_of(digest):
            with with_bit_flipped(file, -2):
                assert chain.failed() == [name]
            if not file.name.startswith("note-"):
                with replaced(file, None):
                    assert chain.failed() == [name]
    assert chain.store.audit(chain.document)


def test_a_changed_ancestor_names_the_lineage(chain):
    (parent,) = chain.store.resolve(chain.document.spec.models[1].weights.checkpoint).parents

    with with_bit_flipped(chain.store.root / artifact_folder(parent) / "manifest.json", 5):
        assert chain.failed() == ["lineage"]


def test_a_missing_approval_or_another_one_by_the_same_key_is_refused(chain):
    another = encode(sign_approval(chain.document, chain.approver, 60, again=False).envelope)

    for content in (None, another):
        with replaced(chain.approval, content):
            assert chain.failed() == ["approval"]


def test_provenance_over_the_result_of_another_spec_is_refused(chain):
    with chain.result.open("result.json") as file:
        foreign = json.load(file) | {"spec": digest_of(b"another spec")}
    result = add_files(chain.store, {"result.json": json.dumps(foreign).encode()}, kind="result")

    with replaced(chain.seal, chain.resigned(chain.runner, result.digest)):
        assert chain.failed() == ["result"]
        assert chain.failed(chain.result.digest) == ["provenance"]
        with pytest.raises(IntegrityError, match="is that of spec"):
            chain.store.result(chain.document)


def test_a_result_must_name_the_environment_of_its_provenance(chain):
    with chain.result.open("result.json") as file:
        content = json.load(file)
    content["environment"]["device"] = "another"
    result = add_files(chain.store, {"result.json": json.dumps(content).encode()}, kind="result")

    with replaced(chain.seal, chain.resigned(chain.runner, result.digest)):
        assert chain.failed() == ["result"]


def test_provenance_that_names_other_inputs_or_another_spec_is_refused(chain):
    approval = digest_of(decode(chain.approval.read_bytes(), Envelope, "").payload)
    changes = {
        "spec": {"resolvedDependencies": []},
        "provenance": {"externalParameters": {"spec": digest_of(b"another spec"), "approval": approval}},
    }
    for link, definition in changes.items():
        with replaced(chain.seal, chain.resigned(chain.runner, chain.result.digest, **definition)):
            assert chain.failed() == [link]


def test_an_approval_of_another_spec_is_refused(chain):
    other = sign_approval(replace(chain.document, digest=digest_of(b"another spec")), chain.approver, 60, again=False)
    chain.store._volume.publish({SpecPaths(chain.document.digest).approval(other.digest): encode(other.envelope)})
    request = {"spec": chain.document.digest, "approval": other.digest}

    with replaced(chain.seal, chain.resigned(chain.runner, chain.result.digest, externalParameters=request)):
        assert chain.failed() == ["approval"]


def test_keys_named_by_the_reader_replace_those_of_the_store(chain, tmp_path):
    forger = key_at(tmp_path / "forger")
    Trust(chain.store._volume).add(forger.public, ["runner"])
    (tmp_path / "approver.pub").write_text(f"\ufeff{chain.approver.public.openssh} lead@laptop\r\n")
    command = ["audit", chain.document.digest, "--trust", "approver.pub"]

    assert "does not name the runner" in artstore(*command, code=4).stderr
    artstore(*command, "--trust", chain.runner.public.openssh)
    with replaced(chain.seal, chain.resigned(forger, chain.result.digest)):
        assert chain.store.audit(chain.document)
        assert not chain.store.audit(chain.document, ["approver.pub", chain.runner.public.openssh])


def test_a_key_is_trusted_only_in_its_role(chain):
    with replaced(chain.seal, chain.resigned(chain.approver, chain.result.digest)):
        shutil.rmtree(chain.store.root / "trust")
        Trust(chain.store._volume).add(chain.approver.public, ["approver"])

        audit = chain.store.audit(chain.document)

    assert (audit.ok, audit.approver.trusted, audit.runner.trusted) == (False, True, False)


def test_removing_a_key_leaves_old_results_valid(chain):
    for key in (chain.approver, chain.runner):
        Trust(chain.store._volume).remove(key.public.fingerprint)

    assert chain.store.audit(chain.document)


def test_an_audit_never_loads_the_hub_client(chain):
    script = f"import sys, artifactstore; artifactstore.Store().audit('{chain.result.digest}'); print(*sys.modules)"

    assert b"huggingface_hub" not in subprocess.check_output([sys.executable, "-c", script])


def test_only_results_are_audited(chain):
    with pytest.raises(BadInputError, match="neither a spec nor a signed result"):
        chain.store.audit(chain.document.spec.slices[0].artifact)


def test_securesystemslib_verifies_our_envelopes(chain):
    cell = SignedCell.sign(chain.runner, digest_of(b"cell"), digest_of(b"environment"), {0: digest_of(b"chunk")})
    envelopes = [
        (chain.approval.read_bytes(), chain.approver),
        (chain.seal.read_bytes(), chain.runner),
        (encode(cell.envelope), chain.runner),
    ]
    for data, key in envelopes:
        theirs = SSlibKey.from_crypto(key.private.public_key(), keyid=key.public.fingerprint)
        assert TheirEnvelope.from_dict(json.loads(data)).verify([theirs], threshold=1)
        with pytest.raises(VerificationError):
            TheirEnvelope.from_dict(json.loads(data) | {"payload": base64.b64encode(b"{}").decode()}).verify(
                [theirs], 1
            )
