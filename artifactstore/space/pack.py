"""`pack` and `unpack`: weights in less room, and back. No digest changes.

Bases are hashed before anything is coded against them. A packed file is then read back from the disk, decoded and
hashed, all without a lock, and only then takes the blob's place.
"""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise

import msgspec

from artifactstore.checkpoints.files import SAFETENSORS
from artifactstore.progress import Advance, track
from artifactstore.space.copies import MODEL_KINDS, Copies, weight_files
from artifactstore.space.encoding import Encoder, Stretch, bases_of, stretches_of, tensors_in
from artifactstore.store import names, refs
from artifactstore.store.artifacts import Artifact, has_artifact
from artifactstore.store.blobs import blob_size, broken, decode_blob, fault_of, plain_file
from artifactstore.store.chains import Chains, adopt_packed, blobs_in_use, flush_swaps, make_plain, packed_sizes
from artifactstore.store.disk import flush_each, unique_path
from artifactstore.store.graph import Graph
from artifactstore.store.hashing import EagerWriter
from artifactstore.store.packed import write_packed
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.artifact import Entry
from manifests.digest import Digest
from manifests.errors import ArtstoreError, IntegrityError, StoreBusyError

WORTHWHILE = 0.98  # of a file's size
LINK_COST = 0.1  # a further link slows every read, so it must save this share of a file's size
TRIES = 3

IN_USE = "it is in use"
NO_GAIN = "it would be no smaller"

