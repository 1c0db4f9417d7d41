"""Which rows are independent of each other. It is worked out for the summary, from what the slice's rows say.

A row is a unit, unless it has a group. Equal rows are one unit, and so are groups that hold the same rows. A crossed
slice has two kinds of unit, its contexts and its probes. Nothing records that a stored slice was crossed, so it is
known by its form: ids such as `context/probe`, and rows that are a context's content followed by a probe's.
"""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from artifactstore.slices.stored import content_key, unanswered
from artifactstore.text import count
from evaluators.statistics import Clusters, Numbers, clusters_of
from manifests.rows import Row
from manifests.samples import ORIGIN

_CROSSED_ID = re.compile(r"((?:[^\\/]|\\.)*)/(.*)", re.DOTALL)
_SLACK = 4  # in length, since a tokenizer or a template may merge or trim a little where context and probe meet


@dataclass(frozen=True)
class Units:
    """Of the lines of one table."""

    clusters: Clusters  # [way, line]
    written: Clusters  # the same, before equal ones were merged
    nouns: tuple[str, ...]  # what a cluster is in each way
    contents: Numbers  # equal for equal rows

    def take(self, lines: Numbers) -> "Units":
        """Of some lines, numbered afresh so that the work on them does not grow with the others."""
        clusters, written = (
            np.stack([_numbered(way[lines]) for way in each]) for each in (self.clusters, self.written)
        )
        return Units(clusters, written, self.nouns, self.contents[lines])

    def count(self, lines: npt.NDArray[np.bool_]) -> int:
        """The independent units among these lines, which on a crossed slice are the fewer of the two kinds."""
        return min(_distinct(way[lines]) for way in self.clusters)

    def in_words(self, lines: npt.NDArray[np.bool_]) -> str:
        merged, written = ([_distinct(way[lines]) for way in each] for each in (self.clusters, self.written))
        words = " crossed with ".join(map(count, merged, (f"independent {noun}" for noun in self.nouns)))
        if merged == written:
            return words
        return f"{words}, since equal ones count once (there are {' and '.join(map(count, written, self.nouns))})"


class SliceUnits:
    """What a slice's rows say, as a few numbers for each id."""

    def __init__(self, rows: Iterable[Row]) -> None:
        ids, contents, grid = [], array("q"), _Grid()
        for name, asked in _before_sampling(rows):
            if key := content_key(asked):
                ids.append(name)
                contents.append(int.from_bytes(key[:8], signed=True))
                grid.add(asked)
        self._ids, self._contents = pa.array(ids, pa.string()), np.asarray(contents)
        self._grid = grid.contexts_and_probes()
        self._last: tuple[pa.Table, Units] | None = None

    def of(self, table: pa.Table) -> Units:
        """`table` has `id` and `group`. Most models of a slice have the same, and so share the work."""
        labels = table.select(["id", "group"])
        if self._last is None or not self._last[0].equals(labels):
            self._last = labels, self._find(labels)
        return self._last[1]

    def _find(self, labels: pa.Table) -> Units:
        places = partners(labels["id"].cast(pa.string()), self._ids)
        contents, groups = _at(self._contents, places), clusters_of(labels["group"])
        if self._grid is None:
            ways = {"row" if labels["group"].null_count == len(labels) else "group": groups}
        else:
            ways = _crossed_ways(groups, *(_at(each, places) for each in self._grid))
        merged = [_merged(way, contents) for way in ways.values()]
        return Units(np.stack(merged), np.stack(list(ways.values())), tuple(ways), contents)


def partners(ids: pa.ChunkedArray, other_ids: pa.ChunkedArray) -> npt.NDArray[np.int32]:
    """Where another table has each of the rows, or -1."""
    return np.asarray(pc.index_in(ids, other_ids).fill_null(-1))


