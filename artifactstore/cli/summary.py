"""What the commands say of an artifact, a model or a gate in short."""

from collections.abc import Mapping, Sequence
from typing import Any

from artifactstore.api import Artifact
from artifactstore.text import count, number, with_short_commits
from manifests.digest import PREFIX, Digest, short
from manifests.slice_source import SOURCE

_OF_TRAINING = {"step": "step", "training_loss": "training loss", "run": "run"}
_COUNTED = {"parameters": "parameter", "rows": "row", "tokens": "token"}


def summary_of(artifact: Artifact, names: Sequence[str]) -> dict[str, Any]:
    """An artifact's facts stand beside its other fields, and give way to them."""
    own = {
        "digest": artifact.digest,
        "kind": artifact.kind,
        "names": names,
        "added": artifact.added,
        "size": artifact.manifest.size,
        "file_count": len(artifact.manifest.files),
        "parents": artifact.parents,
        "withdrawn_parents": artifact.withdrawn_parents,
        "origins": artifact.origins,
        "only_named": artifact.only_named,
        "pruned": artifact.pruned,
    }
    return own | artifact.facts | ({SOURCE: artifact.sources[0]} if artifact.sources else {}) | own


def gate_words(gate: str | None) -> str:
    """One that failed must catch the eye."""
    return gate.upper() if gate in ("not met", "unchecked") else gate or "-"


def source_words(name: str, source: str | None) -> list[str]:
    """Where a model is from, unless its name says as much."""
    source = with_short_commits(source or name).removeprefix("store:")
    source = short(Digest(source)) if source.startswith(PREFIX) else source
    return [] if name.endswith((source, source.replace("@", "."))) else [source]


def training(facts: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """The run is left out where a name says as much."""
    shown = {fact: facts[fact] for fact in _OF_TRAINING if fact in facts}
    if any(name.partition("@")[0] == shown.get("run") for name in names):
        del shown["run"]
    return [f"{_OF_TRAINING[fact]} {number(value)}" for fact, value in shown.items()]


def gist(summary: dict[str, Any]) -> str:
    """The few facts that tell an artifact from its neighbours."""
    parts = training(summary, summary["names"])
    parts += [str(summary[fact]) for fact in ("architecture", "method") if summary.get(fact)]
    parts += [f"rank {summary['rank']}"] if "rank" in summary else []
    parts += [count(summary[fact], noun) for fact, noun in _COUNTED.items() if isinstance(summary.get(fact), int)]
    parts += [str(summary["dtype"])] if "dtype" in summary else []
    parts += ["pruned" if summary["pruned"] else "only named"] if summary["only_named"] else []
    return ", ".join(parts)
