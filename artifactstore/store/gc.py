"""`rm` forgets artifacts and specs that nothing else needs, and gc frees what nothing needs or dead processes left.

gc deletes nothing stored unless it can read every record that may name a blob. Records go before the blobs that they
point to, so that whatever is visible after a crash is still whole. Both need a little space to start, and a full disk
is when they are wanted, so some is held back for them.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from artifactstore.store import records
from artifactstore.store.artifacts import ARTIFACTS, ONLY_NAMED, PRUNED, artifact_folder, digests_in, has_artifact
from artifactstore.store.blobs import BLOBS, DAMAGED, PACKED, blob_name, fault_of, flush_blobs, packed_name, plain_file
from artifactstore.store.cache import STAMPS
from artifactstore.store.chains import Chains
from artifactstore.store.disk import exists, flush_each, list_folder, read_file, unique_path
from artifactstore.store.graph import Graph
from artifactstore.store.locks import Lease, gc_lock
from artifactstore.store.pins import in_use
from artifactstore.store.refs import identify
from artifactstore.store.specs import ATTEMPT_NAME, CHUNKS, SPECS, SpecPaths, has_spec_records, retired
from artifactstore.store.volume import Volume
from manifests.codec import Mark
from manifests.digest import Digest, short, to_hex
from manifests.errors import DISK_FULL, ArtstoreError, BadInputError
from manifests.references import references

BEAT_WAIT = 2.5  # longer than a guardian's pause between heartbeats
_IN_USE_HINT = "Wait for that to end. If it has died elsewhere, the same command goes through in an hour."

RESERVE = "reserve"
RESERVE_BYTES = 4 << 20
WORTH_RESERVING = 64 << 20  # a store that has never been given this much at once is not what fills a disk

T = TypeVar("T")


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
        _discard(volume, lease.folder, SPECS, (SpecPaths(digest).folder for digest in specs))
        _discard(volume, lease.folder, ARTIFACTS, map(artifact_folder, targets))
    return list(targets)


def _discard(volume: Volume, trash: str, parent: str, folders: Iterable[str]) -> None:
    """Take folders out of `parent` for good, so that a power cut cannot bring them back without what they point to."""
    if exists(volume.path(parent)):
        for folder in filter(exists, map(volume.path, folders)):
            os.rename(folder, unique_path(trash))
        flush_each([volume.path(parent)])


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
    folders = [paths.run(approval).attempts for approval in digests_in(volume, paths.runs)]
    attempts = [volume.path(f"{each}/{name}") for each in folders for name in records.names(volume, each, ATTEMPT_NAME)]
    beats = [f"{attempt}/beat" for attempt in attempts if not os.path.lexists(f"{attempt}/ended.json")]
    return {beat: read_file(beat) for beat in beats if os.path.isfile(beat)}


class Collected(msgspec.Struct, frozen=True):
    dry_run: bool
    artifacts: list[Digest]  # token tables and results that no spec needs any more
    cells: int  # folders of chunks
    blobs: int
    leftovers: int  # folders of dead processes, and damaged files that were set aside
    bytes: int


class Needs:
    """The blobs of these artifacts and of every spec. It raises unless each record that may name one can be read."""

    def __init__(self, graph: Graph, artifacts: Iterable[Digest], command: str) -> None:
        volume = graph.volume
        volume.read_format()  # it may have been raised since the store was opened
        self.cells = {key for held in graph.specs.values() for key in held.cell_keys}
        self.held = {digest for held in graph.specs.values() for digest in held.pulled}
        for key in self.cells:
            with graph.noting_faults(key):
                self.held.update(graph.chunk_blobs(key))
        whole = (graph.artifacts[digest] for digest in artifacts if not graph.artifacts[digest].pruned)
        self.held.update(blob.digest for artifact in whole for blob in references(artifact.manifest))
        twice = (digest for digest in digests_in(volume, PACKED) if plain_file(volume, digest))
        self.redundant = [digest for digest in twice if not fault_of(volume, digest)]  # packed files, after a crash
        self.chains = Chains(volume, without=self.redundant)
        self.blobs = self.held | self.chains.below(self.held)
        for fault in (
            *graph.faults.values(),
            *(self.chains.faults[blob] for blob in self.blobs & set(self.chains.faults)),
        ):
            raise type(fault)(f"{command} stopped, because it cannot tell what is needed. {fault.message}", fault.hint)


def free_blobs(graph: Graph, trash: str, blobs: Collection[Digest]) -> None:
    """Under gc's lock. Whoever made them unneeded may have died before that was on disk."""
    volume = graph.volume
    if not blobs:
        return
    pruned = (artifact for artifact in graph.artifacts.values() if artifact.pruned)
    holders = [each for each in pruned if any(entry.digest in blobs for entry in each.manifest.files)]
    changes = [f"{artifact_folder(artifact.digest)}/{PRUNED}" for artifact in holders]
    if changes := changes + [packed_name(digest) for digest in digests_in(volume, PACKED)[:1]]:
        volume.disk.flush_names(changes)
    for file in _files_of(volume, blobs):
        if _is_there(file):
            os.rename(file, unique_path(trash))
    STAMPS.forget(volume)


