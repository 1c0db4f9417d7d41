"""Which approval of a spec is in force. Only `approved_spec` gives what a run needs, so no run skips the check."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from artifactstore.approval.keys import PublicKey, SigningKey
from artifactstore.approval.prepared import require_prepared
from artifactstore.approval.signing import SignedApproval, sign, timestamp
from artifactstore.approval.trust import Trust
from artifactstore.store import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import RunPaths, SpecPaths, retired
from manifests.attestation import APPROVAL_TYPE, Approval, Envelope, Resource
from manifests.codec import Record, decode
from manifests.digest import Digest, short
from manifests.errors import BadInputError, IntegrityError, NotApprovedError
from manifests.run import Grant
from manifests.spec import Spec, SpecDocument


@dataclass(frozen=True)
class ApprovedSpec:
    """A spec that this store prepared, with the approval of exactly its bytes."""

    store: ArtifactStore
    document: SpecDocument
    approval: SignedApproval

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
        return _grants(self.store, self.document.digest)[-1:] != [Grant(self.approval.digest)]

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


def sign_approval(document: SpecDocument, key: SigningKey, lasts: float, *, again: bool) -> SignedApproval:
    terms = Approval(key.public.openssh, timestamp(), timestamp(lasts), again, nonce=secrets.token_hex(16))
    return SignedApproval.verify(sign(key, APPROVAL_TYPE, [Resource.of("spec", document.digest)], terms))


def approve(store: ArtifactStore, document: SpecDocument, key: SigningKey, lasts: float, *, again: bool) -> bool:
    require_prepared(store, document)
    Trust(store).trust_first(key.public, "approver", "runner")
    return grant(store, document, sign_approval(document, key, lasts, again=again))


def require_approvable(store: ArtifactStore, document: SpecDocument, approver: PublicKey) -> None:
    """Refuse before the review what would be refused after it."""
    require_prepared(store, document)
    trust = Trust(store)
    if trust.ever_had("approver"):
        trust.require(approver, "approver")


def read_approval(file: Path) -> SignedApproval:
    if not is_approval_file(file):
        problem = "is not an approval" if file.exists() else "does not exist"
        raise BadInputError(f"{file} {problem}", hint="`artstore approve SPEC -o FILE` writes one.")
    return SignedApproval.verify(decode(file.read_text("utf-8-sig", "replace").encode(), Envelope, file))


def is_approval_file(file: Path) -> bool:
    """Whether it was meant as one, sound or not."""
    return file.is_file() and file.stat().st_size < 2**20 and b'"payloadType"' in file.read_bytes()


def grant(store: ArtifactStore, document: SpecDocument, approval: SignedApproval) -> bool:
    """Put an approval in force. False if an earlier one stays in force, since only `again` grants a second budget."""
    require_prepared(store, document)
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
        if Grant(approval.digest) in grants:  # handing in an old file again must not bring its budget back
            return False
        if grants and not approval.terms.again and _stays_in_force(_granted(store, document, grants[-1])):
            return False
        _require_unexpired(approval)
        _require_unretired(store, approval)
        records.create(store, paths.approval(approval.digest), approval.envelope)
        if records.create(store, f"{paths.grants}/{len(grants)}", Grant(approval.digest)):
            return True


def latest_approval(store: ArtifactStore, document: SpecDocument) -> ApprovedSpec | None:
    """The last approval granted, even if it has since been revoked or has expired."""
    grants = _grants(store, document.digest)
    return _granted(store, document, grants[-1]) if grants else None


def approved_spec(store: ArtifactStore, document: SpecDocument) -> ApprovedSpec:
    require_prepared(store, document)
    approved = latest_approval(store, document)
    if approved is None:
        name = short(document.digest)
        raise NotApprovedError(f"Spec {name} is not approved", hint=f"Review and sign it: artstore approve {name}")
    approved.require_live()
    return approved


def is_approved(store: ArtifactStore, document: SpecDocument) -> bool:
    with suppress(NotApprovedError):
        approved_spec(store, document)
        return True
    return False


def revoke(store: ArtifactStore, document: SpecDocument) -> None:
    approved = latest_approval(store, document)
    if approved is None:
        raise BadInputError(f"Spec {short(document.digest)} has no approval to revoke", hint="See `artstore status`.")
    records.create(store, approved.paths.revoked, Record())


def _require_unexpired(approval: SignedApproval) -> None:
    if timestamp() >= approval.terms.expires:
        raise _lapsed(approval, f"expired at {approval.terms.expires}")


def _require_unretired(store: ArtifactStore, approval: SignedApproval) -> None:
    if records.exists(store, retired(approval.digest)):
        raise _lapsed(approval, "was used or revoked before the spec was removed from this store")


def _lapsed(approval: SignedApproval, reason: str) -> NotApprovedError:
    name = short(approval.spec)
    return NotApprovedError(f"The approval of spec {name} {reason}", f"Have it approved again: artstore approve {name}")


def _grants(store: ArtifactStore, spec: Digest) -> list[Grant]:
    return records.read_log(store, SpecPaths(spec).grants, Grant)


def _granted(store: ArtifactStore, document: SpecDocument, granted: Grant) -> ApprovedSpec:
    envelope = records.read(store, SpecPaths(document.digest).approval(granted.approval), Envelope)
    approval = SignedApproval.verify(envelope) if envelope else None
    if approval is None or (approval.digest, approval.spec) != (granted.approval, document.digest):
        name = short(document.digest)
        raise IntegrityError(
            f"The approval on record for spec {name} is missing, or belongs to another spec",
            hint=f"Have it approved again: artstore approve {name} --again",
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
