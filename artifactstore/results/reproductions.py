"""Signed statements of what reproducing a result found. Anybody can sign one, so each is shown with its signer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from artifactstore.approval.keys import PublicKey
from artifactstore.approval.signing import require_signed_by
from artifactstore.results.pulled import read_envelope
from artifactstore.store import records
from artifactstore.store.specs import REPRODUCTION_NAME, SpecPaths
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.attestation import REPRODUCTION_TYPE, Envelope, Reproduced
from manifests.codec import fingerprint
from manifests.digest import Digest, short, to_hex
from manifests.errors import IntegrityError
from manifests.reproduction import Findings
from manifests.run import Environment

_TALLIED = {
    "differs": "FOUND TO DIFFER",
    "not checked": "could NOT be checked",
    "reproduced in part": "reproduced in part",
    "reproduced": "reproduced",
}


class Reproduction(msgspec.Struct, frozen=True, kw_only=True):
    """A statement as a reader is shown it."""

    findings: Findings
    key: str
    fingerprint: str
    trusted: bool  # as a runner
    by_the_runner: bool  # of the result itself, so that it is no independent check
    at: str
    run: Digest  # the signer's own spec
    environment: Environment

    @property
    def ok(self) -> bool:
        return self.findings.ok

    def __bool__(self) -> bool:
        return self.ok

    def require_passed(self) -> None:
        findings, name = self.findings, short(self.findings.result)
        if findings.outcome == "differs":
            raise IntegrityError(
                f"The result {name} does not reproduce: {findings.differences[0]}",
                hint="Do not rely on it. `artstore push` sends your signed findings along with it.",
            )
        if not findings.ok:
            raise IntegrityError(
                f"The result {name} is not reproduced, since this could not be checked: {findings.not_checked[0]}",
                hint="That is no proof against it. Ask its author for a run with your version of artstore.",
            )

    @property
    def is_independent(self) -> bool:
        return self.trusted and not self.by_the_runner

    def lines(self) -> Iterator[str]:
        cells, whose = self.findings.cells, "trusted" if self.trusted else "NOT trusted"
        rows = (
            f"{sum(each.drawn + each.chosen for each in cells):,} of {count(sum(each.rows for each in cells), 'row')}"
        )
        signer = f"{self.fingerprint} ({whose}{', and the runner itself' * self.by_the_runner})"
        outcome = self.findings.outcome if self.ok else self.findings.outcome.upper()
        yield f"{outcome}, on {rows}: signed by {signer} at {self.at}, on {self.environment.device}"
        yield from (f"  differs: {each}" for each in self.findings.differences)
        yield from (f"  not checked: {each}" for each in self.findings.not_checked)


def tally(found: Sequence[Reproduction]) -> str:
    """Keys cost nothing, so those that count are told apart from the rest."""
    parts = []
    for outcome, words in _TALLIED.items():
        signers = {each.key: each.is_independent for each in found if each.findings.outcome == outcome}
        if signers:
            others = sum(signers.values())
            parts.append(f"{words} by {count(len(signers), 'key')} ({others or 'none'} trusted and not the runner's)")
    return "; ".join(parts) or "no statement is sound"


@dataclass(frozen=True)
class SignedReproduction:
    """A statement whose signature is sound."""

    envelope: Envelope
    signer: PublicKey
    facts: Reproduced

    @classmethod
    def verify(cls, envelope: Envelope) -> Self:
        statement = envelope.statement(REPRODUCTION_TYPE, Reproduced)
        findings = statement.predicate.findings
        signer = require_signed_by(envelope, statement.predicate.reproducer, "a reproduction")
        if statement.subject[0].digest != findings.result or not findings.is_coherent:
            raise IntegrityError("A signed reproduction contradicts itself")
        return cls(envelope, signer, statement.predicate)

    @property
    def about(self) -> tuple[Digest, Digest]:
        return self.facts.findings.spec, self.facts.findings.result

    @property
    def path(self) -> str:
        spec, result = self.about
        return f"{SpecPaths(spec).reproductions}/{to_hex(result)}-{to_hex(fingerprint(self.envelope))}.json"

    def as_shown(self, trusts: Callable[[PublicKey], bool], runner: PublicKey) -> Reproduction:
        return Reproduction(
            findings=self.facts.findings,
            key=self.signer.openssh,
            fingerprint=self.signer.fingerprint,
            trusted=trusts(self.signer),
            by_the_runner=self.signer == runner,
            at=self.facts.finished,
            run=self.facts.run,
            environment=self.facts.environment,
        )


def statement_paths(store: Volume, spec: Digest, result: Digest) -> Iterator[str]:
    folder = SpecPaths(spec).reproductions
    names = sorted(records.names(store, folder, REPRODUCTION_NAME))
    return (f"{folder}/{name}" for name in names if name.startswith(to_hex(result)))


def read_statement(store: Volume, path: str) -> SignedReproduction:
    signed = SignedReproduction.verify(read_envelope(store, path))
    if signed.path != path:
        raise IntegrityError("A signed reproduction is another than its name and place say")
    return signed
