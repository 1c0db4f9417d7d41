"""What an audit found, as data that a terminal, `--json` and a report can each show."""

from typing import Literal

import msgspec

from manifests.attestation import AttemptSummary
from manifests.digest import Digest
from manifests.errors import IntegrityError, NotApprovedError

# "note" is sound and worth a reader's attention; "skipped" rests on a step that failed.
Status = Literal["ok", "note", "untrusted", "failed", "skipped"]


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


class Audit(msgspec.Struct, frozen=True, kw_only=True):
    """A field is None where the link that would give it is broken."""

    ok: bool
    spec: Digest
    result: Digest | None
    pulled: bool  # only an offer, which this store has not adopted
    approver: Signer | None
    runner: Signer | None
    self_approved: bool | None
    seconds_used: float | None
    attempts: tuple[AttemptSummary, ...]
    inputs: list[Input]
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
