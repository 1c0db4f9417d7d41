"""The one place where a source becomes rows: files, a stored slice, or a result whose evaluator has `result_rows`.

The rows keep the source's order, are filtered by `where` and have distinct ids.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from artifactstore.plugin import FileRow, GivesRows
from artifactstore.progress import track
from artifactstore.slices.breakdown import with_breakdown_values
from artifactstore.slices.cells import label, plain
from artifactstore.slices.columns import CONTENT, FileColumns, LateCompletionError
from artifactstore.slices.files import Finder, reader_for, refuse_options
from artifactstore.slices.prompts import Prompts
from artifactstore.slices.questions import Questions
from artifactstore.slices.readers.reader import SourceFile
from artifactstore.slices.recipe import QUESTION_KEYS, RESULT_KEYS, RowsRecipe, refuse_keys
from artifactstore.slices.split import SourceRow
from artifactstore.slices.stored import read_rows
from artifactstore.slices.where import UNMATCHED, Where, find_column
from artifactstore.sources import Source
from artifactstore.store.artifacts import Artifact
from artifactstore.store.refs import read_spec_file, resolve
from artifactstore.store.specs import load_spec
from artifactstore.store.volume import Volume
from manifests.errors import BadInputError, suggest
from manifests.result import RESULT_FILE, Result
from manifests.rows import Row
from manifests.samples import Retry, origin_of
from manifests.spec import Spec

_PROGRESS_ROWS = 4096


def source_rows(finder: Finder, recipe: RowsRecipe, left_out: Counter[str]) -> Generator[SourceRow, None, None]:
    source = Source.parse(recipe.source, finder.folder)
    if artifact := named_artifact(finder.store, source):
        finder.found[recipe.source] = artifact
    if artifact and (found := _result_with_rows(artifact)):
        result, evaluator = found
        finder.used.append(artifact)
        refuse_keys(recipe, QUESTION_KEYS, f"a result of `{result.evaluator}`")
        rows = evaluator.result_rows(_ResultSource(finder, recipe, artifact, result))
        for row in _from_rows(rows, recipe, left_out, f"a result of `{result.evaluator}`"):
            origin = origin_of(row.columns)
            yield SourceRow(
                row, msgspec.convert(origin.first | {"id": row.id}, Row) if isinstance(origin, Retry) else row
            )
        return
    if artifact and source.scheme == "path":
        raise BadInputError(f"The result of {source.text} holds no samples", hint="Name a spec of `generate`.")
    refuse_keys(recipe, RESULT_KEYS, "no result of `generate`")
    finder.needs_format_2 |= bool(recipe.answer_columns)
    if source.ref:
        finder.used.append(resolve(finder.store, source.ref))
    if artifact and artifact.kind == "slice":
        yield from _from_slice(artifact, Prompts(recipe, finder.folder), recipe, left_out)
    else:
        yield from _FromFiles(finder, recipe, left_out).rows()


def read_ahead(finder: Finder, recipe: RowsRecipe) -> None:
    """Read a source of files until it has given a row and shown every column that the recipe names."""
    artifact = named_artifact(finder.store, Source.parse(recipe.source, finder.folder))
    if artifact and artifact.kind in ("slice", "result"):
        return
    refuse_keys(recipe, RESULT_KEYS, "no result of `generate`")
    if all(file.path.is_file() for file in finder.files(recipe.source, recipe)):  # a pipe cannot be read twice
        files = _FromFiles(finder, recipe, Counter())
        with suppress(LateCompletionError), closing(files.rows()) as rows:
            for _ in islice(rows, None if recipe.sample or recipe.split else recipe.first):
                if not files.unseen.names:
                    break


def _from_slice(
    artifact: Artifact, prompts: Prompts, recipe: RowsRecipe, left_out: Counter[str]
) -> Iterator[SourceRow]:
    def finished(row: Row) -> Row:
        listed = {"choices": row.choices} if row.choices else {}
        return prompts.finish(row, {"group": row.group} | listed | row.columns)

    if questions := Questions.of(prompts):
        questions.learn_gold(row.columns for row in read_rows(artifact))
    for row in _from_rows(read_rows(artifact), recipe, left_out, "a stored slice"):
        yield SourceRow(questions.from_stored(row, finished, recipe.source) if questions else finished(row), row)


def named_artifact(store: Volume, source: Source) -> Artifact | None:
    """The artifact that a source names as a whole. A spec, by its ref or its file, stands for its result."""
    is_spec = source.scheme == "path" and source.path.name.split(".")[-2:] == ["spec", "json"] and source.path.is_file()
    if (ref := read_spec_file(source.path).digest if is_spec else source.ref) is None:
        return None
    from artifactstore.results.find import artifact_or_result  # not at the top, since it imports cryptography

    return artifact_or_result(store, ref)


def _from_rows(rows: Iterable[Row], recipe: RowsRecipe, left_out: Counter[str], kind: str) -> Iterator[Row]:
    """Rows that are already made, as they are. `where`, `group` and `keep` see their fields and kept columns."""
    refuse_options(recipe, (), f"{recipe.source}, which is {kind}")
    refuse_keys(recipe, (*CONTENT, "id", "format", "pad", "tools"), kind)
    where = Where(recipe.where)
    needed = [*recipe.where, *recipe.keep, *recipe.by_columns, *([recipe.group] if recipe.group else [])]
    if not needed:
        yield from rows
        return
    for row in rows:
        content = {role: value for role in CONTENT if (value := getattr(row, role, None)) is not None}
        values = {"id": row.id, "group": row.group} | content | row.by | row.columns
        found = {name: values[_stored_column(name, values, recipe.source)] for name in needed}
        if not where(found):
            left_out[UNMATCHED] += 1
            continue
        added = {name: plain(found[name]) for name in recipe.keep if name not in row.columns}
        group = label(found[recipe.group], recipe.group) if recipe.group else row.group
        yield with_breakdown_values(
            msgspec.structs.replace(row, group=group, columns=row.columns | added), recipe.by_columns, found
        )


def _stored_column(name: str, values: Mapping[str, Any], source: str) -> str:
    if column := name if name in values else find_column(name, values):
        return column
    raise BadInputError(
        f"{source} has no column `{name}`; it has {', '.join(values)}",
        hint=f"A slice holds only the columns that it kept. Make it again from its file, with `--keep {name}`.",
    )


def _result_with_rows(artifact: Artifact) -> tuple[Result, GivesRows] | None:
    """None for any other artifact, and for a result whose evaluator is not installed. Those are plain files."""
    if artifact.kind != "result" or not any(entry.path == RESULT_FILE for entry in artifact.manifest.files):
        return None
    from artifactstore.results.find import read_result
    from artifactstore.specs.registry import load_evaluator

    result = read_result(artifact)
    try:
        evaluator = load_evaluator(result.evaluator)
    except BadInputError:
        return None
    return (result, evaluator) if isinstance(evaluator, GivesRows) else None


@dataclass(frozen=True)
class _ResultSource:
    """Implements `plugin.ResultSource`."""

    finder: Finder
    recipe: RowsRecipe
    artifact: Artifact
    result: Result

    @property
    def folder(self) -> Path:
        return self.finder.folder

    @cached_property
    def spec(self) -> Spec:
        return load_spec(self.finder.store, self.result.spec).spec

    def open(self, path: str) -> BinaryIO:
        return self.artifact.open(path)

    def rows(self, slice_name: str) -> Iterator[Row]:
        digest = self.spec.slice_named(slice_name).artifact
        return read_rows(resolve(self.finder.store, digest))

    def read(self, source: str, columns: Sequence[str]) -> Iterator[FileRow]:
        recipe = RowsRecipe(source, text=columns[0], keep=tuple(columns))
        reading = self.finder.reading(recipe, Counter())
        for file in self.finder.files(source, recipe):
            reader = reader_for(file, recipe)
            for number, values in reader.read(file, reading):
                yield FileRow(file.place(number, reader.unit), values, reader.typed)


class _FromFiles:
    """One pass over a source's files. Of an id only its hash is held, unless that is among the `suspects`."""

    def __init__(
        self, finder: Finder, recipe: RowsRecipe, left_out: Counter[str], suspects: Container[int] = ()
    ) -> None:
        self.finder = finder
        self.recipe = recipe
        self.prompts = Prompts(recipe, finder.folder)
        self.questions = Questions.of(self.prompts)
        self.reading = finder.reading(self.prompts.recipe_to_read, left_out)
        named_tools = [recipe.tools] if isinstance(recipe.tools, str) else []
        self.unseen = _UnseenColumns([*recipe.where, *recipe.keep, *recipe.by_columns, *named_tools])
        self.id_hashes = array("q")
        self.shown = 0  # raw rows, as progress
        self.suspects = suspects
        self.suspect_ids: set[str] = set()

    def rows(self) -> Generator[SourceRow, None, None]:
        with suppress(GeneratorExit):  # when `first` has enough, what was read is checked all the same
            yield from self._unchecked_rows()
        self.unseen.require_none(self.recipe.source)
        hashes = np.sort(self.id_hashes)
        if repeated := set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()):
            # A second pass finds the line, or finds that only the hashes were equal.
            again = _FromFiles(self.finder, self.recipe, Counter(), repeated)
            for _ in again._unchecked_rows():
                if again.reading.rows >= self.reading.rows:
                    break

    def _unchecked_rows(self) -> Iterator[SourceRow]:
        files = self.finder.files(self.recipe.source, self.recipe, self.reading.left_out)
        if self.questions:
            self.questions.learn_gold(self._ahead(files))
        with track(f"Reading {self.recipe.source}", None, "rows") as advance:
            for file in files:
                yield from self._rows_of(file, advance)

    def _ahead(self, files: Sequence[SourceFile]) -> Iterator[dict[str, Any]]:
        reading = self.finder.reading(self.reading.recipe, Counter())
        for file in (file for file in files if file.path.is_file()):  # a pipe cannot be read twice
            yield from filter(
                reading.where, (values for _, values in reader_for(file, self.recipe).read(file, reading))
            )

    def _rows_of(self, file: SourceFile, advance: Callable[[int], None]) -> Iterator[SourceRow]:
        reading = self.reading
        reader = reader_for(file, reading.recipe)
        filtering = reading.where.tests and not reader.filters
        columns = FileColumns(self.prompts.recipe, reader.typed, answered=file.name in self.finder.answered)
        for place, values in reader.read(file, reading):
            number, reading.rows = reading.rows, reading.rows + 1  # it is the row's id, unless a column gives one
            if self.unseen.names or number >= self.shown + _PROGRESS_ROWS:
                self.unseen.see(values)
                reading.may_skim = bool(filtering and not self.unseen.names)
                advance(number - self.shown)
                self.shown = number
            try:
                if filtering and not (reading.skimmed or reading.where(values)):
                    reading.left_out[UNMATCHED] += 1
                    continue
                if self.questions:
                    row = self.questions.from_file(values, reader.typed, partial(self._row, columns, number))
                else:
                    row = self._row(columns, number, values, values)
                read = row.row
                if read.targets is not None or read.tools or read.chat_template_kwargs:
                    self.finder.needs_format_2 = True
                if columns.has_ids:
                    self._note_id(read.id)
            except LateCompletionError:
                if not file.path.is_file():  # a pipe cannot be read again
                    problem = "this row has a `completion`, and earlier ones have none"
                    raise file.error(place, problem, "Save the rows in a file.") from None
                self.finder.answered.add(file.name)
                raise
            except BadInputError as error:
                raise file.error(place, error.message, error.hint, reader.unit) from None
            yield row

    def _row(self, columns: FileColumns, number: int, values: dict[str, Any], seen: dict[str, Any]) -> SourceRow:
        """`seen` is what a template sees of the values."""
        prompts = self.prompts
        row = read = columns.row(number, prompts.with_placeholder(values) if prompts.changes_rows else values)
        bare: Row | None = read
        if prompts.changes_rows:
            row, bare = prompts.finish(read, seen), prompts.bare(read, values)
        return SourceRow(with_breakdown_values(row, self.recipe.by_columns, values) if self.recipe.by else row, bare)

    def _note_id(self, name: str) -> None:
        self.id_hashes.append(hashed := hash(name))
        if hashed not in self.suspects:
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
