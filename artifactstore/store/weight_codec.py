"""One block of weights in fewer bytes, and back. Every step is one-to-one on bits, so any bytes come back exactly.

A float's exponent is predictable and its low bits are not, so each byte of the elements is compressed in a plane of its
own. Against a base, the elements are first replaced by how many floats lie between them and the base's.
docs/reference/format.md is the specification.
"""

import threading
from typing import Any, TypeAlias

import numpy as np
import zstandard

Bytes: TypeAlias = bytes | memoryview
Elements: TypeAlias = np.ndarray[Any, Any]

# Weights hold next to no repeats, so these settings leave little but Huffman coding, which is the fast part.
_HUFFMAN = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_checksum=True
)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_HUFFMAN)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()
# Once glibc has seen this much freed at once, it stops handing every block's arrays back to the kernel, which would
# take a third of the time. The pages are never touched.
np.empty(1 << 24, np.uint8)


def encode_block(data: Bytes, width: int, base: Bytes | None = None) -> bytes:
    """`width` is the size of an element in bytes, and `base` is as long as `data`."""
    if base is None:
        elements = _rotated(np.frombuffer(data, f"<u{width}"), 1)
    else:
        steps = _ordered(np.frombuffer(data, f"<i{width}"))
        steps -= _ordered(np.frombuffer(base, f"<i{width}"))
        signs = steps >> 8 * width - 1
        steps += steps
        steps ^= signs
        elements = steps.view(f"<u{width}")
    lowest = elements.astype(np.uint8)
    planes = [lowest] if base is None or len(lowest) % 2 else [*_pair_nibbles(lowest)]
    planes += [(elements >> 8 * number).astype(np.uint8) for number in range(1, width)]
    frame, parts = _contexts.compressor.compressobj(size=len(data)), []
    for plane in planes:  # each ends a block of the frame, so that no Huffman table serves two
        parts += [frame.compress(plane.data), frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*parts, frame.flush()])


def decode_block(frame: bytes, length: int, width: int, base: Bytes | None = None) -> memoryview:
    """`ValueError` unless the frame is whole, matches its checksum, and holds `length` bytes."""
    try:
        if zstandard.frame_content_size(frame) != length:
            raise ValueError("a block has another length than its entry says")
        planes = list(np.frombuffer(_contexts.decompressor.decompress(frame), np.uint8).reshape(width, -1))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if base is not None and len(planes[0]) % 2 == 0:
        planes[0] = _pair_nibbles(planes[0]).ravel()
    elements = planes.pop().astype(f"<u{width}")
    while planes:
        elements <<= 8
        elements |= planes.pop()
    if base is None:
        return _rotated(elements, 8 * width - 1).view(np.uint8).data
    signs = elements & 1
    elements >>= 1
    elements ^= np.negative(signs, out=signs)
    steps = elements.view(f"<i{width}")
    steps += _ordered(np.frombuffer(base, f"<i{width}"))
    return _ordered(steps).view(np.uint8).data


def _rotated(elements: Elements, left: int) -> Elements:
    """By one bit, this takes the sign out of the exponent's byte."""
    rotated = elements << left
    rotated |= elements >> 8 * elements.itemsize - left
    return rotated


def _ordered(elements: Elements) -> Elements:
    """The bits of floats as integers in the same order, or the reverse."""
    flips = elements >> 8 * elements.itemsize - 1
    flips &= np.iinfo(elements.dtype).max
    flips ^= elements
    return flips


def _pair_nibbles(plane: Elements) -> Elements:
    """The low nibbles of a plane's two halves in one row, and the high ones in another; or the reverse.

    Huffman coding spends at least a bit on a byte, and close checkpoints differ by less than that in an element.
    """
    halves = plane.reshape(2, -1).copy()
    swap = halves[0] >> 4
    swap ^= halves[1]
    swap &= 15
    halves[1] ^= swap
    swap *= 16
    halves[0] ^= swap
    return halves
