"""Signed statements: in-toto statements in DSSE envelopes, for approvals and for SLSA provenance."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

import msgspec

from manifests.codec import Record, decode, require_known_format
from manifests.digest import Digest, from_hex, to_hex
from manifests.errors import IntegrityError
from manifests.reproduction import Findings
from manifests.run import Environment, GitState

PAYLOAD_TYPE = "application/vnd.in-toto+json"
APPROVAL_TYPE = "urn:artstore:approval:v1"
PROVENANCE_TYPE = "https://slsa.dev/provenance/v1"
CELL_TYPE = "urn:artstore:cell:v1"
TIME_TYPE = "urn:artstore:time:v1"
REPRODUCTION_TYPE = "urn:artstore:reproduction:v1"
BUILD_TYPE = "urn:artstore:eval:v1"

Predicate = TypeVar("Predicate")


class Camel(msgspec.Struct, frozen=True, rename="camel"):
    """A type whose JSON names are fixed by in-toto, DSSE or SLSA."""


class DigestSet(Camel, frozen=True):
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]


class Resource(Camel, frozen=True):
    name: str
    digests: DigestSet = msgspec.field(name="digest")

    @classmethod
    def of(cls, name: str, digest: Digest) -> Self:
        return cls(name, DigestSet(to_hex(digest)))

    @property
    def digest(self) -> Digest:
        return from_hex(self.digests.sha256)


class Statement(Camel, Generic[Predicate], frozen=True):
    subject: Annotated[tuple[Resource, ...], msgspec.Meta(min_length=1)]
    predicate_type: str
    predicate: Predicate
    type: Literal["https://in-toto.io/Statement/v1"] = msgspec.field(
        name="_type", default="https://in-toto.io/Statement/v1"
    )


class Signature(Camel, frozen=True, forbid_unknown_fields=True):
    keyid: str
    sig: bytes


class Envelope(Camel, frozen=True, forbid_unknown_fields=True):
    payload_type: str
    payload: bytes
    signatures: tuple[Signature]

    def statement(self, predicate_type: str, predicate: type[Predicate]) -> Statement[Predicate]:
        """What the envelope says. This does not check who said it."""
        found = self.untyped_statement()
        if self.payload_type != PAYLOAD_TYPE or found.predicate_type != predicate_type:
            raise IntegrityError(f"Expected a statement of type {predicate_type}, and found {found.predicate_type}")
        return decode(self.payload, Statement[predicate], "A signed statement")  # type: ignore[valid-type]

    def untyped_statement(self) -> Statement[Any]:
        statement = decode(self.payload, Statement[Any], "A signed statement")
        if predicate := _PREDICATES.get(statement.predicate_type):
            require_known_format(statement.predicate, predicate, f"A signed statement ({statement.predicate_type})")
        return statement


class SealCopy(Record, frozen=True):
    """A second copy of the two signatures behind a result, which are all of it that cannot be computed again."""

    provenance: Envelope
    approval: Envelope
    format: Literal[1] = 1


def signed_bytes(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding, which is what a signature covers."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


class Approval(Record, frozen=True):
    """The predicate over a spec. Its budget belongs to the digest of the statement, however that is wrapped."""

    approver: str  # an OpenSSH public key
    approved: str
    expires: str  # unless a run has started by then
    again: bool  # meant to grant a further budget where one was granted before
    nonce: str
    late_gate: bool = False  # the approver was told that numbers which the gate judges existed already
    format: Literal[1] = 1


class AttemptSummary(Camel, frozen=True):
    id: str
    device: str
    started: str
    outcome: str
    seconds: float | None


class RunFacts(Camel, frozen=True):
    runner: str  # an OpenSSH public key
    environment: Environment
    seconds_used: float
    attempts: tuple[AttemptSummary, ...]
    git: GitState | None = None  # of the recipe's folder, when the runner's store last prepared the spec


class Request(Camel, frozen=True):
    spec: Digest
    approval: Digest


class BuildDefinition(Camel, frozen=True):
    build_type: str
    external_parameters: Request
    internal_parameters: RunFacts
    resolved_dependencies: tuple[Resource, ...]


class Builder(Camel, frozen=True):
    id: str
    version: dict[str, str] = {}  # of artstore; its first release gave none


class RunMetadata(Camel, frozen=True):
    started_on: str
    finished_on: str


class RunDetails(Camel, frozen=True):
    builder: Builder
    metadata: RunMetadata


class Provenance(Camel, Record, frozen=True):
    """The predicate over a result."""

    build_definition: BuildDefinition
    run_details: RunDetails
    format: Literal[1] = 1  # an extension field, which SLSA tells other readers to ignore


class TimeUsed(Record, frozen=True):
    """The predicate over an unfinished spec: the attempts so far under one approval, for the next machine to count."""

    runner: str  # an OpenSSH public key
    approval: Digest
    environment: Digest
    attempts: tuple[AttemptSummary, ...]
    format: Literal[1] = 1


class FinishedChunks(Record, frozen=True):
    """The predicate over a cell's chunks, named by their numbers. It holds no time, so a second push is the same."""

    runner: str  # the OpenSSH public key of whoever pushed them, and so vouches for them
    cell: Digest
    environment: Digest
    format: Literal[1] = 1


class Reproduced(Record, frozen=True):
    """The predicate over a result of which somebody has computed a part again."""

    reproducer: str  # an OpenSSH public key
    findings: Findings
    run: Digest  # the reproducer's own spec
    finished: str
    environment: Environment
    artstore: str  # its version
    format: Literal[1] = 1


_PREDICATES: dict[str, type] = {
    APPROVAL_TYPE: Approval,
    PROVENANCE_TYPE: Provenance,
    CELL_TYPE: FinishedChunks,
    TIME_TYPE: TimeUsed,
    REPRODUCTION_TYPE: Reproduced,
}
