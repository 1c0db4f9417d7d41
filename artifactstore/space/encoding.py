"""One file of weights as the blocks of a packed file, each coded alone or against a base, whichever is smaller.

A block lies within one tensor, and starts where a block of the same tensor starts in any other file, so it needs one
block of its base however the two are sharded. A file that is not sound safetensors is coded as one extent.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from artifactstore.checkpoints.files import StoredFile, read_bytes
from artifactstore.checkpoints.safetensors import Tensor, read_header
from artifactstore.progress import Advance
from artifactstore.store.blobs import OpenBlob, broken
from artifactstore.store.packed import BLOCK_BYTES, WIDTHS, Block, Source, in_order
from artifactstore.store.volume import Volume
from artifactstore.store.weight_codec import Bytes, encode_block
from manifests.artifact import Entry
from manifests.digest import Digest
from manifests.errors import BadInputError

Tensors = Mapping[str, Tensor]

SAMPLES = 8
SAMPLE_BYTES = 1 << 13
LONGEST_HEADER = 1 << 24  # parsing takes ten times the room; real ones have a hundredth of this
_GUESSES = (1, 2, 4)


class Extent(NamedTuple):
    """Bytes of a file: of one tensor, or of no known type."""

    start: int
    length: int
    width: int | None = None
    base: Digest | None = None
    base_at: int = 0

    def part(self, offset: int, most: int) -> "Extent":
        base_at = self.base_at + offset if self.base else 0
        return self._replace(start=self.start + offset, length=min(most, self.length - offset), base_at=base_at)


def tensors_in(volume: Volume, blob: Digest) -> Tensors:
    """None of a file that only looks like safetensors."""
    file = StoredFile(volume, blob)
    with suppress(BadInputError):
        if int.from_bytes(read_bytes(file, 8), "little") <= LONGEST_HEADER:
            return read_header(file, "")
    return {}


def extents_of(entry: Entry, tensors: Tensors, bases: Mapping[Digest, Tensors]) -> list[Extent]:
    """They cover the file. Where several bases hold a tensor's like, the last counts."""
    known = {name: (blob, tensor) for blob, held in bases.items() for name, tensor in held.items()}
    known = {_unprefixed(name): found for name, found in known.items()} | known
    extents = [Extent(0, min((tensor.start for tensor in tensors.values()), default=entry.size))]
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
        width = next((width for width in WIDTHS if tensor.size == width * tensor.elements), 1)
        extent = Extent(tensor.start, tensor.size, width)
        base, like = known.get(name) or known.get(_unprefixed(name)) or (None, None)
        if like and (like.dtype, like.shape, like.size) == (tensor.dtype, tensor.shape, tensor.size):
            extent = extent._replace(base=base, base_at=like.start)
        extents.append(extent)
    return [extent for extent in extents if extent.length]


def bases_of(extents: Iterable[Extent]) -> set[Digest]:
    return {extent.base for extent in extents if extent.base}


def _unprefixed(name: str) -> str:
    """Saving a model again can put `transformer.` or `module.` before its names."""
    return name.partition(".")[2]


class Encoder(ExitStack):
    def __init__(self, volume: Volume, entry: Entry, extents: Sequence[Extent]) -> None:
        """`FileNotFoundError` if the blob or a base has gone."""
        super().__init__()
        self._volume, self._entry, self._extents = volume, entry, extents
        with ExitStack() as held:
            blobs = (entry.digest, *bases_of(extents))
            self._sources: dict[Digest, Source] = {
                blob: held.enter_context(OpenBlob(volume, blob)).source for blob in blobs
            }
            self.enter_context(held.pop_all())

    def estimate(self) -> float:
        """The share of the file's size that would be left, going by a few samples."""
        shares = []
        for number in range(SAMPLES):
            position = self._entry.size * (2 * number + 1) // (2 * SAMPLES)
            extent = self._extents[bisect_right(self._extents, position, key=lambda each: each.start) - 1]
            block = self._encode(extent.part((position - extent.start) // SAMPLE_BYTES * SAMPLE_BYTES, SAMPLE_BYTES))
            shares.append(len(block.frame) / block.length)
        return sum(shares) / SAMPLES

    def blocks(self, advance: Advance) -> Iterator[Block]:
        parts = (each.part(at, BLOCK_BYTES) for each in self._extents for at in range(0, each.length, BLOCK_BYTES))
        for block in self.enter_context(closing(in_order(self._encode, parts, self._entry.size))):
            yield block
            advance(block.length)

    def _encode(self, part: Extent) -> Block:
        data = self._read(self._entry.digest, part.start, part.length)
        sample = data[:SAMPLE_BYTES]
        guesses = (width for width in _GUESSES if part.length % width == 0)
        width = part.width or min(guesses, key=lambda width: len(encode_block(sample, width)))
        if not part.base:
            return Block(encode_block(data, width), part.length, width)
        frame = encode_block(data, width, self._read(part.base, part.base_at, part.length))
        against = Block(frame, part.length, width, part.base, part.base_at)
        if len(frame) / part.length < 0.9 * len(encode_block(sample, width)) / len(sample):  # no need to try both
            return against
        return min(Block(encode_block(data, width), part.length, width), against, key=lambda block: len(block.frame))

    def _read(self, blob: Digest, start: int, length: int) -> Bytes:
        if len(data := self._sources[blob].read_at(start, length)) != length:
            raise broken(self._volume, blob)
        return data
