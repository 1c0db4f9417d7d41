"""Safetensors files, read, written and compared with neither numpy nor torch.

A header is returned only when its tensors account for every byte of the file, so a truncated file never gets past it.
`diff` says which files differ between two artifacts, and which tensors, however they are sharded.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from artifactstore.checkpoints.files import SAFETENSORS, File, open_file, read_bytes, stored_files
from artifactstore.store.artifacts import Artifact
from artifactstore.store.blobs import blob_size, require_sound
from artifactstore.store.cache import STAMPS
from artifactstore.store.hashing import hash_blocks
from manifests.digest import Digest
from manifests.errors import BadInputError

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_BLOCK = 1 << 20
_LFS_POINTER = b"version https://git-lfs"
COPY_AGAIN = "Copy or download it again. If it is still being written, wait for that to end."

_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.safetensors$)")

Value = TypeVar("Value")


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies. `start` and `stop` count from the start of the file."""

    file: File
    dtype: str  # as the format spells it: F32, BF16, I64
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self, offset: int, size: int) -> bytes:
        with open_file(self.file) as stream:
            stream.seek(self.start + offset)
            return stream.read(size)

    def blocks(self, size: int = _BLOCK) -> Iterator[bytes]:
        with open_file(self.file) as stream:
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


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(file: File, name: str) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. `name` is what an error calls the file."""
    require_not_pointer(file, name)
    with open_file(file) as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + length
        if length > _LONGEST_HEADER:
            raise BadInputError(f"{name} is not a safetensors file", hint=COPY_AGAIN)
        if size < data_start:
            raise BadInputError(f"{name} is truncated: it ends inside its header", hint=COPY_AGAIN)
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
        fields[name] = _HeaderEntry(tensors[name].dtype, tensors[name].shape, (start, end))
    header = msgspec.json.encode(fields)
    header += b" " * (-len(header) % _LENGTH_BYTES)
    with file.open("xb") as stream:
        stream.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for name in order:
            stream.writelines(tensors[name].blocks())


def require_not_pointer(file: File, name: str) -> None:
    if read_bytes(file, len(_LFS_POINTER)) == _LFS_POINTER:
        raise BadInputError(
            f"{name} is a Git LFS pointer, not the weights",
            hint="Run `git lfs pull` in its repository, or name the repository as hf://ORG/REPO.",
        )


def _parse(header: bytes, name: str) -> dict[str, _HeaderEntry]:
    try:
        fields = msgspec.json.decode(header, type=dict[str, object])
        fields.pop("__metadata__", None)
        return msgspec.convert(fields, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInputError(f"{name} is not a safetensors file: {error}", hint=COPY_AGAIN) from None


def _require_filled(tensors: dict[str, Tensor], data_start: int, size: int, name: str) -> None:
    end = data_start
    for key, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].stop)):
        if tensor.start != end or tensor.stop < tensor.start:
            raise BadInputError(f"{name} is damaged: the tensor {key} is out of place", hint=COPY_AGAIN)
        end = tensor.stop
    if size != end:
        state = "truncated" if size < end else "damaged"
        raise BadInputError(f"{name} is {state}: it has {size:,} bytes and its header says {end:,}", hint=COPY_AGAIN)


class Changes(msgspec.Struct, frozen=True):
    added: list[str]
    removed: list[str]
    changed: list[str]
    unchanged: int


class TensorChanges(Changes, frozen=True):
    file: str  # without a shard's number
    retyped: dict[str, str]  # for a changed tensor with another dtype or shape: before and after


class Difference(Changes, frozen=True):
    first: Digest
    second: Digest
    tensors: list[TensorChanges]


def diff(first: Artifact, second: Artifact) -> Difference:
    old, new = ({entry.path: entry.digest for entry in each.manifest.files} for each in (first, second))
    files = _changes(old, new, lambda before, after: before == after)
    before, after = _weight_sets(first), _weight_sets(second)
    if len(before) == len(after) == 1:  # two lone sets of weights are compared whatever they are called
        before = dict(zip(after, before.values(), strict=True))
    tensors = [
        _compare_tensors(name, _stored_tensors(first, before[name]), _stored_tensors(second, after[name]))
        for name in sorted(before.keys() & after.keys())
        if [old[path] for path in before[name]] != [new[path] for path in after[name]]
    ]
    return Difference(**msgspec.structs.asdict(files), first=first.digest, second=second.digest, tensors=tensors)


def _changes(old: Mapping[str, Value], new: Mapping[str, Value], equal: Callable[[Value, Value], bool]) -> Changes:
    shared = sorted(old.keys() & new.keys())
    changed = [name for name in shared if not equal(old[name], new[name])]
    return Changes(
        sorted(new.keys() - old.keys()), sorted(old.keys() - new.keys()), changed, len(shared) - len(changed)
    )


def _weight_sets(artifact: Artifact) -> dict[str, list[str]]:
    """The safetensors files whose bytes are here, with the shards of one model together."""
    sets: dict[str, list[str]] = {}
    weights = [entry for entry in artifact.manifest.files if entry.path.endswith(SAFETENSORS)]
    if not artifact.only_named or all(blob_size(artifact.volume, entry.digest) is not None for entry in weights):
        for entry in weights:
            sets.setdefault(_SHARD_NUMBER.sub("", entry.path), []).append(entry.path)
    return sets


def _stored_tensors(artifact: Artifact, paths: list[str]) -> dict[str, Tensor]:
    volume, entries = artifact.volume, [artifact.entry(path) for path in paths]
    require_sound(volume, entries, STAMPS.recall(volume, artifact.digest) or {})
    headers = (read_header(file, path) for path, file in stored_files(volume, entries).items())
    return {name: tensor for header in headers for name, tensor in header.items()}


def _compare_tensors(file: str, old: dict[str, Tensor], new: dict[str, Tensor]) -> TensorChanges:
    changes = _changes(old, new, _equal)
    types = {name: (_type(old[name]), _type(new[name])) for name in changes.changed}
    retyped = {name: f"{before} -> {after}" for name, (before, after) in types.items() if before != after}
    return TensorChanges(**msgspec.structs.asdict(changes), file=file, retyped=retyped)


def _equal(old: Tensor, new: Tensor) -> bool:
    if old == new:  # the same place in the same blob
        return True
    if (_type(old), old.size) != (_type(new), new.size):
        return False
    return all(before == after for before, after in zip(old.blocks(), new.blocks(), strict=True))


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
