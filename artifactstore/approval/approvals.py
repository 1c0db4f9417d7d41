"""Which approval of a spec is in force. Only `approved_spec` gives what a run needs, so no run skips the check."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from artifactstore.approval.keys import PublicKey, SigningKey
from artifactstore.approval.late_gate import is_late_gate
from artifactstore.approval.signing import SignedApproval, sign
from artifactstore.approval.trust import Trust
from artifactstore.outputs import require_folder_of, write_whole
from artifactstore.specs.history import earlier_specs, require_prepared
from artifactstore.specs.registry import require_current, why_outdated
from artifactstore.store import records
from artifactstore.store.disk import VERIFY_HINT
from artifactstore.store.specs import RunPaths, SpecPaths, is_sealed, load_spec, retired
from artifactstore.store.volume import Volume
from artifactstore.text import timestamp
from manifests.attestation import APPROVAL_TYPE, Approval, Envelope, Resource
from manifests.codec import Mark, decode, encode
from manifests.digest import Digest, short
from manifests.errors import BadInputError, IntegrityError, NotApprovedError
from manifests.run import Grant
from manifests.spec import Spec, SpecDocument


@dataclass(frozen=True)
class ApprovedSpec:
    """A spec that this store prepared, with the approval of exactly its bytes."""

    store: Volume
    document: SpecDocument
    approval: SignedApproval

    @property
    def late_gate(self) -> bool:
        """As the approver signed it, or as this store found it when the approval arrived."""
        grants = (each for each in _grants(self.store, self.document.digest) if each.approval == self.approval.digest)
        return self.approval.terms.late_gate or any(each.late_gate for each in grants)

    @property
    def spec(self) -> Spec:
        return self.document.spec

    @property
    def paths(self) -> RunPaths:
        return SpecPaths(self.document.digest).run(self.approval.digest)

    @property
    def started(self) -> bool:
        return records.exists(self.store, self.paths.environment)

    @property
    def replaced(self) -> bool:
        return [each.approval for each in _grants(self.store, self.document.digest)[-1:]] != [self.approval.digest]

    def require_live(self, runner: PublicKey | None = None) -> None:
        """Check all that can change after signing. A guardian repeats this while it runs."""
        name = short(self.document.digest)
        hint = f"Have it approved again: artstore approve {name}{' --again' if self.started else ''}"
        if records.exists(self.store, self.paths.revoked):
            raise NotApprovedError(f"The approval of spec {name} was revoked", hint)
        if not self.started:
            _require_unexpired(self.approval)
        trust = Trust(self.store)
        trust.require(self.approval.approver, "approver")
        if runner:
            trust.require(runner, "runner")
        if trust.separate and runner == self.approval.approver:
            raise NotApprovedError(
                f"This store needs two people for a run, and your key approved spec {name}",
                hint="Have another trusted key run it or approve it.",
            )


def sign_approval(
    document: SpecDocument, key: SigningKey, lasts: float, *, again: bool, late_gate: bool = False
) -> SignedApproval:
    terms = Approval(key.public.openssh, timestamp(), timestamp(lasts), again, secrets.token_hex(16), late_gate)
    return SignedApproval.verify(sign(key, APPROVAL_TYPE, [Resource.of("spec", document.digest)], terms))


def approve(
    store: Volume, document: SpecDocument, key: SigningKey, lasts: float, *, again: bool, ask: Callable[[], bool]
) -> bool:
    """Whether a budget was granted. What would be refused is refused before `ask`, which raises to decline.

    `ask` returns whether it told the approver that the gate is late, which is then signed.
    """
    if is_sealed(store, document.digest):
        return False
    require_prepared(store, document)
    require_current(document)
    trust = Trust(store)
    if trust.ever_had("approver"):
        trust.require(key.public, "approver")
    if not again and (earlier := latest_approval(store, document)) and _stays_in_force(earlier):
        return False
    late_gate = ask()
    trust.trust_first(key.public, "approver", "runner")
    return grant(store, document, sign_approval(document, key, lasts, again=again, late_gate=late_gate))


def approve_to_file(
    file: Path, document: SpecDocument, key: SigningKey, lasts: float, *, again: bool, ask: Callable[[], bool]
) -> None:
    require_folder_of(file)
    _require_replaceable(file, key.public)
    late_gate = ask()
    _require_replaceable(file, key.public)
    write_whole(file, encode(sign_approval(document, key, lasts, again=again, late_gate=late_gate).envelope) + b"\n")


def _require_replaceable(file: Path, approver: PublicKey) -> None:
    """Only what the same key can sign again."""
    with suppress(BadInputError, IntegrityError):
        if not file.exists() or read_approval(file).approver == approver:
            return
    raise BadInputError(f"{file} exists, and is not an approval by your key", hint="Name another file after -o.")


def read_approval(file: Path) -> SignedApproval:
    if not _is_approval_file(file):
        problem = "is not an approval" if file.exists() else "does not exist"
        raise BadInputError(f"{file} {problem}", hint="`artstore approve SPEC -o FILE` writes one.")
    return SignedApproval.verify(decode(file.read_text("utf-8-sig", "replace").encode(), Envelope, file))


def _is_approval_file(file: Path) -> bool:
    """Whether it was meant as one, sound or not."""
    return file.is_file() and file.stat().st_size < 2**20 and b'"payloadType"' in file.read_bytes()


def grant(store: Volume, document: SpecDocument, approval: SignedApproval) -> bool:
    """Put an approval in force. False if an earlier one stays in force, since only `again` grants a second budget."""
    require_prepared(store, document)
    if not is_sealed(store, document.digest):
        require_current(document)
    if approval.spec != document.digest:
        raise NotApprovedError(
            f"The approval is for spec {short(approval.spec)}, and this is spec {short(document.digest)}",
            hint="Send the approver the spec as it is now.",
        )
    trust = Trust(store)
    trust.trust_first(approval.approver, "approver")
    trust.require(approval.approver, "approver")
    paths = SpecPaths(document.digest)
    while True:
        grants = _grants(store, document.digest)
        if any(each.approval == approval.digest for each in grants):  # an old file must not bring its budget back
            return False
        if grants and not approval.terms.again and _stays_in_force(_granted(store, document, grants[-1])):
            return False
        _require_unexpired(approval)
        _require_unretired(store, approval)
        records.create(store, paths.approval(approval.digest), approval.envelope)
        late_gate = approval.terms.late_gate or is_late_gate(store, document)
        if records.create(store, f"{paths.grants}/{len(grants)}", Grant(approval.digest, late_gate)):
            return True


def latest_approval(store: Volume, document: SpecDocument) -> ApprovedSpec | None:
    """The last approval granted, even if it has since been revoked or has expired."""
    grants = _grants(store, document.digest)
    return _granted(store, document, grants[-1]) if grants else None


def earlier_approvals(approved: ApprovedSpec) -> Iterator[ApprovedSpec]:
    """Those that the last approval has replaced, newest first."""
    store, document = approved.store, approved.document
    return (_granted(store, document, each) for each in reversed(_grants(store, document.digest)[:-1]))


def approved_spec(store: Volume, document: SpecDocument) -> ApprovedSpec:
    require_prepared(store, document)
    approved = latest_approval(store, document)
    if approved is None:
        name = short(document.digest)
        raise NotApprovedError(f"Spec {name} is not approved", hint=f"Review and sign it: artstore approve {name}")
    approved.require_live()
    return approved


def is_approved(store: Volume, document: SpecDocument) -> bool:
    with suppress(NotApprovedError):
        approved_spec(store, document)
        return True
    return False


def needs_own_approval(store: Volume, document: SpecDocument) -> bool:
    """For whoever would approve a spec and then run it, which a store that needs two people refuses."""
    if is_sealed(store, document.digest) or is_approved(store, document):
        return False
    if Trust(store).separate:
        name = short(document.digest)
        raise NotApprovedError(
            f"This store needs two people for a run, so spec {name} is only prepared",
            hint=f"Have somebody else run `artstore approve {name}`, and then run this again.",
        )
    return True


def approved_before(store: Volume, document: SpecDocument) -> list[Digest]:
    """The earlier specs of this one's recipe that a worker would still run."""
    unfinished = (spec for spec in earlier_specs(store, document.digest) if not is_sealed(store, spec))

    def if_live(spec: Digest) -> Digest | None:
        earlier = load_spec(store, spec)
        return spec if is_approved(store, earlier) and not why_outdated(earlier) else None

    return records.read_each(unfinished, if_live)


