"""The Python API. Each method imports its own machinery, so that opening a store stays quick."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from artifactstore.store.artifact import Artifact
from artifactstore.store.catalogue import find_artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.store.specs import find_spec, identify, no_result_yet
from artifactstore.text import parse_duration
from manifests.errors import ArtstoreError
from manifests.spec import SpecDocument

if TYPE_CHECKING:
    from artifactstore.approval.keys import SigningKey
    from artifactstore.audit.findings import Audit
    from artifactstore.hub.pull import Pulled
    from artifactstore.hub.push import Checked, Receipt
    from artifactstore.report.report import Report
    from artifactstore.runs.prepare import PreparedSpec
    from artifactstore.runs.seal import SealedResult
    from artifactstore.runs.status import Status
    from manifests.run import Job

SpecRef: TypeAlias = SpecDocument | Path | str
Key: TypeAlias = "SigningKey | Path | str | None"

DEFAULT_RECIPE = "artstore.toml"
DEFAULT_EXPIRY = "7d"


class Store(ArtifactStore):
    """A store of artifacts, with the specs that evaluate them."""

    def slice(
        self, source: Path | str, *, name: str | None = None, parents: Sequence[str | Artifact] = (), **keys: Any
    ) -> Artifact:
        """Store the rows of a source. `keys` are those of a slice in a recipe, such as `text="page"` or `first=20`."""
        from artifactstore.slices.bind import store_slice

        return self.resolve(store_slice(self, {"source": str(source), **keys}, name, parents).artifact)

    def average(self, refs: Sequence[str], *, ema: float | None = None, name: str | None = None) -> Artifact:
        """Store the mean of checkpoints or, given oldest first, their exponential average. `ema` weights the newest."""
        from artifactstore.checkpoints.average import average

        return average(self, refs, ema=ema, name=name)

    def get(self, ref: str, dest: Path | str) -> Path:
        """Copy an artifact's files, or those of a spec's result, into the new or empty folder `dest`."""
        return self.to_get(ref)[0].get(dest)

    def to_get(self, ref: str) -> tuple[Artifact, bool]:
        """The artifact that `get` copies, and whether it is a pulled result that this store has not adopted."""
        artifact = find_artifact(self, identify(self, ref))
        if artifact and artifact.kind != "result":
            return artifact, False
        from artifactstore.approval.results import files_to_get

        return files_to_get(self, ref)

    def spec(self, spec: SpecRef) -> SpecDocument:
        """The spec in a file, the one with a digest or prefix, or the one behind a result."""
        return spec if isinstance(spec, SpecDocument) else find_spec(self, str(spec))

    def prepare(self, recipe: Path | str = DEFAULT_RECIPE) -> PreparedSpec:
        """Store and bind a recipe's inputs, check that the run can work, and write the spec beside the recipe."""
        from artifactstore.runs.prepare import prepare
        from artifactstore.runs.recipe import read_recipe

        return prepare(self, read_recipe(Path(recipe)))

    def approve(self, spec: SpecRef, *, key: Key = None, again: bool = False, expires: str = DEFAULT_EXPIRY) -> bool:
        """Sign a spec, without asking. False if it was approved already, since only `again` grants a second budget."""
        from artifactstore.approval.approvals import approve

        return approve(self, self.spec(spec), self._key(key), parse_duration(expires), again=again)

    def accept(self, spec: SpecRef, approval: Path | str) -> bool:
        """Put in force the approval in a file that `approve -o` wrote. False if an earlier one stays in force."""
        from artifactstore.approval.approvals import grant, read_approval

        return grant(self, self.spec(spec), read_approval(Path(approval)))

    def revoke(self, spec: SpecRef) -> None:
        """Withdraw a spec's approval, which stops it if it is running."""
        from artifactstore.approval.approvals import revoke

        revoke(self, self.spec(spec))

    def eval(
        self, spec: SpecRef, *, key: Key = None, devices: Sequence[int] | None = None, jobs: int | None = None
    ) -> SealedResult:
        """Run an approved spec under a guardian, or give its result if it has one. This resumes a cancelled spec."""
        from artifactstore.runs.devices import DeviceRequest
        from artifactstore.runs.supervisor import evaluate, resume_if_cancelled

        document, runner = self.spec(spec), self._key(key)
        resume_if_cancelled(self, document, runner)
        evaluate(self, document, runner, DeviceRequest(devices, jobs))
        return self.result(document)

    def work(
        self,
        only: SpecRef | None = None,
        *,
        key: Key = None,
        devices: Sequence[int] | None = None,
        jobs: int | None = None,
        watch: bool = False,
    ) -> Iterator[SealedResult | ArtstoreError]:
        """Run every approved, unfinished spec, giving each result or failure as it comes."""
        from artifactstore.runs.devices import DeviceRequest
        from artifactstore.runs.queue import work

        wanted = self.spec(only) if only else None
        return work(self, self._key(key), DeviceRequest(devices, jobs), only=wanted, watch=watch)

    def submit(
        self,
        spec: SpecRef,
        *,
        key: Path | str | None = None,
        workers: int = 1,
        partition: str | None = None,
        gpus: str | None = None,
        account: str | None = None,
    ) -> Job:
        """Submit a Slurm job array of workers for an approved spec. The jobs read the key from its file."""
        from artifactstore.runs.slurm import SlurmRequest, submit
        from artifactstore.runs.supervisor import cleared_to_run

        document, runner = self.spec(spec), self._key(key)
        approved = cleared_to_run(self, document, runner)
        return submit(approved, runner.file, SlurmRequest(workers, partition, gpus, account))

    def cancel(self, spec: SpecRef) -> None:
        """Stop a spec's workers on every machine. Its approval and finished work stay."""
        from artifactstore.runs.cancel import cancel
        from artifactstore.runs.slurm import cancel_jobs

        cancel_jobs(cancel(self, self.spec(spec)))

    def status(self, spec: SpecRef) -> Status:
        from artifactstore.runs.status import status

        return status(self, self.spec(spec))

    def result(self, spec: SpecRef) -> SealedResult:
        """A finished spec's result, after checking its signature and its bytes."""
        from artifactstore.approval.results import adopt_or_refuse
        from artifactstore.runs.seal import read_sealed

        adopt_or_refuse(self, spec.digest if isinstance(spec, SpecDocument) else str(spec))
        digest = self.spec(spec).digest
        if sealed := read_sealed(self, digest):
            return sealed
        raise no_result_yet(digest)

    def audit(self, ref: SpecRef, trust: Sequence[Path | str] = ()) -> Audit:
        """Check a result's chain offline. Public keys in `trust`, as files or lines, replace this store's own."""
        from artifactstore.approval.keys import PublicKey
        from artifactstore.audit.checklist import audit

        keys = [PublicKey.from_argument(str(key)) for key in trust]
        return audit(self, ref.digest if isinstance(ref, SpecDocument) else str(ref), keys)

    def push(
        self, refs: Sequence[str], to: str, *, with_inputs: bool = False, public: bool = False, deep: bool = False
    ) -> Receipt:
        """Upload artifacts or results to an `hf://` address, and verify every file at the commit that holds them."""
        from artifactstore.hub.cargo import Cargo
        from artifactstore.hub.push import push

        return push(Cargo.of_refs(self, refs, with_inputs=with_inputs), to, public=public, deep=deep)

    def pull(self, source: str, refs: Sequence[str] = ()) -> Pulled:
        """Bring in what `refs` mean at an `hf://` address, or all that was pushed there."""
        from artifactstore.hub.pull import pull

        return pull(self, source, refs)

    def back_up(self, to: str, *, key: Key = None, deep: bool = False) -> Receipt:
        """Push all that the Hub does not already serve to a private repo. `key` signs for finished cells."""
        from artifactstore.hub.cargo import Cargo
        from artifactstore.hub.push import push

        return push(Cargo.of_store(self, lambda: self._key(key)), to, deep=deep)

    def check_backup(self, to: str, *, key: Key = None, deep: bool = False) -> Checked:
        """Ask the Hub about all that `back_up` would send. The answer is true if nothing exists only here."""
        from artifactstore.hub.cargo import Cargo
        from artifactstore.hub.push import check

        return check(Cargo.of_store(self, lambda: self._key(key)), to, deep=deep)

    def report(self, spec: SpecRef, *, trust: Sequence[Path | str] = (), text: bool = True) -> Report:
        """Audit a result and give it as a page or as tables. `trust` names public keys in place of the store's own."""
        from artifactstore.report.report import make_report

        if not trust:
            self.result(spec)  # adopts a pulled result, or says how to
        return make_report(self, self.audit(spec, trust), text=text)

    def _key(self, key: Key) -> SigningKey:
        from artifactstore.approval.keys import SigningKey

        return key if isinstance(key, SigningKey) else SigningKey.load(key, self.root)
