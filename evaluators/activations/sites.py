"""Finds the modules whose outputs were asked for. The same code serves a loaded model and its outline at `plan`."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from evaluators.activations.params import Params
from manifests.errors import BadInputError, suggest

# What the families call a block's parts. OPT has no module for its MLP, whose output is that of `fc2`.
PARTS = {
    "residual": ("",),
    "attention": ("self_attn", "attn", "attention", "self_attention"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2"),
}


def blocks_of(model: nn.Module) -> Sequence[nn.Module]:
    """The list of modules that holds the most parameters."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential) and each is not model]
    return list(max(lists, key=lambda each: sum(tensor.numel() for tensor in each.parameters()), default=()))


def find_sites(model: nn.Module, params: Params) -> dict[str, nn.Module]:
    """The modules by their label on the axis of layers, in the order asked for."""
    blocks, everything = blocks_of(model), dict(model.named_modules(remove_duplicate=False))
    in_blocks = {name for block in blocks for name, _ in block.named_modules()}
    if params.site not in PARTS and params.site not in in_blocks:
        if params.site not in everything:
            hint = suggest(params.site, {*PARTS, *in_blocks, *_outside(everything, blocks)} - {""})
            raise BadInputError(f"it has no module `{params.site}`", hint)
        if params.listed_layers:
            raise BadInputError(f"`{params.site}` is one module, not a part of each block", hint="Remove `layers`.")
        return {params.site: everything[params.site]}
    if not blocks:
        raise BadInputError("it has no list of blocks", hint="Set `site` to the full name of a module.")
    layers = params.listed_layers or range(len(blocks))
    return {
        str(layer): _part(blocks, layer, params.site) if isinstance(layer, int) else _final(model, params.site)
        for layer in layers
    }


def _outside(everything: dict[str, nn.Module], blocks: Sequence[nn.Module]) -> list[str]:
    inside = {module for block in blocks for module in block.modules()}
    return [name for name, module in everything.items() if module not in inside]


def _part(blocks: Sequence[nn.Module], layer: int, site: str) -> nn.Module:
    if layer >= len(blocks):
        raise BadInputError(
            f"it has no layer {layer}: its blocks are 0 to {len(blocks) - 1}",
            hint='Layer i is the output of block i, and "final" is the state after the last norm.',
        )
    parts: dict[str, nn.Module] = dict(blocks[layer].named_modules(remove_duplicate=False))
    for name in PARTS.get(site, (site,)):
        if name in parts:
            return parts[name]
    children = ", ".join(name for name, _ in blocks[layer].named_children())
    raise BadInputError(f"its block {layer} has no `{site}`", hint=f"Set `site` to one of its parts: {children}.")


def _final(model: Any, site: str) -> nn.Module:
    require_final(site, known=isinstance(model, PreTrainedModel))
    decoder: nn.Module = model.get_decoder()
    return decoder


def require_final(site: str, *, known: bool) -> None:
    if site != "residual":
        raise BadInputError(f'the layer "final" has no `{site}`', hint='Take "final" out of `layers`.')
    if not known:
        raise BadInputError('a loader\'s model has no known "final" state', hint="Set `site` to its last norm's name.")
