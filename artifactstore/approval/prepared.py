"""Only a spec that this store prepared can be approved and run here, so its counts and findings are the store's own."""

from collections.abc import Iterator
from pathlib import Path

from artifactstore.approval.differences import differences
from artifactstore.store import records
from artifactstore.store.core import ArtifactStore
from artifactstore.store.spec_layout import SpecPaths
from artifactstore.store.specs import load_spec, stored_specs
from manifests.codec import fingerprint
from manifests.digest import Digest, short, to_hex
from manifests.errors import NotApprovedError
from manifests.run import Prepared
from manifests.spec import SpecDocument


def record_prepared(store: ArtifactStore, document: SpecDocument, recipe: Path) -> SpecDocument | None:
    """Store a spec as the newest of its recipe. Returns the one that the recipe gave before, if any."""
    paths, recipe_id = SpecPaths(document.digest), fingerprint(ascii(str(recipe.resolve())))
    earlier = [(mark.number, spec) for spec, mark in _all_marks(store) if mark.recipe == recipe_id]
    number, previous = max(earlier, default=(-1, None))
    store.publish({paths.spec: document.data})
    if previous != document.digest:
        mark = Prepared(recipe_id, number + 1, label=f"{recipe.resolve().parent.name}/{recipe.name}")
        records.create(store, f"{paths.prepared}/{to_hex(recipe_id)}.{mark.number}", mark)
    return load_spec(store, previous) if previous else None


def marks(store: ArtifactStore, spec: Digest) -> list[Prepared]:
    folder = SpecPaths(spec).prepared
    found = (records.read(store, f"{folder}/{name}", Prepared) for name in sorted(records.names(store, folder)))
    return [mark for mark in found if mark]


def newest_specs(store: ArtifactStore) -> set[Digest]:
    """The spec that each recipe gave last."""
    in_order = sorted(_all_marks(store), key=lambda pair: pair[1].number)
    return set({mark.recipe: spec for spec, mark in in_order}.values())


def earlier_specs(store: ArtifactStore, spec: Digest) -> list[Digest]:
    """What the recipes behind this spec gave before it."""
    numbers = {mark.recipe: mark.number for mark in sorted(marks(store, spec), key=lambda mark: mark.number)}
    earlier = {other for other, mark in _all_marks(store) if mark.number < numbers.get(mark.recipe, -1)}
    return sorted(earlier - {spec})


def require_prepared(store: ArtifactStore, document: SpecDocument) -> None:
    if marks(store, document.digest):
        return
    message = f"This store did not prepare spec {short(document.digest)}"
    if others := {spec for spec, _ in _all_marks(store)}:
        changes = {spec: differences(load_spec(store, spec), document) for spec in sorted(others)}
        nearest = min(changes, key=lambda spec: len(changes[spec]))
        message = "\n".join(
            [f"{message}. It differs from {short(nearest)}, the nearest that it did:", *changes[nearest]]
        )
    raise NotApprovedError(message, hint="Change the recipe rather than the spec, then run `artstore prepare`.")


def _all_marks(store: ArtifactStore) -> Iterator[tuple[Digest, Prepared]]:
    return ((spec, mark) for spec in stored_specs(store) for mark in marks(store, spec))
