"""What a model's lineage says: the slices that it was trained on, beside those that its recipe names, and its base.

Ancestors are looked up by the weights' blobs, so they are found however a recipe names the model. A record that cannot
be read stops the search if it may belong to that lineage, since it could hide training data.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from artifactstore.checkpoints.files import GGUF, INDEX, SAFETENSORS, TORCH_SUFFIXES, adapter_weights, weight_candidates
from artifactstore.models.standard import Standard
from artifactstore.privacy import is_usual_name
from artifactstore.sources import Source
from artifactstore.store.artifacts import ARTIFACTS, Artifact, all_artifacts, digests_in, find_artifact
from artifactstore.store.graph import DERIVED_KINDS, mentions
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.digest import Digest, short
from manifests.errors import BadInputError, NewerFormatError, about


@dataclass(frozen=True)
class Training:
    slices: set[Digest]
    remarks: list[str]  # for the approver: what was made of each parent that is plain files or was withdrawn
    unchecked: list[str]  # parents that may be training data, and are not among the slices


class Ancestry:
    """Slices each source once, however many models were trained on it."""

    def __init__(self, store: Volume, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._index = _ParentIndex(store)
        self._declared: dict[str, Digest] = {}
        self._from_files: dict[Digest, Digest | None] = {}

    def training(self, weights: Standard, declared: str | Iterable[str]) -> Training:
        """What `declared` names and the ancestors that are data. What that data was cut from does not count."""
        named = {self._named(source) for source in ([declared] if isinstance(declared, str) else declared)}
        slices, remarks, unchecked = set(named), [], []
        waiting, withdrawn = [weights.original, weights.artifact], set()
        seen = {artifact.digest for artifact in waiting}
        while waiting:
            child = waiting.pop()
            withdrawn |= {parent for holder in self._index.holders(child) for parent in holder.withdrawn_parents}
            for parent, _ in self._index.links(child):
                if parent.digest in seen or parent.kind in DERIVED_KINDS:
                    continue
                seen.add(parent.digest)
                data = parent.digest if _is_slice(parent) else None
                if data is None and _may_be_data(parent):
                    # Plain files may be a log, or hold the test rows too. `trained_on` says exactly what they were.
                    data = None if named else self._sliced(parent)
                    remarks.append(f"parent {_label(parent)} {'read' if data else 'not read'} as training data")
                    unchecked += [] if data or named else [f"its parent {_label(parent)}, which does not read as rows"]
                if data is None:
                    waiting.append(parent)
                else:
                    slices.add(data)
        for digest in withdrawn - seen - slices:
            remarks.append(f"parent {short(digest)} withdrawn")
            if self._may_hide_data(digest, seen | slices):
                unchecked.append(f"its parent {short(digest)}, which was withdrawn")
        return Training(slices, sorted(remarks), sorted(unchecked))

    def other_bases(self, adapter: Standard, base: Standard) -> list[tuple[Artifact, Artifact]]:
        """The checkpoints that an adapter was made from, each with its child, unless one has the base's weights."""
        parents, bases = self._made_from(adapter)
        return [] if has_weights_of(parents, base.original) or has_weights_of(parents, base.artifact) else bases

    def bases(self, adapter: Standard) -> list[Artifact]:
        """The checkpoints that an adapter was made from."""
        return [parent for parent, _ in self._made_from(adapter)[1]]

    def _made_from(self, adapter: Standard) -> tuple[list[Artifact], list[tuple[Artifact, Artifact]]]:
        """Its ancestors up to the first that are no adapters, and the checkpoints among them with their children."""
        own = set(weight_blobs(adapter.original))

        def passes(parent: Artifact) -> bool:
            return parent.kind == "adapter" or own <= _blobs(parent)

        links = list(self._links([adapter.original, adapter.artifact], passes))
        bases = [(parent, child) for parent, child in links if parent.kind == "checkpoint" and not passes(parent)]
        return [parent for parent, _ in links], bases

    def _may_hide_data(self, withdrawn: Digest, known: set[Digest]) -> bool:
        if (artifact := find_artifact(self._store, withdrawn)) is None:
            return True
        ancestors = (parent for parent, _ in self._links([artifact], lambda parent: parent.digest not in known))
        return any(
            each.digest not in known and (_is_slice(each) or _may_be_data(each)) for each in (artifact, *ancestors)
        )

    def _links(
        self, start: Sequence[Artifact], passes: Callable[[Artifact], bool]
    ) -> Iterator[tuple[Artifact, Artifact]]:
        """Parents with their children, going on only from those that `passes` accepts."""
        waiting, seen = list(start), {each.digest for each in start}
        while waiting:
            for parent, child in self._index.links(waiting.pop()):
                if parent.digest not in seen:
                    seen.add(parent.digest)
                    yield parent, child
                    waiting += [parent] if passes(parent) else []

    def _named(self, source: str) -> Digest:
        if source not in self._declared:
            with about("trained_on"):
                self._declared[source] = training_slice(self._store, source, self._folder)
        return self._declared[source]

    def _sliced(self, files: Artifact) -> Digest | None:
        """None if the default options do not read them. They may be no training data, so that is no error."""
        if files.digest not in self._from_files:
            try:
                self._from_files[files.digest] = training_slice(self._store, files.digest, self._folder)
            except NewerFormatError:
                raise
            except BadInputError:
                self._from_files[files.digest] = None
        return self._from_files[files.digest]


