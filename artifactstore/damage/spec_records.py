"""Checks of one spec's records: each must be sound, be there if a later one is, and agree with what was signed.

A kill can leave any record without those that follow it, so that is never a fault.
"""

from contextlib import suppress
from functools import partial

import msgspec

from artifactstore.approval.signing import SignedApproval, SignedCell, SignedProvenance
from artifactstore.damage.inspection import FROM_A_COPY, Inspection, Remedy, by_giving_up, by_repair
from artifactstore.damage.trust_records import TrustCheck
from artifactstore.results.pulled import read_envelope, read_provenance
from artifactstore.results.reproductions import read_statement
from artifactstore.runs.ledger import Attempts
from artifactstore.runs.rebuild import can_rebuild, rebuild
from artifactstore.store import records
from artifactstore.store.artifacts import HEX, has_artifact
from artifactstore.store.disk import damaged
from artifactstore.store.specs import (
    ATTEMPT_NAME,
    JOB_NAME,
    PREPARED_NAME,
    PULLED_NAME,
    REPRODUCTION_NAME,
    TASK_NAME,
    RunPaths,
    SpecPaths,
    is_sealed,
    load_spec,
    read_pulled,
    retired,
)
from manifests.attestation import AttemptSummary, SealCopy
from manifests.codec import Mark
from manifests.digest import Digest, from_hex, short, to_hex
from manifests.errors import UNREADABLE, IntegrityError, NewerFormatError
from manifests.references import Reference, references
from manifests.run import Attempt, Draft, Ending, Failure, Grant, Job, PinnedEnvironment, Prepared, Ticket
from manifests.spec import Spec

UNKNOWN = "unknown"
_LOST_FAILURE = Failure("Its record was lost", "", 1, False, UNKNOWN)


