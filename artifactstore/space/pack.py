"""`pack` and `unpack`: weights in less room, and back. No digest changes.

A packed file is written, read back from the disk, decoded and hashed, all without a lock. Only then does it take the
blob's place.
"""

import math
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import msgspec

from artifactstore.progress import Advance, track
from artifactstore.space.bases import Bases
from artifactstore.space.copies import MODEL_KINDS, Copies, weight_files
from artifactstore.space.encoding import Encoder, Extent, bases_of
from artifactstore.store import names, refs
from artifactstore.store.artifacts import Artifact, find_artifact, has_artifact
from artifactstore.store.blobs import blob_size, broken, fault_of, plain_file
from artifactstore.store.chains import adopt_packed, blobs_in_use, flush_swaps, make_plain, packed_sizes
from artifactstore.store.disk import drop_cached, flush_each, unique_path
from artifactstore.store.graph import Graph
from artifactstore.store.hashing import EagerWriter
from artifactstore.store.packed import write_packed
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.artifact import Entry
from manifests.digest import Digest
from manifests.errors import ArtstoreError, IntegrityError, StoreBusyError

WORTHWHILE = 0.98  # of a file's size
TRIES = 6

IN_USE = "it is in use"
NO_GAIN = "it would be no smaller"


class WeightFile(msgspec.Struct, frozen=True):
    artifact: Digest
    path: str
    blob: Digest
    size: int
    packed: int | None = None  # the size of its packed file
    left: str | None = None  # why it was left as it was


class Packing(msgspec.Struct, frozen=True):
    """What `pack` or `unpack` did."""

    files: list[WeightFile]
    left: list[WeightFile]
    before: int  # bytes on disk, of `files`
    after: int


def pack(volume: Volume, wanted: Sequence[str]) -> Packing:
    packer = Packer(volume)
    weights = packer.weights_of(_chosen(packer.graph, wanted))
    files = [file for file in weights if file.size and plain_file(volume, file.blob)]
    outcomes, errors = [], []
    with track("Packing", sum(file.size for file in files), "bytes") as advance:
        for file in files:
            try:
                outcomes.append(packer.pack(file, advance))
            except IntegrityError as error:  # the others are still worth packing
                errors.append(error)
    flush_swaps(volume, (file.blob for file in weights))
    if errors:
        others = f", and {count(len(errors) - 1, 'other file')} could not be packed either" if errors[1:] else ""
        raise IntegrityError(f"{errors[0].message}{others}. The rest is packed", errors[0].hint)
    done = [file for file in outcomes if file.packed]
    sizes = sum(file.size for file in done), sum(file.packed or 0 for file in done)
    return Packing(done, [file for file in outcomes if file.left], *sizes)


def unpack(volume: Volume, wanted: Sequence[str]) -> Packing:
    graph, packed = Graph(volume), packed_sizes(volume)
    chosen = _chosen(graph, wanted)
    files = {
        entry.digest: WeightFile(artifact.digest, entry.path, entry.digest, entry.size, packed[entry.digest])
        for artifact in chosen
        for entry in artifact.manifest.files
        if entry.digest in packed
    }
    sizes = sum(packed[blob] for blob in files), sum(file.size for file in files.values())
    with track("Unpacking", sizes[1], "bytes") as advance:
        for file in files.values():
            make_plain(volume, _entry(graph, file), advance)
    flush_swaps(volume, (entry.digest for artifact in chosen for entry in weight_files(artifact)))
    return Packing(list(files.values()), [], *sizes)


def _chosen(graph: Graph, wanted: Sequence[str]) -> list[Artifact]:
    """What the refs mean, with the copies that `prepare` made of it. Without any, all that has its files."""
    digests: list[Digest] = []
    for ref in wanted:
        if refs.is_every_version(ref):
            digests += names.digests_of(refs.every_version(graph.volume, ref))
        else:
            artifact = refs.resolve(graph.volume, ref)
            artifact.require_bytes(artifact.manifest.files)
            digests.append(artifact.digest)
    digests += Copies(graph).of(digests) if wanted else graph.artifacts
    for digest in digests:
        if digest in graph.faults and has_artifact(graph.volume, digest):
            raise graph.faults[digest]
    return [artifact for artifact in map(graph.artifacts.get, digests) if artifact and not artifact.only_named]


