"""Which quantised checkpoints can be measured, and what the approver and every reader are told is measured of them.

A scheme that would load, and yet give numbers that are not its own, is refused by name.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from artifactstore.checkpoints.architecture import is_tower
from artifactstore.checkpoints.quantised import (
    FLOATS,
    METHODS,
    dense_tensors,
    groups_of,
    is_llm_int8,
    quantisation_settings,
    scales_of,
    scheme_of,
)
from artifactstore.checkpoints.safetensors import Tensor
from artifactstore.extras import QUANTISERS, require_quantisers
from manifests.errors import BadInputError
from manifests.spec import Quantisation

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_ALONE = "so each row is read alone"
_HINT = "docs/reference/quantised.md lists the schemes that can."


@dataclass(frozen=True)
class Quantiser:
    """How a checkpoint's weights were made smaller, or just put in a GGUF file."""

    method: str
    scheme: str | None  # None: the weights are plain floats
    activations: str | None = None  # how they are rounded, if they are

    @property
    def libraries(self) -> list[str]:
        return [QUANTISERS[self.method]] if self.method in QUANTISERS else []

    def require_library(self) -> None:
        require_quantisers(self.libraries, f"A checkpoint in {self.scheme or 'GGUF'}")

    def run_in(self, dtype: str | None) -> Quantisation | None:
        if self.scheme is None:
            return None
        run = f"run in {dtype}" if dtype else "run"
        if self.activations:
            return Quantisation(self.scheme, f"{run} with activations quantised {self.activations}, {_ALONE}")
        if self.method == "gguf":
            rest = "llama.cpp also quantises activations, and so may lose more"
            return Quantisation(self.scheme, f"dequantised and {run}; {rest}", complete=False)
        return Quantisation(self.scheme, f"dequantised and {run}; the scheme leaves activations as they are")


def quantiser_of(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Quantiser | None:
    """For a checkpoint in safetensors."""
    if not (settings := quantisation_settings(config)):
        return None
    method, scheme = settings["quant_method"], scheme_of(settings)
    if method not in METHODS:
        raise BadInputError(f"The checkpoint is quantised by `{method}`, which cannot be measured", _HINT)
    if not tensors:
        raise BadInputError(f"The checkpoint is in {scheme}, and in a pickle", "Save it again, as safetensors.")
    quantiser, scales = Quantiser(method, scheme, _activations(settings)), scales_of(tensors)
    dense = dense_tensors(config, tensors)
    if obstacle := next(_obstacles(quantiser, settings, tensors, dense), None):
        raise BadInputError(f"The checkpoint is in {scheme} with {obstacle}, which cannot be measured", _HINT)
    # transformers would take such a weight's integers for its values.
    unscaled = [name for name, each in dense.items() if each.dtype not in FLOATS and name not in scales]
    if unscaled := [name for name in unscaled if name.endswith(".weight") and not is_tower(name)]:
        raise BadInputError(f"{unscaled[0]} is quantised, and its scales are missing", "Save the model again.")
    if not scales:
        raise BadInputError(
            f"config.json says {scheme}, and no tensor is quantised",
            "Remove its `quantization_config` if the weights are plain, or else save them compressed.",
        )
    return quantiser


def _activations(settings: Mapping[str, Any]) -> str | None:
    if settings["quant_method"] == "fp8":
        return "as its GPU kernels do it"
    if is_llm_int8(settings) or any(each.input_activations or each.output_activations for each in groups_of(settings)):
        return f"by {settings['quant_method']}"
    return None


def _obstacles(
    quantiser: Quantiser, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], dense: Mapping[str, Tensor]
) -> Iterator[str]:
    if settings.get("kv_cache_scheme") or any(name.endswith((".k_scale", ".v_scale", ".q_scale")) for name in tensors):
        yield "a quantised KV cache or attention"
    # transformers fuses experts into one plain tensor, whatever their scheme does to activations or with zero points.
    if experts := [name for name in scales_of(tensors) if ".experts." in name]:
        if quantiser.activations:
            yield "quantised activations in a mixture of experts"
        groups = groups_of(settings)
        if len(groups) != 1 or f"{experts[0]}_zero_point" in tensors or f"{experts[0]}_shape" not in tensors:
            yield "experts in anything but one scheme of symmetric integers"
    if quantiser.method == "compressed-tensors":
        yield from _of_compressed_tensors(settings, tensors)
    if quantiser.method == "fp8":
        yield from _of_fp8(settings, scales_of(tensors), dense)


def _of_compressed_tensors(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Iterator[str]:
    if settings.get("transform_config"):
        yield "transforms, such as rotations"
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        yield f"the sparse format `{sparsity['format']}`"
    if not (groups := groups_of(settings)):
        yield "no `config_groups` that can be read"
    formats = (group.format or settings.get("format") for group in groups)
    yield from (f"the format `{each}`" for each in formats if each not in _FORMATS)
    if any(name.endswith(".weight_g_idx") for name in tensors):
        yield 'actorder = "group"'


def _of_fp8(settings: Mapping[str, Any], scales: Mapping[str, Tensor], dense: Mapping[str, Tensor]) -> Iterator[str]:
    for key, usual in (("activation_scheme", "dynamic"), ("scale_fmt", "float")):
        if settings.get(key, usual) != usual:
            yield f'{key} = "{settings[key]}"'
    block = settings.get("weight_block_size")
    if not (isinstance(block, list) and len(block) == 2 and all(isinstance(side, int) and side > 0 for side in block)):
        yield "no blocks"
        return
    for name in scales.keys() & dense.keys():
        # transformers takes the blocks' size from their number, so a smaller last one would move them all.
        sides = zip(dense[name].shape[-2:], block, scales[name].shape[-2:], strict=False)
        if any(length != side * count and not (count == 1 and length < side) for length, side, count in sides):
            yield f"a weight that is not a whole number of blocks ({name})"