class SpecCheck:
    def __init__(self, found: Inspection, trust: TrustCheck, digest: Digest) -> None:
        self._found, self._store, self._trust = found, found.store, trust
        self._digest, self._paths = digest, SpecPaths(digest)
        self._or_remove = f"or give up the spec and its result with `artstore rm {short(digest)}`."
        self._spec: Spec | None = None
        self._signed: SignedProvenance | None = None
        self._copy: SealCopy | None = None
        self._runs = [from_hex(name) for name in found.names(self._paths.runs, HEX.pattern)]
        self._drafts: dict[Digest, str] = {}  # each result with its record
        self.pulled_chunks: dict[Digest, str] = {}  # each blob with the statement that names it
        self.pulled_results: dict[str, SignedProvenance] = {}

    def run(self) -> None:
        with self._found.checking(self._paths.spec, Remedy(f"Prepare or pull it again, {self._or_remove}")):
            self._spec = load_spec(self._store, self._digest).spec
        if (fault := self._found.faults.get(self._paths.spec)) and isinstance(fault.error, NewerFormatError):
            return
        self._check_pulled()
        self._check_reproductions()
        self._check_seal()
        granted = self._check_grants()
        self._check_approvals(granted)
        self._check_marks(is_approved=bool(granted or self._runs))
        for approval in self._runs:
            self._check_run(approval)

    @property
    def cell_keys(self) -> tuple[Digest, ...]:
        return self._spec.cell_keys if self._spec else ()

    def required(self) -> list[Reference]:
        """The artifacts that must be here."""
        signed = [each.result for each in (self._signed, *self.pulled_results.values()) if each]
        results = [Reference("result", digest) for digest in (*signed, *self._drafts)]
        return results + (references(self._spec) if self._spec else [])

    def remedy_for(self, artifact: Digest) -> Remedy | None:
        """If it is this spec's result, and the store can make it again."""
        if self._signed and self._signed.result == artifact:
            if not can_rebuild(self._store, self._digest):
                return None
            what = f"rebuilds the result from its chunks. If it cannot, add a good copy, or pull it, {self._or_remove}"
            return by_repair(what, partial(rebuild, self._store, self._digest))
        if draft := self._drafts.get(artifact):
            return by_repair("drops this unsigned result. `eval` makes it again.", partial(self._found.drop, draft))
        pulled = (path for path, signed in self.pulled_results.items() if signed.result == artifact)
        if not has_artifact(self._store, artifact) and (path := next(pulled, None)):
            return self.losing_pulled(path)
        return None

    def losing_pulled(self, path: str) -> Remedy:
        return by_giving_up("forgets this pulled work.", partial(self._found.drop, path), first="Pull it again")

    def withdrawing(self, path: str) -> Remedy:
        """For a record without which nobody can tell which approval is in force, or how much of it is used."""
        loss = "withdraws the spec's approvals. Finished work and a result stay, and it can be approved again."
        return by_giving_up(loss, partial(self._withdraw, path))

    def _withdraw(self, path: str) -> None:
        for approval in {*self._runs, *self._approvals_on_file()}:
            records.create(self._store, retired(approval), Mark())
        self._found.drop(self._paths.grants)
        if f"{path}/" in self._found.blocked:
            self._found.move_away(path)
        else:
            self._found.drop(path)

    # What was signed

    def _check_pulled(self) -> None:
        for name in self._found.names(self._paths.pulled, PULLED_NAME):
            path = f"{self._paths.pulled}/{name}"
            with self._found.checking(path, self.losing_pulled(path)):
                read_pulled(self._store, path)
                if name.startswith("cell"):
                    signed = SignedCell.verify(read_envelope(self._store, path))
                    self.pulled_chunks |= dict.fromkeys(signed.chunks.values(), path)
                else:
                    self.pulled_results[path] = read_provenance(self._store, self._digest, path)

    def _check_reproductions(self) -> None:
        for name in self._found.names(self._paths.reproductions, REPRODUCTION_NAME):
            path = f"{self._paths.reproductions}/{name}"
            loss, first = "forgets what this reproduction found.", "Pull it again or reproduce the result again"
            with self._found.checking(path, by_giving_up(loss, partial(self._found.drop, path), first=first)):
                read_statement(self._store, path)

    def _check_seal(self) -> None:
        seal, copy = self._paths.seal, self._paths.seal_copy
        spare = self._read_copy()
        remedy = Remedy(f"{FROM_A_COPY}, or pull the result again and run `artstore repair`, {self._or_remove}")
        if spare := spare or self._pulled_seal():
            remedy = self._found.rewriting(seal, spare.envelope, "restores it from its copy.")
        with self._found.checking(seal, remedy):
            if is_sealed(self._store, self._digest):
                self._signed = spare
                self._signed = read_provenance(self._store, self._digest, seal)
        if self._signed:
            self._trust.check_signer(self._signed.runner, "runner")
        if (fault := self._found.faults.get(copy)) and self._signed:
            with suppress(*UNREADABLE):
                again = SealCopy(self._signed.envelope, self._read_approval(self._signed.approval).envelope)
                self._found.faults[copy] = type(fault)(fault.error, self._found.rewriting(copy, again))

    def _read_copy(self) -> SignedProvenance | None:
        with self._found.checking(self._paths.seal_copy, Remedy(f"{FROM_A_COPY}, {self._or_remove}")):
            if copy := records.read(self._store, self._paths.seal_copy, SealCopy):
                signed = SignedProvenance.verify(copy.provenance)
                if (signed.spec, signed.approval) != (self._digest, SignedApproval.verify(copy.approval).digest):
                    raise IntegrityError("It belongs to another spec")
                self._copy = copy
                return signed
        return None

    def _pulled_seal(self) -> SignedProvenance | None:
        """The one pulled result that can be this store's own: by a trusted runner, and drafted here if any was."""
        drafts = [self._read_draft(approval) for approval in self._runs]
        fitting = {
            signed.result: signed
            for signed in self.pulled_results.values()
            if self._trust.ever_trusted(signed.runner, "runner") and (Draft(signed.result) in drafts or not any(drafts))
        }
        return fitting.popitem()[1] if len(fitting) == 1 else None

    def _read_draft(self, approval: Digest) -> Draft | None:
        with suppress(*UNREADABLE):
            return records.read(self._store, self._paths.draft(approval), Draft)
        return None

    # Approvals

    def _check_grants(self) -> list[Digest]:
        log = self._found.read_log(self._paths.grants, Grant, self.withdrawing)
        granted = [grant.approval for grant in log if grant]
        on_file = self._approvals_on_file()
        ungranted = [each for each in self._runs if each not in granted and not self._is_retired(each)]
        if ungranted and all(log):
            changed = [number for number, each in enumerate(granted) if each not in {*on_file, *self._runs}]
            path = f"{self._paths.grants}/{changed[0] if changed else len(log)}"
            problem = f"is missing or changed: nothing grants the approval {short(ungranted[0])}, which was used"
            self._found.add(path, problem, self.withdrawing(path))
        return granted

    def _is_retired(self, approval: Digest) -> bool:
        with suppress(IntegrityError):
            return records.exists(self._store, retired(approval))
        return True

    def _approvals_on_file(self) -> list[Digest]:
        return [from_hex(name[:64]) for name in self._found.names(self._paths.approvals, rf"{HEX.pattern}\.json")]

    def _check_approvals(self, granted: list[Digest]) -> None:
        behind = [signed.approval for signed in (self._signed, *self.pulled_results.values()) if signed]
        for approval in sorted({*granted, *behind, *self._approvals_on_file()}):
            path = self._paths.approval(approval)
            try:
                signed = self._read_approval(approval)
            except UNREADABLE as error:
                if approval in granted:
                    grant = self._store.path(f"{self._paths.grants}/{granted.index(approval)}")
                    error.message += f", and {grant} grants it"
                self._found.add(path, error, self._remedy_for_approval(approval, granted))
            else:
                if approval in granted:
                    self._trust.check_signer(signed.approver, "approver")

    def _read_approval(self, approval: Digest) -> SignedApproval:
        signed = SignedApproval.verify(read_envelope(self._store, self._paths.approval(approval)))
        if (signed.digest, signed.spec) != (approval, self._digest):
            raise IntegrityError("It is another approval than its name and place say")
        return signed

    def _remedy_for_approval(self, approval: Digest, granted: list[Digest]) -> Remedy:
        path = self._paths.approval(approval)
        if self._copy and SignedApproval.verify(self._copy.approval).digest == approval:
            return self._found.rewriting(path, self._copy.approval, "restores it from its copy.")
        if self._signed and self._signed.approval == approval:
            return Remedy(f"{FROM_A_COPY}, or pull the result again, {self._or_remove}")
        for pulled, signed in self.pulled_results.items():
            if signed.approval == approval:
                return self.losing_pulled(pulled)
        return (
            self.withdrawing(path) if approval in granted else self._found.dropping(path, "since it is not in force.")
        )

    def _check_marks(self, *, is_approved: bool) -> None:
        names = self._found.names(self._paths.prepared, PREPARED_NAME)
        what = "writes it again, without the recipe's name."
        for name in names:
            path, (recipe, number) = f"{self._paths.prepared}/{name}", name.split(".")
            again = Prepared(from_hex(recipe), int(number), f"{UNKNOWN}/RECIPE")
            remedy = self._found.rewriting(path, again, what)
            mark = self._found.read(path, Prepared, remedy)
            if mark and (mark.recipe, mark.number) != (again.recipe, again.number):
                self._found.add(path, "does not match its name", remedy)
        if is_approved and not names:
            path = f"{self._paths.prepared}/{to_hex(self._digest)}.0"
            remedy = self._found.rewriting(path, Prepared(self._digest, 0, f"{UNKNOWN}/RECIPE"), what)
            self._found.add(self._paths.prepared, "has lost the record that this store prepared the spec", remedy)

    # Runs

    def _check_run(self, approval: Digest) -> None:
        found, run = self._found, self._paths.run(approval)
        signed = self._signed if self._signed and self._signed.approval == approval else None
        attempts = [attempt for attempt in found.names(run.attempts, ATTEMPT_NAME) if self._check_attempt(run, attempt)]
        spent = partial(found.rewriting, record=Ticket(UNKNOWN), what="writes it again, as spent.")
        tickets = found.read_log(run.tickets, Ticket, spent, least=len(attempts))  # each has bought one to begin
        found.read_log(run.cancels, Mark, partial(found.rewriting, record=Mark()))
        found.read(run.revoked, Mark, found.rewriting(run.revoked, Mark()), required=False)
        for task in found.names(run.failures, TASK_NAME):
            counted = partial(found.rewriting, record=_LOST_FAILURE, what="counts it as a failure without a message.")
            found.read_log(f"{run.failures}/{task}", Failure, counted)
        for name in found.names(run.jobs, JOB_NAME):
            found.read(f"{run.jobs}/{name}", Job, found.rewriting(f"{run.jobs}/{name}", Job(name[:-5], 1)))
        if tickets or records.exists(self._store, run.environment):
            self._check_environment(run, signed if attempts else None)
        self._check_draft(run)

    def _check_environment(self, run: RunPaths, signed: SignedProvenance | None) -> None:
        if not (signed and self._spec):
            loss = "ends the run under this approval. After `artstore approve --again`, its chunks are reused."
            lost = partial(self._found.rewrite, run.environment, PinnedEnvironment(UNKNOWN, {}))
            self._found.read(run.environment, PinnedEnvironment, by_giving_up(loss, lost))
            return
        named = signed.facts.environment
        computing = named.libraries if self._spec.format == 1 else {"python", *self._spec.evaluator.libraries}
        libraries = {name: version for name, version in named.libraries.items() if name in computing}
        pinned = PinnedEnvironment(named.device, libraries)
        remedy = self._found.rewriting(run.environment, pinned, "writes it again from the provenance.")
        if self._found.read(run.environment, PinnedEnvironment, remedy) not in (None, pinned):
            self._found.add(run.environment, "differs from what the provenance says", remedy)

    def _check_draft(self, run: RunPaths) -> None:
        why = "since the provenance names the result." if self._signed else "and `eval` makes it again."
        with self._found.checking(run.draft, self._found.dropping(run.draft, why)):
            if draft := records.read(self._store, run.draft, Draft):
                is_signed = self._signed and self._signed.result == draft.result
                if not is_signed and not has_artifact(self._store, draft.result):
                    raise damaged(self._store.path(run.draft), "names a result that is not here")
                self._drafts[draft.result] = run.draft

    def _check_attempt(self, run: RunPaths, attempt: str) -> bool:
        """Whether it began."""
        if not self._found.names(f"{run.attempts}/{attempt}", r"started\.json|ended\.json|log|beat"):
            return False
        attempts, signed = Attempts(self._store, run), self._signed_attempt(attempt)
        path = attempts.file(attempt, "started.json")
        known = (signed.device, signed.started) if signed else (UNKNOWN, UNKNOWN)
        remedy = self._found.rewriting(path, Attempt(attempt, UNKNOWN, *known, ""), "writes what is known of it.")
        if (began := self._found.read(path, Attempt, remedy)) and not _is_start(began, attempt, signed):
            self._found.add(path, "differs from its folder's name or from the provenance", remedy)
        # An attempt that was signed as lost may have had no ending yet.
        path, told = attempts.file(attempt, "ended.json"), signed if signed and signed.outcome != "lost" else None
        again = {"outcome": told.outcome, "seconds": told.seconds} if told else {"outcome": "lost", "seconds": 0}
        remedy = self._found.rewriting(path, msgspec.convert(again, Ending), "writes what is known of it.")
        ending = self._found.read(path, Ending, remedy, required=bool(told))
        if ending and told and (ending.outcome, ending.seconds) != (told.outcome, told.seconds):
            self._found.add(path, "differs from what the provenance says", remedy)
        return True

    def _signed_attempt(self, attempt: str) -> AttemptSummary | None:
        signed = self._signed.facts.attempts if self._signed else ()
        return next((each for each in signed if each.id == attempt), None)


def _is_start(record: Attempt, attempt: str, signed: AttemptSummary | None) -> bool:
    return record.id == attempt and (not signed or (record.device, record.started) == (signed.device, signed.started))
