"""Quantised checkpoints as models that compute what their scheme does.

Where only weights are quantised, they are dequantised once, before any forward pass, and the model is then a plain one.
Where activations are too, the layers that round them stay. Rounding turns a difference in the last bit into a whole
step, and some scales span a batch, so `probe` gives such a model no fast path.

The quantisers' libraries are never imported by a statement, or every run would pin them. A spec names those it needs.
"""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from artifactstore.checkpoints import safetensors
from artifactstore.checkpoints.adapters import place_of
from artifactstore.checkpoints.architecture import is_tower
from artifactstore.checkpoints.files import GGUF_WEIGHTS, json_in
from artifactstore.checkpoints.gguf import read_gguf
from artifactstore.checkpoints.gguf_models import renamed_tensors
from artifactstore.checkpoints.quantised import is_llm_int8
from manifests.errors import BadInputError

_FP8 = torch.float8_e4m3fn
CONV1D = re.compile(r"\.c_(attn|proj|fc)\.weight$")
_ROTATED = re.compile(r"\.[qk]_proj\.")


@dataclass(frozen=True)
class GgufTensor:
    """Is read and dequantised when it is indexed, as a slice of a safetensors file is."""

    name: str
    stored: safetensors.Tensor
    architecture: str
    head_width: int

    def get_shape(self) -> list[int]:
        return list(self.stored.shape[::-1] if CONV1D.search(self.name) else self.stored.shape)

    def __getitem__(self, everything: object) -> Tensor:
        gguf = importlib.import_module("gguf")
        blocks = np.frombuffer(self.stored.read(0, self.stored.size), np.uint8).reshape(*self.stored.shape[:-1], -1)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.stored.dtype])
        return self._as_trained(torch.from_numpy(np.require(values, requirements="W"))).contiguous()

    def _as_trained(self, values: Tensor) -> Tensor:
        """Undoes what llama.cpp's converter does."""
        if self.architecture == "llama" and _ROTATED.search(self.name):
            # It interleaves the pairs that RoPE rotates, which transformers keeps half a head apart.
            return torch.unflatten(values, 0, (-1, self.head_width // 2, 2)).transpose(1, 2).flatten(0, 2)
        if self.architecture.startswith("gemma") and self.name.endswith("norm.weight"):
            return values - 1
        return values.t() if CONV1D.search(self.name) else values


def gguf_tensors(folder: Path) -> dict[str, GgufTensor]:
    header, head_width = read_gguf(folder / GGUF_WEIGHTS, GGUF_WEIGHTS), json_in(folder).get("head_dim", 0)
    tensors = renamed_tensors(header)
    return {name: GgufTensor(name, tensor, header.architecture, head_width) for name, tensor in tensors.items()}


def for_loading(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint may ask for other ways, which drop the rounding of activations or need kernels from the Hub."""
    if settings["quant_method"] == "compressed-tensors":
        # transformers' own dequantising takes one group's scheme for all. Older versions called the status "frozen".
        own = {"quantization_status": "compressed", "use_optimized_inference": False}
        return dict(settings) | own | {"dequantize": False, "run_compressed": None}
    return dict(settings) | ({"dequantize": True} if settings["quant_method"] == "fp8" else {})


def finish_loading(model: Any, settings: Mapping[str, Any], quantised: set[str], dtype: torch.dtype) -> None:
    """`quantised` names the weights as their files do."""
    if settings["quant_method"] == "compressed-tensors":
        _decompress(model, dtype)
    elif settings["quant_method"] == "fp8":
        _round_inputs(model, quantised, settings["weight_block_size"][1])
    else:
        if not is_llm_int8(settings):
            model.dequantize(dtype)  # now, since on a CPU the first forward pass may reorder the bits
        # With bitsandbytes, transformers leaves the other weights in the type that they are stored in.
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(dtype)


def _decompress(model: Any, dtype: torch.dtype) -> None:
    model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            module.weight.data = module.weight.data.to(dtype)
            if not (scheme.input_activations or scheme.output_activations):
                _make_plain(module)


def _make_plain(layer: nn.Module) -> None:
    del layer.quantization_scheme
    if not hasattr(layer, "_hf_hook"):  # accelerate's forward, which moves inputs between GPUs, must stay
        vars(layer).pop("forward", None)
    for name in layer._parameters.keys() - {"weight", "bias"}:
        delattr(layer, name)


def _round_inputs(model: nn.Module, quantised: set[str], width: int) -> None:
    """transformers does this only in a GPU kernel from the Hub, and elsewhere leaves it out."""
    wanted = {place_of(name) for name in quantised if not is_tower(name)}
    layers = {place_of(f"{name}.weight"): each for name, each in model.named_modules() if not is_tower(name)}
    for place in sorted(wanted):
        if not isinstance(layer := layers.get(place), nn.Linear):
            raise BadInputError(
                f"{place} is in block FP8 and is no linear layer here, so its activations cannot be quantised",
                hint="Use a checkpoint in compressed-tensors.",
            )
        layer.register_forward_pre_hook(partial(_in_fp8, width))
        vars(layer)["rounds_inputs"] = True


def _in_fp8(width: int, layer: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """Each token's inputs in blocks as wide as the weight's, each scaled to fill the type's range."""
    (inputs,) = arguments
    blocks = torch.unflatten(F.pad(inputs.float(), (0, -inputs.shape[-1] % width)), -1, (-1, width))
    scales = (blocks.abs().amax(-1, keepdim=True) / torch.finfo(_FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    return ((blocks / scales).to(_FP8).float() * scales).flatten(-2)[..., : inputs.shape[-1]].to(inputs.dtype)


def quantises_activations(module: nn.Module) -> bool:
    """Two of the three kinds of such layer are exactly `nn.Linear`."""
    return any(
        type(each).__name__ == "Linear8bitLt" or hasattr(each, "quantization_scheme") or hasattr(each, "rounds_inputs")
        for each in module.modules()
    )
