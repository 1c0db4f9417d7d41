"""Attention over a tree of prefixes, plugged into transformers' attention interface.

The lines are cut into tiles. In depth-first order, all that a tile can see is itself and the past of its first line,
so only those keys are gathered. Long rows, many short ones and rows under one prompt are then all the same case.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from evaluators.engine.cpu_kernels import on_onednn, product
from evaluators.engine.devices import Sizes, send, sizes_for
from evaluators.engine.pieces import Tree

WIDEST_KEPT_MASK = 2048  # keys; all the masks of a longer row would take memory by the square of its length
_NAME = "artstore_tree"


@dataclass(frozen=True)
class Rule:
    """How a layer turns its scores into weights."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None  # [key heads, sharing]: a score that takes its share of the weight, and has no value

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else scores.div_(self.cap).tanh_().mul_(self.cap)


@dataclass(frozen=True)
class _Tiles:
    """Tiles with equally many keys, which one call computes."""

    queries: Tensor  # [tiles, queries]: lines
    keys: Tensor  # [tiles, keys]: lines
    ends: Tensor  # [tiles, keys]: 0 for a key that only fills up
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by window, kept for the next layers


class TreeAttention:
    def __init__(self, tree: Tree, device: torch.device, with_carried: Callable[[Tensor], Tensor]) -> None:
        sizes = sizes_for(device)
        self._tree = tree
        self._with_carried = with_carried
        # A tall tile multiplies faster but wastes more on its own masked half, so it pays only after a long past.
        # torch's fused attention on a CPU gains least from it.
        past = sizes.tall_tile * (0.9 if sizes.gpu or on_onednn(device, torch.float32) else 2)
        self._tall = tree.positions[tree.carried :].mean() >= past
        self._height = sizes.tall_tile if self._tall else sizes.short_tile
        self._positions = send(tree.positions, device)
        self._groups = list(self._group_tiles(sizes, device))

    def _group_tiles(self, sizes: Sizes, device: torch.device) -> Iterator[_Tiles]:
        ends, by_shape = self._tree.ends, defaultdict(list)
        for start in range(self._tree.carried, len(ends), self._height):
            own = np.arange(start, min(start + self._height, len(ends)))
            keys = np.concatenate([np.flatnonzero(ends[:start] > start), own])
            # Few distinct shapes mean few calls, and few kernels to compile.
            queries, filling = np.pad(own, (0, -len(own) % sizes.short_tile), "edge"), -len(keys) % sizes.short_tile
            tile = (queries, np.pad(keys, (0, filling), "edge"), np.pad(ends[keys], (0, filling)))
            by_shape[len(queries), len(keys) + filling].append(tile)
        for (_, width), tiles in by_shape.items():
            step = max(1, sizes.attention_keys // width)
            for first in range(0, len(tiles), step):
                parts = [send(part, device) for part in zip(*tiles[first : first + step], strict=True)]
                yield _Tiles(queries=parts[0], keys=parts[1], ends=parts[2])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """Each of the three is [new lines, heads, width], and so is the output."""
        key, value = self._with_carried(key.to(value.dtype)), self._with_carried(value)
        query, device = query.to(value.dtype), query.device
        attend = _by_head if self._tall and on_onednn(device, torch.float32) else _all_heads
        output = value.new_empty(len(query), query.shape[1], value.shape[2])
        for tiles in self._groups:
            queries, keys = tiles.queries.to(device) - self._tree.carried, tiles.keys.to(device)
            # Heads that share their keys become more queries of one head, so the keys are never repeated.
            asked = _gather(query, queries).unflatten(2, (key.shape[1], -1)).permute(0, 2, 3, 1, 4)
            mask = self._mask(tiles, rule.window, value.dtype).to(device)
            mixed = attend(asked, _gather(key, keys), _gather(value, keys), mask, rule)
            output[queries] = mixed.permute(0, 3, 1, 2, 4).flatten(2, 3).to(output.dtype)
        return output

    def _mask(self, tiles: _Tiles, window: int | None, dtype: torch.dtype) -> Tensor:
        """[tiles, queries, keys], to be added to the scores."""
        if window in tiles.masks:
            return tiles.masks[window]
        queries, keys = tiles.queries[:, :, None], tiles.keys[:, None, :]
        visible = (keys <= queries) & (queries < tiles.ends[:, None, :])
        if window is not None:
            visible &= self._positions[queries] - self._positions[keys] < window
        mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
        if keys.shape[2] <= WIDEST_KEPT_MASK:
            tiles.masks[window] = mask
        return mask


def _gather(states: Tensor, lines: Tensor) -> Tensor:
    return states.index_select(0, lines.flatten()).view(*lines.shape, *states.shape[1:])


def _all_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    """`query` and the output are [tiles, key heads, sharing, queries, width], `key` [tiles, keys, key heads, width]."""
    key, value, sharing = key.transpose(1, 2), value.transpose(1, 2), query.shape[2]
    query, mask = query.flatten(2, 3), mask[:, None, None].expand(-1, 1, sharing, -1, -1).flatten(2, 3)
    if rule.cap is None and rule.sinks is None:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=rule.scale)
    else:
        scores = rule.capped(_scores(query, key).mul_(rule.scale)).add_(mask)
        weights = _weights(scores.unflatten(2, (sharing, -1)), rule.sinks)
        mixed = weights.flatten(2, 3).to(value.dtype) @ value
    return torch.unflatten(mixed, 2, (sharing, -1))


