"""The file that holds a packed blob: compressed blocks, an index of them, and a footer that names its bases.

A block may be coded against bytes of another blob, its base, which may itself be packed. Every part of the file has a
checksum, so damage is never decoded. docs/reference/format.md is the specification.
"""

import io
import os
import struct
import threading
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from artifactstore.machine import cores
from artifactstore.store.disk import VERIFY_HINT
from manifests.codec import Record, decode, encode
from manifests.digest import Digest, short
from manifests.errors import IntegrityError

BLOCK_BYTES = 1 << 20
WIDTHS = (1, 2, 4, 8)

_MAGIC = b"artpack\n"
_TAIL = struct.Struct("<II8s")  # the footer's length and CRC-32, and the magic
_ENTRY = struct.Struct("<QQQII")
_MOST_THREADS = 8
_STREAMS = threading.Semaphore(2)  # each has threads and blocks in flight, so this bounds the memory of all

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Footer(Record, frozen=True):
    blob: Digest
    size: int
    bases: tuple[Digest, ...]
    blocks: int
    index_at: int
    index_crc: int
    format: Literal[1] = 1


class Block(NamedTuple):
    """One that is ready to be written."""

    frame: bytes
    length: int
    width: int
    base: Digest | None = None
    base_at: int = 0


class _Entry(NamedTuple):
    end: int  # in the blob
    frame_end: int  # in this file
    base_at: int
    base: int  # from 1, or 0 for none
    width: int


class Source(Protocol):
    """A blob's bytes, to be read by any number of threads."""

    def read_at(self, offset: int, length: int) -> bytes | memoryview:
        """Fewer than `length` only at the end."""


def undecodable(digest: Digest, cause: object) -> IntegrityError:
    return IntegrityError(f"The packed blob {short(digest)} is damaged: {cause}", hint=VERIFY_HINT)


def write_packed(write: Callable[[bytes], None], digest: Digest, blocks: Iterable[Block]) -> list[Digest]:
    """Returns the bases that were used."""
    index, size, written = bytearray(), 0, 0
    bases: dict[Digest, int] = {}
    for block in blocks:
        write(block.frame)
        size, written = size + block.length, written + len(block.frame)
        base = bases.setdefault(block.base, len(bases) + 1) if block.base else 0
        index += _ENTRY.pack(size, written, block.base_at, base, block.width)
    footer = encode(Footer(digest, size, tuple(bases), len(index) // _ENTRY.size, written, zlib.crc32(index)))
    write(bytes(index) + footer + _TAIL.pack(len(footer), zlib.crc32(footer), _MAGIC))
    return list(bases)


def read_footer(descriptor: int, digest: Digest) -> Footer:
    end = os.fstat(descriptor).st_size - _TAIL.size
    length, crc, magic = _TAIL.unpack(os.pread(descriptor, _TAIL.size, end)) if end >= 0 else (0, 0, b"")
    if magic != _MAGIC or length > min(end, BLOCK_BYTES):
        raise undecodable(digest, "its end is missing")
    if zlib.crc32(data := os.pread(descriptor, length, end - length)) != crc:
        raise undecodable(digest, "its footer does not match its checksum")
    footer = decode(data, Footer, f"The packed blob {short(digest)}")
    is_filled = footer.index_at >= 0 <= footer.blocks and footer.index_at + footer.blocks * _ENTRY.size == end - length
    if footer.blob != digest or not is_filled:
        raise undecodable(digest, "its footer is that of another file")
    return footer


class PackedFile:
    """A `Source`, for as long as the descriptor and the bases are open."""

    def __init__(self, descriptor: int, footer: Footer, bases: Sequence[Source]) -> None:
        self.footer, self.size = footer, footer.size
        self._descriptor, self._bases = descriptor, bases
        self._index = os.pread(descriptor, footer.blocks * _ENTRY.size, footer.index_at)
        if zlib.crc32(self._index) != footer.index_crc or self._entry(footer.blocks - 1).end != footer.size:
            raise undecodable(footer.blob, "its index does not match its checksum")

    def read_at(self, offset: int, length: int) -> bytes | memoryview:
        parts, end = [], min(offset + length, self.size)
        while offset < end:
            start, block = self.block_at(offset)
            parts.append(block[offset - start : end - start])
            offset = start + len(block)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def block_at(self, offset: int) -> tuple[int, memoryview]:
        """The block that holds this byte, and where it starts."""
        number = bisect_right(range(self.footer.blocks), offset, key=lambda number: self._entry(number).end)
        return self._entry(number - 1).end, self._decode(number)

    def spans(self) -> Iterator[tuple[int, int]]:
        """The start and length of each block."""
        for number in range(self.footer.blocks):
            yield (start := self._entry(number - 1).end), self._entry(number).end - start

    def blocks(self) -> Generator[memoryview, None, None]:
        return in_order(self._decode, range(self.footer.blocks), self.size)

    def _entry(self, number: int) -> _Entry:
        return _Entry(*_ENTRY.unpack_from(self._index, number * _ENTRY.size)) if number >= 0 else _Entry(0, 0, 0, 0, 0)

    def _decode(self, number: int) -> memoryview:
        from artifactstore.store.weight_codec import decode_block  # numpy, which a store of plain files never needs

        before, entry = self._entry(number - 1), self._entry(number)
        length, stored = entry.end - before.end, entry.frame_end - before.frame_end
        is_in_range = 0 < length <= BLOCK_BYTES and 0 < stored <= 2 * BLOCK_BYTES and entry.base <= len(self._bases)
        if not is_in_range or entry.width not in WIDTHS:
            raise undecodable(self.footer.blob, f"the entry of block {number} is impossible")
        frame = os.pread(self._descriptor, stored, before.frame_end)
        base = self._bases[entry.base - 1].read_at(entry.base_at, length) if entry.base else None
        if base is not None and len(base) != length:
            raise undecodable(self.footer.blob, f"its base {short(self.footer.bases[entry.base - 1])} is too short")
        try:
            return decode_block(frame, length, entry.width, base)
        except ValueError as error:
            raise undecodable(self.footer.blob, error) from None


class DecodedStream(io.RawIOBase):
    """A packed blob as a seekable file, which decodes only the blocks that are read."""

    def __init__(self, packed: PackedFile, release: Callable[[], None]) -> None:
        self._packed, self._release = packed, release
        self._position, self._start, self._block = 0, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._packed.size)[whence]
        if position < 0:
            raise ValueError(f"negative seek position {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._packed.size:
            return 0
        if not 0 <= self._position - self._start < len(self._block):
            self._start, self._block = self._packed.block_at(self._position)
        part = self._block[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._release()
        super().close()


def in_order(work: Callable[[Item], Outcome], items: Iterable[Item], size: int) -> Generator[Outcome, None, None]:
    """`map` over the blocks of a blob of this size, on all cores, and never far ahead of its reader, who closes it."""
    if size <= BLOCK_BYTES:
        yield from map(work, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    threads = min(cores(), _MOST_THREADS)
    ahead: deque[Future[Outcome]] = deque()
    with _STREAMS, ThreadPoolExecutor(threads) as pool:
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > threads + 4:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
