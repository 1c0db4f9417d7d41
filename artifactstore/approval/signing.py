"""Signing statements, and reading them back only once their signature has been checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from artifactstore.approval.keys import PublicKey, SigningKey
from manifests.attestation import (
    APPROVAL_TYPE,
    CELL_TYPE,
    PAYLOAD_TYPE,
    PROVENANCE_TYPE,
    TIME_TYPE,
    Approval,
    AttemptSummary,
    Envelope,
    FinishedChunks,
    Provenance,
    Resource,
    RunFacts,
    Signature,
    Statement,
    TimeUsed,
    signed_bytes,
)
from manifests.codec import encode
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError, IntegrityError

_parsed = lru_cache(PublicKey.parse)  # a listing meets the same few keys thousands of times


def sign(key: SigningKey, predicate_type: str, subjects: Sequence[Resource], predicate: Any) -> Envelope:
    payload = encode(Statement(tuple(subjects), predicate_type, predicate))
    signature = Signature(key.public.fingerprint, key.private.sign(signed_bytes(PAYLOAD_TYPE, payload)))
    return Envelope(PAYLOAD_TYPE, payload, (signature,))


def require_signed_by(envelope: Envelope, claimed_key: str, what: str) -> PublicKey:
    """Check the signature against the key that the statement itself names. Whether to trust it is another matter."""
    mismatch = IntegrityError(f"The signature on {what} does not match", hint="It was changed after it was signed.")
    try:
        key = _parsed(claimed_key)
    except BadInputError:
        raise mismatch from None
    (signature,) = envelope.signatures
    data = signed_bytes(envelope.payload_type, envelope.payload)
    if signature.keyid != key.fingerprint or not key.has_signed(data, signature.sig):
        raise mismatch
    return key


@dataclass(frozen=True)
class SignedApproval:
    """An approval whose signature is sound."""

    envelope: Envelope
    spec: Digest
    approver: PublicKey
    terms: Approval

    @classmethod
    def verify(cls, envelope: Envelope) -> Self:
        statement = envelope.statement(APPROVAL_TYPE, Approval)
        approver = require_signed_by(envelope, statement.predicate.approver, "the approval")
        return cls(envelope, statement.subject[0].digest, approver, statement.predicate)

    @property
    def digest(self) -> Digest:
        return digest_of(self.envelope.payload)


@dataclass(frozen=True)
class SignedProvenance:
    """A result's provenance whose signature is sound."""

    envelope: Envelope
    result: Digest
    runner: PublicKey
    provenance: Provenance

    @classmethod
    def verify(cls, envelope: Envelope) -> Self:
        statement = envelope.statement(PROVENANCE_TYPE, Provenance)
        claimed = statement.predicate.build_definition.internal_parameters.runner
        runner = require_signed_by(envelope, claimed, "the result's provenance")
        return cls(envelope, statement.subject[0].digest, runner, statement.predicate)

    @property
    def facts(self) -> RunFacts:
        return self.provenance.build_definition.internal_parameters

    @property
    def finished(self) -> str:
        return self.provenance.run_details.metadata.finished_on

    @property
    def spec(self) -> Digest:
        return self.provenance.build_definition.external_parameters.spec

    @property
    def approval(self) -> Digest:
        return self.provenance.build_definition.external_parameters.approval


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


@dataclass(frozen=True)
class SignedTime:
    """A statement of the time that a run has used whose signature is sound."""

    envelope: Envelope
    spec: Digest
    runner: PublicKey
    facts: TimeUsed

    @classmethod
    def sign(
        cls, key: SigningKey, spec: Digest, approval: Digest, environment: Digest, attempts: Sequence[AttemptSummary]
    ) -> Self:
        facts = TimeUsed(key.public.openssh, approval, environment, tuple(attempts))
        return cls.verify(sign(key, TIME_TYPE, [Resource.of("spec", spec)], facts))

    @classmethod
    def verify(cls, envelope: Envelope) -> Self:
        statement = envelope.statement(TIME_TYPE, TimeUsed)
        runner = require_signed_by(envelope, statement.predicate.runner, "the time used")
        return cls(envelope, statement.subject[0].digest, runner, statement.predicate)
