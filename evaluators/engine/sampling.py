"""Draws completions. Each has a generator of its own, so its chances never depend on what else is in the batch.

A token takes one uniform number from that generator, and is the one at that quantile of the model's distribution.
The log-probabilities of finished completions are checked, and if they are wrong all are drawn again on another path.
"""

import math
import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from artifactstore.progress import Advance
from artifactstore.token_table import TokenRow
from evaluators.engine.check_rows import PAST_THE_FORK, Candidates
from evaluators.engine.checks import Checker, as_logprobs
from evaluators.engine.devices import is_device_error, is_out_of_memory
from evaluators.engine.forward import Recount, batch_less, not_finite_error
from evaluators.engine.kv_cache import DECODERS, NO_CACHE, Decoder, Growing, Steps, choose_decoder
from evaluators.engine.model import Model
from evaluators.engine.pieces import Piece, Prefixes
from evaluators.engine.sample_text import StopStrings

SLOTS = {"cpu": 128, "cuda": 256}  # completions in a batch
_LIKELY_NUCLEUS = 64  # tokens; sorting the whole vocabulary can take longer than the forward pass
_BLOCK = 256  # of the vocabulary; a quantile is found among the blocks first


class Completion(Growing):
    def __init__(self, row: TokenRow, cap: int, seed: int, until: StopStrings | None = None) -> None:
        super().__init__(row, row.tokens.tolist(), len(row.tokens) + cap)
        self._seed, self._until = seed, until
        self.start_again()

    def start_again(self) -> None:
        self.tokens = self.row.tokens.tolist()
        self.logprobs: list[float] = []  # under the distribution that each token was drawn from
        self.model_logprobs: list[float] = []  # at temperature 1, over the whole vocabulary
        self.stopped = self.finished = False
        # Python promises this sequence for a seed in every version and on every machine.
        self._generator = random.Random(self._seed)
        self.uniform = self._generator.random()

    @property
    def ids(self) -> list[int]:
        return self.tokens[len(self.row.tokens) :]

    def append(self, token: int, logprob: float, model_logprob: float, *, stops: bool) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.model_logprobs.append(model_logprob)
        self.uniform = self._generator.random()
        self.stopped = stops or bool(self._until and self._until.end(self.tokens, len(self.row.tokens)))
        self.finished = self.stopped or len(self.tokens) == self.longest or not self.is_finite

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.logprobs[-1] + self.model_logprobs[-1])


@dataclass(frozen=True)
class Sampler:
    temperature: float  # 0 is greedy
    top_p: float
    stop: Collection[int]

    def complete(self, model: Model, completions: Sequence[Completion], advance: Advance) -> str:
        """Finish them all, and say which paths ran. After each step, `advance` hears how many it finished."""
        progress = Recount(advance)
        model.choose_kernels(decoding=True)
        while True:
            name = choose_decoder(model, completions)
            try:
                self._finish(model, DECODERS[name], completions, progress.again())
            except Exception as error:
                # A model that cannot use a cache fails in whatever way its code happens to.
                if name == NO_CACHE or is_device_error(error):
                    raise
                model.unusable.add(name)
            else:
                if _passes_the_check(model, name, completions, advance):
                    break
            for each in completions:
                each.start_again()
        if broken := next((each for each in completions if not each.is_finite), None):
            raise not_finite_error(broken.row.id)
        return f"{name}, {model.kernels}"

    def _finish(self, model: Model, decoder: Decoder, completions: Sequence[Completion], advance: Advance) -> None:
        """When memory runs out, go on with batches of half the size."""
        slots = SLOTS[model.device.type]
        while unfinished := [each for each in completions if not each.finished]:
            try:
                with model.running():
                    self._follow(model, decoder(model, unfinished, slots), advance)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or slots == 1:
                    raise
                slots, model.batch_tokens = slots // 2, max(1, model.batch_tokens // 2)

    def _follow(self, model: Model, steps: Steps, advance: Advance) -> None:
        for sequences, states in steps:
            active = cast("Sequence[Completion]", sequences)
            drawn = self.draw(model.head.logits(states), [each.uniform for each in active])
            for each, (token, logprob, model_logprob) in zip(active, drawn.tolist(), strict=True):
                each.append(int(token), logprob, model_logprob, stops=int(token) in self.stop)
            advance(sum(each.finished for each in active))

    def draw(self, logits: Tensor, uniforms: Sequence[float]) -> Tensor:
        """[rows, 3]: each token, and its log-probability as drawn and by the model. `logits` is overwritten."""
        shifted = logits.sub_(logits.amax(1, keepdim=True))
        weights = tempered(shifted, temperature=1)
        partition = weights.sum(1)
        if self.temperature == 0:
            tokens = shifted.argmax(1, keepdim=True)
            logprobs = torch.zeros_like(partition)
        else:
            weights = weights if self.temperature == 1 else tempered(shifted, self.temperature)
            if self.top_p < 1:
                weights.mul_(weights >= nucleus_floor(weights, self.top_p))
            tokens = _at_quantiles(weights, torch.from_numpy(np.array(uniforms)).to(weights.device))
            logprobs = (weights.gather(1, tokens)[:, 0] / weights.sum(1)).log()
        model_logprobs = shifted.gather(1, tokens)[:, 0] - partition.log()
        return torch.stack([tokens[:, 0].double(), logprobs.double(), model_logprobs.double()], dim=1)