def _before_sampling(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    """Each id with its row. A sample stands for its prompt, since samples of equal prompts are not independent."""
    sampled = set()  # each model may have a row with this id, in tokens of its own
    for row in rows:
        if ORIGIN not in row.columns or "prompt_id" not in row.columns:
            yield row.id, row
        elif row.id not in sampled:
            sampled.add(row.id)
            yield row.id, replace(unanswered(row), id=row.columns["prompt_id"])


class _Grid:
    """Follows the rows for as long as they look crossed."""

    def __init__(self) -> None:
        self._possible = True
        self._contexts: dict[str, int] = {}
        self._probes: dict[str, tuple[int, int]] = {}  # its number, and the hash of how its rows end
        self._lines = array("q")  # each row's context, probe and length

    def add(self, row: Row) -> None:
        parts = _CROSSED_ID.fullmatch(row.id) if self._possible and row.group not in (None, row.id) else None
        if parts is None:
            self._possible = False
            return
        length, ending = _length_and_ending(row)
        probe, usual_ending = self._probes.setdefault(parts[2], (len(self._probes), ending))
        self._possible = ending == usual_ending
        self._lines.extend((self._contexts.setdefault(parts[1], len(self._contexts)), probe, length))

    def contexts_and_probes(self) -> tuple[Numbers, Numbers] | None:
        contexts, probes, lengths = np.asarray(self._lines).reshape(-1, 3).T
        if not self._possible or len(self._probes) == len(probes):
            return None
        # Going from one context to another changes the length alike, whatever the probe.
        firsts = _first_alike(probes)
        changes = lengths - lengths[firsts]
        usual = changes[_first_alike(contexts * len(self._contexts) + contexts[firsts])]
        is_crossed = (contexts != contexts[firsts]).any() and np.abs(changes - usual).max() <= _SLACK
        return (contexts, probes) if is_crossed else None


def _length_and_ending(row: Row) -> tuple[int, int]:
    """The ending is the hash of what is sure to be the probe's: the last turn, the answer, or the prompt's end."""
    if row.messages:
        turns = [str(turn.get("content") or "") for turn in row.messages]
        own = row.messages[-1]["role"] == "assistant"  # a template may have rewritten a user's turn
        return sum(map(len, turns)), hash(turns[-1] if own else turns[-1][-1:])
    prompt: Sequence[object] = row.text or row.prompt or (row.tokens or row.moves or ())[: row.answer_start]
    answer: Sequence[object] = row.completion or (row.tokens or ())[len(prompt) :]
    return len(prompt) + len(answer), hash(answer or prompt[-1:])


def _crossed_ways(groups: Numbers, contexts: Numbers, probes: Numbers) -> dict[str, Numbers]:
    """Groups that gather whole contexts, or whole probes, take their place."""
    ways = {}
    for noun, way in (("context", contexts), ("probe", probes)):
        gathers = (groups == groups[_first_alike(way)]).all() and _distinct(groups) < _distinct(way)
        ways[f"{noun} group" if gathers else noun] = groups if gathers else way
    return ways


def _merged(clusters: Numbers, contents: Numbers) -> Numbers:
    """One number for all the clusters that hold the same rows, however often they hold each."""
    rows = len(contents)
    owners, held = np.divmod(pc.unique(clusters.astype(np.int64) * rows + contents).to_numpy(), rows)
    # Each content gets a random number, so that a sum stands for a set.
    marks = np.random.default_rng(0).integers(2**63, size=rows)
    sums = np.zeros(clusters.max(initial=0) + 1, np.int64)
    np.add.at(sums, owners, marks[held])
    return _numbered(sums[clusters])


def _at(values: Numbers, places: npt.NDArray[np.int32]) -> Numbers:
    """Numbered from 0. A row that the slice does not have is like no other."""
    found = -1 - np.arange(len(places))
    found[places >= 0] = values[places[places >= 0]]
    return _numbered(found)


def _numbered(values: Numbers) -> Numbers:
    return np.asarray(pc.dictionary_encode(pa.array(values)).indices, np.int64)


def _first_alike(values: Numbers) -> Numbers:
    """For each place, the first that has the same value."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def _distinct(numbers: Numbers) -> int:
    return int(np.count_nonzero(np.bincount(numbers)))
