"""Safetensors files, read and written with neither numpy nor torch.

A header is returned only when its tensors account for every byte of the file, so a truncated file never gets past it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from artifactstore.store.hashing import hash_blocks
from manifests.digest import Digest
from manifests.errors import BadInputError

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_BLOCK = 1 << 20
_LFS_POINTER = b"version https://git-lfs"
_COPY_AGAIN = "Copy or download it again. If it is still being written, wait for that to end."


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies. `start` and `stop` count from the start of the file."""

    file: Path
    dtype: str  # as the format spells it: F32, BF16, I64
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def blocks(self, size: int = _BLOCK) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            for position in range(self.start, self.stop, size):
                yield stream.read(min(size, self.stop - position))

    def checksum(self) -> Digest:
        return hash_blocks(self.blocks())


@dataclass(frozen=True)
class Planned:
    """A tensor to write, whose bytes are asked for only when its turn comes."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    blocks: Callable[[], Iterable[bytes | memoryview]]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(file: Path, name: str) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. `name` is what an error calls the file."""
    require_not_pointer(file, name)
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + length
        if length > _LONGEST_HEADER:
            raise BadInputError(f"{name} is not a safetensors file", hint=_COPY_AGAIN)
        if size < data_start:
            raise BadInputError(f"{name} is truncated: it ends inside its header", hint=_COPY_AGAIN)
        entries = _parse(stream.read(length), name)
    tensors = {
        key: Tensor(file, entry.dtype, entry.shape, *(data_start + offset for offset in entry.data_offsets))
        for key, entry in entries.items()
    }
    _require_filled(tensors, data_start, size, name)
    return tensors


def write_tensors(file: Path, tensors: Mapping[str, Planned]) -> None:
    """Write a safetensors file a block at a time. Its bytes depend on the tensors alone, not on a library's version."""
    # The widest elements go first, so that every tensor starts at a multiple of its element's size.
    order = sorted(tensors, key=lambda name: (-tensors[name].size // max(math.prod(tensors[name].shape), 1), name))
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        start, end = end, end + tensors[name].size
        fields[name] = _Entry(tensors[name].dtype, tensors[name].shape, (start, end))
    header = msgspec.json.encode(fields)
    header += b" " * (-len(header) % _LENGTH_BYTES)
    with file.open("xb") as stream:
        stream.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for name in order:
            stream.writelines(tensors[name].blocks())


def require_not_pointer(file: Path, name: str) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise BadInputError(
                f"{name} is a Git LFS pointer, not the weights",
                hint="Run `git lfs pull` in its repository, or name the repository as hf://ORG/REPO.",
            )


def _parse(header: bytes, name: str) -> dict[str, _Entry]:
    try:
        fields = msgspec.json.decode(header, type=dict[str, object])
        fields.pop("__metadata__", None)
        return msgspec.convert(fields, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInputError(f"{name} is not a safetensors file: {error}", hint=_COPY_AGAIN) from None


def _require_filled(tensors: dict[str, Tensor], data_start: int, size: int, name: str) -> None:
    end = data_start
    for key, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].stop)):
        if tensor.start != end or tensor.stop < tensor.start:
            raise BadInputError(f"{name} is damaged: the tensor {key} is out of place", hint=_COPY_AGAIN)
        end = tensor.stop
    if size != end:
        state = "truncated" if size < end else "damaged"
        raise BadInputError(f"{name} is {state}: it has {size:,} bytes and its header says {end:,}", hint=_COPY_AGAIN)
