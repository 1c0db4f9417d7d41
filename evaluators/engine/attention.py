"""Attention over a tree of prefixes, plugged into transformers' attention interface.

The lines are cut into tiles. In depth-first order, all that a tile can see is itself and the past of its first line,
so only those keys are gathered. Long rows, many short ones and rows under one prompt are then all the same case.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from evaluators.engine.devices import send, sizes_for
from evaluators.engine.layout import Tree
from evaluators.engine.pieces import Ints

_NAME = "artstore_tree"


@dataclass(frozen=True)
class _Tiles:
    """Tiles with equally many keys, which one call computes."""

    numbers: Tensor  # [tiles]
    queries: Tensor  # [tiles, queries]: lines
    keys: Tensor  # [tiles, keys]: lines
    ends: Tensor  # [tiles, keys]: 0 for a key that only fills up


class TreeAttention:
    def __init__(self, tree: Tree, device: torch.device, with_carried: Callable[[Tensor], Tensor]) -> None:
        sizes = sizes_for(device)
        self._tree = tree
        self._with_carried = with_carried
        self._height = sizes.attention_queries
        self._positions = send(tree.positions, device)
        self._starts = range(tree.carried, len(tree.ends), self._height)
        self._groups = [
            _Tiles(*(send(part, device) for part in zip(*group, strict=True)))
            for group in self._group_tiles(sizes.attention_keys)
        ]

    def _group_tiles(self, most_keys: int) -> Iterator[list[tuple[int, Ints, Ints, Ints]]]:
        ends, height = self._tree.ends, self._height
        by_width = defaultdict(list)
        for number, start in enumerate(self._starts):
            own = np.arange(start, start + height)
            keys = np.concatenate([np.flatnonzero(ends[:start] > start), own[own < len(ends)]])
            filling = (0, -len(keys) % height)
            tile = (number, own.clip(max=len(ends) - 1), np.pad(keys, filling, "edge"), np.pad(ends[keys], filling))
            by_width[len(keys) + filling[1]].append(tile)
        for width, tiles in by_width.items():
            step = max(1, most_keys // width)
            yield from (tiles[first : first + step] for first in range(0, len(tiles), step))

    @contextmanager
    def used_by(self, config: Any) -> Iterator[None]:
        own, token = config._attn_implementation, _active.set(self)
        config._attn_implementation = _NAME
        try:
            yield
        finally:
            config._attn_implementation = own
            _active.reset(token)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Each of the three is [new lines, heads, width], and so is the output."""
        key, value = self._with_carried(key.to(value.dtype)), self._with_carried(value)
        query, device = query.to(value.dtype), query.device
        output = value.new_empty(len(self._starts), self._height, query.shape[1], value.shape[2])
        for tiles in self._groups:
            asked = _gather(query, tiles.queries.to(device) - self._tree.carried)
            keys = tiles.keys.to(device)
            visible = self._visible(tiles, window).to(device)
            mixed = _attend(asked, _gather(key, keys), _gather(value, keys), visible, scale, cap)
            output[tiles.numbers.to(device)] = mixed
        return output.flatten(0, 1)[: len(query)]

    def _visible(self, tiles: _Tiles, window: int | None) -> Tensor:
        queries, keys = tiles.queries[:, :, None], tiles.keys[:, None, :]
        visible = (keys <= queries) & (queries < tiles.ends[:, None, :])
        if window is not None:
            visible &= self._positions[queries] - self._positions[keys] < window
        return visible


def _gather(states: Tensor, lines: Tensor) -> Tensor:
    return states.index_select(0, lines.flatten()).unflatten(0, lines.shape)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, cap: float | None) -> Tensor:
    """[tiles, lines, heads, width] in and out. `visible` is [tiles, queries, keys]."""
    sharing = query.shape[2] // key.shape[2]
    # Heads that share their keys become more queries of one head, so the keys are never repeated.
    query = query.unflatten(2, (-1, sharing)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    key, value, visible = key.transpose(1, 2), value.transpose(1, 2), visible.repeat(1, sharing, 1)[:, None]
    if cap is None:
        mixed = F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
    else:
        scores = torch.tanh((query @ key.mT).float() * (scale / cap)) * cap
        mixed = scores.masked_fill_(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value
    return mixed.unflatten(2, (sharing, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3)


_active: ContextVar[TreeAttention] = ContextVar("attention")


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: int | None, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, Tensor) or any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("This attention has a mask, sinks or a bias of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    by_line = (states[0].transpose(0, 1) for states in (query, key, value))
    return _active.get()(*by_line, scale, attention_mask, options.get("softcap"))[None], None  # type: ignore[call-arg]


def _window(local_size: int | None = None, **options: Any) -> int | None:
    """Stands in for a mask. The model hands it to exactly the layers that slide, whatever its configuration says."""
    return local_size


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _window)
