"""`split`: which part a row is in. A hash of its group decides, or else of what it says before any template.

Version 1 hashed the finished row, and models have been trained on its parts. So a split that the two versions make
differently stops while the store holds a part of the old one, until the recipe says which version it means.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec.structs import astuple

from artifactstore.slices.recipe import RowsRecipe, Split
from artifactstore.slices.stored import content_key, holds_rows, read_batches, rows_in, write_rows
from artifactstore.slices.texts import answers, readings
from artifactstore.store import names
from artifactstore.store.artifacts import Artifact, all_artifacts
from artifactstore.store.records import read_each
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.digest import short
from manifests.errors import BadInputError
from manifests.rows import Row

_ELSEWHERE = "in another part of the split"
_EQUAL = "equal to a training row of the split"
_BY_CHANCE = 1e-3  # rows that are less likely than this to lie in one part are taken to have been split


class SourceRow(msgspec.Struct, frozen=True, gc=False):
    row: Row
    bare: Row | None  # as it is without the template; None if the template makes its prompt from several columns


def uniform(purpose: bytes, data: bytes) -> float:
    return int.from_bytes(hashlib.blake2b(purpose + data, digest_size=6).digest()) / 2**48


def take_part(
    store: Volume, source: Iterator[SourceRow], recipe: RowsRecipe, left_out: Counter[str], spool: Path
) -> Iterator[Row]:
    split = recipe.split
    assert split
    if (first := next(source, None)) is None:
        return
    rows = chain([first], source)
    if split.version == 1 or (first.row.group is None and not recipe.template):
        for row, bare in map(astuple, rows):
            if _part(split, _said(bare if bare and row.choices and not recipe.template else row)) == split.part:
                yield row
            else:
                left_out[_ELSEWHERE] += 1
        return
    # Equal rows can be in different groups, so no row is known to be held out until all have been read.
    division = _Division(split, left_out)
    write_rows(spool, division.taken(rows))
    if split.version is None:
        _require_unmoved(store, recipe.source, division)
    for row, trained in zip(rows_in(spool), division.equal_to_training(), strict=True):
        if trained:
            left_out[_EQUAL] += 1
        else:
            yield row


def split_caveats(slices: Mapping[str, RowsRecipe]) -> list[str]:
    return [
        f"Version 1 of `split` divides {name} row by row, so its groups may also have rows in the training part."
        for name, recipe in slices.items()
        if recipe.split and recipe.split.version == 1 and recipe.group
    ]


def _said(row: Row) -> bytes:
    return content_key(row) or content_key(readings(row)[-1])


def _part(split: Split, key: bytes) -> str:
    """Validation and test take opposite ends of the range, so that neither depends on the other's size."""
    place = uniform(b"split %d " % split.seed, key)
    return "validation" if place < split.validation else "test" if place >= 1 - split.test else "train"


def _deciding(row: Row, bare: Row | None) -> bytes:
    if row.group is not None:
        return b"group " + row.group.encode()
    if bare is None:
        raise BadInputError(
            "The template makes each prompt from several columns, and `split` must not depend on which",
            hint="Name the column that tells the rows apart as `prompt` (the template still replaces it) or `group`.",
        )
    return _said(bare)


def _marks(row: Row, key: bytes) -> tuple[int, int]:
    """Hashes by which a stored row is recognised: what it says, and its id and answer, which no template changes."""
    answer = tuple(answers(row))
    return hash(key), hash((row.id, answer) if answer else key)


class _Division:
    """One pass over a source, of whose rows only hashes are held."""

    def __init__(self, split: Split, left_out: Counter[str]) -> None:
        self.split = split
        self.left_out = left_out
        self.old_sizes: Counter[str] = Counter()  # of version 1's parts
        self.marks = {True: array("q"), False: array("q")}  # by whether the row is taken
        self._keys = {"train": array("q"), split.part: array("q")}  # two for each row: finished, and bare

    def taken(self, rows: Iterable[SourceRow]) -> Iterator[Row]:
        for row, bare in map(astuple, rows):
            part, key = _part(self.split, _deciding(row, bare)), _said(row)
            bare_key = key if bare is None or bare is row else _said(bare)
            self.old_sizes[_part(self.split, key)] += 1
            self.marks[part == self.split.part].extend(_marks(row, key))
            if part in self._keys:
                self._keys[part].extend((hash(key), hash(bare_key)))
            if part == self.split.part:
                yield row
            else:
                self.left_out[_ELSEWHERE] += 1

    def equal_to_training(self) -> list[bool]:
        """For each row that was taken."""
        ours = np.asarray(self._keys[self.split.part]).reshape(-1, 2)
        if self.split.part == "train":
            return [False] * len(ours)
        return [any(pair) for pair in np.isin(ours, self._keys["train"]).tolist()]


def _require_unmoved(store: Volume, source: str, division: _Division) -> None:
    marks = {taken: np.sort(found) for taken, found in division.marks.items()}
    stored = (
        each for each in all_artifacts(store) if each.kind == "slice" and holds_rows(each) and not each.only_named
    )
    moved = read_each(stored, lambda each: _moved_rows(each, division, marks))
    if not moved:
        return
    labels, wanted = names.labels(store), division.split.part
    lines = [f"The split of {source} has moved: it now keeps a group together, and does not depend on a template."]
    for old, part, rows in moved:
        known_as = "".join(f" ({label})" for label in labels.get(old.digest, [])[:1])
        change = "are no longer in it" if part == wanted else f"would now be in the {wanted} part"
        lines.append(f"Slice {short(old.digest)}{known_as} is its old {part} part, and {count(rows, 'row')} {change}.")
    same = next((f' or use source = "store:{short(old.digest)}",' for old, part, _ in moved if part == wanted), "")
    raise BadInputError(
        "\n".join(lines),
        hint=f"For models that were trained on the old split, add `version = 1` to `split` (--split-version 1),{same} "
        "which gives the old rows under the old template. To train anew on the new split, add `version = 2`.",
    )


def _moved_rows(
    stored: Artifact, division: _Division, marks: dict[bool, npt.NDArray[np.int64]]
) -> tuple[Artifact, str, int] | None:
    """If a slice is a part of this source under version 1 and has moved: it, which part, and by how many rows."""
    split = division.split
    parts: set[str] = set()
    taken = other = 0
    for batch in read_batches(stored):
        keys = [_said(row) for _, row in batch]
        parts.update(_part(split, key) for key in keys)
        if len(parts) > 1:
            return None
        theirs = np.array([_marks(row, key) for (_, row), key in zip(batch, keys, strict=True)], np.int64)
        is_taken = _is_among(theirs, marks[True]).any(axis=1)
        taken += int(is_taken.sum())
        other += int((_is_among(theirs, marks[False]).any(axis=1) & ~is_taken).sum())
    part, known = next(iter(parts), "train"), taken + other
    share = 1 - split.validation - split.test if part == "train" else getattr(split, part)
    rows = other if part == split.part else taken
    was_split = known == division.old_sizes[part] or share**known < _BY_CHANCE
    return (stored, part, rows) if rows and was_split else None


def _is_among(values: npt.NDArray[np.int64], ordered: npt.NDArray[np.int64]) -> npt.NDArray[np.bool_]:
    """`numpy.isin` would sort `ordered` again for every batch."""
    return np.asarray(np.searchsorted(ordered, values, "right") > np.searchsorted(ordered, values))