def _is_there(file: str) -> bool:
    """Also a broken link. Unlike `os.path.lexists`, this does not pass over an I/O error."""
    with suppress(FileNotFoundError):
        return bool(os.lstat(file))
    return False


def room_of(volume: Volume, blobs: Iterable[Digest]) -> int:
    return _size(_files_of(volume, blobs))


def _files_of(volume: Volume, blobs: Iterable[Digest]) -> list[str]:
    return [volume.path(name(digest)) for digest in sorted(blobs) for name in (blob_name, packed_name)]


@dataclass(frozen=True)
class _Garbage:
    graph: Graph
    artifacts: list[Digest]
    folders: dict[str, list[str]]  # by parent, in the order in which they may go
    converted: list[Digest]  # artifacts that are to be only named
    blobs: set[Digest]
    redundant: list[Digest]  # blobs that have a sound plain file, and a packed one too
    set_aside: list[str]

    @property
    def leftovers(self) -> list[str]:
        return [self.graph.volume.path(name) for name in (*map(packed_name, self.redundant), *self.set_aside)]

    @property
    def size(self) -> int:
        return room_of(self.graph.volume, self.blobs) + _size(self.leftovers)


def collect(volume: Volume, *, dry_run: bool = False) -> Collected:
    dead = [
        lease for lease in Lease.all(volume.disk) if (lease.known_dead() if dry_run else lease.abandoned(volume.disk))
    ]
    freed = _size(file for lease in dead for file in _files_under(lease.folder))
    if dry_run:
        garbage = _find_garbage(volume)
        freed += garbage.size
    else:
        for lease in dead:
            lease.end()
        with gc_lock(volume.disk) as lease:
            garbage = _find_garbage(volume)
            freed += garbage.size
            _sweep(volume, lease.folder, garbage)
    leftovers = len(dead) + len(garbage.leftovers)
    return Collected(dry_run, garbage.artifacts, len(garbage.folders[CHUNKS]), len(garbage.blobs), leftovers, freed)


def _find_garbage(volume: Volume) -> _Garbage:
    graph = Graph(volume)
    kept, converted = graph.kept(), graph.only_to_convert()
    needs = Needs(graph, kept - converted, "gc")
    folders = [PACKED, *(f"{BLOBS}/{name}" for name in records.names(volume, BLOBS, "[0-9a-f]{2}"))]
    return _Garbage(
        graph=graph,
        artifacts=[digest for digest in graph.artifacts if digest not in kept],
        folders={
            SPECS: [SpecPaths(digest).folder for digest in digests_in(volume, SPECS) if digest not in graph.specs],
            CHUNKS: [f"{CHUNKS}/{to_hex(key)}" for key in digests_in(volume, CHUNKS) if key not in needs.cells],
            ARTIFACTS: [artifact_folder(digest) for digest in digests_in(volume, ARTIFACTS) if digest not in kept],
        },
        converted=[digest for digest in converted if not graph.artifacts[digest].only_named],
        blobs={digest for folder in folders for digest in digests_in(volume, folder)} - needs.blobs,
        redundant=[digest for digest in needs.redundant if digest in needs.blobs],
        set_aside=[f"{DAMAGED}/{name}" for name in list_folder(volume.path(DAMAGED))],
    )


def _sweep(volume: Volume, trash: str, garbage: _Garbage) -> None:
    for parent, folders in garbage.folders.items():
        _discard(volume, trash, parent, folders)
    if garbage.converted:
        volume.publish({f"{artifact_folder(digest)}/{ONLY_NAMED}": b"" for digest in garbage.converted})
    flush_blobs(volume, garbage.redundant)
    for file in garbage.leftovers:
        os.rename(file, unique_path(trash))
    free_blobs(garbage.graph, trash, garbage.blobs)


def _files_under(top: str) -> list[str]:
    return [f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names]


def _size(files: Iterable[str]) -> int:
    total = 0
    for file in files:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            total += os.lstat(file).st_size
    return total


def keep_reserve(volume: Volume, added: int) -> None:
    with suppress(OSError):
        if added >= WORTH_RESERVING and not exists(volume.path(RESERVE)):
            volume.publish({RESERVE: os.urandom(RESERVE_BYTES)}, flush=False)  # zeros might take no space


def with_room(volume: Volume, work: Callable[[], T]) -> T:
    """Do `work`, and if the disk is full, give up the reserve and do it again."""
    try:
        return work()
    except OSError as error:
        if error.errno not in DISK_FULL or not exists(volume.path(RESERVE)):
            raise
    os.unlink(volume.path(RESERVE))
    return work()
