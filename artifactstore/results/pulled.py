"""Results and cells that were pulled from another store. They count here only once a trusted key has signed them."""

from contextlib import suppress

import msgspec

from artifactstore.approval.signing import SignedApproval, SignedCell, SignedProvenance
from artifactstore.approval.trust import Trust
from artifactstore.store import records
from artifactstore.store.artifacts import load_artifact
from artifactstore.store.blobs import has_blob
from artifactstore.store.disk import damaged
from artifactstore.store.specs import SpecPaths, chunk_folder, is_sealed, pulled_for, stored_specs
from artifactstore.store.volume import Volume
from manifests.attestation import Envelope
from manifests.codec import encode, fingerprint
from manifests.digest import Digest, short, to_hex
from manifests.errors import UNREADABLE, IntegrityError
from manifests.run import ChunkRecord
from manifests.spec import SpecDocument

PULLED = "pulled"  # stands for the attempt in an adopted chunk's record


def pulled_record(spec: Digest, signed: SignedProvenance | SignedCell) -> dict[str, bytes]:
    """The file that keeps a pulled statement. Its name says what that is about, so that finding one reads no other."""
    kind, subject = ("cell", signed.facts.cell) if isinstance(signed, SignedCell) else ("result", signed.result)
    name = f"{kind}-{to_hex(subject)}-{to_hex(fingerprint(signed.envelope))}.json"
    return {f"{SpecPaths(spec).pulled}/{name}": encode(signed.envelope)}


def read_envelope(store: Volume, path: str) -> Envelope:
    envelope = records.require(store, path, Envelope)
    # Base64 has spare bits, whose change no signature would show.
    if records.read(store, path, dict) != msgspec.json.decode(msgspec.json.encode(envelope)):
        raise damaged(store.path(path), "is not as it was written")
    return envelope


def read_provenance(store: Volume, spec: Digest, path: str) -> SignedProvenance:
    """The seal of a spec's result, or a pulled one."""
    signed = SignedProvenance.verify(read_envelope(store, path))
    if signed.spec != spec:
        raise IntegrityError(f"The provenance filed under spec {short(spec)} is that of spec {short(signed.spec)}")
    return signed


def approval_behind(store: Volume, signed: SignedProvenance) -> SignedApproval:
    approval = SignedApproval.verify(read_envelope(store, SpecPaths(signed.spec).approval(signed.approval)))
    if approval.digest != signed.approval:
        raise IntegrityError(f"The approval on file is not {short(signed.approval)}, which the provenance names")
    if approval.spec != signed.spec:
        raise IntegrityError(f"The approval is for spec {short(approval.spec)}, not for {short(signed.spec)}")
    return approval


def adopt_pulled(store: Volume, document: SpecDocument) -> None:
    """Make the spec's pulled result, or else pulled chunks of its cells, this store's own if trusted keys signed them.

    One that is damaged, newer or untrusted changes nothing, and the work is simply computed.
    """
    if not is_sealed(store, document.digest) and not adopt_result(store, document):
        _adopt_cells(store, document)


def adopt_result(store: Volume, document: SpecDocument) -> bool:
    for path in pulled_for(store, document.digest, "result"):
        with suppress(*UNREADABLE):
            signed, trust = read_provenance(store, document.digest, path), Trust(store)
            approver = approval_behind(store, signed).approver
            trusted = trust.trusts(signed.runner, "runner") and trust.trusts(approver, "approver")
            if not trusted or (trust.separate and approver == signed.runner):
                continue
            with store.writing():
                if all(has_blob(store, entry.digest) for entry in load_artifact(store, signed.result).manifest.files):
                    records.create(store, SpecPaths(document.digest).seal, signed.envelope)
                    return True
    return False


def _adopt_cells(store: Volume, document: SpecDocument) -> None:
    by_spec = records.read_each(stored_specs(store), lambda spec: pulled_for(store, spec, "cell"))
    pulled = {path: key for each in by_spec for path, key in each.items()}
    if not pulled:
        return
    cells, trust = dict(zip(document.spec.cell_keys, document.spec.cells, strict=True)), Trust(store)
    for path in (path for path, key in pulled.items() if key in cells):
        with suppress(*UNREADABLE):
            signed = SignedCell.verify(read_envelope(store, path))
            if trust.trusts(signed.runner, "runner") and signed.facts.cell in cells:
                _adopt_chunks(store, signed, cells[signed.facts.cell].chunks)


def _adopt_chunks(store: Volume, signed: SignedCell, chunks: int) -> None:
    folder = chunk_folder(signed.facts.cell, signed.facts.environment)
    wanted = signed.chunks.keys() & map(str, set(range(chunks)) - records.numbers(store, folder))
    with store.writing():
        sound = [number for number in wanted if has_blob(store, signed.chunks[number])]
        store.publish({f"{folder}/{n}": records.to_bytes(ChunkRecord(signed.chunks[n], PULLED)) for n in sound})
