"""The Python API, which is all that the commands use. Each method imports its own machinery, to start quickly."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import msgspec

from artifactstore.store import names, refs, specs
from artifactstore.store.artifacts import Artifact as Artifact
from artifactstore.store.artifacts import Files, all_artifacts, find_artifact
from artifactstore.store.names import Tag as Tag
from artifactstore.store.specs import SpecSummary as SpecSummary
from artifactstore.store.volume import Volume, find_root, is_store
from artifactstore.text import parse_duration
from manifests.artifact import Kind
from manifests.digest import Digest
from manifests.errors import ArtstoreError, BadInputError
from manifests.spec import SpecDocument

if TYPE_CHECKING:
    from artifactstore.approval.keys import AskPassphrase, SigningKey
    from artifactstore.approval.trust import TrustedKey
    from artifactstore.audit import Audit as Audit
    from artifactstore.checkpoints.safetensors import Changes as Changes
    from artifactstore.checkpoints.safetensors import Difference as Difference
    from artifactstore.damage.repair import Repairs as Repairs
    from artifactstore.damage.verify import Verification as Verification
    from artifactstore.listing import Line as Line
    from artifactstore.recipes.prepare import PreparedSpec as PreparedSpec
    from artifactstore.recipes.recipe import Recipe
    from artifactstore.remote.pull import Pulled as Pulled
    from artifactstore.remote.push import Checked as Checked
    from artifactstore.remote.push import Consent
    from artifactstore.remote.receipts import Receipt as Receipt
    from artifactstore.report.report import Report
    from artifactstore.results.find import SealedResult as SealedResult
    from artifactstore.results.reproductions import Reproduction as Reproduction
    from artifactstore.review import Review as Review
    from artifactstore.runs.logs import Log
    from artifactstore.runs.status import CellStatus as CellStatus
    from artifactstore.runs.status import Status as Status
    from artifactstore.slices.measure import Measured
    from artifactstore.slices.preview import ShownRow
    from artifactstore.space.pack import Packing as Packing
    from artifactstore.space.prune import PrunedArtifact as PrunedArtifact
    from artifactstore.space.prune import Pruning as Pruning
    from artifactstore.store.gc import Collected
    from artifactstore.store.ingest import Select
    from artifactstore.store.lineage_tree import Lineage as Lineage
    from artifactstore.store.lineage_tree import Relative as Relative
    from manifests.run import Job
    from manifests.trust import Role

SpecRef: TypeAlias = "SpecDocument | SealedResult | Path | str"
Key: TypeAlias = Path | str | None
InMemory: TypeAlias = Any  # a model, a tokenizer or rows, of libraries that are not imported here

DEFAULT_RECIPE = "artstore.toml"
DEFAULT_EXPIRY = "7d"


class _Folder:
    """A store's folder, which is opened when it is first needed."""

    def __init__(self, path: Path | str | None) -> None:
        self.root = find_root(path)
        self._volume: Volume | None = None

    def open(self, *, create: bool = False) -> Volume:
        self._volume = self._volume or Volume(self.root, create=create)
        return self._volume

    def open_damaged(self) -> Volume:
        return Volume(self.root, create=False, damaged=True)

    def if_any(self) -> Volume | None:
        return self.open() if is_store(self.root) else None


