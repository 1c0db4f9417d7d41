"""The audit: each link from a result back to its inputs, checked offline, and then who signed.

A broken link does not end the audit. Only the steps that rest on it are skipped, so that the first failure names it.
"""

from collections.abc import Callable, Collection
from typing import TypeVar

from artifactstore.approval.keys import PublicKey
from artifactstore.approval.offers import approval_behind, read_provenance
from artifactstore.approval.results import Located, locate_result
from artifactstore.approval.signing import SignedApproval, SignedProvenance
from artifactstore.approval.trust import Trust
from artifactstore.audit.findings import Audit, Input, Signer, Status, Step
from artifactstore.audit.inputs import check_inputs, hash_artifacts, held_out_step, inputs_step, lineage_step
from artifactstore.store.catalogue import load_artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.store.specs import load_spec, read_result
from artifactstore.text import count, duration, size
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, IntegrityError
from manifests.references import references
from manifests.spec import Spec
from manifests.trust import Role

ORDER = ("result", "provenance", "approval", "spec", "inputs", "lineage", "held out", "time", "signers")

T = TypeVar("T")


def audit(store: ArtifactStore, ref: str, trust: Collection[PublicKey] = ()) -> Audit:
    """Check a result, or a spec's result. Keys in `trust` replace the store's own."""
    located, steps = locate_result(store, ref), {name: Step(name, "skipped", "not checked") for name in ORDER}

    def run(name: str, check: Callable[[], tuple[T, Step]]) -> T | None:
        try:
            found, steps[name] = check()
        except ArtstoreError as error:
            steps[name] = Step(name, "failed", error.message)
            return None
        return found

    signed = run("provenance", lambda: _provenance(store, located))
    if result := located.result or (signed.result if signed else None):
        run("result", lambda: (None, _result(store, result, located, signed)))
    approval = run("approval", lambda: _approval(store, signed)) if signed else None
    spec = run("spec", lambda: _spec(store, located.spec, signed))
    inputs = run("inputs", lambda: _inputs(store, spec)) if spec else None
    if inputs:
        run("lineage", lambda: (None, lineage_step(store, inputs)))
    if spec:
        steps["held out"] = held_out_step(store, spec)
    if signed and spec:
        steps["time"] = _time(signed, spec)
    signers = None
    if approval and signed:
        keys: dict[Role, PublicKey] = {"approver": approval.approver, "runner": signed.runner}
        signers = run("signers", lambda: _signers(store, keys, trust, pulled=located.pulled))

    facts = signed.provenance.build_definition.internal_parameters if signed else None
    return Audit(
        ok=all(step.status in ("ok", "note") for step in steps.values()),
        spec=located.spec,
        result=result,
        pulled=located.pulled,
        approver=signers["approver"] if signers else None,
        runner=signers["runner"] if signers else None,
        self_approved=approval.approver == signed.runner if approval and signed else None,
        seconds_used=facts.seconds_used if facts else None,
        attempts=facts.attempts if facts else (),
        inputs=inputs or [],
        steps=list(steps.values()),
    )


def _provenance(store: ArtifactStore, located: Located) -> tuple[SignedProvenance, Step]:
    signed = read_provenance(store, located.spec, located.path)
    if located.result not in (None, signed.result):
        raise IntegrityError(f"It is over another result, {short(signed.result)}")
    environment = signed.provenance.build_definition.internal_parameters.environment
    summary = f"signed by {signed.runner.fingerprint} at {signed.provenance.run_details.metadata.finished_on}"
    software = ", ".join(f"{name} {version}" for name, version in environment.libraries.items())
    return signed, Step("provenance", "ok", summary, (f"run on {environment.device} with {software}",))