def _by_head(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    """The same on oneDNN, which multiplies one pair of matrices at a time. In float32, as fused attention is inside."""
    query = query.float().contiguous() * rule.scale
    key, value = (states.float().transpose(1, 2).contiguous() for states in (key, value))
    mixed = query.new_empty(*query.shape[:-1], value.shape[-1])
    for tile, head in np.ndindex(query.shape[:2]):
        scores = rule.capped(product(query[tile, head], key[tile, head])).add_(mask[tile])
        weights = _weights(scores, None if rule.sinks is None else rule.sinks[head])
        mixed[tile, head] = product(weights, value[tile, head].t())
    return mixed


def _scores(query: Tensor, key: Tensor) -> Tensor:
    """In float32 whatever the dtype. Scores reach the thousands, where half precision moves them by whole nats."""
    with torch.autocast(query.device.type, enabled=False):
        return query.float() @ key.float().mT


def small_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for many matrices of a few rows. On a CPU, weighted bags of lines are nearly twice as fast."""
    if sizes_for(left.device).gpu:
        with torch.autocast(left.device.type, enabled=False):
            return left @ right
    lines, starts = _bags(left.shape)
    sums = F.embedding_bag(lines, right.flatten(0, -2), starts, per_sample_weights=left.flatten(), mode="sum")
    return sums.view(*left.shape[:-1], -1)


@lru_cache(4)
def _bags(shape: torch.Size) -> tuple[Tensor, Tensor]:
    lines = torch.arange(shape[:-2].numel() * shape[-1], dtype=torch.int32).view(*shape[:-2], 1, -1).expand(shape)
    return lines.flatten(), torch.arange(0, shape.numel(), shape[-1], dtype=torch.int32)


def _weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """`scores` ends in [sharing, queries, keys]."""
    weights = scores.softmax(-1)
    if sinks is None:
        return weights
    log_partition = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.mul_((log_partition - sinks[..., None, None]).sigmoid_())


Attend = Callable[[Tensor, Tensor, Tensor, Rule], Tensor]
_active: ContextVar[Attend] = ContextVar("attention")


@contextmanager
def plugged_in(config: Any, attend: Attend) -> Iterator[None]:
    """Have the model with this configuration call `attend` in place of its own attention."""
    token = _active.set(attend)
    try:
        with attending_by(config.get_text_config(), _NAME):
            yield
    finally:
        _active.reset(token)


@contextmanager
def attending_by(config: Any, name: str) -> Iterator[None]:
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask, with all that it would have been made from."""

    options: dict[str, Any]

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        """Layers that reuse earlier keys cut their masks to the positions that get logits, which here are all."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("This model cuts its own mask")
        return self


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask | None, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, Tensor) or options.get("position_bias") is not None:
        raise NotImplementedError("This attention has a mask or a bias of its own")
    rule = Rule(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=attention_mask.options["local_size"] if attention_mask else None,
        cap=options.get("softcap"),
        sinks=None if (sinks := options.get("s_aux")) is None else sinks.float().view(key.shape[1], -1),
    )
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return _active.get()(query, key, value, rule)[None], None


def _window(**options: Any) -> Mask | None:
    """The model hands this to exactly the layers that slide, whatever its configuration says."""
    return Mask(options) if options.get("local_size") else None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _window)
