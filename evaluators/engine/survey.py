"""What can be known of models without reading their weights, and so is checked at `plan`. No loader is run."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from artifactstore.plugin import ModelFiles
from evaluators.engine.adapters import Attached, read_settings
from evaluators.engine.checkpoint import context_of, load_pretrained, open_tensors
from evaluators.engine.loading import weight_dtype
from evaluators.engine.params import Dtype
from manifests.digest import Digest
from manifests.errors import BadInputError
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
    bases: dict[Digest, Any] = {}
    checked: set[tuple[Digest, str, bool]] = set()
    outlines = {}
    for files in models:
        checkpoint, module = files.weights.checkpoint, None
        with _named(files.name):
            if files.weights.loader is None:
                if checkpoint not in bases:
                    bases[checkpoint] = load_pretrained(files.checkpoint, weight_dtype(dtype), "meta")
                module = bases[checkpoint]
            if module is not None and files.adapter:
                form = (checkpoint, _form_of(files.adapter), files.weights.scale is None)
                if form not in checked:
                    Attached(module, files.adapter, files.weights.scale).detach()
                    checked.add(form)
        outlines[files.name] = Outline(module, context_of(module, files.checkpoint), _memory(files, module, dtype))
    return Survey(outlines)


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"Model {name}: {error.message}", error.hint) from error


def _shapes(folder: Path) -> dict[str, list[int]]:
    with open_tensors(folder) as tensors:
        return {name: tensor.get_shape() for name, tensor in tensors.items()}


def _form_of(adapter: Path) -> str:
    settings = read_settings(adapter)
    if isinstance(settings.get("target_modules"), list):
        settings["target_modules"].sort()  # peft writes them in a set's order
    return json.dumps([settings, _shapes(adapter)], sort_keys=True)


def _memory(files: ModelFiles, module: Any, dtype: Dtype) -> int:
    """The weights alone, since a batch can shrink to one row."""
    adapter = sum(map(math.prod, _shapes(files.adapter).values())) if files.adapter else 0
    base = sum(map(math.prod, _shapes(files.checkpoint).values())) if module is None else module.num_parameters()
    return int(base * weight_dtype(dtype).itemsize + adapter * 4)
