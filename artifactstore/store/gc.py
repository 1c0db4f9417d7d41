"""gc: frees what nothing needs, and what dead processes left. It deletes nothing stored unless it can read every root.

Records go before the blobs that they point to, so that whatever is visible after a crash is still whole.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from artifactstore.store.blobs import BLOBS, DAMAGED, blob_name
from artifactstore.store.catalogue import ARTIFACTS, artifact_folder, digests_in
from artifactstore.store.disk import list_folder, unique_path
from artifactstore.store.graph import Graph
from artifactstore.store.hash_cache import STAMPS
from artifactstore.store.leases import Lease
from artifactstore.store.removal import discard
from artifactstore.store.spec_layout import CHUNKS, SPECS, SpecPaths
from artifactstore.store.turns import collectors_turn
from artifactstore.store.volume import Volume
from manifests.digest import Digest, to_hex
from manifests.errors import IntegrityError
from manifests.references import references


class Collected(msgspec.Struct, frozen=True):
    dry_run: bool
    artifacts: list[Digest]  # token tables and results that no spec needs any more
    cells: int  # folders of chunks
    blobs: int
    leftovers: int  # folders of dead processes, and damaged files that were set aside
    bytes: int


@dataclass(frozen=True)
class _Garbage:
    artifacts: list[Digest]
    folders: dict[str, list[str]]  # by parent, in the order in which they may go
    blobs: list[str]
    set_aside: list[str]


def collect(volume: Volume, *, dry_run: bool = False) -> Collected:
    dead = [
        lease for lease in Lease.all(volume.disk) if (lease.known_dead() if dry_run else lease.abandoned(volume.disk))
    ]
    freed = _size(file for lease in dead for file in _files_under(lease.folder))
    if dry_run:
        garbage = _find_garbage(volume)
        freed += _size(map(volume.path, garbage.blobs + garbage.set_aside))
    else:
        for lease in dead:
            lease.end()
        with collectors_turn(volume.disk) as turn:
            garbage = _find_garbage(volume)
            freed += _size(map(volume.path, garbage.blobs + garbage.set_aside))
            _sweep(volume, turn.folder, garbage)
    leftovers = len(dead) + len(garbage.set_aside)
    return Collected(dry_run, garbage.artifacts, len(garbage.folders[CHUNKS]), len(garbage.blobs), leftovers, freed)


def _find_garbage(volume: Volume) -> _Garbage:
    graph = Graph(volume)
    cells = {key for held in graph.specs.values() for key in held.cell_keys}
    needed = {digest for held in graph.specs.values() for digest in held.offered}
    for key in cells:
        with graph.noting_faults(key):
            needed.update(graph.chunk_blobs(key))
    for fault in graph.faults.values():
        raise IntegrityError(f"gc stopped, because it cannot tell what is needed. {fault.message}", fault.hint)
    kept = graph.kept()
    needed.update(blob.digest for digest in kept for blob in references(graph.artifacts[digest].manifest))
    fan_out = [f"{BLOBS}/{name}" for name in list_folder(volume.path(BLOBS)) if len(name) == 2]
    return _Garbage(
        artifacts=[digest for digest in graph.artifacts if digest not in kept],
        folders={
            SPECS: [SpecPaths(digest).folder for digest in digests_in(volume, SPECS) if digest not in graph.specs],
            CHUNKS: [f"{CHUNKS}/{to_hex(key)}" for key in digests_in(volume, CHUNKS) if key not in cells],
            ARTIFACTS: [artifact_folder(digest) for digest in digests_in(volume, ARTIFACTS) if digest not in kept],
        },
        blobs=[
            blob_name(digest) for folder in fan_out for digest in digests_in(volume, folder) if digest not in needed
        ],
        set_aside=[f"{DAMAGED}/{name}" for name in list_folder(volume.path(DAMAGED))],
    )


def _sweep(volume: Volume, trash: str, garbage: _Garbage) -> None:
    for parent, folders in garbage.folders.items():
        discard(volume, trash, parent, folders)
    for name in garbage.blobs + garbage.set_aside:
        os.rename(volume.path(name), unique_path(trash))
    if garbage.blobs:
        STAMPS.forget(volume)


def _files_under(top: str) -> list[str]:
    return [f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names]


def _size(files: Iterable[str]) -> int:
    total = 0
    for file in files:
        with suppress(FileNotFoundError, PermissionError):
            total += os.lstat(file).st_size
    return total
