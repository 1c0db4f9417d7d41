"""`prune`: frees the bytes of checkpoints, and keeps their manifests, notes and names, and all results.

It may delete the only copy. So it works out what would go and asks, and then, under gc's lock, takes only what was
agreed to and can still go. An artifact is marked before any of its blobs goes, and gc finishes what a crash cuts short.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from artifactstore.progress import track
from artifactstore.remote.receipts import stored_receipts
from artifactstore.space.copies import MODEL_KINDS, Copies, weight_files
from artifactstore.store import names, refs
from artifactstore.store.artifacts import PRUNED, Artifact, artifact_folder, has_artifact, manifest_name
from artifactstore.store.blobs import flush_blobs, require_sound
from artifactstore.store.chains import Chains
from artifactstore.store.gc import Needs, free_blobs, room_of
from artifactstore.store.graph import Graph
from artifactstore.store.locks import gc_lock
from artifactstore.store.pins import in_use
from artifactstore.store.specs import is_sealed, load_spec
from artifactstore.store.volume import Volume
from artifactstore.text import listed
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, BadInputError, about


class PrunedArtifact(msgspec.Struct, frozen=True):
    digest: Digest
    names: list[str]
    size: int
    backup: str | None  # where and when a push confirmed every file; the remote is not asked again
    origin: str | None  # the pinned address that it came from
    copy_of: Digest | None  # `prepare` made it from that, and would again
    converted: Digest | None  # with `originals`: what stays in its place
    shared_with: list[Digest]  # kept artifacts that hold some of its weights too, which therefore stay


class PassedOver(msgspec.Struct, frozen=True):
    digest: Digest
    names: list[str]
    reason: str


class Pruning(msgspec.Struct, frozen=True):
    dry_run: bool
    pruned: list[PrunedArtifact]
    passed_over: list[PassedOver]
    no_backup: list[Digest]
    recoded: int  # packed files that stay, and lose their base
    bytes: int  # freed; in a dry run, before those take the room that they then need


def prune(
    volume: Volume,
    wanted: Sequence[str],
    *,
    keep_last: int = 0,
    originals: bool = False,
    dry_run: bool = False,
    confirm: Callable[[Pruning], None] | None = None,
) -> Pruning:
    if keep_last < 0:
        raise BadInputError(f"keep_last is {keep_last}", hint="Give the number of versions to keep.")
    request = _Request(volume, wanted, keep_last, originals)
    plan = _Plan(request)
    if dry_run or not plan.blobs:
        return msgspec.structs.replace(plan.summary(), dry_run=dry_run)
    if confirm and plan.going:
        confirm(plan.summary())
    for artifact in plan.successors():  # or the original might be the only sound copy
        require_sound(volume, artifact.manifest.files, known={})
        volume.disk.flush_names([manifest_name(artifact.digest)])
    with gc_lock(volume.disk) as lease:
        plan = _Plan(request, agreed=plan)
        summary = plan.summary()
        if plan.going:
            volume.raise_format(3)
            volume.publish({f"{artifact_folder(digest)}/{PRUNED}": b"" for digest in plan.going})
        # Before anything is coded anew, which takes room that a full disk has only after this.
        freed = _free(volume, lease.folder, plan.blobs)
    if losing_base := plan.losing_base():
        with _explaining_what_stays():
            freed -= _recode(volume, losing_base, plan.unwanted)
        with gc_lock(volume.disk) as lease:
            freed += _free(volume, lease.folder, plan.blobs)
    return msgspec.structs.replace(summary, dry_run=False, bytes=freed)


@contextmanager
def _explaining_what_stays() -> Iterator[None]:
    stays = "The checkpoints are pruned, but what kept ones are packed against still takes its room"
    try:
        with about(stays):
            yield
    except OSError as error:
        hint = "Packing those anew needs the room of one file. Make that, and run the command again."
        raise ArtstoreError(f"{stays}: {error.strerror}", hint) from None


def _free(volume: Volume, trash: str, blobs: set[Digest]) -> int:
    needs = _needs(graph := Graph(volume))
    flush_blobs(volume, needs.redundant)  # an `unpack` that died may have left a plain file that is not yet on disk
    room = room_of(volume, unneeded := blobs - needs.blobs)
    free_blobs(graph, trash, unneeded)
    return room


def _needs(graph: Graph, without: Collection[Digest] = ()) -> Needs:
    """Of every artifact that says it has its files, even if gc would take it."""
    emptied = {digest for digest in graph.only_to_convert() if graph.artifacts[digest].only_named}
    return Needs(graph, graph.artifacts.keys() - {*without, *emptied}, "prune")


def _recode(volume: Volume, blobs: set[Digest], avoiding: set[Digest]) -> int:
    """Pack these without the bases that they are to lose. Returns by how much they grew."""
    from artifactstore.space.pack import Packer

    packer, before = Packer(volume, avoiding), room_of(volume, blobs)
    kept = (artifact for artifact in packer.graph.artifacts.values() if not artifact.pruned)
    files = [file for file in packer.weights_of(kept) if file.blob in blobs]
    with track("Packing anew", sum(file.size for file in files), "bytes") as advance:
        for file in files:
            if avoiding & Chains(volume).below([file.blob]):  # its base may have been seen to by now
                packer.pack(file, advance, anew=True)
    return room_of(volume, blobs) - before


class _Request:
    """What the refs meant when the command began, so that a version that is added meanwhile is never taken."""

    def __init__(self, volume: Volume, wanted: Sequence[str], keep_last: int, originals: bool) -> None:
        if not wanted:
            raise BadInputError("Nothing was named to prune", hint="All versions of a name are written run@*.")
        self.volume, self.keep_last, self.originals = volume, keep_last, originals
        self.asked: dict[Digest, set[str]] = {}  # each with the versions by which it was asked for
        for ref in wanted:
            if refs.is_every_version(ref):
                for tag in refs.every_version(volume, ref):
                    if has_artifact(volume, tag.digest):
                        self.asked.setdefault(tag.digest, set()).add(tag.ref)
                continue
            artifact = refs.resolve(volume, ref)
            if artifact.kind not in MODEL_KINDS:
                raise BadInputError(
                    f"{ref} is of the kind {artifact.kind}, and only checkpoints and adapters can be pruned",
                    hint=f"`artstore rm {shlex.quote(ref)}` removes it.",
                )
            name, _, version = ref.removeprefix("store:").partition("@v")
            tags = names.history(volume, name)
            self.asked.setdefault(artifact.digest, set()).update([tags[int(version or 0) - 1].ref] if tags else [])


class _Plan:
    def __init__(self, request: _Request, agreed: "_Plan | None" = None) -> None:
        self._request, self._volume = request, request.volume
        self._graph = graph = Graph(request.volume)
        self._copies = Copies(graph)
        self._tags: dict[Digest, list[names.Tag]] = defaultdict(list)
        for tag in (tag for tags in graph.histories.values() for tag in tags if not tag.withdrawn):
            self._tags[tag.digest].append(tag)
        self._passed_over: dict[Digest, str] = dict(agreed._passed_over) if agreed else {}
        asked = [digest for digest in request.asked if digest in graph.artifacts]
        self._roots = self._originals(asked) if request.originals else asked
        self._pass_over()
        members = self._with_copies(self._roots)
        whole = [each for each in members if not graph.artifacts[each].pruned]
        self.going: list[Digest] = [each for each in whole if agreed is None or each in agreed.going]
        self._needs = _needs(graph, without=self.going)
        own = {entry.digest for digest in members for entry in graph.artifacts[digest].manifest.files}
        self.unwanted = own - self._needs.held
        self.blobs = own | self._needs.chains.below(own)

    def losing_base(self) -> set[Digest]:
        """The packed blobs that stay, and are decoded from one that is to go."""
        return self._needs.chains.above(self.unwanted) & self._needs.held

    def successors(self) -> list[Artifact]:
        return [each for root in self._roots for each in self._conversions(root)] if self._request.originals else []

    def summary(self) -> Pruning:
        backups = _backups(self._volume)
        holders: dict[Digest, list[Digest]] = defaultdict(list)
        for digest in self._graph.artifacts.keys() - set(self.going):
            for entry in () if (kept := self._graph.artifacts[digest]).pruned else kept.manifest.files:
                holders[entry.digest] += [digest] if entry.digest in self._needs.held else []
        pruned = [self._described(self._graph.artifacts[digest], backups, holders) for digest in self.going]
        staying = self._needs.held | self._needs.chains.below(self._needs.held - self.losing_base())
        return Pruning(
            dry_run=True,
            pruned=pruned,
            passed_over=[PassedOver(each, self._names(each), why) for each, why in self._passed_over.items()],
            no_backup=[each.digest for each in pruned if not each.backup and each.copy_of not in self.going],
            recoded=len(self.losing_base()),
            bytes=room_of(self._volume, self.blobs - staying),
        )

    def _described(
        self, artifact: Artifact, backups: dict[Digest, str], holders: dict[Digest, list[Digest]]
    ) -> PrunedArtifact:
        is_root = artifact.digest in self._roots
        successors = self._conversions(artifact.digest) if self._request.originals else []
        return PrunedArtifact(
            digest=artifact.digest,
            names=self._names(artifact.digest),
            size=artifact.manifest.size,
            backup=backups.get(artifact.digest),
            origin=next(iter(artifact.origins), None),
            copy_of=None if is_root else min(self._copies.made_from[artifact.digest]),
            converted=successors[0].digest if successors else None,
            shared_with=sorted({holder for blob in self._weights(artifact.digest) for holder in holders[blob]}),
        )

    def _names(self, digest: Digest) -> list[str]:
        """First those by which it was asked for."""
        given = self._request.asked.get(digest, ())
        return [self._label(tag) for tag in sorted(self._tags[digest], key=lambda tag: tag.ref not in given)]

    def _with_copies(self, roots: Sequence[Digest]) -> list[Digest]:
        """With `originals`, without those that hold the converted weights."""
        members = [*roots, *self._copies.of(roots)]
        if not self._request.originals:
            return members
        converted = {each.digest for root in roots for each in self._conversions(root)}
        staying = {blob for digest in converted for blob in self._weights(digest)}
        return [digest for digest in members if staying.isdisjoint(self._weights(digest))]

    def _has_files(self, digest: Digest) -> bool:
        """Its own, or those of a copy."""
        return any(not self._graph.artifacts[each].only_named for each in (digest, *self._copies.of([digest])))

    def _weights(self, digest: Digest) -> set[Digest]:
        return {entry.digest for entry in weight_files(self._graph.artifacts[digest])}

    def _conversions(self, original: Digest) -> list[Artifact]:
        """Those that still have their files. `prepare` converts only the files that it needs, which may be a copy."""
        sources = (original, *self._copies.of([original]))
        return [each for source in sources for each in self._copies.conversions.get(source, ()) if not each.only_named]

    def _originals(self, asked: Iterable[Digest]) -> list[Digest]:
        """A ref may mean the original, or a checkpoint that holds the converted weights."""
        found = []
        for digest in asked:
            behind = [
                original
                for original, converted in self._copies.conversions.items()
                if original in self._graph.artifacts
                and any(self._weights(each.digest) & self._weights(digest) for each in converted)
            ]
            if usable := [each for each in behind or [digest] if self._conversions(each)]:
                found += usable
            else:
                self._passed_over[digest] = "has no converted checkpoint in this store"
        return list(dict.fromkeys(found))

    def _pass_over(self) -> None:
        """Narrow the roots to those that may go. An adapter that stays keeps its base, so this can take rounds."""
        holds, newest = self._holds(), self._newest()
        for root in self._roots:
            if reason := self._own_reason(root, newest):
                self._passed_over[root] = reason
        while True:
            self._roots = [root for root in self._roots if root not in self._passed_over]
            going = self._with_copies(self._roots)
            reasons = dict(self._bases_of_adapters(but=set(going))) | holds
            blocked = {digest: reasons[digest] for digest in going if digest in reasons}
            if not blocked:
                return
            for digest, reason in blocked.items():
                self._passed_over |= dict.fromkeys(self._roots_behind(digest), reason)

    def _roots_behind(self, member: Digest) -> Iterator[Digest]:
        seen, pending = {member}, [member]
        while pending:
            if (digest := pending.pop()) in self._roots:
                yield digest
            else:
                pending += self._copies.made_from[digest] - seen
                seen.update(pending)

    def _own_reason(self, digest: Digest, newest: dict[Digest, str]) -> str | None:
        artifact, given = self._graph.artifacts[digest], self._request.asked.get(digest)
        tags = self._tags[digest]
        # A digest stands for an artifact's only name, but for none of several.
        others = [tag for tag in tags if tag.ref not in (given or ())] if given != set() or len(tags) > 1 else []
        if artifact.pruned and not self._has_files(digest):  # a crash may have left bytes to free
            return None
        if artifact.kind not in MODEL_KINDS:
            return f"is of the kind {artifact.kind}"
        if not self._has_files(digest):
            return "has no files here"
        if others:
            return f"is also called {listed([self._label(tag) for tag in others])}"
        return newest.get(digest)

    def _label(self, tag: names.Tag) -> str:
        return tag.name if tag is self._graph.histories[tag.name][-1] else tag.ref

    def _newest(self) -> dict[Digest, str]:
        """What `keep_last` keeps. A version without its files does not count as one that is kept."""
        kept: dict[Digest, str] = {}
        last = self._request.keep_last
        for name in {tag.name for digest in self._request.asked for tag in self._tags[digest]} if last else ():
            versions = dict.fromkeys(tag.digest for tag in reversed(self._graph.histories[name]) if not tag.withdrawn)
            whole = [each for each in versions if each in self._graph.artifacts and self._has_files(each)]
            kept |= dict.fromkeys(whole[:last], f"is among the last {last:,} of {name}")
        return kept

    def _holds(self) -> dict[Digest, str]:
        holds = {digest: f"is in use by {leases[0].holder}" for digest, leases in in_use(self._volume).items()}
        users = defaultdict(list)
        for spec, held in self._graph.specs.items():
            for digest in {each.digest for each in held.inputs} if not is_sealed(self._volume, spec) else ():
                users[digest].append(short(spec))
        return holds | {digest: f"is needed by an unfinished spec: {listed(specs)}" for digest, specs in users.items()}

    def _bases_of_adapters(self, but: set[Digest]) -> Iterator[tuple[Digest, str]]:
        """By lineage, or by what a spec has put an adapter on."""
        graph = self._graph
        kept = {
            digest
            for digest, artifact in graph.artifacts.items()
            if artifact.kind == "adapter" and not artifact.only_named and digest not in but
        }
        pairs = [(parent, digest) for digest in sorted(kept) for parent in graph.artifacts[digest].parents]
        for spec in graph.specs if kept else ():
            with suppress(BadInputError):  # it has just been removed
                weights = (model.weights for model in load_spec(self._volume, spec).spec.models)
                pairs += [(each.checkpoint, each.adapter) for each in weights if each.adapter and each.adapter in kept]
        for base, adapter in pairs:
            if base in graph.artifacts and graph.artifacts[base].kind == "checkpoint":
                yield base, f"is the base of {graph.describe(adapter)}"


def _backups(volume: Volume) -> dict[Digest, str]:
    """For each artifact whose files a push has confirmed, the latest such."""
    receipts = stored_receipts(volume)
    return {each.digest: f"{receipt.address}, {receipt.verified}" for receipt in receipts for each in receipt.artifacts}
