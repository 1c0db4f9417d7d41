"""Runs models over pieces, a batch at a time.

A batch's states look the same to an evaluator however the batch was laid out. What `measure` returns is in the pieces'
order, finite, the same however they were batched, and from paths that passed the check.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from artifactstore.progress import Advance, rescaled
from evaluators.engine.attention import TreeAttention, plugged_in
from evaluators.engine.check_rows import Candidates
from evaluators.engine.checks import Checker, Quantity
from evaluators.engine.devices import is_device_error, is_out_of_memory, send, sizes_for, wait_for
from evaluators.engine.model import Batching, Head, Model, Scores
from evaluators.engine.pieces import Ints, Layout, Piece, Prefixes, padded
from evaluators.engine.recurrence import TreeRecurrence, recurring_by
from manifests.errors import ArtstoreError

# For each model, the lines that the next batch shares: keys, values and tapped states, in the order they are made.
Carry = defaultdict[Model, deque[Tensor]]
# Is shown what a model gave: a piece's number, the quantity, the batch's lines of it, and which are the piece's.
Watch = Callable[[Model, int, Quantity, Tensor, Ints], None]

# Plain causal attention beats a tree on a GPU, and on long rows anywhere, unless the tree saves this much.
WORTHWHILE_SAVING = 0.25
LONG_ROW = 4096


class Batch:
    """Every batch of a run must be asked for the same things in the same order, since each hands on to the next."""

    def __init__(self, pieces: Sequence[Piece], layout: Layout, carry: Carry, watch: Watch | None = None) -> None:
        self.members = layout.members
        self.pieces = [pieces[number] for number in layout.members]
        self.lines = layout.lines  # for each piece, the line of each of its tokens in what `tap` reads
        self._layout = layout
        self._carry = carry
        self._watch = watch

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
            states = self._by_line(model, "states", model.states(**inputs).flatten(0, 1))
        return states.index_select(0, send(self.read_lines, states.device))

    def scores(self, model: Model) -> Scores:
        """How the model rates each of `targets`."""
        return model.head.score(self.states(model), self.targets, self.read_lines)

    def tap(self, model: Model, modules: Sequence[nn.Module], read: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """`read` of each module's output as [lines, width], inside its hook. It must copy whatever it keeps."""
        with self._inputs(model) as inputs:
            return model.tap(modules=modules, read=lambda *tapped: read(self._by_line(model, *tapped)), **inputs)

    @contextmanager
    def _inputs(self, model: Model) -> Iterator[dict[str, Any]]:
        ids, tree = send(self._layout.ids, model.device), self._layout.tree
        if tree is None:
            yield {"ids": ids}
            return
        attention = TreeAttention(tree, model.device, partial(self._with_carried, model))
        with plugged_in(model.module.config, attention), recurring_by(model.recurrent_code, self._recurrence(model)):
            yield {"ids": ids, "position_ids": send(tree.positions[None, tree.carried :], model.device)}

    def _recurrence(self, model: Model) -> TreeRecurrence:
        return TreeRecurrence(self._layout, model.device, self._carry[model])

    def _by_line(self, model: Model, quantity: Quantity, new: Tensor) -> Tensor:
        whole = self._with_carried(model, new)
        if self._watch:
            for number, lines in zip(self.members, self.lines, strict=True):
                self._watch(model, number, quantity, whole, lines)
        return whole

    def _with_carried(self, model: Model, new: Tensor) -> Tensor:
        tree, kept = self._layout.tree, self._carry[model]
        whole = torch.cat([kept.popleft(), new]) if tree and tree.carried else new
        if tree and len(tree.passed_on):
            kept.append(whole.index_select(0, send(tree.passed_on, whole.device)))
        return whole


def batches(pieces: Sequence[Piece], layouts: Iterable[Layout], watch: Watch | None = None) -> Iterator[Batch]:
    carry: Carry = defaultdict(deque)
    return (Batch(pieces, layout, carry, watch) for layout in layouts)


Read = Callable[[Batch], Sequence[Tensor]]
"""Gives tensors that each have a line for every position read in the batch, or a line for every piece."""


