"""The one place where a source becomes rows: in the source's order, filtered by `where`, and with distinct ids."""

from array import array
from collections import Counter
from collections.abc import Container, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from artifactstore.progress import track
from artifactstore.slices.columns import CONTENT, Columns
from artifactstore.slices.corrections import correction_rows
from artifactstore.slices.files import Finder, reader_for, refuse_options
from artifactstore.slices.prompts import Prompts
from artifactstore.slices.readers.base import Reading, SourceFile
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.sampled import Sampled, answer_rows, sampled_result
from artifactstore.slices.stored import read_rows
from artifactstore.slices.template import Template
from artifactstore.slices.values import label
from artifactstore.slices.where import UNMATCHED, Where, find_column
from manifests.errors import BadInputError, suggest
from manifests.rows import Row

_PROGRESS_ROWS = 4096
_CORRECTION_KEYS = ("no_feedback", "history")


def source_rows(finder: Finder, recipe: RowsRecipe, left_out: Counter[str]) -> Generator[Row, None, None]:
    if result := sampled_result(finder, recipe.source):
        rows = _from_samples(Sampled(finder, result, recipe), recipe)
        yield from _from_rows(rows, recipe, left_out, "a result of `generate`")
        return
    _refuse_keys(recipe, ("slice", "answers", "verdicts", *_CORRECTION_KEYS), "no result of `generate`")
    artifact = finder.stored(recipe.source)
    if artifact is not None and artifact.kind == "slice":
        prompts = Prompts(recipe, finder.folder)
        for row in _from_rows(read_rows(artifact), recipe, left_out, "a stored slice"):
            yield prompts.finish(row, {"group": row.group} | row.columns)
    else:
        yield from _FromFiles(finder, recipe, left_out).rows()


def _from_samples(sampled: Sampled, recipe: RowsRecipe) -> Iterator[Row]:
    _refuse_keys(recipe, ["chat"], "a result of `generate`")
    if recipe.template:
        return correction_rows(sampled, Template(recipe.template, sampled.finder.folder), recipe)
    _refuse_keys(recipe, _CORRECTION_KEYS, "no correction round without a `template`")
    return answer_rows(sampled, recipe)


def _refuse_keys(recipe: RowsRecipe, keys: Iterable[str], kind: str) -> None:
    default = RowsRecipe(recipe.source)
    for key in keys:
        if getattr(recipe, key) not in (getattr(default, key), key):
            raise BadInputError(f"`{key}` does not apply to {recipe.source}, which is {kind}", "Remove it.")


class _FromFiles:
    """One pass over a source's files. Of an id only its hash is held, unless that is among the `suspects`."""

    def __init__(
        self, finder: Finder, recipe: RowsRecipe, left_out: Counter[str], suspects: Container[int] = ()
    ) -> None:
        self.finder = finder
        self.recipe = recipe
        self.prompts = Prompts(recipe, finder.folder)
        to_read = self.prompts.recipe_to_read
        self.reading = Reading(to_read, Where(recipe.where), lambda name: finder.files(name, recipe)[0], left_out)
        self.number = 0  # of the next record, which is its id unless a column gives one
        self.unseen = _UnseenColumns([*recipe.where, *recipe.keep])
        self.id_hashes = array("q")
        self.suspects = suspects
        self.suspect_ids: set[str] = set()

    def rows(self) -> Iterator[Row]:
        with suppress(GeneratorExit):  # when `first` has enough, what was read is checked all the same
            yield from self._unchecked_rows()
        self.unseen.require_none(self.recipe.source)
        hashes = np.sort(self.id_hashes)
        if repeated := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            # A second pass finds the line, or finds that only the hashes were equal.
            again = _FromFiles(self.finder, self.recipe, Counter(), repeated)
            for _ in again._unchecked_rows():
                if again.number == self.number:
                    break

    def _unchecked_rows(self) -> Iterator[Row]:
        files = self.finder.files(self.recipe.source, self.recipe)
        with track(f"Reading {self.recipe.source}", None, "rows") as advance:
            for file in files:
                for row in self._rows_of(file):
                    yield row
                    if self.number % _PROGRESS_ROWS == 0:
                        advance(_PROGRESS_ROWS)

    def _rows_of(self, file: SourceFile) -> Iterator[Row]:
        reading = self.reading
        reader = reader_for(file, reading.recipe)
        filtering = reading.where.tests and not reader.filters
        columns = None
        for place, values in reader.read(file, reading):
            number, self.number = self.number, self.number + 1
            if self.unseen.names:
                self.unseen.see(values)
            try:
                if filtering and not reading.where(values):
                    reading.left_out[UNMATCHED] += 1
                    continue
                record = self.prompts.record(values)
                columns = columns or Columns(self.prompts.recipe, record, reader.typed)
                row = self.prompts.finish(columns.row(number, record), values)
                if columns.id:
                    self._note_id(row.id)
            except BadInputError as error:
                raise file.error(place, error.message, error.hint, reader.unit) from None
            yield row

    def _note_id(self, name: str) -> None:
        self.id_hashes.append(hash(name))
        if hash(name) not in self.suspects:
            return
        if name in self.suspect_ids:
            raise BadInputError(
                f"an earlier row also has the id {name!r:.80}",
                hint="Name a column of distinct values as `id`, or set `id = false` to number the rows.",
            )
        self.suspect_ids.add(name)


class _UnseenColumns:
    """Columns that some rows may lack. One that every row lacks is taken for a misspelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self.known: list[str] = []

    def see(self, values: dict[str, Any]) -> None:
        self.known = self.known or list(values)
        self.names = [name for name in self.names if not find_column(name, values)]

    def require_none(self, source: str) -> None:
        if self.names and self.known:
            name = self.names[0]
            raise BadInputError(f"{source} has no column `{name}`", hint=suggest(name, self.known))


def _from_rows(rows: Iterable[Row], recipe: RowsRecipe, left_out: Counter[str], kind: str) -> Iterator[Row]:
    """Rows that are already made, as they are. `where` and `group` see their ids, groups and kept columns."""
    refuse_options(recipe, (), f"{recipe.source}, which is {kind}")
    _refuse_keys(recipe, (*CONTENT, "id", "format", "pad"), kind)
    where = Where(recipe.where)
    needed = [*recipe.where, *recipe.keep, *([recipe.group] if recipe.group else [])]
    for row in rows:
        values = {"id": row.id, "group": row.group} | row.columns
        if missing := [name for name in needed if name not in values]:
            raise BadInputError(
                f"{recipe.source} has no column `{missing[0]}`; it has {', '.join(values)}",
                hint=f"Make the slice again with `--keep {missing[0]}`.",
            )
        if not where(values):
            left_out[UNMATCHED] += 1
        elif recipe.group:
            yield msgspec.structs.replace(row, group=label(values[recipe.group], recipe.group))
        else:
            yield row
