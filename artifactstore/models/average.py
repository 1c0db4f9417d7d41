"""The mean or exponential average of checkpoints. Memory holds a block of one tensor, whatever their size or number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from artifactstore.checkpoints.files import CONFIG, INDEX, SAFETENSORS, WEIGHTS
from artifactstore.checkpoints.safetensors import Planned, Tensor, write_tensors
from artifactstore.models.standard import Overrides, Standard, Standardiser, find_checkpoint, json_entry
from artifactstore.progress import track
from artifactstore.sources import compose
from artifactstore.store import names
from artifactstore.store.artifacts import Artifact
from artifactstore.store.blobs import absorb
from artifactstore.store.links import link_artifact
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.errors import BadInputError

_BLOCK_ELEMENTS = 1 << 18
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_SAME_SHAPE = "Average checkpoints of one architecture, saved the same way."


def average(store: Volume, refs: Sequence[str], *, ema: float | None = None, name: str | None = None) -> Artifact:
    """Store the mean of checkpoints in float32, with the last one's configuration and tokenizer.

    With `ema`, give them oldest first: each is weighted by `ema`, and the average before it by the rest.
    """
    shares = _shares(len(refs), ema)
    if name is not None:
        names.require_name(name)
    parents = [resolve(store, ref) for ref in refs]
    checkpoints = _checkpoints(store, refs, parents)
    for ref, checkpoint in zip(refs[1:], checkpoints[1:], strict=True):
        _require_alike(checkpoints[0].tensors, checkpoint.tensors, refs[0], ref)

    with ExitStack() as held:
        work = held.enter_context(store.scratch())
        links = [held.enter_context(link_artifact(store, checkpoint.artifact.digest)) for checkpoint in checkpoints]
        for linked in links:
            linked.verify()
        _write(work / WEIGHTS, [checkpoint.tensors for checkpoint in checkpoints], shares)
        for linked in links:
            linked.require_unchanged()
        with store.writing():
            entries = [*absorb(store, {WEIGHTS: work / WEIGHTS}), *_settings(store, checkpoints[-1])]
            facts = {"average": "mean"} if ema is None else {"average": "exponential", "alpha": ema}
            artifact = compose(store, entries, parents=parents, facts=facts)
            if name is not None:
                names.assign(store, name, artifact.digest)
    return artifact


def _shares(count: int, ema: float | None) -> list[float]:
    if count < 2:
        raise BadInputError("An average needs at least two checkpoints", hint="Name them, oldest first.")
    if ema is None:
        return [1 / count] * count
    if not 0 < ema < 1:
        raise BadInputError(f"ALPHA is {ema}, and must lie between 0 and 1", hint="It is the newest one's weight.")
    return [(ema if position else 1) * (1 - ema) ** (count - 1 - position) for position in range(count)]


def _checkpoints(store: Volume, refs: Sequence[str], artifacts: Sequence[Artifact]) -> list[Standard]:
    standardiser = Standardiser(store)
    for ref, artifact in zip(refs, artifacts, strict=True):
        if artifact.kind == "adapter":
            raise BadInputError(
                f"{ref} is an adapter, and the mean of LoRA factors is not the mean of their updates",
                hint="Merge each adapter into its base, and average the merged checkpoints.",
            )
    originals = [find_checkpoint(store, f"store:{ref}", Path()) for ref in refs]
    checkpoints = [standardiser.checkpoint(original, Overrides(as_saved=True)) for original in originals]
    for ref, checkpoint in zip(refs, checkpoints, strict=True):
        if scheme := checkpoint.facts.get("quantisation"):
            raise BadInputError(
                f"{ref} is in {scheme}, and the mean of codes and of scales is not the mean of weights",
                hint="Average the checkpoints that they were made from, and quantise that.",
            )
    return checkpoints


def _require_alike(first: Mapping[str, Tensor], other: Mapping[str, Tensor], first_ref: str, other_ref: str) -> None:
    if unshared := sorted(first.keys() ^ other.keys()):
        raise BadInputError(
            f"{first_ref} and {other_ref} have different tensors: only one has {', '.join(unshared[:4])}", _SAME_SHAPE
        )
    for name, tensor in first.items():
        if tensor.shape != other[name].shape:
            shapes = f"{list(tensor.shape)} in {first_ref} and {list(other[name].shape)} in {other_ref}"
            raise BadInputError(f"{name} is {shapes}", _SAME_SHAPE)
        if not {tensor.dtype, other[name].dtype} <= _FLOATS.keys() and tensor.checksum() != other[name].checksum():
            raise BadInputError(
                f"{name} differs between {first_ref} and {other_ref}, and its type {tensor.dtype} cannot be averaged",
                hint="Average checkpoints that are not quantised.",
            )


def _write(file: Path, checkpoints: Sequence[Mapping[str, Tensor]], shares: Sequence[float]) -> None:
    total = sum(tensor.elements for tensor in checkpoints[0].values() if tensor.dtype in _FLOATS)
    with track("Averaging", total, "values") as advance:
        planned = {}
        for name, tensor in checkpoints[0].items():
            if tensor.dtype in _FLOATS:
                blocks = partial(_weighted_sum, [checkpoint[name] for checkpoint in checkpoints], shares, advance)
                planned[name] = Planned("F32", tensor.shape, 4 * tensor.elements, blocks)
            else:
                planned[name] = Planned(tensor.dtype, tensor.shape, tensor.size, tensor.blocks)
        write_tensors(file, planned)


def _weighted_sum(
    tensors: Sequence[Tensor], shares: Sequence[float], advance: Callable[[int], None]
) -> Iterator[bytes]:
    for start in range(0, tensors[0].elements, _BLOCK_ELEMENTS):
        count = min(_BLOCK_ELEMENTS, tensors[0].elements - start)
        total = np.zeros(count, np.float64)  # so that the result is rounded once, however many checkpoints there are
        for tensor, share in zip(tensors, shares, strict=True):
            total += np.float64(share) * _values(tensor, start, count)
        advance(count)
        yield total.astype("<f4").tobytes()


def _values(tensor: Tensor, start: int, count: int) -> NDArray[np.floating]:
    dtype = np.dtype(_FLOATS[tensor.dtype])
    values = np.frombuffer(tensor.read(start * dtype.itemsize, count * dtype.itemsize), dtype)
    # numpy has no bfloat16, which is the upper half of a float32.
    return (values.astype(np.uint32) << 16).view(np.float32) if tensor.dtype == "BF16" else values


def _settings(store: Volume, checkpoint: Standard) -> list[Entry]:
    """All but the weights. The configuration says float32, or transformers would round the average as it loads."""
    replaced = (SAFETENSORS, INDEX)
    entries = {entry.path: entry for entry in checkpoint.artifact.manifest.files if not entry.path.endswith(replaced)}
    dtypes = {key: "float32" for key in ("dtype", "torch_dtype") if key in checkpoint.config}
    entries[CONFIG] = json_entry(store, CONFIG, checkpoint.config | dtypes)
    return list(entries.values())
