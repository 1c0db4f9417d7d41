"""The audit: each link from a result back to its inputs, checked offline, and then who signed.

A broken link does not end the audit. Only the steps that rest on it are skipped, so that the first failure names it.
What it found is data, which a terminal, `--json` and a report each show.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, TypeVar

import msgspec

from artifactstore.approval.keys import PublicKey
from artifactstore.approval.signing import SignedApproval, SignedProvenance
from artifactstore.approval.trust import Trust
from artifactstore.caveats import caveats_of
from artifactstore.results.find import Located, locate_result, read_result, read_result_of
from artifactstore.results.pulled import approval_behind, read_provenance
from artifactstore.results.reproductions import Reproduction, read_statement, statement_paths, tally
from artifactstore.slices.prior_use import held_out_finding, times_evaluated
from artifactstore.store.artifacts import Artifact, find_artifact, load_artifact
from artifactstore.store.blobs import faults_of
from artifactstore.store.records import read_each
from artifactstore.store.specs import load_spec
from artifactstore.store.volume import Volume
from artifactstore.text import count, duration, size
from manifests.attestation import AttemptSummary
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, IntegrityError, NewerFormatError, NotApprovedError
from manifests.references import references
from manifests.result import Caveat
from manifests.spec import Slice, Spec
from manifests.trust import Role

# "note" is sound and worth a reader's attention; "skipped" rests on a step that failed.
Status = Literal["ok", "note", "untrusted", "failed", "skipped"]

ORDER = ("result", "provenance", "approval", "spec", "inputs", "lineage", "held out", "caveats", "time", "signers")
REPRODUCED = "reproduced"  # a further step, once somebody has tried
FIRST_RELEASE = "0.1.0"  # the only one whose provenance names no version

T = TypeVar("T")


class Step(msgspec.Struct, frozen=True):
    name: str
    status: Status
    summary: str
    details: tuple[str, ...] = ()


class Signer(msgspec.Struct, frozen=True):
    key: str
    fingerprint: str
    trusted: bool


class Input(msgspec.Struct, frozen=True):
    digest: Digest
    roles: list[str]
    size: int
    hashed: bool  # False: its manifest is here and its bytes are not
    pruned: bool = False


class Audit(msgspec.Struct, frozen=True, kw_only=True):
    """A field is None where the link that would give it is broken."""

    ok: bool
    spec: Digest
    result: Digest | None
    pulled: bool  # and not adopted by this store
    approver: Signer | None
    runner: Signer | None
    self_approved: bool | None
    seconds_used: float | None
    attempts: tuple[AttemptSummary, ...]
    inputs: list[Input]
    caveats: tuple[Caveat, ...] = ()
    finished: str | None = None  # when the result was sealed
    reproductions: tuple[Reproduction, ...] = ()
    steps: list[Step]

    def __bool__(self) -> bool:
        return self.ok

    def require_passed(self) -> None:
        for step in self.steps:
            if step.status == "failed":
                raise IntegrityError(
                    f"The audit failed at the {step.name}: {step.summary}",
                    hint="Do not rely on this result. If this copy is merely damaged, pull it into a new store.",
                )
        for step in self.steps:
            if step.status == "untrusted":
                raise NotApprovedError(
                    f"The chain is sound, but {step.summary}",
                    hint="Get each signer's public key from its owner, not from the repo, and add: --trust KEY.pub",
                )


def audit(store: Volume, ref: str, trust: Collection[PublicKey] = ()) -> Audit:
    """Check a result, or a spec's result. Keys in `trust` replace the store's own."""
    located, steps = locate_result(store, ref), {name: Step(name, "skipped", "not checked") for name in ORDER}

    def run(name: str, check: Callable[[], tuple[T, Step]]) -> T | None:
        try:
            found, steps[name] = check()
        except NewerFormatError:
            raise  # which says nothing against the result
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
        run("lineage", lambda: (None, _lineage_step(store, inputs)))
    if spec:
        steps["held out"] = _held_out_step(store, spec)
    caveats: tuple[Caveat, ...] = ()
    if result and spec and steps["result"].status != "failed":
        caveats = caveats_of(spec, read_result(load_artifact(store, result)))
        steps["caveats"] = _caveats_step(caveats)
    if signed and spec:
        steps["time"] = _time(signed, spec)
    signers = None
    if approval and signed:
        keys: dict[Role, PublicKey] = {"approver": approval.approver, "runner": signed.runner}
        signers = run("signers", lambda: _signers(store, keys, trust, pulled=located.pulled))
    reproductions = _reproductions(store, signed, trust, steps) if signed and signers else ()

    facts = signed.facts if signed else None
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
        caveats=caveats,
        finished=signed.finished if signed else None,
        reproductions=reproductions,
        steps=list(steps.values()),
    )


def _provenance(store: Volume, located: Located) -> tuple[SignedProvenance, Step]:
    signed = read_provenance(store, located.spec, located.path)
    if located.result not in (None, signed.result):
        raise IntegrityError(f"It is over another result, {short(signed.result)}")
    environment = signed.facts.environment
    summary = f"signed by {signed.runner.fingerprint} at {signed.finished}"
    software = ", ".join(f"{name} {version}" for name, version in environment.libraries.items())
    artstore = f"artstore {signed.provenance.run_details.builder.version.get('artstore', FIRST_RELEASE)}"
    details = [f"run by {artstore} on {environment.device} with {software}"]
    if git := signed.facts.git:
        details.append(f"prepared at the git commit {git}")
    return signed, Step("provenance", "ok", summary, tuple(details))


def _result(store: Volume, digest: Digest, located: Located, signed: SignedProvenance | None) -> Step:
    artifact = load_artifact(store, digest)
    if _hash_artifacts(store, {"the result": artifact}):
        raise IntegrityError(f"The files of {short(digest)} are not in this store")
    result = read_result_of(located.spec, artifact)
    if signed and result.environment != signed.facts.environment:
        raise IntegrityError("It names other hardware or libraries than its provenance does")
    remarks = [f"{cell.label} was dropped: {cell.reason}" for cell in result.cells if cell.reason]
    remarks += [f"the gate {check.label} is not met" for check in result.gate if not check.met]
    if located.pulled:
        remarks.append("pulled from elsewhere, and not adopted by this store")
    files = f"{count(len(artifact.manifest.files), 'file')} ({size(artifact.manifest.size)})"
    return Step("result", "note" if remarks else "ok", f"{short(digest)}: {files} hashed in full", tuple(remarks))


def _approval(store: Volume, signed: SignedProvenance) -> tuple[SignedApproval, Step]:
    approval = approval_behind(store, signed)
    summary = f"signed by {approval.approver.fingerprint} at {approval.terms.approved}"
    remarks = []
    if approval.approver == signed.runner:
        remarks.append("self-approved: the same key approved the run and ran it")
    if approval.terms.late_gate:
        remarks.append("signed knowing that numbers which the gate judges existed already")
    if approval.terms.again:
        remarks.append("given with --again, as a further budget")
    return approval, Step("approval", "note" if remarks else "ok", summary, tuple(remarks))


def _spec(store: Volume, digest: Digest, signed: SignedProvenance | None) -> tuple[Spec, Step]:
    spec = load_spec(store, digest).spec
    named = signed.provenance.build_definition.resolved_dependencies if signed else None
    if named is not None and {each.digest for each in named} != {each.digest for each in references(spec)}:
        raise IntegrityError("Its inputs are not those that the provenance names")
    work = f"{count(len(spec.models), 'model')} on {count(len(spec.slices), 'slice')}"
    return spec, Step("spec", "ok", f"{short(digest)}: {spec.evaluator.name}, {work}; it matches its digest")


def _inputs(store: Volume, spec: Spec) -> tuple[list[Input], Step]:
    inputs = _check_inputs(store, spec)
    return inputs, _inputs_step(inputs)


def _time(signed: SignedProvenance, spec: Spec) -> Step:
    facts, budget = signed.facts, spec.limits.budget
    summary = f"{duration(facts.seconds_used)} used in {count(len(facts.attempts), 'attempt')}"
    details = tuple(
        f"{each.started}  {each.device}  {each.outcome}" + (f" after {duration(each.seconds)}" if each.seconds else "")
        for each in facts.attempts
    )
    status: Status = "ok" if facts.seconds_used <= budget else "note"
    return Step("time", status, f"{summary}; an approval grants {duration(budget)}", details)


def _signers(
    store: Volume, keys: dict[Role, PublicKey], given: Collection[PublicKey], *, pulled: bool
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


def _reproductions(
    store: Volume, signed: SignedProvenance, given: Collection[PublicKey], steps: dict[str, Step]
) -> tuple[Reproduction, ...]:
    """Anybody can sign or damage one, so none of them fails the audit."""

    def trusts(key: PublicKey) -> bool:
        return key in given if given else Trust(store).trusts(key, "runner")

    paths = list(statement_paths(store, signed.spec, signed.result))
    sound = read_each(paths, partial(read_statement, store))
    found = sorted((each.as_shown(trusts, signed.runner) for each in sound), key=lambda each: (each.ok, each.at))
    if paths:
        details = [line for each in found for line in each.lines()]
        unread = f"; {len(paths) - len(found):,} more cannot be read" if paths[len(found) :] else ""
        is_clean = not unread and all(each.findings.outcome == "reproduced" for each in found)
        status: Status = "ok" if is_clean and any(each.is_independent for each in found) else "note"
        steps[REPRODUCED] = Step(REPRODUCED, status, tally(found) + unread, tuple(details))
    return tuple(found)


def _hash_artifacts(store: Volume, artifacts: Mapping[str, Artifact]) -> set[Digest]:
    """Hash every file in full, past any cache. Returns the artifacts that were pulled without theirs."""
    sizes = {entry.digest: entry.size for artifact in artifacts.values() for entry in artifact.manifest.files}
    faults, only_named = faults_of(store, "Hashing", sizes), set()
    for label, artifact in artifacts.items():
        for entry in artifact.manifest.files:
            if faults.get(entry.digest) == "missing" and artifact.only_named:
                only_named.add(artifact.digest)
            elif fault := faults.get(entry.digest):
                raise IntegrityError(f"{entry.path} of {label} is {fault}")
    return only_named


def _check_inputs(store: Volume, spec: Spec) -> list[Input]:
    roles: dict[Digest, list[str]] = {}
    for role, digest in references(spec):
        roles.setdefault(digest, []).append(role)
    artifacts = {f"{roles[digest][0]} ({short(digest)})": load_artifact(store, digest) for digest in roles}
    only_named = _hash_artifacts(store, {label: each for label, each in artifacts.items() if not each.pruned})
    only_named.update(each.digest for each in artifacts.values() if each.pruned)
    return [
        Input(each.digest, roles[each.digest], each.manifest.size, each.digest not in only_named, each.pruned)
        for each in artifacts.values()
    ]


def _inputs_step(inputs: list[Input]) -> Step:
    named = sum(not each.hashed for each in inputs)
    details = tuple(f"{_state(each):10}  {short(each.digest)}  {_roles(each)}, {size(each.size)}" for each in inputs)
    if named:
        summary = f"{len(inputs) - named:,} hashed; {named:,} only named, by manifests whose files are not here"
        summary += f" ({pruned:,} pruned)" if (pruned := sum(each.pruned for each in inputs)) else ""
        return Step("inputs", "note", summary, details)
    return Step("inputs", "ok", f"all {len(inputs):,} hashed in full", details)


def _lineage_step(store: Volume, inputs: list[Input]) -> Step:
    details = tuple(_lineage_lines(store, inputs))
    summary = "as recorded when the inputs were stored; no signature covers it" if details else "none is recorded"
    return Step("lineage", "ok", summary, details)


def _held_out_step(store: Volume, spec: Spec) -> Step:
    checked = [data_slice.held_out for data_slice in spec.slices if data_slice.held_out]
    overlaps = sum(
        bool(each.rows_with_shared_runs or (each.overlapping_rows and each.action == "allow")) for each in checked
    )
    checked = [each for each in checked if not each.uncompared]
    summary = f"{len(checked):,} of {count(len(spec.slices), 'slice')} checked against training data"
    summary += f"; {overlaps:,} with rows that overlap it" if overlaps else ""
    details = tuple(line for data_slice in spec.slices for line in _held_out_lines(store, data_slice))
    return Step("held out", "ok" if len(checked) == len(spec.slices) and not overlaps else "note", summary, details)


def _caveats_step(caveats: Sequence[Caveat]) -> Step:
    weakening = sum(caveat.weakens for caveat in caveats)
    summary = f"{weakening:,} to weigh before relying on the verdict" if weakening else "none that weakens the verdict"
    return Step("caveats", "note" if weakening else "ok", summary, tuple(caveat.text for caveat in caveats))


def _state(each: Input) -> str:
    return "hashed" if each.hashed else "pruned" if each.pruned else "only named"


def _roles(each: Input) -> str:
    first, *others = each.roles
    return f"{first} (and {count(len(others), 'other use')})" if others else first


def _lineage_lines(store: Volume, inputs: list[Input]) -> Iterator[str]:
    labels = {each.digest: each.roles[0] for each in inputs}
    pending = deque(load_artifact(store, digest) for digest in labels)
    while pending:
        artifact = pending.popleft()
        for parent in artifact.parents:
            if parent not in labels:
                found = find_artifact(store, parent)
                labels[parent] = f"{found.kind} {short(parent)}" if found else f"{short(parent)} (not in this store)"
                pending += [found] if found else []
            yield f"{labels[artifact.digest]} was made from {labels[parent]}"
        yield from (
            f"{labels[artifact.digest]} had the parent {short(each)}, which was withdrawn"
            for each in artifact.withdrawn_parents
        )
        yield from (f"{labels[artifact.digest]} came from {origin}" for origin in artifact.origins)


def _held_out_lines(store: Volume, data_slice: Slice) -> Iterator[str]:
    yield f"{data_slice.name}: {held_out_finding(data_slice.held_out)}"
    if data_slice.role == "test":
        yield f"{data_slice.name} is a test slice: {times_evaluated(store, data_slice.artifact)}"
