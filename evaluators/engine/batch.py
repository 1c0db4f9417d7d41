"""A batch of pieces, whose states look the same to an evaluator however the batch was laid out."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evaluators.engine.attention import TreeAttention, plugged_in
from evaluators.engine.devices import send
from evaluators.engine.layout import Layout
from evaluators.engine.model import Model
from evaluators.engine.pieces import Ints, Piece
from manifests.errors import BadInputError

# For each model, the lines that the next batch shares: keys, values and tapped states, in the order they are made.
Carry = defaultdict[Model, deque[Tensor]]


class Batch:
    """Every batch of a run must be asked for the same things in the same order, since each hands on to the next."""

    def __init__(self, pieces: Sequence[Piece], layout: Layout, carry: Carry) -> None:
        self.members = layout.members
        self.pieces = [pieces[number] for number in layout.members]
        self.lines = layout.lines  # for each piece, the line of each of its tokens in what `tap` reads
        self._layout = layout
        self._carry = carry

    @property
    def read_lines(self) -> Ints:
        """The lines of all the pieces' `positions`, piece by piece."""
        return np.concatenate([lines[piece.positions] for piece, lines in zip(self.pieces, self.lines, strict=True)])

    @property
    def targets(self) -> Ints:
        return np.concatenate([piece.targets for piece in self.pieces])

    def states(self, model: Model) -> Tensor:
        """What `model.head` takes, for each of `read_lines`."""
        with self._inputs(model) as inputs:
            states = self._by_line(model, model.states(**inputs))
        return states.index_select(0, send(self.read_lines, states.device))

    def tap(self, model: Model, modules: Sequence[nn.Module], read: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """`read` of each module's output as [lines, width], inside its hook. It must copy whatever it keeps."""
        with self._inputs(model) as inputs:
            return model.tap(modules=modules, read=lambda output: read(self._by_line(model, output)), **inputs)

    @contextmanager
    def _inputs(self, model: Model) -> Iterator[dict[str, Any]]:
        ids, tree = send(self._layout.ids, model.device), self._layout.tree
        if tree is None:
            yield {"ids": ids}
            return
        with plugged_in(model.module.config, TreeAttention(tree, model.device, partial(self._with_carried, model))):
            yield {"ids": ids, "position_ids": send(tree.positions[None, tree.carried :], model.device)}

    def _by_line(self, model: Model, output: Tensor) -> Tensor:
        ids = self._layout.ids
        if output.shape[:2] != ids.shape and output.shape[:-1] != (ids.size,):
            raise BadInputError(
                f"A module's output has shape {list(output.shape)}, which is not a state for each token",
                hint="Name a module whose output is [batch, length, width].",
            )
        return self._with_carried(model, output.reshape(ids.size, -1))

    def _with_carried(self, model: Model, new: Tensor) -> Tensor:
        tree, kept = self._layout.tree, self._carry[model]
        whole = torch.cat([kept.popleft(), new]) if tree and tree.carried else new
        if tree and len(tree.passed_on):
            kept.append(whole.index_select(0, send(tree.passed_on, whole.device)))
        return whole


def batches(pieces: Sequence[Piece], layouts: Iterable[Layout]) -> Iterator[Batch]:
    carry: Carry = defaultdict(deque)
    return (Batch(pieces, layout, carry) for layout in layouts)
