"""Sealing: a worker signs the draft's provenance, and creating that file exclusively makes it the spec's one result."""

from importlib.metadata import version

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.approval.keys import SigningKey
from artifactstore.approval.signing import sign
from artifactstore.results.find import read_result
from artifactstore.runs.ledger import attempts_of
from artifactstore.specs.history import last_prepared
from artifactstore.store import records
from artifactstore.store.artifacts import load_artifact
from artifactstore.store.specs import SpecPaths
from artifactstore.text import timestamp
from manifests import attestation as slsa
from manifests.references import references
from manifests.run import Draft, Environment


def seal(approved: ApprovedSpec, key: SigningKey) -> None:
    draft = records.read(approved.store, approved.paths.draft, Draft)
    assert draft
    environment = read_result(load_artifact(approved.store, draft.result)).environment
    subject = slsa.Resource.of("result", draft.result)
    envelope = sign(key, slsa.PROVENANCE_TYPE, [subject], _provenance(approved, environment, key))
    with approved.store.writing():
        paths = SpecPaths(approved.document.digest)
        if records.create(approved.store, paths.seal, envelope):
            records.create(approved.store, paths.seal_copy, slsa.SealCopy(envelope, approved.approval.envelope))


def _provenance(approved: ApprovedSpec, environment: Environment, key: SigningKey) -> slsa.Provenance:
    attempts = tuple(run.summary(attempt) for run, attempt in attempts_of(approved.store, approved.document.digest))
    seconds = round(sum(attempt.seconds or 0 for attempt in attempts), 3)
    prepared = last_prepared(approved.store, approved.document.digest)
    git = prepared.circumstances.git if prepared else None
    definition = slsa.BuildDefinition(
        build_type=slsa.BUILD_TYPE,
        external_parameters=slsa.Request(approved.document.digest, approved.approval.digest),
        internal_parameters=slsa.RunFacts(key.public.openssh, environment, seconds, attempts, git),
        resolved_dependencies=tuple(slsa.Resource.of(*reference) for reference in references(approved.spec)),
    )
    builder = slsa.Builder(f"urn:artstore:runner:{key.public.fingerprint}", {"artstore": version("artstore")})
    return slsa.Provenance(definition, slsa.RunDetails(builder, slsa.RunMetadata(attempts[0].started, timestamp())))
