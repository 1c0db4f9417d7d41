"""A source as a recipe names it: a path beside the recipe, `store:NAME`, `sha256:…` or `hf://…`."""

import re
from pathlib import Path

from artifactstore.store.artifact import Artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.store.scan import Select
from manifests.digest import PREFIX


def stored_ref(source: str) -> str | None:
    """The ref in a source that names something already stored."""
    return source.removeprefix("store:") if source.startswith(("store:", PREFIX)) else None


def has_wildcard(source: str) -> bool:
    return any(character in source for character in "*?[")


def natural_order(path: str) -> tuple[list[str | int], str]:
    """A sort key for what a pattern matches: part-2 comes before part-10."""
    pieces = re.split(r"(\d+)", path)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], path


def bind(store: ArtifactStore, source: str, folder: Path, select: Select | None = None) -> Artifact:
    """Store a source, or only the files of it that `select` picks, so that a spec can name it by digest."""
    if (ref := stored_ref(source)) is not None:
        artifact = store.resolve(ref)
        return store.subset(artifact, select) if select else artifact
    return store.add(source if source.startswith("hf://") else folder / Path(source).expanduser(), select=select)