def revoke(store: Volume, document: SpecDocument) -> None:
    approved = latest_approval(store, document)
    if approved is None:
        raise BadInputError(f"Spec {short(document.digest)} has no approval to revoke", hint="See `artstore status`.")
    records.create(store, approved.paths.revoked, Mark())


def _require_unexpired(approval: SignedApproval) -> None:
    if timestamp() >= approval.terms.expires:
        raise _lapsed(approval, f"expired at {approval.terms.expires}")


def _require_unretired(store: Volume, approval: SignedApproval) -> None:
    if records.exists(store, retired(approval.digest)):
        raise _lapsed(approval, "was used or revoked before the spec was removed from this store")


def _lapsed(approval: SignedApproval, reason: str) -> NotApprovedError:
    name = short(approval.spec)
    return NotApprovedError(f"The approval of spec {name} {reason}", f"Have it approved again: artstore approve {name}")


def _grants(store: Volume, spec: Digest) -> list[Grant]:
    return records.read_log(store, SpecPaths(spec).grants, Grant)


def _granted(store: Volume, document: SpecDocument, granted: Grant) -> ApprovedSpec:
    envelope = records.read(store, SpecPaths(document.digest).approval(granted.approval), Envelope)
    approval = SignedApproval.verify(envelope) if envelope else None
    if approval is None or (approval.digest, approval.spec) != (granted.approval, document.digest):
        name = short(document.digest)
        raise IntegrityError(
            f"The approval on record for spec {name} is missing, or belongs to another spec",
            hint=VERIFY_HINT,
        )
    return ApprovedSpec(store, document, approval)


def _stays_in_force(earlier: ApprovedSpec) -> bool:
    """An approval that has lapsed unused may simply be replaced. One that has spent time needs `again`."""
    try:
        earlier.require_live()
    except NotApprovedError:
        if earlier.started:
            raise
        return False
    return True
