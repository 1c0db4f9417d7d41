"""A cache of keys and values in pages, for sequences that enter and leave a batch at any step.

The pages in use always fill the front of the pool, so a step reads them where they lie: nothing is padded to the
longest sequence, and nothing is copied as a sequence grows.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evaluators.engine.devices import send
from evaluators.engine.pieces import Ints

PAGE = 32  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pages:
    def __init__(self, like: Sequence[Tensor], capacity: int) -> None:
        """`like` is each layer's keys and then its values, as [lines, heads, width]."""
        self.capacity = capacity
        self.pools = [part.new_empty(capacity, part.shape[1], PAGE, part.shape[2]) for part in like]
        self.held: dict[Hashable, list[int]] = {}  # each sequence's pages, in order
        self._owners: list[tuple[Hashable, int]] = []  # each page's sequence, and its place among that one's pages
        self._cleared = 0

    def add(self, sequence: Hashable, prefilled: Sequence[Tensor], lines: Ints) -> None:
        """Take in a sequence whose tokens are these `lines` of each of `prefilled`."""
        self.held[sequence] = []
        self.extend(sequence, len(lines))
        numbers, offsets = np.divmod(np.arange(len(lines)), PAGE)
        places = send([np.array(self.held[sequence])[numbers], offsets, lines], self.pools[0].device)
        for pool, part in zip(self.pools, prefilled, strict=True):
            page, offset, line = places.to(pool.device)
            pool[page, :, offset] = part[line]

    def extend(self, sequence: Hashable, length: int) -> None:
        held = self.held[sequence]
        while len(held) < pages_for(length):
            self._owners.append((sequence, len(held)))
            held.append(len(self._owners) - 1)
        # A mask does not hide a NaN in fresh memory. Clearing only what is reached leaves the rest uncommitted.
        if self._cleared < len(self._owners):
            for pool in self.pools:
                pool[self._cleared : len(self._owners)] = 0
            self._cleared = len(self._owners)

    def remove(self, sequences: Sequence[Hashable]) -> None:
        """Move the last pages into the holes that these leave."""
        freed = {page for sequence in sequences for page in self.held.pop(sequence)}
        used = len(self._owners) - len(freed)
        holes = sorted(page for page in freed if page < used)
        movers = [page for page in range(used, len(self._owners)) if page not in freed]
        for hole, mover in zip(holes, movers, strict=True):
            sequence, place = self._owners[hole] = self._owners[mover]
            self.held[sequence][place] = hole
        del self._owners[used:]
        if holes:
            moves = send([holes, movers], self.pools[0].device)
            for pool in self.pools:
                target, source = moves.to(pool.device)
                pool.index_copy_(0, target, pool.index_select(0, source))


class PagedAttention:
    """One step, in which each sequence of `pages`, in the order that they entered, reads one token at its position."""

    def __init__(self, pages: Pages, positions: Ints) -> None:
        device, held = pages.pools[0].device, list(pages.held.values())
        counts = np.array([len(own) for own in held])
        in_order, firsts = np.concatenate(held), np.cumsum(counts) - counts
        rank = np.argsort(in_order)
        owners = np.repeat(np.arange(len(held)), counts)[rank]
        newest = in_order[firsts + positions // PAGE]
        self._pools = iter(pages.pools)
        self._by_sequence = send([firsts, newest, positions % PAGE], device)
        self._by_page = send([in_order, owners], device)
        starts = (rank - firsts[owners]) * PAGE
        self._ages = send((positions[owners] - starts)[:, None] - np.arange(PAGE), device)  # [pages, PAGE]
        self._masks: dict[int | None, Tensor] = {}
        self._lines: dict[torch.Size, Tensor] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """Each of the three is [sequences, heads, width], and so is the output. The layers must call in order."""
        firsts, newest, offsets = self._by_sequence.to(query.device)
        in_order, owners = self._by_page.to(query.device)
        keys, values = next(self._pools)[: len(owners)], next(self._pools)[: len(owners)]
        keys[newest, :, offsets], values[newest, :, offsets] = key.to(keys.dtype), value

        # Heads that share their keys become more queries of one head: [pages, key heads, sharing, PAGE].
        asked = (query * scale).to(keys.dtype).unflatten(1, (key.shape[1], -1))
        scores = (keys @ asked.index_select(0, owners).mT).mT.float().contiguous()
        if cap is not None:
            scores.div_(cap).tanh_().mul_(cap)
        peaks = scores.add_(self._mask(window).to(query.device)).amax(-1).flatten(1)

        # One softmax over all the pages of a sequence. Unlike `index_add`, a bag sums in the same order every time.
        def over_pages(by_page: Tensor, mode: str) -> Tensor:
            return F.embedding_bag(in_order, by_page.flatten(1).float(), firsts, mode=mode)

        weights = scores.sub_(over_pages(peaks, "max")[owners].view(*scores.shape[:-1], 1)).exp_()
        mixed: Tensor = over_pages(self._weighted(weights.to(values.dtype), values), "sum").unflatten(
            1, (query.shape[1], -1)
        )
        return (mixed / over_pages(weights.sum(-1), "sum")[:, :, None]).to(value.dtype)

    def _weighted(self, weights: Tensor, values: Tensor) -> Tensor:
        """`weights @ values`. On a CPU, a weighted bag of lines is twice as fast as so many small products."""
        if values.device.type != "cpu":
            return weights @ values
        if weights.shape not in self._lines:
            lines = torch.arange(values[..., 0].numel()).view(*values.shape[:2], 1, PAGE)
            self._lines[weights.shape] = lines.expand_as(weights).reshape(-1, PAGE)
        lines, weights = self._lines[weights.shape], weights.view(-1, PAGE)
        sums = F.embedding_bag(lines, values.flatten(0, 2), per_sample_weights=weights, mode="sum")
        return sums.view(len(values), -1)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            visible = self._ages >= 0 if window is None else (self._ages >= 0) & (self._ages < window)
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._masks[window]
