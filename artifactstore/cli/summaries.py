"""Artifacts and specs in brief, as `add`, `ls` and `show` print them."""

from collections.abc import Sequence
from typing import Any

from artifactstore import Store
from artifactstore.store.artifact import Artifact
from artifactstore.store.specs import sealed_digest
from artifactstore.text import count
from manifests.spec import SpecDocument

_COUNTED = {"parameters": "parameter", "rows": "row", "tokens": "token"}


def artifact_summary(artifact: Artifact, names: Sequence[str]) -> dict[str, Any]:
    """An artifact's facts stand beside its other fields, and give way to them."""
    own = {
        "digest": artifact.digest,
        "kind": artifact.kind,
        "names": names,
        "size": artifact.manifest.size,
        "file_count": len(artifact.manifest.files),
        "parents": artifact.parents,
        "origins": artifact.origins,
        "only_named": artifact.only_named,
    }
    return own | artifact.facts | own


def spec_summary(store: Store, document: SpecDocument) -> dict[str, Any]:
    return {
        "digest": document.digest,
        "kind": "spec",
        "evaluator": document.spec.evaluator.name,
        "models": [model.name for model in document.spec.models],
        "slices": [piece.name for piece in document.spec.slices],
        "cells": len(document.spec.cells),
        "result": sealed_digest(store, document.digest),
    }


def gist(summary: dict[str, Any]) -> str:
    """The few facts that tell an artifact from its neighbours."""
    parts = [str(summary[fact]) for fact in ("architecture", "method") if summary.get(fact)]
    parts += [f"rank {summary['rank']}"] if "rank" in summary else []
    parts += [count(summary[fact], noun) for fact, noun in _COUNTED.items() if isinstance(summary.get(fact), int)]
    parts += [str(summary["dtype"])] if "dtype" in summary else []
    parts += ["only named"] if summary["only_named"] else []
    return ", ".join(parts)