def _result(store: ArtifactStore, digest: Digest, located: Located, signed: SignedProvenance | None) -> Step:
    artifact = load_artifact(store, digest)
    if hash_artifacts(store, {"the result": artifact}):
        raise IntegrityError(f"The files of {short(digest)} are not in this store")
    result = read_result(artifact)
    if result.spec != located.spec:
        raise IntegrityError(f"It is that of spec {short(result.spec)}, not of {short(located.spec)}")
    if signed and result.environment != signed.provenance.build_definition.internal_parameters.environment:
        raise IntegrityError("It names other hardware or libraries than its provenance does")
    remarks = [f"{cell.model} on {cell.slice} was dropped: {cell.reason}" for cell in result.cells if cell.reason]
    remarks += [f"the gate {check.rule} = {check.limit:g} is not met" for check in result.gate if not check.met]
    if located.pulled:
        remarks.append("pulled from elsewhere, and not adopted by this store")
    files = f"{count(len(artifact.manifest.files), 'file')} ({size(artifact.manifest.size)})"
    return Step("result", "note" if remarks else "ok", f"{short(digest)}: {files} hashed in full", tuple(remarks))


def _approval(store: ArtifactStore, signed: SignedProvenance) -> tuple[SignedApproval, Step]:
    approval = approval_behind(store, signed)
    summary = f"signed by {approval.approver.fingerprint} at {approval.terms.approved}"
    remarks = []
    if approval.approver == signed.runner:
        remarks.append("self-approved: the same key approved the run and ran it")
    if approval.terms.again:
        remarks.append("given with --again, as a further budget")
    return approval, Step("approval", "note" if remarks else "ok", summary, tuple(remarks))


def _spec(store: ArtifactStore, digest: Digest, signed: SignedProvenance | None) -> tuple[Spec, Step]:
    spec = load_spec(store, digest).spec
    named = signed.provenance.build_definition.resolved_dependencies if signed else None
    if named is not None and {each.digest for each in named} != {each.digest for each in references(spec)}:
        raise IntegrityError("Its inputs are not those that the provenance names")
    work = f"{count(len(spec.models), 'model')} on {count(len(spec.slices), 'slice')}"
    return spec, Step("spec", "ok", f"{short(digest)}: {spec.evaluator.name}, {work}; it matches its digest")


def _inputs(store: ArtifactStore, spec: Spec) -> tuple[list[Input], Step]:
    inputs = check_inputs(store, spec)
    return inputs, inputs_step(inputs)


def _time(signed: SignedProvenance, spec: Spec) -> Step:
    facts, budget = signed.provenance.build_definition.internal_parameters, spec.limits.budget
    summary = f"{duration(facts.seconds_used)} used in {count(len(facts.attempts), 'attempt')}"
    details = tuple(
        f"{each.started}  {each.device}  {each.outcome}" + (f" after {duration(each.seconds)}" if each.seconds else "")
        for each in facts.attempts
    )
    status: Status = "ok" if facts.seconds_used <= budget else "note"
    return Step("time", status, f"{summary}; an approval grants {duration(budget)}", details)


def _signers(
    store: ArtifactStore, keys: dict[Role, PublicKey], given: Collection[PublicKey], *, pulled: bool
) -> tuple[dict[Role, Signer], Step]:
    """A removed key still counts for this store's own results. Nothing shows that a pulled one is from before then."""
    signers, details, trust = {}, [], None if given else Trust(store)
    for role, key in keys.items():
        trusted = trust.trusts(key, role) if trust else key in given
        if trust and not trusted and trust.ever_trusted(key, role):
            trusted = not pulled
            outcome = "so it counts for no pulled result" if pulled else "which leaves its results valid"
            details.append(f"the {role}'s key has been removed, {outcome}")
        signers[role] = Signer(key.openssh, key.fingerprint, trusted)
    if unknown := [f"the {role} {signer.fingerprint}" for role, signer in signers.items() if not signer.trusted]:
        who = "--trust does not name" if given else "this store does not trust"
        return signers, Step("signers", "untrusted", f"{who} {' or '.join(unknown)}", tuple(details))
    source = "named with --trust" if given else "trusted by this store"
    return signers, Step("signers", "ok", f"the approver and the runner are {source}", tuple(details))
