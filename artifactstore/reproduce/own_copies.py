"""A result's models and slices, made from the reader's own copies where it was pulled without them.

Notes say what each was made from. They are a stranger's and unsigned, so they are followed only to files that are in
the store already, and only the digest that comes out counts.
"""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from artifactstore.checkpoints.files import CONFIG
from artifactstore.models.standard import Overrides, Standard, Standardiser, find_adapter
from artifactstore.recipes.prepare import is_slice_name
from artifactstore.slices.build import bind_slice
from artifactstore.slices.origin import names_other_files, recipe_again
from artifactstore.slices.recipe import SliceRecipe
from artifactstore.slices.stored import read_batches
from artifactstore.sources import subset
from artifactstore.specs.registry import load_evaluator
from artifactstore.store.artifacts import Artifact, all_artifacts, find_artifact, load_artifact
from artifactstore.store.blobs import blob_size
from artifactstore.store.volume import Volume
from artifactstore.text import listed, size
from manifests.artifact import Entry
from manifests.digest import Digest, short, to_hex
from manifests.errors import BadInputError, IntegrityError, about
from manifests.slice_source import SliceSource
from manifests.spec import Model, Slice, Spec

_MOST_STEPS = 4  # from a reader's file to the artifact that a spec names
_MOST_FILES = 6
_DISTRUST = "Do not rely on the result."
_ASK_FOR_INPUTS = "Or have the author push with --with-inputs, and pull again."


class Inputs(NamedTuple):
    slices: list[Slice]  # as this store finds them
    libraries: set[str]  # of the models' quantisers


def own_inputs(store: Volume, spec: Spec) -> Inputs:
    _require_inputs(store, spec)
    libraries: set[str] = set()
    uses = {
        (digest, bool(each.weights.loader)): (digest, each) for each in spec.models for digest in each.weights.artifacts
    }
    for digest, model in uses.values():
        with about(f"Model `{model.name}`"):
            libraries.update(_libraries_to_load(store, digest, model))
    slices = [_recorded_again(store, spec, each) if each.task else _counted(store, each) for each in spec.slices]
    return Inputs(slices, libraries)


def _counted(store: Volume, theirs: Slice) -> Slice:
    if sum(map(len, read_batches(load_artifact(store, theirs.artifact)))) != theirs.rows:
        raise IntegrityError(f"Slice {theirs.name} does not have the rows that the spec says", _DISTRUST)
    return Slice(theirs.name, theirs.artifact, theirs.rows)


def _recorded_again(store: Volume, spec: Spec, theirs: Slice) -> Slice:
    """The author's record of a task names files that would be run, so the installed lm-eval makes its own."""
    task = theirs.task
    assert task
    with store.scratch() as folder:
        for repo, digest in task.data.items():
            if not all(map(is_slice_name, repo.split("/"))):
                raise IntegrityError(f"Slice {theirs.name} names no dataset repo", _DISTRUST)
            if len(task.data) > 1:
                load_artifact(store, digest).get(folder / repo)
        source = next(iter(task.data.values())) if len(task.data) == 1 else str(folder)
        keys = {"source": source, "task": task.name, "shots": task.shots, "first": task.first, "chat": task.chat}
        recipe, evaluator = msgspec.convert(keys, SliceRecipe), load_evaluator(spec.evaluator.name)
        ours = bind_slice(store, theirs.name, recipe, folder, evaluator=evaluator)
    may_differ = theirs.left_out or (ours.task and ours.task.version != task.version)
    if ours.artifact != theirs.artifact and not may_differ:
        raise IntegrityError(f"Slice {theirs.name} does not hold the documents of `{task.name}`", _DISTRUST)
    if _absent(store, load_artifact(store, theirs.artifact)):
        raise BadInputError(f"Here `{task.name}` gives other rows than slice {theirs.name} has", _ASK_FOR_INPUTS)
    return replace(_counted(store, theirs), task=ours.task)


def _require_inputs(store: Volume, spec: Spec) -> None:
    """Or name all that is missing."""
    missing: dict[Digest, list[str]] = {}
    for model in spec.models:
        for digest in model.weights.artifacts:
            if digest not in missing and not _weights_are_here(store, load_artifact(store, digest), model):
                missing[digest] = list(_files_lines(store, load_artifact(store, digest), f"model {model.name}"))
    for each in spec.slices:
        for repo, digest in each.task.data.items() if each.task else ():
            if _absent(store, artifact := load_artifact(store, digest)):
                missing[digest] = list(_files_lines(store, artifact, f"dataset {repo}"))
        if not each.task and not _slice_is_here(store, artifact := load_artifact(store, each.artifact), _MOST_STEPS):
            missing[each.artifact] = list(_slice_lines(store, artifact, each.name))
    if missing:
        raise BadInputError(
            "\n".join(
                ["This store lacks inputs of the result:", *(line for each in missing.values() for line in each)]
            ),
            hint=f"`artstore add` your own copy of each. {_ASK_FOR_INPUTS}",
        )


