"""Layers that carry a state along the sequence: short convolutions, and linear attention by the gated delta rule.

transformers computes each with one function, of the same name in every family. Those are replaced as attention is, so
the rest of the model still sees a flat list of lines: those of a tree of prefixes, or one for each growing sequence.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from types import ModuleType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from evaluators.engine.attention import small_products
from evaluators.engine.devices import send, sizes_for
from evaluators.engine.pieces import Ints, Layout

_CONVOLUTION, _DELTA_RULE = "causal_conv1d_forward", "torch_chunk_gated_delta_rule"
_CHUNK = 32  # tokens that the delta rule solves at once
_NORM_EPSILON = 1e-6
_NONE = -1  # the line before a sequence's first

Owner = TypeVar("Owner")
OwnRule = Callable[..., tuple[Tensor, Tensor]]


class Delta(NamedTuple):
    """The delta rule's inputs. The first three are [lines, heads, width], and the others [lines, heads]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    strength: Tensor


class Recurrence(Protocol):
    """Serves one forward pass, whose layers must call in order."""

    def earlier(self, inputs: Tensor, count: int) -> list[Tensor]:
        """For `inputs` of [lines, channels], those of the `count` tokens before each line, the oldest first."""

    def delta_rule(self, own: OwnRule, inputs: Delta) -> Tensor:
        """[lines, heads, width]"""


def recurrent_code(model: nn.Module) -> list[ModuleType]:
    """The source files of the model that have such layers."""
    files = (sys.modules.get(name) for name in {type(module).__module__ for module in model.modules()})
    return [file for file in files if file and hasattr(file, _CONVOLUTION)]


@contextmanager
def recurring_by(code: Sequence[ModuleType], recurrence: Recurrence) -> Iterator[None]:
    with ExitStack() as undo:
        for file in code:
            for name, replacement in ((_CONVOLUTION, _convolution), (_DELTA_RULE, _delta_rule)):
                if own := getattr(file, name, None):
                    undo.callback(setattr, file, name, own)
                    setattr(file, name, partial(replacement, recurrence, own))
        yield


