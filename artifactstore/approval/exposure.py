"""How fresh a slice is as a test: whether the models trained on it, and how often it has been looked at."""

from artifactstore import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import SpecPaths
from artifactstore.store.specs import load_spec, stored_specs
from artifactstore.text import count
from manifests.digest import Digest
from manifests.spec import HeldOut


def times_evaluated(store: ArtifactStore, slice_artifact: Digest) -> int:
    """The results in this store that cover these very rows."""
    finished = (spec for spec in stored_specs(store) if records.exists(store, SpecPaths(spec).seal))
    return sum(
        any(piece.artifact == slice_artifact for piece in load_spec(store, spec).spec.slices) for spec in finished
    )


def held_out_finding(found: HeldOut | None) -> str:
    if found is None:
        return "not checked, since no training data is known"
    equal = f"{count(found.equal_rows, 'equal row')}" + {"drop": " dropped", "allow": " ALLOWED"}.get(found.action, "")
    runs = f"{count(found.rows_with_shared_runs, 'row')} with a shared run of {found.run_length} scored tokens"
    return f"checked against {count(len(found.training), 'training slice')}: {equal}, {runs}"
