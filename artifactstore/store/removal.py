"""`rm`: forgets artifacts and specs, unless something that stays needs them. Only gc frees their bytes."""

import os
import time
from collections.abc import Iterable, Sequence

from artifactstore.store.catalogue import ARTIFACTS, artifact_folder, digests_in, has_artifact
from artifactstore.store.disk import exists, flush_each, list_folder, read_file, unique_path
from artifactstore.store.graph import Graph
from artifactstore.store.refs import has_spec_records
from artifactstore.store.spec_layout import SPECS, SpecPaths, retired
from artifactstore.store.specs import identify
from artifactstore.store.turns import collectors_turn
from artifactstore.store.view import viewed
from artifactstore.store.volume import Volume
from manifests.codec import Record, encode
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
    with collectors_turn(volume.disk) as lease:
        _require_unneeded(Graph(volume), targets, refs)
        if used := [approval for spec in specs for approval in digests_in(volume, SpecPaths(spec).runs)]:
            volume.publish({retired(approval): encode(Record()) for approval in used})
        discard(volume, lease.folder, SPECS, (SpecPaths(digest).folder for digest in specs))
        discard(volume, lease.folder, ARTIFACTS, map(artifact_folder, targets))
    return list(targets)


def discard(volume: Volume, trash: str, parent: str, folders: Iterable[str]) -> None:
    """Take folders out of `parent` for good, so that a power cut cannot bring them back without what they point to."""
    if exists(volume.path(parent)):
        for folder in filter(exists, map(volume.path, folders)):
            os.rename(folder, unique_path(trash))
        flush_each([volume.path(parent)])


def _require_unneeded(graph: Graph, targets: dict[Digest, str], refs: Sequence[str]) -> None:
    kept, in_view = graph.kept(without=targets), viewed(graph.volume)
    for digest, ref in targets.items():
        _require_last_name(graph, digest, refs)
        users = [graph.describe(child) for child in sorted(kept) if digest in graph.artifacts[child].parents]
        users += [
            graph.describe(spec)
            for spec, held in graph.specs.items()
            if spec not in targets and digest in (reference.digest for reference in held.required)
        ]
        if users:
            raise BadInputError(f"{ref} is still needed by {', '.join(users)}", hint="Remove those first, or with it.")
        if digest in in_view and not in_view[digest].abandoned(graph.volume.disk):
            raise ArtstoreError(f"{ref} is in use by {in_view[digest].holder}", hint=_IN_USE_HINT)


def _require_last_name(graph: Graph, digest: Digest, refs: Sequence[str]) -> None:
    """Whoever removes `old` may not know that `best` has the same content."""
    labels = graph.labels.get(digest, [])
    given = {ref.removeprefix("store:").partition("@")[0] for ref in refs}
    others = [label for label in labels if "@" not in label and label not in given]
    if others and given.intersection(label.partition("@")[0] for label in labels):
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
    folders = [volume.path(paths.run(approval).attempts) for approval in digests_in(volume, paths.runs)]
    attempts = [f"{folder}/{name}" for folder in folders for name in list_folder(folder) if not name.startswith(".")]
    beats = [f"{attempt}/beat" for attempt in attempts if not exists(f"{attempt}/ended.json")]
    return {beat: read_file(beat) for beat in beats if exists(beat)}
