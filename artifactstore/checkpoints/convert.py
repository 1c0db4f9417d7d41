"""Weights in any readable form, rewritten as one safetensors file whose bytes depend only on the input's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from artifactstore.checkpoints import gpt2, layout
from artifactstore.checkpoints.architecture import WRAPPERS, require_built_in
from artifactstore.checkpoints.describe import is_buffer
from artifactstore.checkpoints.evidence import recorded_hashes
from artifactstore.checkpoints.header import Planned, write_tensors
from artifactstore.checkpoints.pickled import Pickled, State, read_pickled
from manifests.errors import BadInputError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


@dataclass(frozen=True)
class Converted:
    config: dict[str, Any]
    parameters: int  # with shared tensors once, and without the zero biases that were added
    recorded: dict[str, str]


def convert(files: Mapping[str, Path], config: Mapping[str, Any], target: Path, *, as_saved: bool) -> Converted:
    """Write `target`, laid out for transformers unless `as_saved`. `config` overrides what the files record."""
    parts = [_read(file, name) for name, file in files.items() if not name.endswith(layout.INDEX)]
    state = _unwrapped({name: tensor for part in parts for name, tensor in part.state.items()})
    settings = parts[0].config | dict(config)
    added: State = {}
    if not as_saved:
        state = {name: tensor for name, tensor in state.items() if not is_buffer(name, tensor.shape)}
        if settings.get("model_type") in (None, "gpt2") and gpt2.has_shape(state):
            state, settings = gpt2.standardise(state, settings)
            added = gpt2.zero_biases(state)
        require_built_in(settings)
    write_tensors(target, {name: _planned(name, tensor) for name, tensor in (state | added).items()})
    return Converted(settings, _parameters(state), recorded_hashes(parts[0].extras))


def _read(file: Path, name: str) -> Pickled:
    return Pickled(load_file(file), {}, {}) if name.endswith(layout.SAFETENSORS) else read_pickled(file, name)


def _unwrapped(state: State) -> State:
    """Drop what torch.compile and DistributedDataParallel add to names."""
    # A model may have a part of its own called `module`, so that goes only when every name starts with it.
    while state and all(WRAPPERS.match(name) for name in state):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return {re.sub(r"\b_orig_mod\.", "", name): tensor for name, tensor in state.items()}


def _planned(name: str, tensor: torch.Tensor) -> Planned:
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.is_meta:
        raise BadInputError(
            f"The tensor {name} is sparse, quantised or without data", hint="Save the model with plain dense weights."
        )
    return Planned(_DTYPES[tensor.dtype], tuple(tensor.shape), tensor.nbytes, partial(_bytes, tensor))


def _bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    yield tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def _parameters(state: State) -> int:
    parameters = [tensor for name, tensor in state.items() if not is_buffer(name, tensor.shape)]
    distinct = {(tensor.data_ptr(), tensor.numel()) for tensor in parameters}
    return sum(elements for _, elements in distinct)
