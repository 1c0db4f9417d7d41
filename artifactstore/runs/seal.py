"""A spec's one result: sealed by creating its signed provenance exclusively, and checked whenever it is read."""

from dataclasses import dataclass
from typing import Any

from artifactstore.approval.keys import SigningKey
from artifactstore.approval.signing import SignedProvenance, sign, timestamp
from artifactstore.approval.trust import Trust
from artifactstore.runs.attempts import Attempts, attempts_of
from artifactstore.runs.board import Board
from artifactstore.store import records
from artifactstore.store.artifact import Artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import SpecPaths
from artifactstore.store.specs import read_result
from manifests import attestation as slsa
from manifests.digest import Digest, short
from manifests.errors import GateError, IntegrityError
from manifests.references import references
from manifests.result import Result
from manifests.run import Attempt, Draft


@dataclass(frozen=True)
class SealedResult:
    artifact: Artifact
    result: Result

    def to_json(self) -> dict[str, Any]:
        return {"spec": self.result.spec, "result": self.artifact.digest} | self.result.to_json()

    def require_gate_met(self) -> None:
        if unmet := [check for check in self.result.gate if not check.met]:
            raise GateError(
                f"The gate {unmet[0].rule} = {unmet[0].limit:g} is not met: {unmet[0].reason}",
                hint=f"The result stands. For the details: artstore report {short(self.result.spec)} -o report.html",
            )


def seal(board: Board, key: SigningKey) -> None:
    approved = board.approved
    draft = records.read(approved.store, approved.paths.draft, Draft)
    assert draft
    subject = slsa.Resource.of("result", draft.result)
    envelope = sign(key, slsa.PROVENANCE_TYPE, [subject], _provenance(board, key))
    with approved.store.writing():
        records.create(approved.store, SpecPaths(approved.document.digest).seal, envelope)


def read_sealed(store: ArtifactStore, spec: Digest) -> SealedResult | None:
    envelope = records.read(store, SpecPaths(spec).seal, slsa.Envelope)
    if envelope is None:
        return None
    signed = SignedProvenance.verify(envelope)
    if signed.spec != spec or not Trust(store).ever_trusted(signed.runner, "runner"):
        raise IntegrityError(
            f"The result on record for spec {short(spec)} was not sealed for it by a trusted runner",
            hint=f"See `artstore audit {short(spec)}`.",
        )
    artifact = store.resolve(signed.result)
    return SealedResult(artifact, read_result(artifact))


def _provenance(board: Board, key: SigningKey) -> slsa.Provenance:
    approved = board.approved
    attempts = tuple(_summary(*pair) for pair in attempts_of(approved.store, approved.document.digest))
    seconds = round(sum(attempt.seconds or 0 for attempt in attempts), 3)
    definition = slsa.BuildDefinition(
        build_type=slsa.BUILD_TYPE,
        external_parameters=slsa.Request(approved.document.digest, approved.approval.digest),
        internal_parameters=slsa.RunFacts(key.public.openssh, board.environment, seconds, attempts),
        resolved_dependencies=tuple(slsa.Resource.of(*reference) for reference in references(approved.spec)),
    )
    builder = slsa.Builder(f"urn:artstore:runner:{key.public.fingerprint}")
    return slsa.Provenance(definition, slsa.RunDetails(builder, slsa.RunMetadata(attempts[0].started, timestamp())))


def _summary(run: Attempts, attempt: Attempt) -> slsa.AttemptSummary:
    """Without the host's name or any message, since provenance is made to be published."""
    ending = run.ending(attempt.id)
    outcome = ending.outcome if ending else "lost"
    return slsa.AttemptSummary(attempt.id, attempt.device, attempt.started, outcome, run.seconds(attempt.id))
