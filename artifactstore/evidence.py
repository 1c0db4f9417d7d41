"""Which results are about an artifact: for `results --model` and `--slice`, and for `tag --because`.

A spec seldom names the very artifact that the user knows, since `prepare` leaves out what loading does not need.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import cache

from artifactstore.listing import Line, all_outcomes, artifacts_of
from artifactstore.models.lineage import weight_blobs
from artifactstore.results.find import SealedResult
from artifactstore.results.gate import met_by
from artifactstore.specs.history import model_sources
from artifactstore.store import records
from artifactstore.store.artifacts import Artifact, find_artifact
from artifactstore.store.refs import every_version, is_every_version, resolve
from artifactstore.store.specs import load_spec
from artifactstore.store.volume import Volume
from artifactstore.text import listed
from manifests.digest import Digest, short
from manifests.errors import BadInputError, GateError
from manifests.spec import Model, Weights

Matches = Callable[[str, Iterable[str]], bool]  # is given a model's or a slice's name in a spec, and its artifacts


def results(store: Volume, model: str | None, data: str | None) -> list[Line]:
    """Every comparison, or those with this model's weights on either side, and on this slice or one cut from it."""
    found = all_outcomes(store)
    is_model = _matching(store, model, {name for each in found for name in each.models}, _weights, _weights)
    is_slice = _matching(store, data, {name for each in found for name in each.slices}, _itself, _with_parents)
    return [
        line
        for outcome in found
        for line in outcome.lines
        if any(is_model(name, outcome.models.get(name, ())) for name in (line.baseline, line.candidate))
        if is_slice(line.slice, outcome.slices.get(line.slice, ()))
    ]


def require_met_for(store: Volume, sealed: SealedResult, artifact: Artifact, ref: str) -> None:
    """Refuse unless the result met its gate for this very model, with nothing about it changed by the recipe."""
    result, label = sealed.result, f"spec {short(sealed.result.spec)}"
    if not result.gate:
        raise BadInputError(f"The {label} has no gate, so it is no reason for a name", "Tag without --because.")
    sealed.require_gate_met()
    spec, sources = load_spec(store, result.spec).spec, model_sources(store, result.spec)
    passed = met_by(spec, result)
    same = [each for each in spec.models if any(_holds(store, artifact, own) for own in artifacts_of(each, sources))]
    if any(each.name in passed and _is_as_stored(each) for each in same):
        return
    hint = f"It is met for {listed(passed)}."
    if not same:
        raise BadInputError(f"{ref} is not among the models of {label}", hint.replace("It", "Its gate", 1))
    if altered := [each.name for each in same if each.name in passed]:
        raise GateError(f"The gate of {label} is met for {listed(altered)}, which is {ref} with other settings")
    raise GateError(f"The gate of {label} is not met for {ref}, which is {listed([m.name for m in same])} there", hint)


def _is_as_stored(model: Model) -> bool:
    own = model.weights
    return own == Weights(own.checkpoint, own.adapter, loader=own.loader)


def _holds(store: Volume, artifact: Artifact, evaluated: Digest) -> bool:
    """Whether it has the same weights, and every other file that was read."""
    if (read := find_artifact(store, evaluated)) is None:
        return False
    return _weights(read) == _weights(artifact) and _blobs(read) <= _blobs(artifact)


def _matching(
    store: Volume,
    ref: str | None,
    names: Collection[str],
    wanted_of: Callable[[Artifact], set[Hashable]],
    found_of: Callable[[Artifact], set[Hashable]],
) -> Matches:
    """What is no ref may be a name that recipes have used."""
    if ref is None:
        return lambda name, digests: True
    try:
        wanted = {key for artifact in _artifacts(store, ref) for key in wanted_of(artifact)}
    except BadInputError:
        if ref not in names:
            raise
        return lambda name, digests: name == ref

    @cache
    def is_wanted(digest: Digest) -> bool:
        with records.passing_over():
            return bool((artifact := find_artifact(store, digest)) and wanted & found_of(artifact))
        return False

    return lambda name, digests: any(map(is_wanted, digests))


def _artifacts(store: Volume, ref: str) -> list[Artifact]:
    if not is_every_version(ref):
        return [resolve(store, ref)]
    return [artifact for tag in every_version(store, ref) if (artifact := find_artifact(store, tag.digest))]


def _weights(artifact: Artifact) -> set[Hashable]:
    return {frozenset(weight_blobs(artifact)) or artifact.digest}


def _blobs(artifact: Artifact) -> set[Digest]:
    return {entry.digest for entry in artifact.manifest.files}


def _itself(artifact: Artifact) -> set[Hashable]:
    return {artifact.digest}


def _with_parents(artifact: Artifact) -> set[Hashable]:
    return {artifact.digest, *artifact.parents}