def _convolution(
    recurrence: Recurrence,
    own: object,
    layer: nn.Conv1d,
    inputs: Tensor,
    *unused: object,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    """`inputs` and the output are [1, channels, lines]."""
    lines, weights = inputs[0].t(), layer.weight[:, 0].t().float().contiguous()
    output = lines * weights[-1]
    for earlier, weight in zip(recurrence.earlier(lines, len(weights) - 1), weights, strict=False):
        output.addcmul_(earlier, weight)
    output = (output if layer.bias is None else output.add_(layer.bias)).to(inputs.dtype)
    return (ACT2FN[activation](output) if activation else output).t()[None]


def _delta_rule(
    recurrence: Recurrence, own: OwnRule, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, None]:
    inputs = Delta(query[0], key[0], value[0], options["g"][0], options["beta"][0])
    return recurrence.delta_rule(own, inputs)[None], None


@dataclass(frozen=True)
class _Segments:
    """Unbranched stretches of a tree, which one call computes."""

    parents: list[int]  # the line before each
    lasts: list[int]
    lines: Tensor  # [segments, width], among the new lines
    real: Tensor  # [segments, width]: 0 where it only fills up
    moves: Tensor  # [2, real lines]: a place in `lines`, and what stands there


class TreeRecurrence:
    """A branch goes on from the state where it leaves the tree. Only such states are kept, or handed to the next batch.

    `finals` gets, for each layer's call, the states after the lines in `ends`.
    """

    def __init__(self, layout: Layout, device: torch.device, carry: deque[Tensor], ends: Sequence[int] = ()) -> None:
        assert layout.tree
        self._tree, self._paths, self._device = layout.tree, layout.lines, device
        self._carry, self._ends = carry, list(ends)
        self._taken: list[int] = (self._tree.carried_forks - 1).tolist()
        self._handed: list[int] = self._tree.passed_on[self._tree.passed_forks - 1].tolist()
        self.finals: list[Tensor] = []

    @cached_property
    def _parents(self) -> Ints:
        parents = np.full(len(self._tree.positions) + 1, _NONE)  # the last is that of `_NONE` itself
        for path in self._paths:
            parents[path[1:]] = path[:-1]
        return parents

    def _latest(self, lines: Sequence[int] | Ints, count: int) -> Ints:
        """[count, lines]: the lines that lead up to each of these, and the line itself."""
        steps: list[Ints] = [np.array(lines, np.int64)]
        while len(steps) < count:
            steps.insert(0, self._parents[steps[0]])
        return np.stack(steps)

    def earlier(self, inputs: Tensor, count: int) -> list[Tensor]:
        carried, taken = self._tree.carried, [self._carry.popleft().flatten(0, 1)] if self._taken else []
        table = torch.cat([inputs, *taken, torch.zeros_like(inputs[:1])])
        rows = np.arange(len(self._parents)) - carried
        rows[self._latest(self._taken, count).T.flatten()] = np.arange(len(inputs), len(table) - 1)
        rows[_NONE] = len(table) - 1

        def up_to(lines: Sequence[int] | Ints) -> Tensor:
            places = send(rows[self._latest(lines, count)], table.device)
            return table.index_select(0, places.flatten()).view(*places.shape, -1)

        self._keep(lambda lines: up_to(lines).transpose(0, 1))
        return list(up_to(self._parents[carried:-1]))

    def delta_rule(self, own: OwnRule, inputs: Delta) -> Tensor:
        value, device = inputs.value, inputs.value.device
        states = dict(zip(self._taken, self._carry.popleft() if self._taken else (), strict=True))
        states[_NONE] = value.new_zeros(value.shape[1], inputs.key.shape[2], value.shape[2], dtype=torch.float32)
        output = value.new_empty(value.shape)
        for group in self._groups:
            lines, real, (places, targets) = (each.to(device) for each in (group.lines, group.real, group.moves))
            query, key, value, log_decay, strength = (
                each.index_select(0, lines.flatten()).unflatten(0, lines.shape) for each in inputs
            )
            # A token that neither decays the state nor writes to it leaves it as it was.
            mixed, after = own(
                query,
                key,
                value,
                g=log_decay * real[:, :, None],
                beta=strength * real[:, :, None],
                initial_state=torch.stack([states[line] for line in group.parents]),
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
                **{} if sizes_for(device).gpu else {"chunk_size": min(_CHUNK, lines.shape[1])},
            )
            output.index_copy_(0, targets, mixed.flatten(0, 1).index_select(0, places))
            states |= {line: state for line, state in zip(group.lasts, after, strict=True) if line in self._stops}
        self._keep(lambda lines: torch.stack([states[line] for line in lines]))
        return output

    def _keep(self, states_after: Callable[[list[int]], Tensor]) -> None:
        if self._handed:
            self._carry.append(states_after(self._handed))
        if self._ends:
            self.finals.append(states_after(self._ends))

    @cached_property
    def _branches(self) -> Ints:
        """The new lines that do not go on from the line before them."""
        new = np.arange(self._tree.carried, len(self._tree.positions))
        return np.extract(self._parents[new] != new - 1, new)

    @cached_property
    def _stops(self) -> set[int]:
        """The lines after which a state is needed."""
        return {*self._parents[self._branches].tolist(), *self._handed, *self._ends}

    @cached_property
    def _groups(self) -> list[_Segments]:
        """Segments of like length, each group after those that it goes on from."""
        first, end = self._tree.carried, len(self._tree.positions)
        cuts = {first, end, *self._branches.tolist(), *(line + 1 for line in self._stops if line >= first)}
        depths: dict[int, int] = {}  # by a segment's last line
        alike = defaultdict(list)
        for start, stop in pairwise(sorted(cuts)):
            depth = depths[stop - 1] = depths.get(int(self._parents[start]), 0) + 1
            step = min(_CHUNK, 1 << (stop - start - 1).bit_length())
            alike[depth, stop - start + (start - stop) % step].append((start, stop))
        most = max(1, sizes_for(self._device).batch_tokens // _CHUNK)  # a state takes the room of many tokens
        return [
            self._segments(np.array(spans[at : at + most]), width)
            for (_, width), spans in sorted(alike.items())
            for at in range(0, len(spans), most)
        ]

    def _segments(self, spans: Ints, width: int) -> _Segments:
        starts, stops = spans.T
        lines = starts[:, None] + np.arange(width)
        real = lines < stops[:, None]
        lines = np.minimum(lines, stops[:, None] - 1) - self._tree.carried
        tensors = (send(each, self._device) for each in (lines, real, [np.flatnonzero(real), lines[real]]))
        return _Segments(self._parents[starts].tolist(), (stops - 1).tolist(), *tensors)


class States(Generic[Owner]):
    """The states of growing sequences. Those in use fill the front of each pool, in the order of `owners`."""

    def __init__(self, like: Sequence[Tensor], slots: int) -> None:
        self.pools = [state.new_empty(slots, *state.shape) for state in like]
        self.owners: list[Owner] = []

    def add(self, owner: Owner, states: Sequence[Tensor]) -> None:
        for pool, state in zip(self.pools, states, strict=True):
            pool[len(self.owners)] = state
        self.owners.append(owner)

    def remove(self, owners: Sequence[Owner]) -> None:
        """The last moves into the place of each."""
        for owner in owners:
            hole, last = self.owners.index(owner), len(self.owners) - 1
            for pool in self.pools:
                pool[hole] = pool[last]
            self.owners[hole] = self.owners[last]
            self.owners.pop()


class StepRecurrence:
    """One step, in which each owner of `states` reads one token. The states change where they lie."""

    def __init__(self, states: States[Any]) -> None:
        self._states = (pool[: len(states.owners)] for pool in states.pools)

    def earlier(self, inputs: Tensor, count: int) -> list[Tensor]:
        state = next(self._states)
        before = state.clone()
        state[:, :-1], state[:, -1] = before[:, 1:], inputs
        return list(before.unbind(1))

    def delta_rule(self, own: OwnRule, inputs: Delta) -> Tensor:
        """transformers' own step makes several copies of the state, which is most of its time."""
        state = next(self._states)  # [sequences, heads, key width, value width]
        pair = torch.stack([inputs.query, inputs.key], 2).float()
        pair = pair * pair.square().sum(-1, keepdim=True).add_(_NORM_EPSILON).rsqrt_()
        pair = pair.repeat_interleave(state.shape[1] // pair.shape[1], 1)
        (query, key), decay = pair.unbind(2), inputs.log_decay.float().exp()[:, :, None]
        recalled, expected = small_products(pair, state).mul_(decay[:, :, None]).unbind(2)
        change = (inputs.value - expected).mul_(inputs.strength[:, :, None])
        state.mul_(decay[:, :, None]).addcmul_(key[:, :, :, None], change[:, :, None])
        output = recalled.addcmul_((query * key).sum(-1, keepdim=True), change)
        return output.mul_(query.shape[-1] ** -0.5).to(inputs.value.dtype)