class Keys:
    """Your signing key, and the keys that a store trusts."""

    def __init__(self, folder: _Folder, ask_passphrase: AskPassphrase | None) -> None:
        self._folder, self._ask_passphrase = folder, ask_passphrase
        self._unlocked: dict[Path, SigningKey] = {}

    def own(self, key: Key = None) -> SigningKey:
        """The key in this file, else at ARTSTORE_KEY, else the user's own. Its `.public` half may be shown."""
        from artifactstore.approval.keys import SigningKey, key_file

        file = key_file(key, self._folder.root)
        if file not in self._unlocked:  # so that a passphrase is asked for once
            self._unlocked[file] = SigningKey.load(file, self._ask_passphrase)
        return self._unlocked[file]

    def new(self, file: Path | str) -> SigningKey:
        """Make a key in a new file, and its public half in `FILE.pub`. No store trusts it yet."""
        from artifactstore.approval.keys import SigningKey, key_file

        return SigningKey.new(key_file(Path(file), self._folder.root))

    def trusted(self) -> list[TrustedKey]:
        from artifactstore.approval.trust import Trust

        return Trust(volume).listing() if (volume := self._folder.if_any()) else []

    def add(self, public_key: Path | str, roles: Sequence[Role] = ("approver",), *, name: str = "") -> None:
        """Trust a key, given as a .pub file or as its line, as an "approver", a "runner" or both."""
        from artifactstore.approval.keys import PublicKey
        from artifactstore.approval.trust import Trust, checked_roles

        key, roles = PublicKey.from_argument(str(public_key)), checked_roles(roles)
        Trust(self._folder.open(create=True)).add(key, roles, name)

    def remove(self, key: Path | str) -> None:
        """Stop trusting a key, given by fingerprint, name, file or line. Its old results stay valid."""
        from artifactstore.approval.trust import Trust

        Trust(self._folder.open()).remove(str(key))

    @property
    def separate(self) -> bool:
        """Whether a spec's approver and its runner must differ."""
        from artifactstore.approval.trust import Trust

        return Trust(volume).separate if (volume := self._folder.if_any()) else False

    @separate.setter
    def separate(self, required: bool) -> None:
        from artifactstore.approval.trust import Trust

        Trust(self._folder.open(create=True)).set_separate(required)