def _passes_the_check(model: Model, decoder: str, completions: Sequence[Completion], advance: Advance) -> bool:
    rows = [replace(each.row, tokens=np.array(each.tokens, np.int32)) for each in completions]
    firsts = np.array([len(each.row.tokens) - 1 for each in completions])
    pieces = [
        Piece(row, row.tokens[:-1], np.arange(first, len(row.tokens) - 1))
        for row, first in zip(rows, firsts, strict=True)
    ]
    lengths = np.array([len(piece.tokens) for piece in pieces])
    prompts = Prefixes([each.row.tokens for each in completions])
    prompt_tokens = sum({id(each.row): len(each.row.tokens) for each in completions}.values())
    work = ((firsts + 1).sum() * (1 - prompts.saving) + (lengths - firsts).sum()) / prompt_tokens
    checker = Checker([model], pieces, (decoder, model.batching), lambda: advance(0))
    broken = [number for number, each in enumerate(completions) if not each.is_finite]
    candidates = Candidates(lengths, np.minimum(lengths, firsts + PAST_THE_FORK), prompts.pairs, work)
    if (decoder, model.batching) == (NO_CACHE, "one row at a time"):
        # Its numbers may depend on where the sequence ends, so one pass repeats only the last step.
        candidates, firsts = Candidates(lengths, lengths, [], work), lengths - 1
    checker.choose(candidates, firsts, also={number: int(lengths[number]) for number in broken[:1]})
    for number, stretch in checker.stretches.items():
        found = torch.tensor(completions[number].model_logprobs)[stretch.positions - pieces[number].positions[0]]
        checker.take(model, number, "logprobs", as_logprobs(found))
    return checker.passes(partial(_give_up, decoder))


def _give_up(decoder: str, model: Model) -> str:
    if decoder == NO_CACHE:
        return batch_less(model, "padded batches" if model.batching == "prefix tree" else model.batching)
    model.unusable.add(decoder)
    return decoder


def tempered(shifted: Tensor, temperature: float) -> Tensor:
    return shifted.mul(min(math.log2(math.e) / temperature, torch.finfo(shifted.dtype).max)).exp2_()


def nucleus_floor(weights: Tensor, top_p: float, likely: int = _LIKELY_NUCLEUS) -> Tensor:
    """[rows, 1]: the least weight among the fewest tokens that together hold `top_p` of the whole."""
    likely = min(likely, weights.shape[1])
    top = weights.topk(likely).values
    short = (top.double().cumsum(1) < top_p * weights.sum(1, keepdim=True)).sum(1, keepdim=True)
    floor = top.gather(1, short.clamp(max=likely - 1))
    if likely < weights.shape[1] and (wider := short[:, 0] == likely).any():
        floor[wider] = nucleus_floor(weights[wider], top_p, likely * 16)
    return floor


def _at_quantiles(weights: Tensor, quantiles: Tensor) -> Tensor:
    """[rows, 1]. Running sums are in float64, where a rare token's weight is not lost beside the others'."""
    blocks = F.pad(weights, (0, -weights.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block, within = _locate(blocks.sum(2), quantiles[:, None])
    offset, _ = _locate(blocks.take_along_dim(block[:, :, None], 1)[:, 0], within)
    return (block * _BLOCK + offset).clamp_(max=weights.shape[1] - 1)


def _locate(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """The column in whose share each quantile lies, and how far through that share. A weight of 0 has no share."""
    edges = F.pad(weights.double().cumsum(1), (1, 0))
    points = quantiles.clamp(max=1 - 2**-50) * edges[:, -1:]
    columns = (edges[:, 1:-1] <= points).sum(1, keepdim=True)
    low, high = edges.gather(1, columns), edges.gather(1, columns + 1)
    return columns, (points - low) / (high - low)
