"""How often a test slice has been looked at, since each look makes it less of a test."""

from artifactstore import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import SpecPaths
from artifactstore.store.specs import load_spec, stored_specs
from manifests.digest import Digest


def times_evaluated(store: ArtifactStore, slice_artifact: Digest) -> int:
    """The results in this store that cover these very rows."""
    finished = (spec for spec in stored_specs(store) if records.exists(store, SpecPaths(spec).seal))
    return sum(
        any(piece.artifact == slice_artifact for piece in load_spec(store, spec).spec.slices) for spec in finished
    )
