"""`rm` forgets artifacts and specs that nothing else needs, and that are not in use. gc then frees their blobs."""

import os
import time
from collections.abc import Sequence

from artifactstore.store import records
from artifactstore.store.artifacts import ARTIFACTS, artifact_folder, digests_in, has_artifact
from artifactstore.store.disk import read_file
from artifactstore.store.gc import discard
from artifactstore.store.graph import Graph
from artifactstore.store.locks import gc_lock
from artifactstore.store.names import name_in
from artifactstore.store.pins import in_use
from artifactstore.store.refs import identify
from artifactstore.store.specs import ATTEMPT_NAME, SPECS, SpecPaths, has_spec_records, retired
from artifactstore.store.volume import Volume
from manifests.codec import Mark
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, BadInputError

BEAT_WAIT = 2.5  # longer than a guardian's pause between heartbeats
_IN_USE_HINT = "Wait for that to end. If it has died elsewhere, the same command goes through in an hour."


def remove(volume: Volume, refs: Sequence[str], *, dry_run: bool = False) -> list[Digest]:
    """Remove all of `refs`, or none."""
    targets = {identify(volume, ref): ref for ref in refs}
    specs = [digest for digest in targets if has_spec_records(volume, digest)]
    for digest, ref in targets.items():
        if digest not in specs and not has_artifact(volume, digest):
            raise BadInputError(f"The spec in {ref} is not in this store", hint="`artstore ls` lists what is there.")
    _require_idle(volume, specs)
    if dry_run:
        _require_unneeded(Graph(volume), targets, refs)
        return list(targets)
    with gc_lock(volume.disk) as lease:
        _require_unneeded(Graph(volume), targets, refs)
        if used := [approval for spec in specs for approval in digests_in(volume, SpecPaths(spec).runs)]:
            volume.publish({retired(approval): records.to_bytes(Mark()) for approval in used})
        discard(volume, lease.folder, SPECS, (SpecPaths(digest).folder for digest in specs))
        discard(volume, lease.folder, ARTIFACTS, map(artifact_folder, targets))
    return list(targets)


def _require_unneeded(graph: Graph, targets: dict[Digest, str], refs: Sequence[str]) -> None:
    kept, held = graph.kept(without=targets), in_use(graph.volume)
    for digest, ref in targets.items():
        _require_last_name(graph, digest, refs)
        users = [graph.describe(child) for child in sorted(kept) if digest in graph.artifacts[child].parents]
        users += [
            graph.describe(spec)
            for spec, holdings in graph.specs.items()
            if spec not in targets and digest in (reference.digest for reference in holdings.required)
        ]
        users += [f"{short(newer)}, which is from a newer artstore" for newer in graph.newer_users(digest, targets)]
        if users:
            raise BadInputError(f"{ref} is still needed by {', '.join(users)}", hint="Remove those first, or with it.")
        if holders := [lease for lease in held.get(digest, ()) if not lease.abandoned(graph.volume.disk)]:
            raise ArtstoreError(f"{ref} is in use by {holders[0].holder}", hint=_IN_USE_HINT)


def _require_last_name(graph: Graph, digest: Digest, refs: Sequence[str]) -> None:
    """Whoever removes `old` may not know that `best` has the same content."""
    labels = graph.labels.get(digest, [])
    given = set(map(name_in, refs))
    others = [label for label in labels if "@" not in label and label not in given]
    if others and given.intersection(map(name_in, labels)):
        raise BadInputError(
            f"The same artifact is also called {', '.join(others)}",
            hint=f"To remove it under all its names, run `artstore rm {short(digest)}`.",
        )


def _require_idle(volume: Volume, specs: Sequence[Digest]) -> None:
    before = {spec: _heartbeats(volume, spec) for spec in specs}
    if any(before.values()):
        time.sleep(BEAT_WAIT)
    for spec in specs:
        if _heartbeats(volume, spec).items() - before[spec].items():
            raise ArtstoreError(
                f"The spec {short(spec)} is running", hint=f"Stop it with `artstore cancel {short(spec)}` first."
            )


def _heartbeats(volume: Volume, spec: Digest) -> dict[str, bytes]:
    """The heartbeat of each attempt that has not ended. It is read, since NFS would answer a stat from its cache."""
    paths = SpecPaths(spec)
    folders = [paths.run(approval).attempts for approval in digests_in(volume, paths.runs)]
    attempts = [volume.path(f"{each}/{name}") for each in folders for name in records.names(volume, each, ATTEMPT_NAME)]
    beats = [f"{attempt}/beat" for attempt in attempts if not os.path.lexists(f"{attempt}/ended.json")]
    return {beat: read_file(beat) for beat in beats if os.path.isfile(beat)}
