"""Pieces, which are the stretches of rows that a model reads, and how they are laid out as its input.

A piece is no longer than the model's context. A batch of them is padded on the right, or is a tree of their shared
prefixes. Either way its states are a flat list of lines, and `Layout.lines` says which belong to each piece. Nothing
here looks at what a token is, so any id may be real.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from artifactstore.token_table import TokenRow

Ints = npt.NDArray[np.integer]

MOST_PADDING = 0.25  # of a padded batch; a piece that would add more starts the next


@dataclass(frozen=True, slots=True)
class Piece:
    """One sequence for a model, and the positions in it that are read. It has at least one."""

    row: TokenRow
    tokens: Ints
    positions: Ints
    start: int = 0  # where `tokens` begins in the row

    @property
    def target_positions(self) -> Ints:
        """Where in the row the tokens stand that `positions` predict."""
        return self.positions + (self.start + 1)

    @property
    def targets(self) -> Ints:
        return self.row.tokens[self.target_positions]


def windows(row: TokenRow, context: int, stride: int) -> list[Piece]:
    """Pieces that predict each of the row's targets exactly once.

    The first holds the targets that fit in the context, and each later one those of the next `stride` positions.
    Every window ends at its last target and reaches back as far as the context allows.
    """
    targets = np.concatenate([np.arange(start, end) for start, end in row.spans])
    cuts = np.arange(context + 1, targets[-1] + 1, stride)
    pieces = []
    for held in np.split(targets, np.searchsorted(targets, cuts)):
        if len(held):
            end = int(held[-1])
            start = max(0, end - context)
            pieces.append(Piece(row, row.tokens[start:end], held - (start + 1), start))
    return pieces


def prompt_length(row: TokenRow) -> int:
    """The prompt is all that stands before the row's last answer, or the whole row if it has none."""
    return row.spans[-1][0] if row.spans else len(row.tokens)


@dataclass(frozen=True)
class Tree:
    """Lines in depth-first order, so that line k is in line q's past exactly when k <= q < ends[k].

    The first `carried` lines were computed by the batch before, and are not among the input.
    """

    positions: Ints  # [lines]
    ends: Ints  # [lines]
    carried: int
    passed_on: Ints  # the lines that the next batch carries
    # The lengths at which sequences of this batch or later ones leave the carried lines, and the same for the next.
    carried_forks: Ints
    passed_forks: Ints


@dataclass(frozen=True)
class Layout:
    members: Sequence[int]  # the numbers of the sequences in this batch
    ids: Ints  # [sequences, length] when padded, [1, new lines] as a tree
    lines: Sequence[Ints]  # for each member, the line of each of its tokens
    tree: Tree | None = None


def padded(sequences: Sequence[Ints], budget: int) -> Iterator[Layout]:
    """Batches of like lengths, the longest first. A causal model never sees what stands to the right of a token."""
    members: list[int] = []
    width = filled = 0
    for number in sorted(range(len(sequences)), key=lambda number: -len(sequences[number])):
        length = len(sequences[number])
        area = width * (len(members) + 1)
        if members and (area > budget or filled + length < area * (1 - MOST_PADDING)):
            yield _pad(sequences, members, width)
            members, width, filled = [], 0, 0
        members.append(number)
        width, filled = max(width, length), filled + length
    yield _pad(sequences, members, width)


def _pad(sequences: Sequence[Ints], members: list[int], width: int) -> Layout:
    ids = np.zeros((len(members), width), np.int64)
    lines = []
    for slot, number in enumerate(members):
        ids[slot, : len(sequences[number])] = sequences[number]
        lines.append(np.arange(len(sequences[number])) + slot * width)
    return Layout(members, ids, lines)


class Pair(NamedTuple):
    """Two sequences by their numbers, and the length of the prefix that they share."""

    one: int
    other: int
    shared: int


class Prefixes:
    """Sequences in sorted order, where each shares its longest prefix with the one before it."""

    def __init__(self, sequences: Sequence[Ints]) -> None:
        self._sequences = [np.asarray(sequence, np.int32) for sequence in sequences]
        self._order = sorted(range(len(sequences)), key=lambda number: self._sequences[number].tobytes())
        in_order = [self._sequences[number] for number in self._order]
        self._shared = [0, *(common_length(before, after) for before, after in pairwise(in_order))]
        self._new = [len(sequence) - shared for sequence, shared in zip(in_order, self._shared, strict=True)]

    @property
    def saving(self) -> float:
        """The share of all tokens that a tree need not compute."""
        return sum(self._shared) / (sum(self._shared) + sum(self._new))

    @property
    def pairs(self) -> list[Pair]:
        """The neighbours that share anything."""
        neighbours = zip(pairwise(self._order), self._shared[1:], strict=True)
        return [Pair(*numbers, shared) for numbers, shared in neighbours if shared]

    def trees(self, budget: int) -> Iterator[Layout]:
        """Batches with no padding, in which every distinct prefix is computed once. Run them in order."""
        first = size = 0
        for rank, new in enumerate(self._new):
            if size and new and size + new > budget:
                yield self._tree(first, rank, passed_on=self._shared[rank])
                first, size = rank, 0
            size += new
        yield self._tree(first, len(self._order), passed_on=0)

    def _tree(self, first: int, last: int, passed_on: int) -> Layout:
        carried = used = self._shared[first]
        ids, positions, ends = np.zeros((3, carried + sum(self._new[first:last])), np.int64)
        path: Ints = np.arange(carried)
        lines = []
        for rank in range(first, last):
            path = np.concatenate([path[: self._shared[rank]], np.arange(used, used + self._new[rank])])
            used += self._new[rank]
            ids[path] = self._sequences[self._order[rank]]
            positions[path] = np.arange(len(path))
            ends[path] = used
            lines.append(path)
        tree = Tree(positions, ends, carried, path[:passed_on], self._forks(first), self._forks(last))
        return Layout(self._order[first:last], ids[None, carried:], lines, tree)

    def _forks(self, rank: int) -> Ints:
        return np.setdiff1d(np.minimum.accumulate(np.array(self._shared[rank:], np.int64)), [0])


def common_length(one: Ints, other: Ints) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
