"""The steps about what a spec was run on: its inputs' bytes, their lineage, and whether its slices were held out."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress

from artifactstore.approval.exposure import held_out_finding, times_evaluated
from artifactstore.audit.findings import Input, Step
from artifactstore.store.artifact import Artifact
from artifactstore.store.blobs import faults_of
from artifactstore.store.catalogue import find_artifact, load_artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.text import count, size
from manifests.digest import Digest, short
from manifests.errors import IntegrityError
from manifests.references import references
from manifests.spec import Slice, Spec


def hash_artifacts(store: ArtifactStore, artifacts: Mapping[str, Artifact]) -> set[Digest]:
    """Hash every file in full, past any cache. Returns the artifacts that were pulled without theirs."""
    sizes = {entry.digest: entry.size for artifact in artifacts.values() for entry in artifact.manifest.files}
    faults, only_named = faults_of(store, "Hashing", sizes), set()
    for label, artifact in artifacts.items():
        for entry in artifact.manifest.files:
            if faults.get(entry.digest) == "missing" and artifact.only_named:
                only_named.add(artifact.digest)
            elif fault := faults.get(entry.digest):
                raise IntegrityError(f"{entry.path} of {label} is {fault}")
    return only_named


def check_inputs(store: ArtifactStore, spec: Spec) -> list[Input]:
    roles: dict[Digest, list[str]] = {}
    for role, digest in references(spec):
        roles.setdefault(digest, []).append(role)
    artifacts = {f"{roles[digest][0]} ({short(digest)})": load_artifact(store, digest) for digest in roles}
    only_named = hash_artifacts(store, artifacts)
    return [
        Input(each.digest, roles[each.digest], each.manifest.size, hashed=each.digest not in only_named)
        for each in artifacts.values()
    ]


def inputs_step(inputs: list[Input]) -> Step:
    named = sum(not each.hashed for each in inputs)
    details = tuple(
        f"{'hashed    ' if each.hashed else 'only named'}  {short(each.digest)}  {_roles(each)}, {size(each.size)}"
        for each in inputs
    )
    if named:
        summary = f"{len(inputs) - named:,} hashed; {named:,} only named, by manifests whose files are not here"
        return Step("inputs", "note", summary, details)
    return Step("inputs", "ok", f"all {len(inputs):,} hashed in full", details)


def lineage_step(store: ArtifactStore, inputs: list[Input]) -> Step:
    details = tuple(_lineage(store, inputs))
    summary = "as recorded when the inputs were stored; no signature covers it" if details else "none is recorded"
    return Step("lineage", "ok", summary, details)


def held_out_step(store: ArtifactStore, spec: Spec) -> Step:
    checked = [piece.held_out for piece in spec.slices if piece.held_out]
    overlaps = sum(bool(each.rows_with_shared_runs or (each.equal_rows and each.action == "allow")) for each in checked)
    summary = f"{len(checked):,} of {count(len(spec.slices), 'slice')} checked against training data"
    summary += f"; {overlaps:,} with rows that overlap it" if overlaps else ""
    details = tuple(line for piece in spec.slices for line in _held_out(store, piece))
    return Step("held out", "ok" if len(checked) == len(spec.slices) and not overlaps else "note", summary, details)


def _roles(each: Input) -> str:
    first, *others = each.roles
    return f"{first} (and {count(len(others), 'other use')})" if others else first


def _lineage(store: ArtifactStore, inputs: list[Input]) -> Iterator[str]:
    labels = {each.digest: each.roles[0] for each in inputs}
    pending = deque(load_artifact(store, digest) for digest in labels)
    while pending:
        artifact = pending.popleft()
        for parent in artifact.parents:
            if parent not in labels:
                found = find_artifact(store, parent)
                labels[parent] = f"{found.kind} {short(parent)}" if found else f"{short(parent)} (not in this store)"
                pending += [found] if found else []
            yield f"{labels[artifact.digest]} was made from {labels[parent]}"
        yield from (f"{labels[artifact.digest]} came from {origin}" for origin in artifact.origins)


def _held_out(store: ArtifactStore, piece: Slice) -> Iterator[str]:
    yield f"{piece.name}: {held_out_finding(piece.held_out)}"
    if piece.role == "test":
        seen = "damage elsewhere in this store hides how often it was evaluated"
        with suppress(IntegrityError):
            seen = f"this store has evaluated it {count(times_evaluated(store, piece.artifact), 'time')}"
        yield f"{piece.name} is a test slice: {seen}"
