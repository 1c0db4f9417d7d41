"""What a file of weights is best packed against: nothing, the version before it, a parent, or a base of those."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise

from artifactstore.checkpoints.files import SAFETENSORS
from artifactstore.space.copies import Copies, weight_files
from artifactstore.space.encoding import Encoder, Extent, bases_of, extents_of, tensors_in
from artifactstore.store import names
from artifactstore.store.blobs import decode_blob, plain_file
from artifactstore.store.chains import Chains
from artifactstore.store.graph import Graph
from manifests.artifact import Entry
from manifests.digest import Digest
from manifests.errors import IntegrityError

LINK_COST = 0.1  # a further link slows every read, so it must save this share of a file's size

_UNUSABLE = (FileNotFoundError, IntegrityError)
_log = logging.getLogger(__name__)


class Bases:
    def __init__(self, graph: Graph, avoiding: Collection[Digest] = ()) -> None:
        """Nothing is packed against a blob in `avoiding`, or against one that needs such a blob."""
        self._graph, self._volume, self._avoiding = graph, graph.volume, set(avoiding)
        self._relatives = _relatives(graph)
        self._holders: dict[Digest, list[Digest]] = defaultdict(list)
        for digest, artifact in graph.artifacts.items():
            for entry in weight_files(artifact):
                self._holders[entry.digest].append(digest)
        self._tensors = lru_cache(maxsize=64)(partial(tensors_in, graph.volume))
        self._hashed: set[Digest] = set()

    def oldest_first(self, artifacts: Iterable[Digest]) -> Iterator[Digest]:
        """Each after its relatives. Not recursive, since a run may have thousands of checkpoints."""
        seen: set[Digest] = set()
        pending = [(digest, False) for digest in reversed(list(artifacts))]
        while pending:
            digest, is_due = pending.pop()
            if is_due:
                yield digest
            elif digest not in seen:
                seen.add(digest)
                pending += [(digest, True), *((relative, False) for relative in self._relatives[digest])]

    def best_encoding(self, entry: Entry, path: str) -> tuple[list[Extent], float]:
        """How to code a file, and the share of its size that this should leave."""
        chains = Chains(self._volume)
        tensors = self._tensors(entry.digest) if path.endswith(SAFETENSORS) else {}
        encodings = {frozenset[Digest](): extents_of(entry, tensors, {})}
        for blobs in self._candidates(entry.digest, path, chains) if tensors else ():
            with suppress(*_UNUSABLE):
                extents = extents_of(entry, tensors, {blob: self._tensors(blob) for blob in blobs})
                bases = frozenset(bases_of(extents))
                if chains.allows(entry.digest, bases) and self._avoiding.isdisjoint({*bases, *chains.below(bases)}):
                    encodings.setdefault(bases, extents)
        shares = {}
        for bases, extents in encodings.items():
            with suppress(*(_UNUSABLE if bases else ())), Encoder(self._volume, entry, extents) as encoder:
                shares[bases] = encoder.estimate()
        ranked = sorted(shares, key=lambda bases: shares[bases] + LINK_COST * max(chains.depth_on(bases) - 1, 0))
        # What was coded against damaged bytes would break once those were mended. Only a packed file shows its damage.
        plain = partial(plain_file, self._volume)
        best = next(bases for bases in ranked if self.are_sound(filter(plain, {*bases, *chains.below(bases)})))
        return encodings[best], shares[best]

    def are_sound(self, blobs: Iterable[Digest]) -> bool:
        """By hashing them, past any cache. One that is not is avoided from then on."""
        for blob in set(blobs) - self._hashed:
            try:
                decode_blob(self._volume, Entry("A base", 0, blob))
            except IntegrityError as error:
                _log.warning("%s, so nothing is packed against it. Run `artstore verify`.", error.message)
                self._avoiding.add(blob)
                return False
            self._hashed.add(blob)
        return True

    def _candidates(self, blob: Digest, path: str, chains: Chains) -> Iterator[list[Digest]]:
        """The safetensors of each relative, with one of the same path last; then what those are packed against."""
        for relative in dict.fromkeys(each for holder in self._holders[blob] for each in self._relatives[holder]):
            entries = sorted(weight_files(self._graph.artifacts[relative]), key=lambda entry: entry.path == path)
            blobs = [entry.digest for entry in entries if entry.path.endswith(SAFETENSORS)]
            seen = {blob}
            while blobs := [each for each in blobs if each not in seen]:
                yield blobs
                seen.update(blobs)
                blobs = list(dict.fromkeys(base for each in blobs for base in chains.bases.get(each, ())))


def _relatives(graph: Graph) -> dict[Digest, list[Digest]]:
    """For each artifact, those with files that its weights may be close to: the version before it, and its parents."""
    present = {digest for digest, artifact in graph.artifacts.items() if not artifact.only_named}
    conversions = Copies(graph).conversions
    related: dict[Digest, list[Digest]] = defaultdict(list)
    for tags in graph.histories.values():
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
