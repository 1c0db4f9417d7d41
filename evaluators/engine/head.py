"""The head: from final states to logits, in float32 and a tile at a time, so that whole logits need never exist."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from evaluators.engine.devices import send, sizes_for
from evaluators.engine.kernels import linear
from evaluators.engine.pieces import Ints


class Scores(NamedTuple):
    """For each state and the token asked about."""

    logit: Tensor
    log_partition: Tensor  # float64
    is_argmax: Tensor  # among equal logits, only the lowest id is

    @property
    def loss(self) -> Tensor:
        return self.log_partition - self.logit


@dataclass(frozen=True)
class Head:
    """With no `layer`, the states are already the model's own logits."""

    layer: nn.Module | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def described_by(cls, layer: nn.Module, config: Any) -> "Head":
        """The steps after the layer, as the families that have any name them. A probe must confirm the guess."""

        def setting(*names: str) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        trained_copies = getattr(layer, "modules_to_save", {}).values()
        return cls(next(iter(trained_copies), layer), scale, setting("final_logit_softcapping", "logits_soft_cap"))

    @property
    def description(self) -> str:
        if self.layer is None:
            return "the model's own logits"
        return "tiled head" if type(self.layer) is nn.Linear else "head in blocks of rows"

    def logits(self, states: Tensor) -> Tensor:
        """[states, vocabulary], for when there are few of either."""
        if type(self.layer) is nn.Linear:
            return self._finish(linear(states, self.layer.weight, self.layer.bias))
        return self._finish(self.layer(states)) if self.layer else states.to(torch.float32, copy=True)

    def tiles(self, states: Tensor) -> Iterator[Tensor]:
        """The logits of one of `blocks`, left to right. All heads on a device cut alike. A tile may be overwritten."""
        width = sizes_for(states.device).head_columns
        if type(self.layer) is not nn.Linear:
            yield from self.logits(states).split(width, dim=1)
            return
        weight, bias = self.layer.weight, self.layer.bias
        for start in range(0, len(weight), width):
            columns = slice(start, start + width)
            yield self._finish(linear(states, weight[columns], None if bias is None else bias[columns]))

    def score(self, states: Tensor, tokens: Ints) -> Scores:
        """How each state rates one token."""
        # In order of token, the states that ask about one tile stand side by side.
        order = np.argsort(tokens)
        height = sizes_for(states.device).head_rows
        parts = [
            self._score_block(states[send(rows, states.device)], tokens[rows])
            for rows in np.array_split(order, math.ceil(len(order) / height))
        ]
        back = send(np.argsort(order), states.device)
        return Scores(*(torch.cat(column)[back] for column in zip(*parts, strict=True)))

    def _score_block(self, states: Tensor, tokens: Ints) -> Scores:
        width = sizes_for(states.device).head_columns
        homes, columns = send(np.divmod(tokens, width), states.device)
        logits, leads, maxima, sums = [], [], [], []
        for number, tile in enumerate(self.tiles(states)):
            # An argmax costs ten times a maximum, so each state gets one only in its own token's tile.
            asking = slice(*np.searchsorted(tokens, [number * width, (number + 1) * width]))
            if asking.start < asking.stop:
                logits.append(tile[asking].gather(1, columns[asking, None])[:, 0])
                leads.append(tile[asking].argmax(1) == columns[asking])
            maxima.append(tile.amax(1).clamp_(min=torch.finfo(tile.dtype).min))
            # torch's exp2 is several times as fast as its exp on some CPUs.
            sums.append(tile.sub_(maxima[-1][:, None]).mul_(math.log2(math.e)).exp2_().sum(1))
        peaks = torch.stack(maxima).double()
        peak, best_tile = peaks.max(0)
        log_partition = peak + (torch.stack(sums) * (peaks - peak).exp()).sum(0).log()
        return Scores(torch.cat(logits), log_partition, torch.cat(leads) & (best_tile == homes))

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def blocks(states: Tensor) -> tuple[Tensor, ...]:
    """As many states at a time as `Head.tiles` should be given."""
    return torch.split(states, sizes_for(states.device).head_rows)
