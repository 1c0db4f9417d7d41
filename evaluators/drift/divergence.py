"""A policy against its reference at every target. The two heads cross the vocabulary together, a tile at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from artifactstore.plugin import Chunk
from evaluators.drift.columns import (
    CHANGE_EDGES,
    KL_EDGES,
    RATIO_EDGES,
    ChunkFacts,
    Params,
    is_truncated,
    recorded,
    reward_of,
)
from evaluators.engine.checks import error_of
from evaluators.engine.devices import send
from evaluators.engine.forward import Batch, measure
from evaluators.engine.loading import load_models
from evaluators.engine.model import Head, Model, blocks
from evaluators.engine.pieces import windows
from evaluators.facts import LABELS

_CHECKED = 8  # targets of each chunk whose KL is also summed the plain way
_TOLERANCE = 1e-4
_INFINITE = -1.0  # stands for a forward KL that is, since the engine takes infinity for a fault of the model


class Divergence(NamedTuple):
    """For each state."""

    log_prob: Tensor  # of the target, under the policy
    reference_log_prob: Tensor
    kl: Tensor  # KL(policy ‖ reference)
    forward_kl: Tensor  # KL(reference ‖ policy), which is `_INFINITE` where only the policy rules a token out
    agrees: Tensor  # some token is the likeliest for both


def compare_chunk(chunk: Chunk, params: Params) -> pa.Table:
    models = load_models(chunk.models, params.dtype, chunk.device)
    ways: list[Callable[..., Divergence]] = []

    def read(batch: Batch) -> tuple[Tensor, ...]:
        heads = [_tempered(model.head, params.temperature) for model in models]  # the check may have changed them
        states = [batch.states(model) for model in models]
        if params.logprobs:
            return (-heads[0].score(states[0], batch.targets).loss,)
        targets = send(batch.targets, states[0].device)
        if not ways:
            ways.append(_checked_way(models[0], *heads, *(each[:_CHECKED] for each in (*states, targets))))
        parts = [ways[0](heads[0], heads[1], *block) for block in zip(*map(blocks, [*states, targets]), strict=True)]
        return tuple(torch.cat(column) for column in zip(*parts, strict=True))

    assert params.context and params.stride  # `plan` made them explicit
    pieces = [piece for row in chunk.rows for piece in windows(row, params.context, params.stride)]
    measured = measure(models, pieces, read, chunk.advance)
    by_target = dict(zip(Divergence._fields, measured.outputs, strict=False))
    if params.logprobs:
        by_target["reference_log_prob"] = np.concatenate([recorded(row, params.logprobs) for row in chunk.rows])
    return _by_row(chunk, by_target, params, measured.path)


def _tempered(head: Head, temperature: float) -> Head:
    """Dividing both the scale and the soft cap divides the capped logits."""
    return replace(head, scale=head.scale / temperature, cap=head.cap and head.cap / temperature)


def _checked_way(model: Model, *arguments: Any) -> Callable[..., Divergence]:
    """The engine checks the states and the heads. What is summed over their tiles is checked here."""
    found, expected = (torch.stack(way(*arguments)[:-1], dim=1) for way in (diverge, diverge_whole))
    if error_of(found, expected) <= _TOLERANCE or (found - expected).abs().max() <= _TOLERANCE:
        return diverge
    model.gave_way.append("KL by tiles")
    return diverge_whole


def diverge_whole(
    policy: Head, reference: Head, states: Tensor, reference_states: Tensor, targets: Tensor
) -> Divergence:
    """The textbook's sum, over whole logits."""
    logits = [torch.cat([*head.tiles(each)], dim=1) for head, each in ((policy, states), (reference, reference_states))]
    width = min(each.shape[1] for each in logits)
    ours, theirs = (each[:, :width].to(states.device).double().log_softmax(1) for each in logits)
    agrees = ((ours == ours.amax(1, keepdim=True)) & (theirs == theirs.amax(1, keepdim=True))).any(1)
    kl, forward_kl = ((p.exp() * (p - q)).nansum(1).clamp(min=0) for p, q in ((ours, theirs), (theirs, ours)))
    columns, shared = targets.clamp(max=width - 1)[:, None], targets < width
    own, other = (torch.where(shared, each.gather(1, columns)[:, 0], torch.nan) for each in (ours, theirs))
    return Divergence(own, other, kl, _marked(forward_kl), agrees)