@dataclass(frozen=True)
class Measured:
    outputs: list[npt.NDArray[Any]]  # each of `Read`'s tensors, over all the pieces
    path: str  # which of the fast paths ran


def measure(models: Sequence[Model], pieces: Sequence[Piece], read: Read, advance: Advance) -> Measured:
    """Call `read` on batches that suit all the models. `advance` hears, in all, of the tokens of the pieces' rows."""
    # Windows overlap and leave out a row's last token, so the pieces' tokens are scaled to the rows'.
    progress = Recount(rescaled(advance, sum(len(piece.tokens) for piece in pieces), _row_tokens(pieces)))
    prefixes = Prefixes([piece.tokens for piece in pieces])
    suspects: list[int] = []
    for model in models:
        model.choose_kernels(decoding=False)
    while True:
        batching = _choose_batching(models, pieces, prefixes)
        checker = Checker(models, pieces, (getattr(read, "__code__", None), batching), lambda: advance(0))
        # A NaN may be a fast path's own. Within a tree it also spreads, through the zeros of the mask.
        whole = {number: len(pieces[number].tokens) for number in suspects[:1]}
        checker.choose(_candidates(pieces, prefixes, batching, models[0].batch_tokens), also=whole)
        try:
            outputs, owners = _collect(models, pieces, read, batching, progress.again(), partial(_take, checker))
        except Exception as error:
            # A model that cannot take a tree fails in whatever way its code happens to.
            if batching != "prefix tree" or is_device_error(error):
                raise
            for model in models:
                model.batching = "padded batches"
            continue
        suspects = _not_finite(outputs, owners)
        if not checker.passes(partial(batch_less, batching=batching)):
            continue
        if not suspects:
            parts = [batching, *(part for model in models for part in (model.kernels, model.head.description))]
            return Measured(outputs, ", ".join(dict.fromkeys(parts)))
        if suspects[0] in whole:
            raise not_finite_error(pieces[suspects[0]].row.id)


def measure_losses(model: Model, pieces: Sequence[Piece], advance: Advance) -> Measured:
    """Each target's loss in nats, and whether it is the argmax."""

    def read(batch: Batch) -> tuple[Tensor, Tensor]:
        scores = batch.scores(model)
        return scores.loss, scores.is_argmax

    return measure([model], pieces, read, advance)


def batch_less(model: Model, batching: Batching) -> str:
    """Take the model off this batching, or at last off its head, and name what gave way."""
    if batching == "one row at a time" and model.head.layer is not None:
        name, model.head = model.head.description, Head()
        return name
    if batching == "one row at a time":
        raise ArtstoreError(
            "The model gives different numbers each time that it reads the same row",
            hint="Check that it draws no random numbers and keeps no state in eval mode, and that the device is sound.",
        )
    model.batching = "padded batches" if batching == "prefix tree" else "one row at a time"
    return batching


def _candidates(pieces: Sequence[Piece], prefixes: Prefixes, batching: Batching, budget: int) -> Candidates:
    lengths = np.array([len(piece.tokens) for piece in pieces])
    work = lengths.sum() / _row_tokens(pieces)
    if batching == "one row at a time":
        return Candidates(lengths, lengths, [], work)  # its numbers may depend on where the row ends
    if batching == "prefix tree":
        return Candidates(lengths, np.ones_like(lengths), prefixes.pairs, work * (1 - prefixes.saving))
    unpadded = [layout.members[0] for layout in padded([piece.tokens for piece in pieces], budget)]
    return Candidates(lengths, np.ones_like(lengths), prefixes.pairs, work, unpadded)


def _take(checker: Checker, model: Model, number: int, quantity: Quantity, whole: Tensor, lines: Ints) -> None:
    if stretch := checker.stretches.get(number):
        checker.take(model, number, quantity, whole.index_select(0, send(lines[stretch.positions], whole.device)))


def _row_tokens(pieces: Sequence[Piece]) -> int:
    return sum({id(piece.row): len(piece.row.tokens) for piece in pieces}.values())


