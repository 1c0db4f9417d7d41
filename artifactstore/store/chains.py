"""Which blobs are packed against which, and the steps that change how a blob is kept.

A packed file takes a blob's place only under gc's lock, after a last look at all the others. So however many processes
pack, the files never form a cycle or a long chain, and none loses its base. The old file goes once the new is on disk.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from artifactstore.progress import Advance
from artifactstore.store.artifacts import digests_in, find_artifact
from artifactstore.store.blobs import (
    PACKED,
    blob_name,
    blob_stamp,
    decode_blob,
    flush_blobs,
    packed_name,
    plain_file,
)
from artifactstore.store.disk import damaged, exists, open_fresh, unique_path
from artifactstore.store.hashing import EagerWriter
from artifactstore.store.locks import gc_lock
from artifactstore.store.packed import read_footer
from artifactstore.store.pins import in_use
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.digest import Digest
from manifests.errors import UNREADABLE, ArtstoreError

LONGEST_CHAIN = 3  # bases below a blob, all of which are decoded to read it


class Chains:
    def __init__(self, volume: Volume, without: Collection[Digest] = ()) -> None:
        """Read the footer of every packed file, even of one that a plain file stands in front of."""
        self.bases: dict[Digest, tuple[Digest, ...]] = {}
        self.faults: dict[Digest, ArtstoreError] = {}
        self._users: dict[Digest, list[Digest]] = defaultdict(list)
        for digest in digests_in(volume, PACKED):
            if digest not in without:
                self._read(volume, digest)

    def below(self, blobs: Iterable[Digest]) -> set[Digest]:
        """All that is needed to decode these."""
        return set[Digest]().union(*_levels(blobs, self.bases))

    def above(self, blobs: Iterable[Digest]) -> set[Digest]:
        """All that cannot be decoded without these."""
        return set[Digest]().union(*_levels(blobs, self._users))

    def depth_on(self, bases: Collection[Digest]) -> int:
        """The length of the longest chain below a blob with these bases."""
        return 1 + len(_levels(bases, self.bases)) if bases else 0

    def allows(self, blob: Digest, bases: Collection[Digest]) -> bool:
        longest = self.depth_on(bases) + len(_levels([blob], self._users))
        return not bases or (longest <= LONGEST_CHAIN and blob not in {*bases, *self.below(bases)})

    def _read(self, volume: Volume, digest: Digest) -> None:
        try:
            descriptor = open_fresh(file := volume.path(packed_name(digest)))
        except FileNotFoundError:
            return
        try:
            self.bases[digest] = read_footer(descriptor, digest).bases
        except UNREADABLE as error:
            self.faults[digest] = error
        except IsADirectoryError:
            self.faults[digest] = damaged(file, "is a folder")
        finally:
            os.close(descriptor)
        for base in self.bases.get(digest, ()):
            self._users[base].append(digest)


def _levels(start: Iterable[Digest], edges: Mapping[Digest, Iterable[Digest]]) -> list[set[Digest]]:
    """What lies one step away, what two, and so on. It ends even in a cycle, which only foreign files could make."""
    levels, level = [], set(start)
    while (level := {far for near in level for far in edges.get(near, ())}) and level not in levels:
        levels.append(level)
    return levels


def packed_sizes(volume: Volume) -> dict[Digest, int]:
    """The room that each packed blob takes, apart from its bases."""
    sizes = {}
    for digest in digests_in(volume, PACKED):
        with suppress(FileNotFoundError):
            if not plain_file(volume, digest):
                sizes[digest] = os.lstat(volume.path(packed_name(digest))).st_size
    return sizes


def blobs_in_use(volume: Volume) -> set[Digest]:
    """Those whose plain files some process may have handed to a library."""
    pinned = filter(None, (find_artifact(volume, digest) for digest in in_use(volume)))
    return {entry.digest for artifact in pinned for entry in artifact.manifest.files}


def adopt_packed(volume: Volume, digest: Digest, file: str, bases: Collection[Digest]) -> bool:
    """Keep a blob as this file from now on, which is on disk and is known to decode to it.

    False if something has come in the way since the file was begun.
    """
    with gc_lock(volume.disk) as lease:
        chains, plain = Chains(volume), plain_file(volume, digest)
        is_gone = any(blob_stamp(volume, each) is None for each in (digest, *bases))
        if is_gone or not chains.allows(digest, bases) or (plain and digest in blobs_in_use(volume)):
            return False
        volume.raise_format(3)
        flush_blobs(volume, [*bases, *chains.below(bases)])
        os.rename(file, staged := unique_path(lease.folder))  # so that losing the lock stops what follows
        volume.disk.make_folders(lease.folder, PACKED)
        os.rename(staged, volume.path(packed_name(digest)))
        volume.disk.flush_names([packed_name(digest)])
        if plain:
            os.rename(plain, unique_path(lease.folder))
    return True


def flush_swaps(volume: Volume, blobs: Iterable[Digest]) -> None:
    """Or a power cut could bring back the files that these were kept as before, to take room until the next gc."""
    names = [name(digest) for digest in blobs for name in (blob_name, packed_name)]
    if names := [name for name in names if exists(volume.path(os.path.dirname(name)))]:
        volume.disk.flush_names(names)


def make_plain(volume: Volume, entry: Entry, advance: Advance) -> None:
    with volume.writing() as staging:
        with volume.disk.new_file(staged := unique_path(staging)) as descriptor:
            decode_blob(volume, entry, EagerWriter(descriptor).write, advance)
        volume.disk.publish(staging, {blob_name(entry.digest): staged})
        with suppress(FileNotFoundError):  # another process is doing the same
            os.rename(volume.path(packed_name(entry.digest)), unique_path(staging))
