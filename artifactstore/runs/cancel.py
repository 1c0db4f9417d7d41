"""Cancelling a spec stops its workers on every machine, and keeps them away until `eval SPEC` resumes it."""

from artifactstore.approval.approvals import ApprovedSpec, latest_approval
from artifactstore.store import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.specs import is_sealed
from manifests.codec import Record
from manifests.digest import short
from manifests.errors import BadInputError
from manifests.spec import SpecDocument


def cancel(store: ArtifactStore, document: SpecDocument) -> ApprovedSpec:
    approved = latest_approval(store, document)
    if approved is None or is_sealed(store, document.digest):
        raise BadInputError(f"Spec {short(document.digest)} is neither queued nor running", "See `artstore status`.")
    _switch(approved, cancelled=True)
    return approved


def resume(approved: ApprovedSpec) -> None:
    _switch(approved, cancelled=False)


def is_cancelled(approved: ApprovedSpec) -> bool:
    return _marks(approved) % 2 == 1


def _switch(approved: ApprovedSpec, cancelled: bool) -> None:
    if (marks := _marks(approved)) % 2 != cancelled:
        records.create(approved.store, f"{approved.paths.cancels}/{marks}", Record())


def _marks(approved: ApprovedSpec) -> int:
    """They are numbered, and cancel and resume by turns."""
    return len(records.names(approved.store, approved.paths.cancels))
