"""What the tensors of a quantised checkpoint stand for, from its configuration and headers. No weights are loaded."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from artifactstore.checkpoints.safetensors import COPY_AGAIN, Tensor
from manifests.errors import BadInputError

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
METHODS = ("bitsandbytes", "compressed-tensors", "fp8")  # whose tensors are understood

# What is saved beside a layer's weight. The first group is the layer.
_SCALE = re.compile(r"(.+)\.(weight_scale|weight_scale_inv|SCB|weight\.absmax)")
_BESIDE = re.compile(
    r".+\.((weight|input|output)_(scale|global_scale|zero_point)|weight_(scale_inv|shape|format|g_idx)|SCB"
    r"|activation_scale|[qkv]_(scale|zero_point)|weight\.((nested_)?(absmax|quant_map)|quant_state\.\w+))"
)
_LONGEST_SHAPE = 4096  # bytes


class Rounding(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"


class Group(msgspec.Struct, frozen=True):
    """The layers that compressed-tensors treats alike."""

    weights: Rounding | None = None
    input_activations: Rounding | None = None
    output_activations: Rounding | None = None
    format: str | None = None

    @property
    def name(self) -> str:
        weights, activations = (each.num_bits if each else 16 for each in (self.weights, self.input_activations))
        kind = f"FP{weights} " if self.weights and self.weights.type == "float" else ""
        return f"{kind}W{weights}A{activations}"


class _QuantState(msgspec.Struct):
    shape: tuple[int, int]


def quantisation_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A configuration's `quantization_config`, always with a `quant_method`, or nothing."""
    text = config.get("text_config")
    found = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if not found:
        return {}
    settings = found if isinstance(found, dict) else {}
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # its first versions name no method
    return settings | {"quant_method": "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method"))}


def is_llm_int8(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("load_in_8bit"))


def groups_of(settings: Mapping[str, Any]) -> list[Group]:
    """None at all, if they are not as compressed-tensors writes them."""
    try:
        return list(msgspec.convert(settings.get("config_groups"), dict[str, Group]).values())
    except msgspec.ValidationError:
        return []


def scheme_of(settings: Mapping[str, Any]) -> str:
    match method := str(settings["quant_method"]):
        case "bitsandbytes":
            return f"{method} {'int8' if is_llm_int8(settings) else str(settings.get('bnb_4bit_quant_type')).upper()}"
        case "compressed-tensors":
            return f"{method} {' and '.join(sorted({group.name for group in groups_of(settings)}))}".strip()
        case "fp8":
            return "block FP8" if settings.get("weight_block_size") else "FP8"
    return method


def gguf_scheme_of(tensors: Mapping[str, Tensor]) -> str | None:
    """By the types that are really there, the commonest first, since a name such as Q4_K_M stands for a mixture."""
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype] += tensor.elements
    types = [dtype for dtype, _ in elements.most_common() if dtype not in FLOATS]
    return f"GGUF {' + '.join(types)}" if types else None


def scales_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By the name of each weight that has any."""
    return {f"{found[1]}.weight": tensor for name, tensor in tensors.items() if (found := _SCALE.fullmatch(name))}


def dense_tensors(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The names and shapes that the model would have if it were not quantised. Each keeps its stored type."""
    if quantisation_settings(config).get("quant_method") not in METHODS:
        return dict(tensors)
    dense = {}
    for name, tensor in tensors.items():
        if not _BESIDE.fullmatch(name):
            dense[re.sub(r"(?<=\.weight)_packed$", "", name)] = replace(tensor, shape=_shape(name, tensors))
    return dense


def _shape(name: str, tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
    tensor, is_packed = tensors[name], name.endswith(".weight_packed")
    if is_packed and (saved := tensors.get(f"{name.removesuffix('packed')}shape")):
        data, width = _start_of(saved), 4 if saved.dtype == "I32" else 8
        return tuple(int.from_bytes(data[start : start + width], "little") for start in range(0, len(data), width))
    if is_packed:  # two floats of four bits to a byte
        return (*tensor.shape[:-1], *(2 * length for length in tensor.shape[-1:]))
    states = (tensors.get(f"{name}.quant_state.bitsandbytes__{kind}") for kind in ("nf4", "fp4"))
    if state := next(filter(None, states), None):
        try:
            return msgspec.json.decode(_start_of(state), type=_QuantState).shape
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise BadInputError(f"The quant_state of {name} is damaged", COPY_AGAIN) from None
    return tensor.shape


def _start_of(tensor: Tensor) -> bytes:
    return tensor.read(0, min(tensor.size, _LONGEST_SHAPE))
