"""Pulled results and cells, which are only offers until a trusted key is found to have signed them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec

from artifactstore.approval.keys import PublicKey, SigningKey
from artifactstore.approval.signing import SignedApproval, SignedProvenance, require_signed_by, sign
from artifactstore.approval.trust import Trust
from artifactstore.store import records
from artifactstore.store.catalogue import load_artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import SpecPaths, chunk_folder
from artifactstore.store.specs import is_sealed, stored_specs
from manifests.attestation import Envelope, Resource
from manifests.codec import Record, encode, fingerprint
from manifests.digest import Digest, from_hex, short, to_hex
from manifests.errors import IntegrityError
from manifests.run import ChunkRecord
from manifests.spec import SpecDocument

CELL_TYPE = "urn:artstore:cell:v1"
PULLED = "pulled"  # stands for the attempt in an adopted chunk's record

_OFFER = re.compile(r"(result|cell)-([0-9a-f]{64})-[0-9a-f]{64}\.json")


class FinishedChunks(Record, frozen=True):
    """The predicate over a cell's chunks, named by their numbers. It holds no time, so a second push is the same."""

    runner: str  # the OpenSSH public key of whoever pushed them, and so vouches for them
    cell: Digest
    environment: Digest


@dataclass(frozen=True)
class SignedCell:
    """A statement of a cell's finished chunks whose signature is sound."""

    envelope: Envelope
    runner: PublicKey
    facts: FinishedChunks
    chunks: dict[str, Digest]

    @classmethod
    def sign(cls, key: SigningKey, cell: Digest, environment: Digest, chunks: Mapping[int, Digest]) -> Self:
        subjects = [Resource.of(str(number), blob) for number, blob in sorted(chunks.items())]
        return cls.verify(sign(key, CELL_TYPE, subjects, FinishedChunks(key.public.openssh, cell, environment)))

    @classmethod
    def verify(cls, envelope: Envelope) -> Self:
        statement = envelope.statement(CELL_TYPE, FinishedChunks)
        runner = require_signed_by(envelope, statement.predicate.runner, "a cell's chunks")
        return cls(envelope, runner, statement.predicate, {chunk.name: chunk.digest for chunk in statement.subject})


def offer(spec: Digest, signed: SignedProvenance | SignedCell) -> dict[str, bytes]:
    """The file of an offer. Its name says what is offered, so that finding one reads no other."""
    kind, subject = ("cell", signed.facts.cell) if isinstance(signed, SignedCell) else ("result", signed.result)
    name = f"{kind}-{to_hex(subject)}-{to_hex(fingerprint(signed.envelope))}.json"
    return {f"{SpecPaths(spec).offers}/{name}": encode(signed.envelope)}


def offers_of(store: ArtifactStore, spec: Digest, kind: str) -> dict[str, Digest]:
    """The paths of a spec's offers of a "result" or a "cell", each with the result's digest or the cell's key."""
    folder = SpecPaths(spec).offers
    names = map(_OFFER.fullmatch, sorted(records.names(store, folder)))
    return {f"{folder}/{name[0]}": from_hex(name[2]) for name in names if name and name[1] == kind}


def read_envelope(store: ArtifactStore, path: str) -> Envelope:
    hint = "Pull it again, or restore it from a good copy."
    if (envelope := records.read(store, path, Envelope)) is None:
        raise IntegrityError(f"{store.path(path)} is missing", hint)
    # Base64 has spare bits, whose change no signature would show.
    if records.read(store, path, dict) != msgspec.json.decode(encode(envelope)):
        raise IntegrityError(f"{store.path(path)} is not as it was written", hint)
    return envelope


def read_provenance(store: ArtifactStore, spec: Digest, path: str) -> SignedProvenance:
    """The seal or an offer of a spec's result."""
    signed = SignedProvenance.verify(read_envelope(store, path))
    if signed.spec != spec:
        raise IntegrityError(f"The provenance filed under spec {short(spec)} is that of spec {short(signed.spec)}")
    return signed


def approval_behind(store: ArtifactStore, signed: SignedProvenance) -> SignedApproval:
    approval = SignedApproval.verify(read_envelope(store, SpecPaths(signed.spec).approval(signed.approval)))
    if approval.digest != signed.approval:
        raise IntegrityError(f"The approval on file is not {short(signed.approval)}, which the provenance names")
    if approval.spec != signed.spec:
        raise IntegrityError(f"The approval is for spec {short(approval.spec)}, not for {short(signed.spec)}")
    return approval


def adopt_offers(store: ArtifactStore, document: SpecDocument) -> None:
    """Make the spec's pulled result, or else pulled chunks of its cells, this store's own if trusted keys signed them.

    An offer that is damaged or untrusted changes nothing, and the work is simply computed.
    """
    if not is_sealed(store, document.digest) and not _adopt_result(store, document):
        _adopt_cells(store, document)


def _adopt_result(store: ArtifactStore, document: SpecDocument) -> bool:
    for path in offers_of(store, document.digest, "result"):
        with suppress(IntegrityError):
            signed, trust = read_provenance(store, document.digest, path), Trust(store)
            approver = approval_behind(store, signed).approver
            trusted = trust.trusts(signed.runner, "runner") and trust.trusts(approver, "approver")
            if not trusted or (trust.separate and approver == signed.runner):
                continue
            with store.writing():
                if all(store.has_blob(entry.digest) for entry in load_artifact(store, signed.result).manifest.files):
                    records.create(store, SpecPaths(document.digest).seal, signed.envelope)
                    return True
    return False


def _adopt_cells(store: ArtifactStore, document: SpecDocument) -> None:
    offered = {path: key for spec in stored_specs(store) for path, key in offers_of(store, spec, "cell").items()}
    if not offered:
        return
    cells, trust = dict(zip(document.spec.cell_keys(), document.spec.cells, strict=True)), Trust(store)
    for path in (path for path, key in offered.items() if key in cells):
        with suppress(IntegrityError):
            signed = SignedCell.verify(read_envelope(store, path))
            if trust.trusts(signed.runner, "runner") and signed.facts.cell in cells:
                _adopt_chunks(store, signed, cells[signed.facts.cell].chunks)


def _adopt_chunks(store: ArtifactStore, signed: SignedCell, chunks: int) -> None:
    folder = chunk_folder(signed.facts.cell, signed.facts.environment)
    wanted = set(map(str, range(chunks))).intersection(signed.chunks).difference(records.names(store, folder))
    with store.writing():
        sound = [number for number in wanted if store.has_blob(signed.chunks[number])]
        store.publish({f"{folder}/{number}": encode(ChunkRecord(signed.chunks[number], PULLED)) for number in sound})