def diverge(policy: Head, reference: Head, states: Tensor, reference_states: Tensor, targets: Tensor) -> Divergence:
    """KL = E[policy's logit - reference's] - (policy's log partition - reference's), with E under the policy.

    The forward KL is the same with the two exchanged.
    """
    ours, theirs = _Softmax(targets), _Softmax(targets)
    gaps, forward_gaps, shared_peaks = [], [], []
    # A longer vocabulary is cut to the shorter.
    for tile, other in zip(policy.tiles(states), reference.tiles(reference_states), strict=False):
        width = min(tile.shape[1], other.shape[1])
        tile, other = tile[:, :width], other[:, :width].to(tile.device)
        gap = tile - other
        # Less their maxima, the two add up to 0 only where both peak, which spares two slow argmaxes.
        shared_peaks.append((ours.centre(tile) + theirs.centre(other)).amax(1) == 0)
        # A token that a model rules out adds nothing under it, though 0 times its infinite gap is NaN.
        forward_gaps.append(theirs.exponentiate(other).mul_(gap).nansum(1))
        gaps.append(gap.mul_(ours.exponentiate(tile)).nansum(1))
    partition, reference_partition = ours.log_partition(), theirs.log_partition()
    kl = (ours.mean(gaps, partition) - (partition - reference_partition)).clamp(min=0)
    forward_kl = ((partition - reference_partition) - theirs.mean(forward_gaps, reference_partition)).clamp(min=0)
    agrees = (torch.stack(shared_peaks) & ours.holds_peak() & theirs.holds_peak()).any(0)
    return Divergence(ours.logit - partition, theirs.logit - reference_partition, kl, _marked(forward_kl), agrees)


def _marked(forward_kl: Tensor) -> Tensor:
    return torch.where(forward_kl == torch.inf, _INFINITE, forward_kl)


class _Softmax:
    """Takes in tiles of logits from left to right, and overwrites them."""

    def __init__(self, targets: Tensor) -> None:
        self.peaks: list[Tensor] = []
        self.logit = torch.full_like(targets, torch.nan, dtype=torch.float32)
        self._sums: list[Tensor] = []
        self._columns = targets  # counted from the start of the next tile

    def centre(self, tile: Tensor) -> Tensor:
        nearest = self._columns.clamp(0, tile.shape[1] - 1)
        self.logit = torch.where(nearest == self._columns, tile.gather(1, nearest[:, None])[:, 0], self.logit)
        self._columns = self._columns - tile.shape[1]
        self.peaks.append(tile.amax(1).clamp_(min=torch.finfo(tile.dtype).min))
        return tile.sub_(self.peaks[-1][:, None])

    def exponentiate(self, centred: Tensor) -> Tensor:
        weights = centred.mul_(math.log2(math.e)).exp2_()
        self._sums.append(weights.sum(1))
        return weights

    def log_partition(self) -> Tensor:
        return (torch.stack(self.peaks).double() + torch.stack(self._sums).double().log()).logsumexp(0)

    def mean(self, sums: list[Tensor], log_partition: Tensor) -> Tensor:
        """Under this distribution, from each tile's sum under the weights that `exponentiate` gave."""
        return (torch.stack(sums) * (torch.stack(self.peaks) - log_partition).exp()).nansum(0)

    def holds_peak(self) -> Tensor:
        """[tiles, states]"""
        peaks = torch.stack(self.peaks)
        return peaks == peaks.amax(0)


def _by_row(chunk: Chunk, by_target: dict[str, Any], params: Params, path: str) -> pa.Table:
    targets = np.array([row.targets for row in chunk.rows])
    firsts = np.cumsum(targets) - targets
    masked = np.array([is_truncated(row, params.truncated) for row in chunk.rows])
    ratios = by_target["log_prob"] - by_target["reference_log_prob"]
    columns = {name: chunk.table[name] for name in LABELS} | {"masked": masked, "targets": targets}
    counted, tails = ~np.repeat(masked, targets), []
    if "forward_kl" in by_target:
        kl = np.where(by_target["forward_kl"] == _INFINITE, np.inf, by_target["forward_kl"])
        change = np.exp(by_target["log_prob"]) - np.exp(by_target["reference_log_prob"])
        by_target = by_target | {"forward_kl": kl, "past_kl_limit": kl > params.kl_limit}
        by_target |= {"p_change": change, "squared_p_change": np.square(change)}
        columns["largest_forward_kl"] = np.maximum.reduceat(kl, firsts)
        tails = [_binned(kl[counted], KL_EDGES), _binned(change[counted], CHANGE_EDGES)]
    for name, values in (by_target | {"log_ratio": ratios}).items():
        columns[name] = np.add.reduceat(values, firsts, dtype=np.int64 if values.dtype == bool else np.float64)
    columns["abs_log_ratio"] = np.add.reduceat(np.abs(ratios), firsts)
    columns["largest_log_ratio"] = np.maximum.reduceat(np.abs(ratios), firsts)
    if params.reward:
        columns["reward"] = [reward_of(row, params.reward) for row in chunk.rows]
    return ChunkFacts(path, _binned(ratios[counted], RATIO_EDGES), *tails).attached_to(pa.table(columns))


def _binned(values: npt.NDArray[np.float64], edges: npt.NDArray[np.float64]) -> list[int]:
    """The outer bins also hold what lies beyond them."""
    counts: list[int] = np.histogram(values.clip(edges[0], edges[-1]), edges)[0].tolist()
    return counts