def training_slice(store: Volume, source: str, folder: Path) -> Digest:
    """A stored slice as it is, or any other data sliced with the default options."""
    if (ref := Source.parse(source).ref) and (artifact := resolve(store, ref)).kind == "slice":
        return artifact.digest
    from artifactstore.slices.build import bind_slice
    from artifactstore.slices.recipe import SliceRecipe

    return bind_slice(store, source, SliceRecipe(source), folder).artifact


def has_weights_of(artifacts: Iterable[Artifact], checkpoint: Artifact) -> bool:
    """Whether any of them holds the checkpoint's weights."""
    weights = set(weight_blobs(checkpoint))
    return any(weights <= _blobs(each) for each in artifacts)


def _is_slice(artifact: Artifact) -> bool:
    return any(note.kind == "slice" for note in artifact.notes)


def _blobs(artifact: Artifact) -> set[Digest]:
    return {entry.digest for entry in artifact.manifest.files}


def _may_be_data(artifact: Artifact) -> bool:
    weights = (SAFETENSORS, GGUF, *TORCH_SUFFIXES)
    return artifact.kind == "files" and not any(entry.path.endswith(weights) for entry in artifact.manifest.files)


def _label(artifact: Artifact) -> str:
    first, *others = artifact.manifest.files
    if not is_usual_name(first.path):  # a spec may be pushed without the data
        return short(artifact.digest)
    return f"{first.path} (with {count(len(others), 'more file')})" if others else first.path


class _ParentIndex:
    """One reading of the store's notes, shared by all the models of a recipe."""

    def __init__(self, store: Volume) -> None:
        self._store = store

    def holders(self, artifact: Artifact) -> list[Artifact]:
        """It, and whatever else holds the same weights."""
        blobs = weight_blobs(artifact)
        self._require_readable_holders(blobs)
        return [artifact, *self._holders(blobs)]

    def links(self, artifact: Artifact) -> list[tuple[Artifact, Artifact]]:
        """The parents of its holders, each with one that names it."""
        named = {parent: holder for holder in self.holders(artifact) for parent in holder.parents}
        # Reading an unreadable parent raises its error. A pulled artifact may also name some that were never brought.
        found = (self._known.get(parent) or find_artifact(self._store, parent) for parent in sorted(named))
        return [(parent, named[parent.digest]) for parent in found if parent]

    @cached_property
    def _known(self) -> dict[Digest, Artifact]:
        return {artifact.digest: artifact for artifact in all_artifacts(self._store)}

    @cached_property
    def _passed_over(self) -> list[Digest]:
        return [digest for digest in digests_in(self._store, ARTIFACTS) if digest not in self._known]

    @cached_property
    def _by_blob(self) -> dict[Digest, dict[Digest, Artifact]]:
        holders: defaultdict[Digest, dict[Digest, Artifact]] = defaultdict(dict)
        for artifact in self._known.values():
            if (artifact.parents or artifact.withdrawn_parents) and artifact.kind in ("checkpoint", "adapter", "files"):
                for entry in artifact.manifest.files:
                    holders[entry.digest][artifact.digest] = artifact
        return holders

    def _holders(self, blobs: Sequence[Digest]) -> list[Artifact]:
        """The artifacts that hold all of these blobs, at any path."""
        holders = [self._by_blob.get(blob, {}) for blob in blobs]
        if not holders:
            return []
        return [holder for digest, holder in holders[0].items() if all(digest in others for others in holders)]

    def _require_readable_holders(self, blobs: Sequence[Digest]) -> None:
        for digest in self._passed_over:
            if any(mentions(self._store, digest, blob) for blob in blobs):
                find_artifact(self._store, digest)  # raises what is wrong with its records


def weight_blobs(artifact: Artifact) -> list[Digest]:
    blobs = {entry.path: entry.digest for entry in artifact.manifest.files}
    return [blobs[name] for name in adapter_weights(blobs) or weight_candidates(blobs) if not name.endswith(INDEX)]
