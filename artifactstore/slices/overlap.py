"""Three ways in which a row can stand in the training data: equal, under another template, or by most of its targets.

Each holds only hashes of the evaluation's rows, and is shown the training rows a batch at a time.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt

from artifactstore.slices.stored import content_key, squeezed, unanswered
from artifactstore.slices.texts import answers, every_text, readings, with_calls_as_text
from manifests.rows import Row

RUN_LENGTH = 50  # tokens, moves, or bytes other than white space
SHORTEST_ANSWER = 80  # of the same. A shorter one may be common to many prompts

Hashes = npt.NDArray[np.uint64]
Symbols = npt.NDArray[np.integer[Any]]

_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2^64
_STRIDE = 10  # between the runs that are looked for
_FILTER_BITS = 24
_WORD = re.compile(r"\w+|[^\w\s]")
_FEWEST_PROMPTS = 3  # from which what all have in common is taken for a template
_FEWEST_OWN_WORDS = 4


class EqualRows:
    """Rows that say the same. A prompt alone, on either side, is also equal to a row that answers it."""

    def __init__(self, rows: Iterable[Row], bare: Mapping[bytes, bytes]) -> None:
        """`bare` gives a row's key without its template."""
        self.twins: dict[int, str] = {}  # the id of a training row, by the number of ours
        self._whole: defaultdict[bytes, list[int]] = defaultdict(list)
        self._asked: defaultdict[bytes, list[int]] = defaultdict(list)
        questions, number = Counter[bytes](), 0
        for number, row in enumerate(rows):
            if templated := bare and bare.get(content_key(row)):
                self._whole[templated].append(number)
            if row.choices:
                questions.update({content_key(row), templated or b""})
            for reading in map(with_calls_as_text, readings(row)):
                if key := content_key(reading):
                    self._whole[key].append(number)
            if (asked := unanswered(row)) != row and (key := content_key(with_calls_as_text(asked))):
                self._asked[key].append(number)
        for key, times in questions.items():
            if times >= _FEWEST_PROMPTS and 2 * times > number + 1:  # an instruction: only the choices say anything
                self._whole.pop(key, None)

    def see(self, batch: Sequence[Row]) -> None:
        for row in map(with_calls_as_text, chain.from_iterable(map(readings, batch))):
            key, asked = content_key(row), unanswered(row)
            found = self._whole.pop(key, [])
            if asked != row:
                found += self._whole.pop(content_key(asked), [])
            elif row.text is None:
                found += self._asked.pop(key, [])
            for number in found:
                self.twins.setdefault(number, row.id)


def template_words(rows: Iterable[Row]) -> Counter[str]:
    """The words that every prompt has. Without a template there are none after a few rows, and no more are read."""
    common: Counter[str] | None = None
    prompts: set[str] = set()
    for prompt in map(_prompt, rows):
        words = Counter(_WORD.findall(prompt))
        common = words if common is None else common & words
        if not common:
            break
        if len(prompts) < _FEWEST_PROMPTS:
            prompts.add(prompt)
    return common if common and len(prompts) >= _FEWEST_PROMPTS else Counter()


def _prompt(row: Row) -> str:
    asked = unanswered(row)
    return "\n".join(turn["content"] for turn in asked.messages) if asked.messages else asked.prompt or ""


class RetemplatedRows:
    """Rows that are equal but for the words by which two slices' templates differ."""

    def __init__(self, rows: Iterable[Row], ours: Counter[str], theirs: Counter[str]) -> None:
        self.found: set[int] = set()
        self._common = ours.keys() | theirs.keys()
        self._differing = {word for word in self._common if ours[word] != theirs[word]}
        self._rows: defaultdict[int, dict[bytes, list[int]]] = defaultdict(dict)  # by prompt, then answer
        for number, row in enumerate(rows if self._differing else ()):
            words = self._words(row)
            if sum(word not in self._common for word in words) >= _FEWEST_OWN_WORDS:
                self._rows[hash(words)].setdefault(_last_answer(row), []).append(number)

    def see(self, batch: Sequence[Row]) -> None:
        for row in batch if self._rows else ():
            if by_answer := self._rows.get(hash(self._words(row))):
                answer = _last_answer(row)
                for each in (answer, b"") if answer else list(by_answer):
                    self.found.update(by_answer.pop(each, ()))

    def _words(self, row: Row) -> tuple[str, ...]:
        return tuple(word for word in _WORD.findall(_prompt(row)) if word not in self._differing)