def not_finite_error(row_id: str) -> ArtstoreError:
    return ArtstoreError(
        f"The model gives NaN or infinity, first on the row with id {row_id}",
        hint="Check the weights for NaN. If dtype is float16, try bfloat16 or float32, which overflow far later.",
    )


def _choose_batching(models: Sequence[Model], pieces: Sequence[Piece], prefixes: Prefixes) -> Batching:
    able = {model.batching for model in models}
    if able != {"prefix tree"}:
        return "one row at a time" if "one row at a time" in able else "padded batches"
    if not sizes_for(models[0].device).gpu and max(len(piece.tokens) for piece in pieces) <= LONG_ROW:
        return "prefix tree"
    return "prefix tree" if prefixes.saving >= WORTHWHILE_SAVING else "padded batches"


def _layouts(pieces: Sequence[Piece], batching: Batching, budget: int) -> Iterator[Layout]:
    sequences = [piece.tokens for piece in pieces]
    if batching == "prefix tree":
        return Prefixes(sequences).trees(budget)
    return padded(sequences, budget if batching == "padded batches" else 1)


def _collect(
    models: Sequence[Model], pieces: Sequence[Piece], read: Read, batching: Batching, advance: Advance, watch: Watch
) -> tuple[list[npt.NDArray[Any]], list[Ints]]:
    """Each output in the pieces' order, and the piece that each of its lines belongs to."""
    results, owners = [], []
    for numbers, batch, tensors in _read_all(models, pieces, read, batching, watch):
        by_position = np.repeat(numbers, [len(piece.positions) for piece in batch.pieces])
        owners.append([numbers if len(tensor) == len(numbers) else by_position for tensor in tensors])
        results.append([tensor.to("cpu", non_blocking=True) for tensor in tensors])
        advance(sum(len(piece.tokens) for piece in batch.pieces))
    wait_for(models[0].device)
    unsorted = [np.concatenate(column) for column in zip(*owners, strict=True)]
    orders = [np.argsort(owner, kind="stable") for owner in unsorted]
    outputs = [torch.cat(parts).numpy()[order] for order, *parts in zip(orders, *results, strict=True)]
    return outputs, [np.sort(owner) for owner in unsorted]


def _read_all(
    models: Sequence[Model], pieces: Sequence[Piece], read: Read, batching: Batching, watch: Watch
) -> Iterator[tuple[Ints, Batch, Sequence[Tensor]]]:
    """When memory runs out, go on with batches of half the size, for this chunk and the later ones."""
    unread = np.ones(len(pieces), bool)
    while unread.any():
        left = np.flatnonzero(unread)
        remaining = [pieces[number] for number in left.tolist()]
        layouts = _layouts(remaining, batching, models[0].batch_tokens)
        for batch in batches(remaining, layouts, partial(_renumbered, watch, left.tolist())):
            try:
                with ExitStack() as running:
                    for model in models:
                        running.enter_context(model.running())
                    tensors = read(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or len(batch.pieces) == 1 or models[0].batch_tokens == 1:
                    raise
                tokens = sum(len(piece.tokens) for piece in batch.pieces)
                models[0].batch_tokens = min(models[0].batch_tokens, tokens) // 2
                break
            unread[left[batch.members]] = False
            yield left[batch.members], batch, tensors


def _renumbered(watch: Watch, numbers: Sequence[int], model: Model, number: int, *rest: Any) -> None:
    watch(model, numbers[number], *rest)


def _not_finite(outputs: list[npt.NDArray[Any]], owners: list[Ints]) -> list[int]:
    sound = (np.isfinite(output).reshape(len(output), -1).all(axis=1) for output in outputs)
    return sorted({int(number) for owner, finite in zip(owners, sound, strict=True) for number in owner[~finite]})


class Recount:
    """Passes progress on, but not that of work which is done a second time."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._done = self._reported = 0

    def again(self) -> Advance:
        self._done = 0
        return self._add

    def _add(self, amount: int) -> None:
        self._done += amount
        self._advance(max(0, self._done - self._reported))
        self._reported = max(self._done, self._reported)