def _absent(store: Volume, artifact: Artifact) -> list[Entry]:
    return [entry for entry in artifact.manifest.files if blob_size(store, entry.digest) is None]


def _ancestors(store: Volume, artifact: Artifact) -> list[Artifact]:
    found, generation = [], [artifact]
    for _ in range(_MOST_STEPS):
        parents = dict.fromkeys(parent for each in generation for parent in each.parents)
        generation = [each for parent in parents if (each := find_artifact(store, parent))]
        found += generation
    return found


def _weights_are_here(store: Volume, artifact: Artifact, model: Model) -> bool:
    """A file from a training loop, say, is converted as it was for the author."""
    for original in _ancestors(store, artifact):
        if _absent(store, artifact) and not _absent(store, original):
            with suppress(BadInputError):
                _standard_form(store, original, model, is_adapter=artifact.digest == model.weights.adapter)
    return not _absent(store, artifact)


def _standard_form(store: Volume, artifact: Artifact, model: Model, *, is_adapter: bool) -> Standard:
    if is_adapter:
        return Standardiser(store).adapter(find_adapter(store, artifact.digest, store.root))
    return Standardiser(store).checkpoint(artifact, Overrides(as_saved=model.weights.loader is not None))


def _libraries_to_load(store: Volume, digest: Digest, model: Model) -> Sequence[str]:
    """Refuses what `prepare` would have refused, converted or left out, such as pickles and code."""
    artifact = load_artifact(store, digest)
    standard = _standard_form(store, artifact, model, is_adapter=digest == model.weights.adapter)
    if further := {entry.path for entry in set(artifact.manifest.files) - set(standard.artifact.manifest.files)} - {
        CONFIG
    }:
        raise BadInputError(
            f"{short(digest)} is not in the form that `prepare` gives a model, since it has {min(further)}",
            hint="It is not loaded. Ask the author for a run with your version of artstore.",
        )
    if standard.quantiser:
        standard.quantiser.require_library()
    return standard.quantiser.libraries if standard.quantiser else ()


def _files_lines(store: Volume, artifact: Artifact, name: str) -> Iterator[str]:
    yield f"{name} ({artifact.kind} {short(artifact.digest)}) needs:"
    absent = _absent(store, artifact)
    yield from map(_file_line, absent[:_MOST_FILES])
    if absent[_MOST_FILES:]:
        yield f"  and more, which `artstore show {short(artifact.digest)}` lists"
    yield from _origin_lines(store, artifact)


def _file_line(entry: Entry) -> str:
    return f"  {entry.path}, {size(entry.size)}, SHA-256 {to_hex(entry.digest)}"


def _origin_lines(store: Volume, artifact: Artifact) -> Iterator[str]:
    origins = [origin for each in (artifact, *_ancestors(store, artifact)) for origin in each.origins]
    yield from (f"  its author had it from here: artstore add {shlex.quote(origin)}" for origin in origins[:1])


def _slice_is_here(store: Volume, artifact: Artifact, steps: int) -> bool:
    for source in artifact.sources if steps else ():
        if _absent(store, artifact) and _can_be_cut(source) and (copy := _copy_of(store, source, steps)):
            with suppress(BadInputError, ValueError):
                bind_slice(store, short(artifact.digest), recipe_again(source, copy.digest), store.root)
    return not _absent(store, artifact)


def _can_be_cut(source: SliceSource) -> bool:
    return bool(source.digest) and not source.withheld and not names_other_files(source)


def _copy_of(store: Volume, source: SliceSource, steps: int) -> Artifact | None:
    assert source.digest
    if named := find_artifact(store, source.digest):
        return named if _slice_is_here(store, named, steps - 1) else None
    if blob_size(store, source.digest) is None:
        return None
    held = ((each, entry) for each in all_artifacts(store) for entry in each.manifest.files)
    artifact, entry = next((pair for pair in held if pair[1].digest == source.digest), (None, None))
    return subset(store, artifact, lambda paths: [entry.path]) if artifact and entry else None


def _slice_lines(store: Volume, artifact: Artifact, name: str) -> Iterator[str]:
    yield f"slice {name} ({short(artifact.digest)}) needs:"
    source = next(iter(artifact.sources), None)
    if source and source.digest:
        extent = f", {size(source.size)}" if source.size else ""
        yield f"  {source.name or 'its source'}{extent}, SHA-256 {to_hex(source.digest)}"
        yield from _origin_lines(store, artifact)
    if not (source and _can_be_cut(source)) or _copy_of(store, source, _MOST_STEPS):
        lacking = (
            f", and the author's {listed([f'`{key}`' for key in source.withheld])}"
            if source and source.withheld
            else ""
        )
        keys = f"the keys in `artstore show {short(artifact.digest)}`{lacking}" if source else "the author's keys"
        yield f"  to be cut by `artstore slice`, from the author's data with {keys}"
