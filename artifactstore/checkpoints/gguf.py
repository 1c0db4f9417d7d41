"""The header of a GGUF file, read with neither numpy nor the `gguf` package, so that storing one needs no extra.

A header is returned only when every tensor lies within the file, so a truncated file never gets past it.
"""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

from artifactstore.checkpoints.files import File, open_file
from artifactstore.checkpoints.safetensors import COPY_AGAIN, Tensor, require_not_pointer
from manifests.errors import BadInputError

# By ggml's number for it: a type's name, and the elements and bytes in one of its blocks.
TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
}
ROPE_FACTORS = "rope_freqs.weight"  # a tensor that holds settings, and no parameters

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_DIMENSIONS = 4


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]  # with shapes in torch's order. One of a type that is not in `TYPES` has no size

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name != ROPE_FACTORS}

    @property
    def other_content(self) -> str | None:
        """What the file holds, if that is not one whole model."""
        if self.metadata.get("split.count", 1) not in (0, 1):
            return "one part of a split model"
        if (kind := self.metadata.get("general.type", "model")) != "model":
            return f"llama.cpp's `{kind}`"
        return None if self.weights else "no tensors"


def read_gguf(file: File, name: str) -> Header:
    """`name` is what an error calls the file."""
    require_not_pointer(file, name)
    with open_file(file) as stream:
        return _Reader(stream, name).header(file)


class _Reader:
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._size = self._left = stream.seek(0, os.SEEK_END)
        stream.seek(0)

    def header(self, file: File) -> Header:
        if self._bytes(4) != b"GGUF":
            raise BadInputError(f"{self._name} is not a GGUF file", COPY_AGAIN)
        version, tensors, keys = self._numbers("IQQ")
        if version not in (2, 3):
            what = "big-endian" if version % (1 << 24) == 0 else f"of version {version}"
            raise BadInputError(
                f"{self._name} is a GGUF file {what}, which cannot be read", "Convert the model with today's llama.cpp."
            )
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(keys)}
        table = {self._string(): self._entry() for _ in range(tensors)}
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or len(table) < tensors:
            raise self._damaged("its table of tensors is not valid")
        start = -(-(self._size - self._left) // alignment) * alignment
        found = {
            name: Tensor(file, dtype, shape, start + offset, start + offset + size)
            for name, (dtype, shape, offset, size) in table.items()
        }
        if (end := max((tensor.stop for tensor in found.values()), default=0)) > self._size:
            raise BadInputError(
                f"{self._name} is truncated: it has {self._size:,} bytes and its header says {end:,}", COPY_AGAIN
            )
        return Header(metadata, found)

    def _entry(self) -> tuple[str, tuple[int, ...], int, int]:
        (dimensions,) = self._numbers("I")
        if not 0 < dimensions <= _MOST_DIMENSIONS:
            raise self._damaged(f"a tensor has {dimensions:,} dimensions")
        *shape, kind, offset = self._numbers(f"{dimensions}QIQ")
        dtype, elements, size = TYPES.get(kind, (f"type {kind}", 1, 0))
        if shape[0] % elements or not all(shape):
            raise self._damaged(f"a tensor in {dtype} has the shape {shape}")
        return dtype, tuple(reversed(shape)), offset, math.prod(shape) // elements * size

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(*self._numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._damaged(f"its header has a value of type {kind}")
        data = self._bytes(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", data))

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._bytes(struct.calcsize(f"<{layout}")))

    def _bytes(self, count: int) -> bytes:
        if count > self._left:
            raise BadInputError(f"{self._name} is truncated: it ends inside its header", COPY_AGAIN)
        self._left -= count
        return self._stream.read(count)

    def _damaged(self, how: str) -> BadInputError:
        return BadInputError(f"{self._name} is damaged: {how}", COPY_AGAIN)