def _last_answer(row: Row) -> bytes:
    return b"" if unanswered(row) == row else content_key(Row("", text="".join(answers(row)[-1:])))


class CopiedTargets:
    """Rows in which more than half of the runs of targets stand somewhere in a training row."""

    def __init__(self, batches: Iterable[Sequence[Row]]) -> None:
        runs, owners, first = [np.empty(0, np.uint64)], [np.empty(0, np.int64)], 0
        for batch in batches:
            targets = [(number, each) for number, row in enumerate(batch, first) for each in _targets(row)]
            hashes, target_of = run_hashes([each for _, each in targets])
            kept = (np.arange(len(hashes)) - np.searchsorted(target_of, target_of)) % _STRIDE == 0
            runs.append(hashes[kept])
            owners.append(np.array([number for number, _ in targets], np.int64)[target_of[kept]])
            first += len(batch)
        self._runs, self._places = np.unique(np.concatenate(runs), return_inverse=True)
        self._owners = np.concatenate(owners)
        self._seen = np.zeros(len(self._runs), bool)
        # Most runs of the training data are ruled out by their first bits, which is much faster than a search.
        self._filter = np.zeros(2**_FILTER_BITS, bool)
        self._filter[_first_bits(self._runs)] = True

    def see(self, batch: Sequence[Row]) -> None:
        if len(self._runs):
            theirs = run_hashes([each for row in batch for each in _everything(row)])[0]
            theirs = np.sort(theirs[self._filter[_first_bits(theirs)]])
            places = np.searchsorted(self._runs, theirs).clip(max=len(self._runs) - 1)
            self._seen[places[self._runs[places] == theirs]] = True

    @property
    def found(self) -> set[int]:
        seen = np.bincount(self._owners, self._seen[self._places])
        return set(np.flatnonzero(2 * seen > np.bincount(self._owners)).tolist())


def _first_bits(hashes: Hashes) -> Hashes:
    return hashes >> np.uint64(64 - _FILTER_BITS)


def _targets(row: Row) -> list[Symbols]:
    if row.tokens or row.moves:
        ids = _ids(row)
        spans = row.targets or [(row.answer_start or 0, len(ids))]
        found, has_prompt = [ids[start:end] for start, end in spans], bool(row.answer_start)
    else:
        read = readings(row)
        found, has_prompt = [_bytes(text) for each in read for text in answers(each)], bool(_prompt(read[-1]))
    return [each for each in found if len(each) >= (SHORTEST_ANSWER if has_prompt else RUN_LENGTH)]


def _everything(row: Row) -> Iterator[Symbols]:
    if row.tokens or row.moves:
        yield _ids(row)
    yield from map(_bytes, every_text(row))


def _ids(row: Row) -> Symbols:
    return np.array(row.tokens or [zlib.crc32(move.encode()) for move in row.moves or ()], np.int64)


def _bytes(text: str) -> Symbols:
    return np.frombuffer(squeezed(text), np.uint8)


def run_hashes(sequences: Sequence[Symbols]) -> tuple[Hashes, npt.NDArray[np.int64]]:
    """A polynomial hash modulo 2^64 of every run within a sequence, and the number of the sequence that it lies in."""
    long = [index for index, sequence in enumerate(sequences) if len(sequence) >= RUN_LENGTH]
    if not long:
        return np.empty(0, np.uint64), np.empty(0, np.int64)
    ids = np.concatenate([sequences[index] for index in long]).astype(np.uint64)
    sequence_of = np.repeat(long, [len(sequences[index]) for index in long])
    starts = len(ids) - RUN_LENGTH + 1
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(ids * _powers(_BASE, len(ids)))])
    hashes = (sums[RUN_LENGTH:] - sums[:starts]) * _powers(pow(_BASE, -1, 2**64), starts)
    within = sequence_of[:starts] == sequence_of[RUN_LENGTH - 1 :]
    return hashes[within], sequence_of[:starts][within]


def _powers(base: int, number: int) -> Hashes:
    return np.full(number, base, np.uint64).cumprod(dtype=np.uint64)