_UNUSABLE = (FileNotFoundError, IntegrityError)
_log = logging.getLogger(__name__)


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
        others = f", and so is {count(len(errors) - 1, 'other file')}" if errors[1:] else ""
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
        """Nothing is packed against a blob in `avoiding`, or against one that needs such a blob."""
        self.graph = Graph(volume)
        self._volume, self._avoiding = volume, set(avoiding)
        self._relatives = _relatives(self.graph)
        self._holders: dict[Digest, list[Artifact]] = defaultdict(list)
        for artifact in self.graph.artifacts.values():
            for entry in weight_files(artifact):
                self._holders[entry.digest].append(artifact)
        self._tensors = lru_cache(maxsize=64)(partial(tensors_in, volume))
        self._sound: set[Digest] = set()

    def weights_of(self, artifacts: Iterable[Artifact]) -> list[WeightFile]:
        """Each blob once, and after those that may be its bases. The rows of a slice can be in a `.bin` too."""
        chosen = {artifact.digest: artifact for artifact in artifacts if artifact.kind in (*MODEL_KINDS, "files")}
        files: dict[Digest, WeightFile] = {}
        for digest in filter(chosen.__contains__, self._oldest_first(chosen)):
            for entry in weight_files(chosen[digest]):
                files.setdefault(entry.digest, WeightFile(digest, entry.path, entry.digest, entry.size))
        return list(files.values())

    def pack(self, file: WeightFile, advance: Advance, *, anew: bool = False) -> WeightFile:
        """With `anew`, a packed blob is coded again, whatever room that takes."""
        entry = _entry(self.graph, file)
        for _ in range(TRIES):
            if not anew and not plain_file(self._volume, file.blob):  # another process has packed it
                return file
            if not anew and file.blob in blobs_in_use(self._volume):
                return msgspec.structs.replace(file, left=IN_USE)
            if blob_size(self._volume, file.blob) != file.size:
                if (now := Graph(self._volume).artifacts.get(file.artifact)) is None or now.only_named:
                    return file
                raise broken(self._volume, file.blob, entry.path)
            with suppress(FileNotFoundError):  # a base was freed meanwhile
                stretches, share = self._best_way(entry, file.path)
                if (
                    outcome := self._write(file, stretches, advance, anew)
                    if anew or share < WORTHWHILE
                    else _no_gain(file)
                ):
                    return outcome
        raise StoreBusyError(f"Other processes kept changing what {entry.path} needs", hint="Run the command again.")

    def _write(self, file: WeightFile, stretches: list[Stretch], advance: Advance, anew: bool) -> WeightFile | None:
        volume, entry = self._volume, _entry(self.graph, file)
        with volume.scratch() as folder:
            staged = unique_path(str(folder))
            with Encoder(volume, entry, stretches) as encoder, volume.disk.new_file(staged) as descriptor:
                bases = write_packed(EagerWriter(descriptor).write, file.blob, encoder.blocks(advance))
                flush_each([staged])
                if sys.platform == "linux":  # so that what is checked comes from the disk
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                size = os.fstat(descriptor).st_size
            if not anew and size >= WORTHWHILE * file.size:
                return _no_gain(file)
            if (fault := fault_of(volume, file.blob, packed=staged)) == "damaged":
                raise self._mismatch(entry)
            if fault or not adopt_packed(volume, file.blob, staged, bases):
                return None
        self._sound.add(file.blob)
        return msgspec.structs.replace(file, packed=size)

    def _mismatch(self, entry: Entry) -> ArtstoreError:
        if fault_of(self._volume, entry.digest):
            return broken(self._volume, entry.digest, entry.path)
        return IntegrityError(
            f"{entry.path} did not come back the same from its packed file, and was left as it was",
            hint="Run `artstore verify`, and have the disk and the memory of this machine checked.",
        )

    def _best_way(self, entry: Entry, path: str) -> tuple[list[Stretch], float]:
        """How to code a file, and the share of its size that this should leave."""
        chains = Chains(self._volume)
        tensors = self._tensors(entry.digest) if path.endswith(SAFETENSORS) else {}
        ways = {frozenset[Digest](): stretches_of(entry, tensors, {})}
        for blobs in self._candidates(entry.digest, path, chains) if tensors else ():
            with suppress(IntegrityError):  # a damaged relative
                stretches = stretches_of(entry, tensors, {blob: self._tensors(blob) for blob in blobs})
                bases = frozenset(bases_of(stretches))
                if chains.allows(entry.digest, bases) and self._avoiding.isdisjoint({*bases, *chains.below(bases)}):
                    ways.setdefault(bases, stretches)
        shares = {}
        for bases, stretches in ways.items():
            with suppress(*(_UNUSABLE if bases else ())), Encoder(self._volume, entry, stretches) as encoder:
                shares[bases] = encoder.estimate()
        ranked = sorted(shares, key=lambda bases: shares[bases] + LINK_COST * max(chains.depth_on(bases) - 1, 0))
        best = next(bases for bases in ranked if all(map(self._is_sound, bases)))
        return ways[best], shares[best]

    def _candidates(self, blob: Digest, path: str, chains: Chains) -> Iterator[list[Digest]]:
        """The safetensors of each relative, then what those are packed against, and so on."""
        relatives = dict.fromkeys(each for holder in self._holders[blob] for each in self._relatives[holder.digest])
        for relative in map(self.graph.artifacts.__getitem__, relatives):
            entries = sorted(weight_files(relative), key=lambda entry: entry.path == path)
            blobs = [entry.digest for entry in entries if entry.path.endswith(SAFETENSORS)]
            seen = {blob}
            while blobs and seen.isdisjoint(blobs[-1:]):
                yield blobs
                seen.update(blobs)
                blobs = list(dict.fromkeys(base for each in blobs for base in chains.bases.get(each, ())))

    def _is_sound(self, blob: Digest) -> bool:
        """Past any cache: what was packed against damaged bytes would break once those were mended."""
        try:
            if blob not in self._sound:
                decode_blob(self._volume, Entry("A base", 0, blob))
        except IntegrityError as error:
            _log.warning("%s, so nothing is packed against it. Run `artstore verify`.", error.message)
            return False
        self._sound.add(blob)
        return True

    def _oldest_first(self, digests: Iterable[Digest]) -> Iterator[Digest]:
        """Not recursive, since a run may have thousands of checkpoints. A name can return to an earlier version."""
        seen: set[Digest] = set()
        pending = [(digest, False) for digest in reversed(list(digests))]
        while pending:
            digest, is_due = pending.pop()
            if is_due:
                yield digest
            elif digest not in seen:
                seen.add(digest)
                pending += [(digest, True), *((relative, False) for relative in self._relatives[digest])]


def _no_gain(file: WeightFile) -> WeightFile:
    return msgspec.structs.replace(file, left=NO_GAIN)


def _relatives(graph: Graph) -> dict[Digest, list[Digest]]:
    """For each artifact, those with files that its weights may be close to: the version before it, and its parents."""
    present = {digest for digest, artifact in graph.artifacts.items() if not artifact.only_named}
    conversions = Copies(graph).conversions
    related: dict[Digest, list[Digest]] = defaultdict(list)
    for tags in names.histories(graph.volume).values():
        versions = [digest for digest in names.digests_of(tags) if digest in present or digest in conversions]
        for earlier, later in pairwise(versions):
            related[later].append(earlier)
    for digest, artifact in graph.artifacts.items():
        related[digest] += artifact.parents
    for original, converted in conversions.items():
        for artifact in converted:
            related[artifact.digest] += related[original]
    usable: dict[Digest, list[Digest]] = defaultdict(list)
    for digest, others in related.items():
        converted_others = [each.digest for other in others for each in conversions.get(other, ())]
        usable[digest] = [other for other in (*others, *converted_others) if other in present and other != digest]
    return usable