class Store:
    """A store of artifacts, with the specs that evaluate them."""

    def __init__(
        self, path: Path | str | None = None, *, create: bool = True, ask_passphrase: AskPassphrase | None = None
    ) -> None:
        """Open `path`, else ARTSTORE_DIR, else the nearest `.artstore` upward, else a new one in the working folder.

        Without `create`, a store that is not there is made only by the first call that adds to it.
        """
        self._folder = _Folder(path)
        self.root = self._folder.root
        self.keys = Keys(self._folder, ask_passphrase)
        if create:
            self._folder.open(create=True)

    def __repr__(self) -> str:
        return f"Store({str(self.root)!r})"

    @property
    def _volume(self) -> Volume:
        return self._folder.open()

    def compare(
        self,
        baseline: Path | str | InMemory,
        *candidates: Path | str | InMemory,
        data: Path | str | InMemory = (),
        task: str | Sequence[str] = (),
        tokenizer: InMemory = None,
        evaluator: str | None = None,
        params: Mapping[str, Any] | None = None,
        set: Mapping[str, Any] | None = None,
        gate: Mapping[str, Any] | None = None,
        budget: str | None = None,
        title: str | None = None,
        report: Path | str | None = None,
        save: Path | str | None = None,
        yes: bool = False,
        confirm: Callable[[Review], None] | None = None,
        key: Key = None,
        devices: Sequence[int] | None = None,
        jobs: int | None = None,
        **keys: Any,
    ) -> SealedResult:
        """`prepare`, `approve` and `eval` in one. `keys` are those of each slice, such as `text="page"` or `first=20`.

        It shows what would be signed and asks, unless `yes`. `confirm` does both in its place, as for `approve`.
        """
        from artifactstore.recipes.compare import Arguments, prepare_comparison, require_present
        from artifactstore.runs.devices import DeviceRequest
        from artifactstore.runs.head_start import head_start

        asked = Arguments(
            (baseline, *candidates), data, task, evaluator, tokenizer, params, set, gate, budget, title, keys
        )
        if report:
            from artifactstore.report.report import REPORT_FILE

            REPORT_FILE.require_replaceable(Path(report))
        require_present(self._folder.if_any(), asked, Path(save) if save else None)
        self.keys.own(key)  # now, since storing the models can take hours
        with head_start(DeviceRequest(devices, jobs)) as start:
            prepared = prepare_comparison(self._folder.open(create=True), asked, Path(save) if save else None, start)
            sealed = self._approve_and_eval(prepared, yes=yes, confirm=confirm, key=key, devices=devices, jobs=jobs)
        if report:
            self.report(prepared.document).save(report)
        return sealed

    def _approve_and_eval(
        self,
        prepared: PreparedSpec,
        *,
        yes: bool = False,
        confirm: Callable[[Review], None] | None = None,
        key: Key = None,
        devices: Sequence[int] | None = None,
        jobs: int | None = None,
    ) -> SealedResult:
        """As one person, who is asked unless the spec has its approval or its result already."""
        from artifactstore.approval.approvals import needs_own_approval
        from artifactstore.asking import show_and_ask

        ask, document = confirm or partial(show_and_ask, yes=yes), prepared.document
        if needs_own_approval(self._volume, document):
            self.approve(document, key=key, confirm=lambda review: ask(replace(review, first_row=prepared.first_row)))
        return self.eval(document, key=key, devices=devices, jobs=jobs)

    # Artifacts

    def add(
        self,
        source: Path | str | InMemory,
        *,
        tokenizer: InMemory = None,
        name: str | None = None,
        parents: Sequence[str | Artifact] = (),
        kind: Kind | None = None,
        facts: Mapping[str, Any] | None = None,
        select: Select | None = None,
        exclude: Sequence[str] = (),
    ) -> Artifact:
        """Store a file, a folder, `hf://…` or `s3://…`, without `.git` and whatever matches a pattern in `exclude`.

        `select` picks from the sorted paths before any is read. A model in memory is stored with its `tokenizer`.
        """
        from artifactstore import sources

        options: dict[str, Any] = {"name": name, "kind": kind, "facts": facts, "select": select}
        options |= {"parents": _each(parents), "exclude": exclude}
        if not isinstance(source, Path | str):
            from artifactstore.in_memory import in_memory

            with in_memory(self._folder.open(create=True)) as memory:
                return memory.add(source, tokenizer, **options)
        if tokenizer is not None:
            raise BadInputError("`tokenizer` is for a model in memory", hint="Remove it.")
        sources.require_addable(source)
        return sources.add(self._folder.open(create=True), source, **options)

    def slice(
        self,
        source: Path | str | InMemory,
        *,
        name: str | None = None,
        parents: Sequence[str | Artifact] = (),
        **keys: Any,
    ) -> Artifact:
        """Store the rows of a source. `keys` are those of a slice in a recipe, such as `text="page"` or `first=20`."""
        from artifactstore.in_memory import in_memory
        from artifactstore.slices.build import store_slice

        with in_memory(volume := self._folder.open(create=True)) as memory:
            stored = store_slice(volume, memory.slice({"source": source, **keys}, "the source"), name, _each(parents))
        return replace(self.resolve(stored.artifact), left_out=stored.left_out)

    def average(self, refs: Sequence[str], *, ema: float | None = None, name: str | None = None) -> Artifact:
        """Store the mean of checkpoints or, given oldest first, their exponential average. `ema` weights the newest."""
        from artifactstore.models.average import average

        return average(self._volume, _each(refs), ema=ema, name=name)

    def resolve(self, ref: str) -> Artifact:
        """The artifact with this name, `name@vN`, digest or unique digest prefix of at least 8 digits."""
        return refs.resolve(self._volume, ref)

    def show(self, ref: str) -> Artifact | SpecSummary:
        """The artifact or the spec that a ref or a spec's file means."""
        artifact = find_artifact(self._volume, refs.identify(self._volume, ref))
        return artifact or self._with_outcomes([specs.summary_of(self._volume, self.spec(ref))])[0]

    @overload
    def ls(self, kind: Literal["spec"], *, name: str | None = None) -> list[SpecSummary]: ...
    @overload
    def ls(self, kind: Kind | None = None, *, name: str | None = None) -> list[Artifact]: ...
    def ls(self, kind: Kind | Literal["spec"] | None = None, *, name: str | None = None) -> Sequence[object]:
        """The artifacts, or those of one kind or with a name that matches a pattern such as `run-*`; or the specs."""
        if kind == "spec":
            return self._with_outcomes(specs.all_specs(self._volume)) if name is None else []
        found = [artifact for artifact in all_artifacts(self._volume) if kind in (None, artifact.kind)]
        if name is None:
            return found
        tags = (tag for each, tags in names.histories(self._volume).items() if fnmatchcase(each, name) for tag in tags)
        named = {tag.digest for tag in tags if not tag.withdrawn}
        return [artifact for artifact in found if artifact.digest in named]

    def _with_outcomes(self, summaries: list[SpecSummary]) -> list[SpecSummary]:
        if not summaries:
            return []
        from artifactstore.listing import standings

        known = standings(self._volume, [summary.digest for summary in summaries])
        dated = (msgspec.structs.replace(summary, **known[summary.digest]._asdict()) for summary in summaries)
        return sorted(dated, key=lambda summary: summary.date or "")

    def names(self) -> dict[Digest, list[str]]:
        """What each named artifact is called: `best` for a newest version, and `best@v1` for an earlier one."""
        return names.labels(self._volume)

    def history(self, name: str) -> list[Digest]:
        """What a name has meant, from version 1 on."""
        return names.digests_of(self.tags(name))

    def tags(self, name: str) -> list[Tag]:
        """A name's versions with their dates, from version 1 on, also those that were withdrawn."""
        return names.history(self._volume, name)

    def tag(self, ref: str, name: str, *, because: SpecRef | None = None) -> Tag:
        """Make an artifact the newest version of a name. `because` is a spec whose gate it must have met."""
        names.require_name(name)
        sealed = None if because is None else self.result(because)
        with self._volume.writing():
            artifact = self.resolve(ref)
            if sealed:
                from artifactstore.evidence import require_met_for

                require_met_for(self._volume, sealed, artifact, ref)
            return names.assign(self._volume, name, artifact.digest, sealed.result.spec if sealed else None)

    def untag(self, name: str) -> Tag:
        """Withdraw a name, and give its last version. Nothing is freed, and `name@vN` keeps its meaning."""
        if "@" in name:
            raise BadInputError(f"{name} is not a name", "A name is withdrawn with all its versions. Leave out the @.")
        newest = refs.standing_history(self._volume, name)[-1]
        names.withdraw(self._volume, newest)
        return self.tags(name)[newest.version - 1]

    def complete(self, start: str, *, specs_only: bool = False) -> list[str]:
        """The refs that start with this text."""
        return (refs.specs_starting if specs_only else refs.refs_starting)(self._volume, start)

    def files(self, ref: str) -> Files:
        """The artifact that `get` copies, and whether it is a pulled result that this store has not adopted."""
        artifact = find_artifact(self._volume, refs.identify(self._volume, ref))
        if artifact and artifact.kind != "result":
            return Files(artifact, pulled=False)
        from artifactstore.results.find import files_to_get

        return files_to_get(self._volume, ref)

    def get(self, ref: str, dest: Path | str) -> Path:
        """Copy an artifact's files, or those of a spec's result, into the new or empty folder `dest`."""
        return self.files(ref).artifact.get(dest)

    def folder(self, ref: str) -> Path:
        """A checked folder of an artifact's files to load from, with no copy. It lasts until this process ends."""
        from artifactstore.store.links import linked_until_exit

        return linked_until_exit(self._volume, self.files(ref).artifact.digest)

    def measure(
        self,
        ref: str,
        *,
        tokenizer: str | None = None,
        seq_len: int | None = None,
        batch: int | None = None,
        accumulate: int | None = None,
    ) -> Measured:
        """How much a slice holds, in rows, tokens and optimizer steps."""
        from artifactstore.slices.measure import measure

        return measure(
            self._volume, self.resolve(ref), tokenizer=tokenizer, seq_len=seq_len, batch=batch, accumulate=accumulate
        )

    def preview(self, ref: str, *, tokenizer: str | None = None, rows: int = 1) -> list[ShownRow]:
        """A slice's first rows as a model reads them, in pieces that are targets or not."""
        from artifactstore.slices.measure import preview

        return preview(self._volume, self.resolve(ref), tokenizer, rows)

    def diff(self, first: str, second: str) -> Difference:
        """Which files differ between two artifacts, and which tensors in their safetensors."""
        from artifactstore.checkpoints.safetensors import diff

        return diff(self.files(first).artifact, self.files(second).artifact)

    def lineage(self, ref: str) -> Lineage:
        """What an artifact or a spec was made from, and what has used it."""
        from artifactstore.store.lineage_tree import lineage

        return lineage(self._volume, refs.identify(self._volume, ref))

    def withdraw_parent(self, ref: str, parent: str) -> Artifact:
        """Take back a parent that was recorded by mistake. Lineage and approvers still see that it was."""
        from artifactstore.sources import withdraw_parent

        return withdraw_parent(self._volume, ref, parent)

    def verify(self, ref: str | None = None, *, against: Path | str | None = None) -> Verification:
        """Check all that an artifact, a spec or the whole store needs. Look at `.ok`: damage is not raised."""
        from artifactstore.damage.verify import compare_folder, verify

        if against is None:
            return verify(self._folder.open_damaged(), ref)
        if ref is None:
            raise BadInputError("A folder can only be compared with one artifact", "Name it: `verify REF --against`.")
        return verify(self._volume, ref, compare_folder(self.files(ref).artifact, Path(against)))

    def repair(self, *, give_up: bool = False) -> Repairs:
        """Rebuild what `verify` finds damaged, where the store can. `give_up` also writes off lost records."""
        from artifactstore.damage.repair import repair

        return repair(self._folder.open_damaged(), give_up=give_up)

    def rm(self, *refs: str, dry_run: bool = False) -> list[Digest]:
        """Remove artifacts and specs that nothing else needs. `gc` then frees their bytes."""
        from artifactstore.store.gc import with_room
        from artifactstore.store.removal import remove

        return with_room(self._volume, lambda: remove(self._volume, refs, dry_run=dry_run))

    def gc(self, *, dry_run: bool = False) -> Collected:
        """Free what nothing needs. It is safe beside writers and runs."""
        from artifactstore.store.gc import collect, with_room

        return with_room(self._volume, lambda: collect(self._volume, dry_run=dry_run))

    def pack(self, *refs: str) -> Packing:
        """Keep the weights of these artifacts, or of all, losslessly in less room. `run@*` is every version."""
        from artifactstore.space.pack import pack

        return pack(self._volume, refs)

    def unpack(self, *refs: str) -> Packing:
        """Keep the weights of these artifacts, or of all, as plain files again."""
        from artifactstore.space.pack import unpack

        return unpack(self._volume, refs)

    def packed(self) -> dict[Digest, int]:
        """The bytes on disk of each file that is packed, by the file's digest."""
        from artifactstore.store.chains import packed_sizes

        return packed_sizes(self._volume)

    def prune(
        self,
        *refs: str,
        keep_last: int = 0,
        originals: bool = False,
        dry_run: bool = False,
        confirm: Callable[[Pruning], None] | None = None,
    ) -> Pruning:
        """Free the files of checkpoints and adapters, and keep their records and results. It may delete the only copy.

        `confirm` is shown what would go, and raises to refuse it.
        """
        from artifactstore.space.prune import prune
        from artifactstore.store.gc import with_room

        options: dict[str, Any] = {"keep_last": keep_last, "originals": originals, "dry_run": dry_run}
        return with_room(self._volume, partial(prune, self._volume, refs, confirm=confirm, **options))

    # Specs

    def init(self, evaluator: str = "matched-nll") -> Path:
        """Write a commented recipe to start from, as `artstore.toml` in the working folder."""
        from artifactstore.recipes.starter import write_starter

        return write_starter(Path(DEFAULT_RECIPE), evaluator)

    def recipe(self, file: Path | str = DEFAULT_RECIPE) -> Recipe:
        """Read a recipe and refuse any mistake in its text, without touching the store or the inputs."""
        from artifactstore.recipes.recipe import read_recipe

        return read_recipe(Path(file))

    def prepare(self, recipe: Recipe | Path | str | Mapping[str, Any] = DEFAULT_RECIPE) -> PreparedSpec:
        """Store and bind a recipe's inputs, check that the run can work, and write the spec beside the recipe.

        A dict may hold models and rows that are in memory. Its spec goes only into the store.
        """
        from artifactstore.recipes.prepare import prepare

        if isinstance(recipe, Mapping):
            from artifactstore.in_memory import in_memory
            from artifactstore.recipes.recipe import read_recipe

            with in_memory(volume := self._folder.open(create=True)) as memory:
                return prepare(volume, read_recipe(memory.recipe(recipe)))
        read = self.recipe(recipe) if isinstance(recipe, os.PathLike | str) else recipe
        return prepare(self._folder.open(create=True), read)

    def spec(self, spec: SpecRef) -> SpecDocument:
        """The spec in a file (stored or not), the one with a digest or prefix, or the one behind a result."""
        if isinstance(spec, SpecDocument):
            return spec
        spec = _ref(spec)
        if os.path.isfile(spec) or (not is_store(self.root) and str(spec).endswith(".json")):
            return refs.read_spec_file(Path(spec))
        if specs.has_spec_records(self._volume, digest := refs.identify(self._volume, str(spec))):
            return specs.load_spec(self._volume, digest)
        from artifactstore.results.find import locate_result

        return specs.load_spec(self._volume, locate_result(self._volume, str(spec)).spec)

    def _fresh(self, spec: SpecRef) -> SpecDocument:
        """The spec, unless it is named by a file whose recipe has changed since."""
        from artifactstore.specs.history import require_fresh

        document = self.spec(spec)
        if (file := _file(spec)) and (volume := self._folder.if_any()):
            require_fresh(volume, document, file)
        return document

    def approve(
        self,
        spec: SpecRef,
        *,
        key: Key = None,
        again: bool = False,
        expires: str = DEFAULT_EXPIRY,
        output: Path | str | None = None,
        confirm: Callable[[Review], None] | None = None,
    ) -> bool:
        """Sign a spec. False if it has a result or was approved already, since only `again` grants a second budget.

        `confirm` is shown what would be signed, and raises to refuse it. With `output`, the approval only goes into
        that file, and no store is needed.
        """
        from artifactstore.approval import approvals
        from artifactstore.approval.late_gate import is_late_gate

        def ask() -> bool:
            volume = self._folder.if_any()
            late_gate = volume is not None and is_late_gate(volume, document)
            if confirm:
                from artifactstore.review import review

                confirm(review(volume, document, late_gate=late_gate))
            return late_gate

        lasts, document = parse_duration(expires), self._fresh(spec)
        if output is None:
            return approvals.approve(self._volume, document, self.keys.own(key), lasts, again=again, ask=ask)
        approvals.approve_to_file(Path(output), document, self.keys.own(key), lasts, again=again, ask=ask)
        return True

    def accept(self, spec: SpecRef, approval: Path | str) -> bool:
        """Put in force the approval in a file that `approve` wrote. False if an earlier one stays in force."""
        from artifactstore.approval.approvals import grant, read_approval

        return grant(self._volume, self._fresh(spec), read_approval(Path(approval)))

    def revoke(self, spec: SpecRef) -> None:
        """Withdraw a spec's approval, which stops it if it is running."""
        from artifactstore.approval.approvals import revoke

        revoke(self._volume, self.spec(spec))

    # Runs

    def eval(
        self,
        spec: SpecRef,
        *,
        key: Key = None,
        devices: Sequence[int] | None = None,
        jobs: int | None = None,
        sync: Path | str | None = None,
    ) -> SealedResult:
        """Run an approved spec under a guardian, or give its result if it has one. This resumes a cancelled spec.

        With `sync`, it first takes the finished work at that remote, and then pushes its own there as it goes.
        """
        from artifactstore.runs.devices import DeviceRequest
        from artifactstore.runs.supervisor import evaluate, resume_if_cancelled

        volume, document, runner = self._volume, self._fresh(spec), self.keys.own(key)
        resume_if_cancelled(volume, document, runner)
        run = partial(evaluate, volume, document, runner, DeviceRequest(devices, jobs))
        if sync is None:
            sealed = run()
        else:
            from artifactstore.remote.backend import open_remote
            from artifactstore.runs.sync import Sync

            with Sync(volume, document, runner, open_remote(str(sync), volume, to_write=True)) as syncing:
                sealed = run(joined=syncing.joined)
        return self._annotated(sealed) if sealed else self.result(document)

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

        wanted = self._fresh(only) if only else None
        outcomes = work(self._volume, self.keys.own(key), DeviceRequest(devices, jobs), only=wanted, watch=watch)
        return (each if isinstance(each, ArtstoreError) else self._annotated(each) for each in outcomes)

    def submit(
        self,
        spec: SpecRef,
        *,
        key: Key = None,
        workers: int = 1,
        partition: str | None = None,
        gpus: str | None = None,
        account: str | None = None,
        cpus: int | None = None,
        sbatch: Sequence[str] = (),
    ) -> Job:
        """Submit a Slurm job array of workers for an approved spec. The jobs read the key from its file."""
        from artifactstore.approval.keys import SigningKey, key_file
        from artifactstore.runs.slurm import SlurmRequest, submit
        from artifactstore.runs.supervisor import require_runnable

        runner = SigningKey.load(key_file(key, self.root))  # as the jobs will, with nobody to ask for a passphrase
        approved = require_runnable(self._volume, self._fresh(spec), runner)
        return submit(approved, runner.file, SlurmRequest(workers, partition, gpus, account, cpus, _each(sbatch)))

    def cancel(self, spec: SpecRef) -> None:
        """Stop a spec's workers on every machine. Its approval and finished work stay."""
        from artifactstore.runs.ledger import cancel
        from artifactstore.runs.slurm import cancel_jobs

        cancel_jobs(cancel(self._volume, self.spec(spec)))

    @overload
    def status(self, spec: SpecRef) -> Status: ...
    @overload
    def status(self, spec: None = None) -> list[Status]: ...
    def status(self, spec: SpecRef | None = None) -> Status | list[Status]:
        """Where a spec stands or, without one, where every spec does."""
        if spec is None and not specs.stored_specs(self._volume):
            return []
        from artifactstore.runs.status import status, statuses

        return statuses(self._volume) if spec is None else status(self._volume, self.spec(spec))

    def logs(self, spec: SpecRef) -> list[Log]:
        """What each attempt at a spec printed, oldest first, and then its Slurm jobs."""
        from artifactstore.runs.logs import logs

        return logs(self._volume, self.spec(spec))

    # Results

    def result(self, spec: SpecRef) -> SealedResult:
        """A finished spec's result, after checking its signature and its bytes."""
        from artifactstore.results.find import find_result
        from artifactstore.specs.history import staleness

        sealed = self._annotated(find_result(self._volume, _ref(spec)))
        file = _file(spec)
        return replace(sealed, stale=staleness(self._volume, self.spec(sealed.result.spec), file)) if file else sealed

    def results(self, *, model: str | None = None, slice: str | None = None) -> list[Line]:
        """A line for each comparison in the store, oldest first, or only those of a model or on a slice."""
        from artifactstore.evidence import results

        return results(self._volume, model, slice)

    def _annotated(self, sealed: SealedResult) -> SealedResult:
        from artifactstore.caveats import caveats_of
        from artifactstore.specs.history import model_sources

        def html() -> str:
            from artifactstore.report.notebook import result_html

            return result_html(spec, sealed.result)

        spec, known = self.spec(sealed.result.spec).spec, model_sources(self._volume, sealed.result.spec)
        sources = {model.name: known[model.name].name for model in spec.models if model.name in known}
        return replace(sealed, caveats=caveats_of(spec, sealed.result), sources=sources, _repr_html_=html)

    def audit(self, ref: SpecRef, trust: Sequence[Path | str] = ()) -> Audit:
        """Check a result's chain offline. Public keys in `trust`, as files or lines, replace this store's own."""
        from artifactstore.approval.keys import PublicKey
        from artifactstore.audit import audit

        return audit(self._volume, _ref(ref), [PublicKey.from_argument(str(key)) for key in _each(trust)])

    def reproduce(
        self,
        spec: SpecRef,
        *,
        rows: int | Literal["all"] | None = None,
        allow_loader: str | Sequence[str] = (),
        budget: str = "1h",
        gpus: int = 1,
        yes: bool = False,
        confirm: Callable[[Review], None] | None = None,
        key: Key = None,
    ) -> Reproduction:
        """Compute some `rows` of each of a result's cells again, and sign what is found. Look at `.ok`.

        It asks as `compare` does. A loader from another store runs only if `allow_loader` has the hash of its source.
        """
        from artifactstore.recipes.prepare import PreparedSpec
        from artifactstore.reproduce.own_spec import Request
        from artifactstore.reproduce.rounds import reproduce

        def run(own: SpecDocument) -> SealedResult:
            return self._approve_and_eval(PreparedSpec(own, None, None), yes=yes, confirm=confirm, key=key)

        request = Request(rows, _each(allow_loader), parse_duration(budget), gpus)
        return reproduce(self._volume, _ref(spec), request, run, self.keys.own(key))

    def report(
        self,
        spec: SpecRef,
        *,
        trust: Sequence[Path | str] = (),
        text: bool | None = None,
        output: Path | str | None = None,
    ) -> Report:
        """Audit a result and give it as a page or as tables. `trust` names public keys in place of the store's own.

        `text=True` quotes rows, and `text=False` hides even their ids and groups.
        An `output` that `save` would refuse is refused before the audit, which may hash for minutes.
        """
        from artifactstore.report.report import REPORT_FILE, make_report

        if output:
            REPORT_FILE.require_replaceable(Path(output))
        if not trust:
            self.result(spec)  # adopts a pulled result, or says how to
        return make_report(self._volume, self.audit(spec, trust), text=text)

    # Remotes

    def push(
        self,
        refs: Sequence[str],
        to: Path | str,
        *,
        key: Key = None,
        with_inputs: bool = False,
        public: bool = False,
        deep: bool = False,
        allow: Sequence[str] = (),
    ) -> Receipt:
        """Upload artifacts or results to a folder, `s3://…` or `hf://…`, and verify every file there.

        `allow` names files that may go although they look like secrets. The signing key, `key`, never does.
        """
        from artifactstore.remote.backend import open_remote
        from artifactstore.remote.plan import PushPlan
        from artifactstore.remote.push import push

        remote = open_remote(str(to), self._folder.if_any(), to_write=True)
        plan = partial(PushPlan.of_refs, self._volume, _each(refs), with_inputs=with_inputs)
        return push(self._volume, plan, remote, self._consent(key, allow, public=public), deep=deep)

    def back_up(
        self,
        to: Path | str,
        *,
        key: Key = None,
        with_inputs: bool = False,
        public: bool = False,
        deep: bool = False,
        allow: Sequence[str] = (),
        leave_to_origins: bool = False,
    ) -> Receipt:
        """Push everything or, with `leave_to_origins`, all that no pinned Hub commit serves. `key` signs for cells.

        A backup holds the inputs, so a public repo needs both `public` and `with_inputs`.
        """
        from artifactstore.remote.backend import open_remote
        from artifactstore.remote.plan import PushPlan
        from artifactstore.remote.push import push

        remote = open_remote(str(to), self._folder.if_any(), to_write=True)
        consent = self._consent(key, allow, public=public)
        plan = partial(PushPlan.of_store, self._volume, partial(self.keys.own, key), may_be_public=with_inputs)
        return push(self._volume, plan, remote, consent, deep=deep, leave_to_origins=leave_to_origins)

    def check_backup(
        self,
        to: Path | str,
        refs: Sequence[str] = (),
        *,
        key: Key = None,
        with_inputs: bool = False,
        deep: bool = False,
        leave_to_origins: bool = False,
    ) -> Checked:
        """Ask about all that `back_up`, or a `push` of `refs`, would send. True if nothing exists only here."""
        from artifactstore.remote.backend import open_remote
        from artifactstore.remote.plan import PushPlan
        from artifactstore.remote.push import check

        remote = open_remote(str(to), self._folder.if_any())
        if refs:
            plan = partial(PushPlan.of_refs, self._volume, _each(refs), with_inputs=with_inputs)
        else:
            plan = partial(PushPlan.of_store, self._volume, partial(self.keys.own, key))
        return check(self._volume, plan, remote, deep=deep, leave_to_origins=leave_to_origins)

    def _consent(self, key: Key, allow: Sequence[str], *, public: bool) -> Consent:
        from artifactstore.approval.keys import key_file
        from artifactstore.remote.push import Consent

        return Consent(public, set(_each(allow)), key_file(key, self.root))

    def pull(self, source: Path | str, refs: Sequence[str] = ()) -> Pulled:
        """Bring in what `refs` mean at a remote, or all that was pushed there."""
        from artifactstore.remote.backend import open_remote
        from artifactstore.remote.pull import RemoteIndex, pull

        index = RemoteIndex(open_remote(str(source), self._folder.if_any()))  # before a store is made
        return pull(self._folder.open(create=True), index, _each(refs))


def _each(given: Any) -> Sequence[Any]:
    """One value where a list is expected stands for itself, and a string never for its characters."""
    return [given] if isinstance(given, str | os.PathLike | Artifact) else given


def _file(spec: SpecRef) -> Path | None:
    return Path(spec) if isinstance(spec, os.PathLike | str) and os.path.isfile(spec) else None


def _ref(spec: SpecRef) -> str:
    if isinstance(spec, os.PathLike | str):
        return str(spec)
    return spec.digest if isinstance(spec, SpecDocument) else spec.result.spec