def _entry(graph: Graph, file: WeightFile) -> Entry:
    return Entry(f"{file.path} of {graph.describe(file.artifact)}", file.size, file.blob)


class Packer:
    def __init__(self, volume: Volume, avoiding: Collection[Digest] = ()) -> None:
        self._volume, self.graph = volume, Graph(volume)
        self._bases = Bases(self.graph, avoiding)

    def weights_of(self, artifacts: Iterable[Artifact]) -> list[WeightFile]:
        """Each blob once, and after those that may be its bases. The rows of a slice can be in a `.bin` too."""
        chosen = {artifact.digest: artifact for artifact in artifacts if artifact.kind in (*MODEL_KINDS, "files")}
        files: dict[Digest, WeightFile] = {}
        for digest in filter(chosen.__contains__, self._bases.oldest_first(chosen)):
            for entry in weight_files(chosen[digest]):
                files.setdefault(entry.digest, WeightFile(digest, entry.path, entry.digest, entry.size))
        return list(files.values())

    def pack(self, file: WeightFile, advance: Advance, *, anew: bool = False) -> WeightFile:
        """With `anew`, a packed blob is coded again, whatever room that takes."""
        for _ in range(TRIES):
            if not anew and not plain_file(self._volume, file.blob):  # another process has packed it
                return file
            if not anew and file.blob in blobs_in_use(self._volume):
                return msgspec.structs.replace(file, left=IN_USE)
            if blob_size(self._volume, file.blob) != file.size:
                if (now := find_artifact(self._volume, file.artifact)) is None or now.only_named:
                    return file
                raise broken(self._volume, file.blob, _entry(self.graph, file).path)
            with suppress(FileNotFoundError):  # it or a base has just been freed
                if outcome := self._try(file, advance, limit=math.inf if anew else WORTHWHILE):
                    return outcome
        raise StoreBusyError(f"Other processes kept changing what {file.path} needs", hint="Run the command again.")

    def _try(self, file: WeightFile, advance: Advance, limit: float) -> WeightFile | None:
        """None if another try may go better."""
        volume, entry = self._volume, _entry(self.graph, file)
        extents, share = self._bases.best_encoding(entry, file.path)
        if share >= limit:
            return msgspec.structs.replace(file, left=NO_GAIN)
        with volume.scratch() as folder:
            try:
                bases, size = self._write(staged := unique_path(str(folder)), entry, extents, advance)
            except IntegrityError:
                if self._bases.are_sound(bases_of(extents)):
                    raise
                return None
            if size >= limit * file.size:
                return msgspec.structs.replace(file, left=NO_GAIN)
            if (fault := fault_of(volume, file.blob, packed=staged)) == "damaged":
                raise self._mismatch(entry)
            if fault or not adopt_packed(volume, file.blob, staged, bases):
                return None
        return msgspec.structs.replace(file, packed=size)

    def _write(self, file: str, entry: Entry, extents: list[Extent], advance: Advance) -> tuple[list[Digest], int]:
        """The bases that were used, and the size of the file, which is then on disk."""
        with Encoder(self._volume, entry, extents) as encoder, self._volume.disk.new_file(file) as descriptor:
            bases = write_packed(EagerWriter(descriptor).write, entry.digest, encoder.blocks(advance))
            flush_each([file])
            drop_cached(descriptor)  # so that what is checked comes from the disk
            return bases, os.fstat(descriptor).st_size

    def _mismatch(self, entry: Entry) -> ArtstoreError:
        if fault_of(self._volume, entry.digest):
            return broken(self._volume, entry.digest, entry.path)
        return IntegrityError(
            f"{entry.path} did not come back the same from its packed file, and was left as it was",
            hint="Run `artstore verify`, and have the disk and the memory of this machine checked.",
        )
