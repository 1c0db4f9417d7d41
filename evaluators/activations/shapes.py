"""How many states a model gives for one position, and how wide they are, without reading its weights."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from artifactstore.plugin import ModelFiles
from evaluators.activations.params import Params
from evaluators.activations.sites import PARTS, blocks_of, find_sites, require_final
from evaluators.engine.checkpoint import tensor_shapes
from evaluators.engine.model import Model
from manifests.errors import BadInputError

_PROBE_LENGTH = 3


class Shape(NamedTuple):
    layers: int
    width: int
    exact: bool = True


def shape_of(files: ModelFiles, outline: Any, params: Params) -> Shape:
    """`outline` is the model on the meta device, or None for a loader's, whose code may not run before approval."""
    if outline is None:
        return _from_tensors(files, params)
    sites = find_sites(outline, params)
    if params.site not in PARTS:
        return _traced(outline, list(sites.values()))
    final, hidden = outline.get_output_embeddings().weight.shape[1], outline.config.get_text_config().hidden_size
    return Shape(len(sites), one_width([final if label == "final" else hidden for label in sites]))


def one_width(widths: list[int]) -> int:
    if len(set(widths)) > 1:
        raise BadInputError(
            f"the layers asked for have different widths ({', '.join(map(str, sorted(set(widths))))})",
            hint="One array cannot hold them. Ask for each width in a recipe of its own.",
        )
    return widths[0]


def _traced(outline: Any, modules: list[nn.Module]) -> Shape:
    """Code that looks at values fails on the meta device. A ready-made mask avoids most of it."""
    ids = torch.zeros(1, _PROBE_LENGTH, dtype=torch.long, device="meta")
    mask = torch.zeros(1, 1, _PROBE_LENGTH, _PROBE_LENGTH, dtype=outline.dtype, device="meta")
    with suppress(RuntimeError, ValueError, TypeError, IndexError):
        outputs = Model(outline, ids.device, None, 0).tap(ids, modules, torch.flatten, attention_mask=mask)
        return Shape(len(modules), one_width([len(output) // _PROBE_LENGTH for output in outputs]))
    widest = max(max(tensor.shape, default=1) for tensor in blocks_of(outline)[0].parameters())
    return Shape(len(modules), widest, exact=False)


def _from_tensors(files: ModelFiles, params: Params) -> Shape:
    if "final" in params.listed_layers:
        require_final(params.site, known=False)
    shapes = tensor_shapes(files.checkpoint)
    depth = len({found[0] for name in shapes if (found := re.search(r"\.\d+\.", name))})
    sizes = Counter(size for shape in shapes.values() for size in shape)
    return Shape(len(params.listed_layers) or depth or 1, sizes.most_common(1)[0][0], exact=False)
