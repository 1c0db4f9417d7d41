"""How fresh a slice is as a test: whether the models trained on it, and how often it has been looked at."""

from artifactstore.slices.stored import content_key, read_rows
from artifactstore.store.core import ArtifactStore
from artifactstore.store.specs import is_sealed, load_spec, stored_specs
from artifactstore.text import count
from manifests.digest import Digest
from manifests.errors import ArtstoreError
from manifests.spec import HeldOut


def times_evaluated(store: ArtifactStore, slice_artifact: Digest) -> int:
    """The results in this store that cover these rows or a part of them, under any ids and with any columns."""
    finished = (spec for spec in stored_specs(store) if is_sealed(store, spec))
    results = [{piece.artifact for piece in load_spec(store, spec).spec.slices} for spec in finished]
    others = set().union(*results) - {slice_artifact}
    ours = _contents(store, slice_artifact) if others else set()
    alike = {slice_artifact, *(other for other in others if _mostly_shared(ours, _contents(store, other)))}
    return sum(bool(slices & alike) for slices in results)


def _contents(store: ArtifactStore, slice_artifact: Digest) -> set[bytes]:
    """Nothing, for a slice that was pulled without its rows or is damaged. That one is known by its digest alone."""
    try:
        return {key for row in read_rows(store.resolve(slice_artifact)) if (key := content_key(row))}
    except ArtstoreError:
        return set()


def _mostly_shared(ours: set[bytes], theirs: set[bytes]) -> bool:
    """More than half of the smaller, since unrelated slices may share a few rows of boilerplate."""
    return 2 * len(ours & theirs) > min(len(ours), len(theirs))


def held_out_finding(found: HeldOut | None) -> str:
    if found is None:
        return "not checked, since no training data is known"
    equal = f"{count(found.equal_rows, 'equal row')}" + {"drop": " dropped", "allow": " ALLOWED"}.get(found.action, "")
    runs = f"{count(found.rows_with_shared_runs, 'row')} with a shared run of {found.run_length} scored tokens"
    return f"checked against {count(len(found.training), 'training slice')}: {equal}, {runs}"
