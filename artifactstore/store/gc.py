"""gc frees what nothing needs, and what dead processes left.

gc deletes nothing stored unless it can read every record that may name a blob. Records go before the blobs that they
point to, so that whatever is visible after a crash is still whole. gc, `rm` and `prune` need a little space to start,
and a full disk is when they are wanted, so some is held back for them.
"""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from artifactstore.store import records
from artifactstore.store.artifacts import ARTIFACTS, ONLY_NAMED, PRUNED, artifact_folder, digests_in
from artifactstore.store.blobs import BLOBS, DAMAGED, PACKED, blob_name, fault_of, flush_blobs, packed_name, plain_file
from artifactstore.store.cache import STAMPS
from artifactstore.store.chains import Chains
from artifactstore.store.disk import exists, flush_each, list_folder, unique_path
from artifactstore.store.graph import Graph
from artifactstore.store.locks import Lease, gc_lock
from artifactstore.store.specs import CHUNKS, SPECS, SpecPaths
from artifactstore.store.volume import Volume
from manifests.digest import Digest, to_hex
from manifests.errors import DISK_FULL
from manifests.references import references

RESERVE = "reserve"
RESERVE_BYTES = 4 << 20
WORTH_RESERVING = 64 << 20  # a store that has never been given this much at once is not what fills a disk

T = TypeVar("T")


def discard(volume: Volume, trash: str, parent: str, folders: Iterable[str]) -> None:
    """Take folders out of `parent` for good, so that a power cut cannot bring them back without what they point to."""
    if exists(volume.path(parent)):
        for folder in filter(exists, map(volume.path, folders)):
            os.rename(folder, unique_path(trash))
        flush_each([volume.path(parent)])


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
        discard(volume, trash, parent, folders)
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
