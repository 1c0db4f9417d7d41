"""`lineage`: what an artifact or a spec was made from, and what has used it, as two trees."""

from collections import defaultdict
from collections.abc import Mapping

import msgspec

from artifactstore.store.graph import Graph, mentions
from artifactstore.store.volume import Volume
from manifests.digest import PREFIX, Digest
from manifests.references import Reference

WITHDRAWN = "withdrawn parent"


class Relative(msgspec.Struct, frozen=True):
    """One line of a tree, which is listed depth first."""

    digest: Digest
    kind: str  # an artifact's kind, "spec", or "absent" for a parent that is not in this store
    names: list[str]
    role: str  # what the earlier of it and `of` is to the later
    of: Digest
    depth: int
    repeated: bool  # listed before, with its own relatives


class Lineage(msgspec.Struct, frozen=True):
    digest: Digest
    kind: str
    names: list[str]
    made_from: list[Relative]
    used_by: list[Relative]


def lineage(volume: Volume, digest: Digest) -> Lineage:
    graph = Graph(volume)
    sources: dict[Digest, list[Reference]] = defaultdict(list)
    for child, artifact in graph.artifacts.items():
        sources[child] += [Reference("parent", parent) for parent in artifact.parents]
        sources[child] += [Reference(WITHDRAWN, parent) for parent in artifact.withdrawn_parents]
    for spec, held in graph.specs.items():
        sources[spec] += held.inputs
        for result in held.results:
            sources[result.digest].append(Reference("spec", spec))
    users: dict[Digest, list[Reference]] = defaultdict(list)
    for user, used in sources.items():
        for role, source in used:
            users[source].append(Reference(role, user))
    trees = _tree(graph, digest, sources), _tree(graph, digest, users)
    shown = {digest, *(relative.digest for tree in trees for relative in tree)}
    for about, fault in graph.faults.items():  # a tree with a branch left out would mislead
        if about in shown or (
            about.startswith(PREFIX) and any(mentions(volume, Digest(about), each) for each in shown)
        ):
            raise fault
    return Lineage(digest, _kind(graph, digest), graph.labels.get(digest, []), *trees)


def _tree(graph: Graph, top: Digest, edges: Mapping[Digest, list[Reference]]) -> list[Relative]:
    def branches(of: Digest, depth: int) -> list[tuple[Reference, Digest, int]]:
        return [(edge, of, depth) for edge in reversed(dict.fromkeys(edges.get(of, [])))]

    # Not recursive: a training run may be a chain of thousands of checkpoints.
    tree, seen, pending = [], {top}, branches(top, 1)
    while pending:
        (role, digest), of, depth = pending.pop()
        names = graph.labels.get(digest, [])
        tree.append(Relative(digest, _kind(graph, digest), names, role, of, depth, repeated=digest in seen))
        if digest not in seen and role != WITHDRAWN:
            seen.add(digest)
            pending += branches(digest, depth + 1)
    return tree


def _kind(graph: Graph, digest: Digest) -> str:
    if digest in graph.artifacts:
        return graph.artifacts[digest].kind
    return "spec" if digest in graph.specs else "absent"
