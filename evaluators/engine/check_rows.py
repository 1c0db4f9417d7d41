"""Which of a chunk's sequences are checked, and how far.

A worker always checks one sequence of a cell, to `ALWAYS` tokens, and one pair that shares a prefix. It goes further
only while that stays within a share of the cell's work. That share is there from the first chunk on, so a later chunk
is checked only if it has something new: a longer sequence, or the first pair.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from evaluators.engine.pieces import Ints, Pair

ALWAYS = 512  # tokens
SHARE = 0.03  # of the cell's work
PAST_THE_FORK = 32  # tokens that are checked after a shared prefix

_PLAIN_COST = 2.5  # of a token in the model's own forward pass, in tokens on the fast paths
_FIXED_COST = 256  # of taking the kernels out and putting them back, in tokens of that pass
_SPREAD = 96  # positions that are compared, besides the last ones
_REAL_PREFIX = 8  # tokens; a start token alone is shared by any two rows
_MUCH_LONGER = 1.5


@dataclass(frozen=True)
class Stretch:
    """The start of a sequence, and the positions in it that are compared."""

    number: int
    length: int
    first: int = 0

    @property
    def positions(self) -> Ints:
        spread = np.linspace(self.first, self.length - 1, _SPREAD).astype(np.int64)
        return np.union1d(spread, np.arange(max(self.first, self.length - PAST_THE_FORK), self.length))


@dataclass(frozen=True)
class Candidates:
    lengths: Ints
    least: Ints  # a sequence is checked to this length, or not at all
    pairs: Sequence[Pair]
    work: float  # the tokens that are computed for each token of the rows
    plainest: Sequence[int] = ()  # those on which the fast path does least, such as the unpadded one of a batch


@dataclass(frozen=True)
class Choice:
    lengths: dict[int, int] = field(default_factory=dict)  # by the sequence's number
    reach: int = 0  # of the long one
    shared: int = 0  # by the pair


@dataclass
class Coverage:
    """What a worker has checked of one cell on one path."""

    cell_tokens: int
    passes: int  # over each sequence: a second one measures the noise, and a slow one counts as several
    reach: int = 0
    shared: int = 0
    spent: int = 0

    def choose(self, among: Candidates) -> Choice:
        spare = int(SHARE * self.cell_tokens * among.work / (_PLAIN_COST * self.passes)) - self.spent
        lengths: dict[int, int] = {}
        pair = _best_pair(among, max(ALWAYS, spare))
        shared = pair.shared if pair and _grade(pair.shared) > _grade(self.shared) else 0
        if pair and shared:
            lengths = {number: _past_the_fork(number, shared, among) for number in (pair.one, pair.other)}
        number, reach = _long_one(among, max(ALWAYS, spare), checked=lengths)
        affordable = reach + _FIXED_COST <= spare
        owed = reach > _MUCH_LONGER * self.reach and (reach <= ALWAYS or not self.reach)
        if reach <= self.reach or not (affordable or owed):
            return Choice(lengths, 0, shared)
        return Choice(lengths | {number: max(reach, lengths.get(number, 0))}, reach, shared)

    def add(self, choice: Choice) -> None:
        if self.reach and choice.lengths:
            self.spent += sum(choice.lengths.values()) + _FIXED_COST
        else:
            self.spent += max(0, choice.reach - ALWAYS)
        self.reach, self.shared = max(self.reach, choice.reach), max(self.shared, choice.shared)


def _grade(shared: int) -> int:
    return (shared > 0) + (shared >= _REAL_PREFIX)


def _past_the_fork(number: int, shared: int, among: Candidates) -> int:
    return int(max(among.least[number], min(among.lengths[number], shared + PAST_THE_FORK)))


def _best_pair(among: Candidates, limit: int) -> Pair | None:
    """Of those that share nearly as much as the best, one that also gives the long sequence, which saves a pass."""
    merit, longest = partial(_merit, among=among), min(among.lengths.max(), limit)
    if (best := max(among.pairs, key=merit, default=None)) is None:
        return None
    sharing = (pair for pair in among.pairs if best.shared / _MUCH_LONGER <= pair.shared <= best.shared)
    reaching = (pair for pair in sharing if max(among.lengths[pair.one], among.lengths[pair.other]) >= longest)
    return max((pair for pair in reaching if merit(pair)[:2] == merit(best)[:2]), key=merit, default=best)


def _merit(pair: Pair, among: Candidates) -> tuple[int, ...]:
    """A real prefix, after which both go on; then the longest that is cheap, or else the cheapest."""
    forks = pair.shared < min(among.lengths[pair.one], among.lengths[pair.other])
    length = max(pair.shared, among.least[pair.one], among.least[pair.other])
    return _grade(pair.shared), int(forks), pair.shared if length <= ALWAYS else -length


def _long_one(among: Candidates, limit: int, checked: Mapping[int, int]) -> tuple[int, int]:
    """The sequence that goes furthest within the limit, or else the shortest, and how far it is checked.

    One that is `checked` further anyway is as good as any.
    """
    reaches = np.maximum(among.least, np.minimum(among.lengths, limit))
    merits = np.where(reaches <= limit, reaches, -reaches).astype(float)
    merits[list(checked)] += 0.5
    merits[list(among.plainest)] -= np.abs(merits[list(among.plainest)]) / 4
    number = int(merits.argmax())
    further = [each for each, length in checked.items() if length >= reaches[number] and each not in among.plainest]
    return (further[0], checked[further[0]]) if further else (number, int(reaches[number]))
