"""What can be known of models without reading their weights, and so is checked at `plan`. No loader is run."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from artifactstore.checkpoints.files import GGUF_WEIGHTS, json_in
from artifactstore.checkpoints.quantised import is_llm_int8, quantisation_settings
from artifactstore.plugin import ModelFiles
from evaluators.engine.adapters import Attached, form_of, require_fit_for_quantised
from evaluators.engine.checkpoint import context_of, load_pretrained, stored_tensors, tensor_shapes
from evaluators.engine.model import weight_dtype
from evaluators.engine.params import Dtype
from manifests.digest import Digest
from manifests.errors import BadInputError, about
from manifests.spec import Cell

DEFAULT_CONTEXT = 2048  # when no model has a limit


@dataclass(frozen=True)
class Outline:
    module: Any  # the base on the meta device, or None for a loader's model
    context: int | None
    memory_bytes: int


@dataclass(frozen=True)
class Survey:
    outlines: dict[str, Outline]  # by the model's name

    def memory_bytes(self, cells: Iterable[Cell]) -> int:
        return max(sum(self.outlines[name].memory_bytes for name in cell.models) for cell in cells)

    def windows(self, context: int | None, stride: int | None) -> tuple[int, int]:
        """The context and stride for all the models, from what the recipe gives of them."""
        limits = {name: outline.context for name, outline in self.outlines.items() if outline.context}
        context = context or min(limits.values(), default=DEFAULT_CONTEXT)
        for name, limit in limits.items():
            if context > limit:
                raise BadInputError(
                    f"context is {context:,}, and the model {name} reads at most {limit:,} tokens",
                    hint="Lower `context`, or leave it out.",
                )
        if stride and stride > context:
            raise BadInputError(
                f"stride is {stride:,}, more than the context of {context:,}, so targets would be skipped",
                hint="Lower `stride`, or leave it out.",
            )
        return context, stride or context


def survey(models: Sequence[ModelFiles], dtype: Dtype) -> Survey:
    """Refuse a model whose tensors do not fit. Each base, and each shape of adapter on it, is checked once."""
    if not models:
        raise BadInputError("The evaluator needs a model", hint="Name one under [models].")
    bases: dict[Digest, Any] = {}
    checked: set[tuple[Digest, str]] = set()
    outlines = {}
    for files in models:
        checkpoint, module = files.weights.checkpoint, None
        with about(f"Model {files.name}"):
            if files.weights.loader is None:
                if checkpoint not in bases:
                    bases[checkpoint] = load_pretrained(files.checkpoint, weight_dtype(dtype), "meta")
                module = bases[checkpoint]
            if module is not None and files.adapter:
                form = (checkpoint, form_of(files.adapter, files.weights.scale))
                if form not in checked:
                    if quantisation_settings(json_in(files.checkpoint)) or (files.checkpoint / GGUF_WEIGHTS).exists():
                        require_fit_for_quantised(files.adapter)
                    Attached(deepcopy(module), files.adapter, files.weights.scale)  # it may resize its base
                    checked.add(form)
        outlines[files.name] = Outline(module, context_of(module, files.checkpoint), _memory(files, module, dtype))
    return Survey(outlines)


def _memory(files: ModelFiles, module: Any, dtype: Dtype) -> int:
    """The weights alone, since a batch can shrink to one row."""
    adapter = sum(map(math.prod, tensor_shapes(files.adapter).values())) if files.adapter else 0
    base = sum(map(math.prod, tensor_shapes(files.checkpoint).values())) if module is None else module.num_parameters()
    in_int8 = 0  # every other scheme's weights are dequantised
    if module is not None and is_llm_int8(quantisation_settings(json_in(files.checkpoint))):
        in_int8 = sum(tensor.elements for tensor in stored_tensors(files.checkpoint).values() if tensor.dtype == "I8")
    return int((base - in_int8) * weight_dtype(files.weights.dtype or dtype).itemsize + in_int8 + adapter * 4)
