"""The artifacts that `prepare` makes of a checkpoint: the same weights without other files, or converted.

A user names the checkpoint and means these too, or freeing its weights would free nothing.
"""

from collections import defaultdict
from collections.abc import Iterable

from artifactstore.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    WEIGHT_SUFFIXES,
    tokenizer_files,
)
from artifactstore.store.artifacts import CONVERTED, Artifact
from artifactstore.store.graph import Graph
from manifests.artifact import Entry
from manifests.digest import Digest

MODEL_KINDS = ("checkpoint", "adapter")


def weight_files(artifact: Artifact) -> list[Entry]:
    return [entry for entry in artifact.manifest.files if entry.path.endswith(WEIGHT_SUFFIXES)]


class Copies:
    def __init__(self, graph: Graph) -> None:
        self._unnamed: dict[Digest, list[Digest]] = defaultdict(list)  # by what they were made from
        self.made_from: dict[Digest, set[Digest]] = defaultdict(set)  # by copy
        self.conversions: dict[Digest, list[Artifact]] = defaultdict(list)  # by original
        models = [artifact for artifact in graph.artifacts.values() if artifact.kind in MODEL_KINDS]
        for artifact in models:
            converted = {parent for note in artifact.notes if CONVERTED in note.facts for parent in note.parents}
            for original in converted.intersection(artifact.parents):
                self.conversions[original].append(artifact)
        for artifact in models:
            for parent in filter(None, map(graph.artifacts.get, artifact.parents)):
                if self._adds_nothing(artifact, parent):
                    self.made_from[artifact.digest].add(parent.digest)
                    self._unnamed[parent.digest] += [] if artifact.digest in graph.labels else [artifact.digest]

    def of(self, artifacts: Iterable[Digest]) -> list[Digest]:
        """Those without a name that were made from these alone, or from their copies."""
        found, pending = [], list(artifacts)
        known = set(pending)
        for source in pending:
            for copy in self._unnamed.get(source, ()):
                if copy not in known and self.made_from[copy] <= known:
                    known.add(copy)
                    found.append(copy)
                    pending.append(copy)
        return found

    def _adds_nothing(self, child: Artifact, parent: Artifact) -> bool:
        """Apart from the settings and the tokenizer that a recipe may give it."""
        sources = (parent, *self.conversions.get(parent.digest, ()))
        inherited = {entry.digest for source in sources for entry in source.manifest.files}
        own = [entry.path for entry in child.manifest.files if entry.digest not in inherited]
        settings = {CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, *tokenizer_files(own)}
        return bool(weight_files(child)) and settings.issuperset(own)
