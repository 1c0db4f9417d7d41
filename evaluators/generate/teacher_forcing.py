"""Reads samples that somebody else drew, and says how far each token is from the one that its seed draws.

Drawing them again would not do: one token that rounding tips the other way changes all that follow. So the model reads
each sample as it stands, in one pass. A token's miss is the least by which the logits must move for it to be drawn.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from artifactstore.progress import Advance
from evaluators.engine.devices import send
from evaluators.engine.forward import Batch, measure
from evaluators.engine.model import Model
from evaluators.engine.pieces import Piece
from evaluators.engine.sampling import Completion, Sampler, nucleus_floor, tempered

_SLACKS = [2.0**power for power in range(-12, 5)]  # in nats; a miss is the largest that is too little
_LOWEST = -1e4  # stands for the logit of a token that is ruled out
_POSITIONS_AT_ONCE = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class _ForcedPiece(Piece):
    uniforms: list[float]


@dataclass(frozen=True)
class ForcedSampler(Sampler):
    """Completes each with the tokens that are claimed for it. Where those end too early or too late, its own differ."""

    claimed: Mapping[int, Sequence[Sequence[int]]]  # by the row's number, in the order of its samples
    # For each completion and token. A lead is over the likeliest other token, and shows how noisy the logits are.
    misses: list[list[float]] = field(default_factory=list)
    leads: list[list[float]] = field(default_factory=list)

    def complete(self, model: Model, completions: Sequence[Completion], advance: Advance) -> str:
        unread = {row: iter(samples) for row, samples in self.claimed.items()}
        pieces = [self._replayed(each, next(unread[each.row.row], ())) for each in completions]

        def read(batch: Batch) -> tuple[Tensor, ...]:
            states = batch.states(model)
            uniforms = [each for piece in cast("list[_ForcedPiece]", batch.pieces) for each in piece.uniforms]
            whole = (states, send(batch.targets, states.device), torch.from_numpy(np.array(uniforms)).to(states.device))
            parts = zip(*(each.split(_POSITIONS_AT_ONCE) for each in whole), strict=True)
            return (torch.cat([self.rate(model.head.logits(states), *rest) for states, *rest in parts]),)

        measured = measure([model], pieces, read, lambda tokens: advance(0))
        ends = np.cumsum([len(piece.positions) for piece in pieces])
        for each, rated in zip(completions, np.split(measured.outputs[0], ends[:-1]), strict=True):
            each.logprobs, each.model_logprobs, misses, leads = rated.T.tolist()
            self.misses.append(misses)
            self.leads.append(leads)
        advance(len(completions))
        return measured.path

    def _replayed(self, completion: Completion, claimed: Sequence[int]) -> _ForcedPiece:
        uniforms = []
        for token in (*claimed, 0):
            if not completion.finished:
                uniforms.append(completion.uniform)
                completion.append(token, 0.0, 0.0, stops=token in self.stop)
        row = replace(completion.row, tokens=np.array(completion.tokens, np.int32))
        positions = np.arange(len(completion.row.tokens), len(row.tokens)) - 1
        return _ForcedPiece(row, row.tokens[:-1], positions, uniforms=uniforms)

    def rate(self, logits: Tensor, tokens: Tensor, uniforms: Tensor) -> Tensor:
        """[positions, 4]: each token's log-probability as drawn and by the model, its miss and its lead."""
        tokens, shifted = tokens.long()[:, None], (logits - logits.amax(1, keepdim=True)).clamp_(min=_LOWEST)
        own = shifted.gather(1, tokens)[:, 0]
        by_model = own - shifted.logsumexp(1)
        drawn = (shifted / self.temperature).log_softmax(1).gather(1, tokens)[:, 0] if self.temperature else own * 0
        leads = own - shifted.scatter(1, tokens, _LOWEST).amax(1)
        misses = torch.zeros_like(own)
        missed = torch.nonzero(self.draw(logits, uniforms.tolist())[:, 0] != tokens[:, 0])[:, 0]
        if self.temperature == 0:
            misses[missed] = -own[missed] / 2
        elif len(missed):
            misses[missed] = self._misses(tempered(shifted[missed], self.temperature), tokens[missed], uniforms[missed])
        return torch.stack([drawn, by_model, misses, leads], dim=1).double()

    def _misses(self, weights: Tensor, tokens: Tensor, uniforms: Tensor) -> Tensor:
        if self.top_p == 1:  # then the tokens on either side move as one
            before, after = (side.sum(1) for side in _sides(weights, tokens))
            weights, tokens = torch.stack([before, weights.gather(1, tokens)[:, 0], after], 1), torch.ones_like(tokens)
        misses, left = weights.new_zeros(len(tokens)), torch.arange(len(tokens), device=tokens.device)
        for slack in _SLACKS:
            if len(left):
                left = left[~self._could_draw(weights[left], tokens[left], uniforms[left], slack)]
                misses[left] = slack
        return misses

    def _could_draw(self, weights: Tensor, tokens: Tensor, uniforms: Tensor, slack: float) -> Tensor:
        """Whether each token might be drawn if every logit may move by `slack`."""
        ratio = math.exp(min(2 * slack / self.temperature, 50))  # by which any two weights may part
        sure, possible = _nucleus_bounds(weights, self.top_p, ratio) if self.top_p < 1 else (weights, weights)
        own = possible.gather(1, tokens)[:, 0].double()
        least_before, least_after = (side.sum(1).double() for side in _sides(sure, tokens))
        most_up_to, most_from = ((side.sum(1) + own) * ratio for side in _sides(possible, tokens))
        starts_in_time = least_before <= uniforms * (least_before + most_from)
        ends_in_time = most_up_to >= uniforms * (most_up_to + least_after)
        return starts_in_time & ends_in_time & (own > 0)


def _sides(weights: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the tokens before each, and of those after it."""
    columns = torch.arange(weights.shape[1], device=weights.device)
    return weights * (columns < tokens), weights * (columns > tokens)


def _nucleus_bounds(weights: Tensor, top_p: float, ratio: float) -> tuple[Tensor, Tensor]:
    """The weights of the tokens that are surely in the nucleus, and of those that may be."""
    odds = top_p / (1 - top_p)
    narrow, wide = (nucleus_floor(weights, each / (1 + each)) for each in (odds / ratio, odds * ratio))
    is_tied = (weights == narrow).sum(1, keepdim=True) > 1
    rival = torch.where(is_tied, narrow, (weights * (weights < narrow)).amax(1, keepdim=True))
    return weights * (weights > rival * ratio), weights * (weights * ratio >= wide)
