"""The readers of plain text, CSV, TSV, JSON Lines and JSON. All stream: no more than a few rows are held at a time.

Plain text gives a row for each line, paragraph or file. Its line endings become `\\n`, and nothing else changes.
A table's header is the first line that names a column which the recipe needs, and it settles the separator.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, compress, groupby, islice, repeat
from typing import Any

import msgspec

from artifactstore.slices.columns import content_names, used_names
from artifactstore.slices.messages import is_message
from artifactstore.slices.readers.reader import LONGEST_ROW, RawRow, Reading, SourceFile
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.where import Where, folded
from manifests.errors import BadInputError

_TITLE_LINES = 20
_QUOTE_HINT = "Quote any cell that holds a separator or a quote. If quotes are plain text, set `quoting = false`."

_MOST_REMEMBERED = 4096  # values that `where` has judged
_READ_AHEAD = 2**20  # characters of JSON
_SPACE = re.compile(r"[\s\ufeff]*")


# Plain text


def read_text(file: SourceFile, reading: Reading) -> Iterator[RawRow]:
    lines = enumerate(file.lines(reading.recipe.encoding), 1)
    match reading.recipe.unit:
        case "file":
            units: Iterable[tuple[int, str]] = [_joined(file, lines)]
        case "paragraph":
            runs = groupby(lines, key=lambda numbered: numbered[1].isspace())
            units = (_joined(file, run) for is_blank, run in runs if not is_blank)
        case _:
            units = ((number, line) for number, line in lines if line.strip())
    for number, text in units:
        if "\0" in text:
            raise file.error(number, "this is not text, or is UTF-16", 'Set `format`, or `encoding = "utf-16-le"`.')
        whole = text if reading.recipe.unit == "file" else text.removesuffix("\n")
        yield number, {"text": whole, "file": file.label or file.name}


def _joined(file: SourceFile, lines: Iterable[tuple[int, str]]) -> tuple[int, str]:
    parts: list[str] = []
    size, number = 0, 0
    for number, line in lines:
        size += len(line)
        if size > LONGEST_ROW:
            raise file.too_long(number)
        parts.append(line)
    return number - len(parts) + 1, "".join(parts)


# CSV and TSV


def read_delimited(file: SourceFile, reading: Reading) -> Iterator[RawRow]:
    csv.field_size_limit(LONGEST_ROW)
    lines = file.lines(reading.recipe.encoding, newline="")
    head = list(islice(lines, _TITLE_LINES))
    above, separator = _find_header(head, file, reading.recipe)
    if titles := sum(1 for line in head[:above] if line.strip().strip(separator)):
        reading.left_out["above the header"] += titles
    dialect = _dialect(head[above] if head else "", separator, reading.recipe.quoting)
    rows = _cells(file, chain(head[above:], lines), above, dialect)
    line, header = next(rows, (1, []))
    names = [name.strip() for name in header]
    used = used_names(reading.recipe, names)
    for name in names:
        if folded(name) in used and names.count(name) > 1:
            raise file.error(line, f"two columns are named `{name}`", "Rename one of them.")
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    for line, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            raise file.error(line, f"the row has {len(cells)} cells, and the header has {len(names)}", _QUOTE_HINT)
        if cells == header and width > 1:  # as where files were joined with `cat`
            reading.left_out["repeating the header"] += 1
        else:
            yield line, dict(zip(names, cells, strict=False))


def _find_header(head: Sequence[str], file: SourceFile, recipe: RowsRecipe) -> tuple[int, str]:
    """The number of lines above the header, and the separator. Failing all, the first line, for the error to list."""
    usual = "\t" if recipe.format == "tsv" or (not recipe.format and file.suffix != ".csv") else ","
    wanted = content_names(recipe)
    splits = [{separator: _loose_cells(line, separator) for separator in (usual, *",\t;|")} for line in head]
    for number, split in enumerate(splits):
        fitting = [separator for separator, cells in split.items() if wanted & set(map(folded, cells))]
        if fitting:
            separator = max(fitting, key=lambda separator: len(split[separator]))
            if not _is_inside_a_table([sum(map(bool, each[separator])) for each in splits[: number + 1]]):
                return number, separator
    return 0, max(splits[0], key=lambda separator: len(splits[0][separator])) if splits else usual


def _is_inside_a_table(filled: Sequence[int]) -> bool:
    """Given the filled cells of each line down to this one: is it a row of data that merely says "text"?"""
    *above, own = filled
    return bool(above and above[-1]) and max(above) >= max(own, 2)


def _loose_cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _dialect(header: str, separator: str, quoting: bool) -> dict[str, Any]:
    """A space that starts a cell is data, as before a completion, unless the header has one after every separator."""
    spaced = 0 < header.count(separator) == header.count(f"{separator} ") and not header.startswith(" ")
    style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return {"delimiter": separator, "skipinitialspace": spaced, "quoting": style}


def _cells(
    file: SourceFile, lines: Iterable[str], above: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line that it starts on."""
    parser = csv.reader(lines, strict=True, **dialect)
    line = above + 1
    try:
        for cells in parser:
            if any(map(str.strip, cells)):
                yield line, cells
            line = above + parser.line_num + 1
    except csv.Error as error:
        raise file.error(line, f"the row's quotes do not pair up ({error})", _QUOTE_HINT) from None


# JSON


def read_jsonl(file: SourceFile, reading: Reading) -> Iterator[RawRow]:
    decode, first = msgspec.json.Decoder().decode, 1
    skim = _skimmer(reading.where)
    for block in file.blocks(reading.recipe.encoding):
        after = first  # the first line that is not yet accounted for
        matching = skim(block) if reading.may_skim else None
        reading.skimmed = matching is not None
        for number, line in compress(enumerate(block, first), matching or repeat(True)):
            if number > after:
                reading.pass_over(number - after)
            after = number + 1
            try:
                value = decode(line)
            except (msgspec.DecodeError, RecursionError):
                if not line.strip():
                    continue
                value = _decode_leniently(file, number, line)
            yield number, value if type(value) is dict else _as_object(file, number, value)
        if (first := first + len(block)) > after:
            reading.pass_over(first - after)
    reading.skimmed = False  # the next file may have another reader


def _skimmer(where: Where) -> Callable[[Sequence[str]], list[bool] | None]:
    """Says which lines match, from only the columns of `where`, unless one of them is out of the ordinary."""
    names = {f"column{number}": name for number, name in enumerate(where.tests)}
    # Without truth values, which would be taken for the numbers that they equal.
    fields = [(name, int | float | str | None) for name in names]
    decode = msgspec.json.Decoder(msgspec.defstruct("Skimmed", fields, rename=names, frozen=True, gc=False)).decode

    @lru_cache(_MOST_REMEMBERED)
    def matches(skimmed: msgspec.Struct) -> bool:
        return where(dict(zip(where.tests, msgspec.structs.astuple(skimmed), strict=True)))

    def skim(lines: Sequence[str]) -> list[bool] | None:
        try:
            return list(map(matches, map(decode, lines)))
        except (msgspec.DecodeError, RecursionError, BadInputError):
            return None

    return skim


def read_json(file: SourceFile, reading: Reading) -> Iterator[RawRow]:
    """An array of rows, an object that holds one such array, or rows one after another."""
    with file.open() as stream:
        scanner = _Scanner(file, io.TextIOWrapper(stream, reading.recipe.encoding or "utf-8"))
        values = scanner.values()
        head = list(islice(values, 2))
        if len(head) == 1 and not scanner.saw_array and (inner := _wrapped_rows(head[0][1], reading.recipe)):
            head = [(head[0][0], value) for value in inner]
        for line, value in chain(head, values):
            yield line, _as_object(file, line, value)


def _wrapped_rows(document: Any, recipe: RowsRecipe) -> list[Any] | None:
    """The rows of a document like {"version": 2, "data": […]}. One that has content of its own is a row itself."""
    values = document if isinstance(document, dict) else {}
    lists = [key for key, value in values.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1 or content_names(recipe) & {folded(key) for key in values if key not in lists}:
        return None
    rows: list[Any] = values[lists[0]]
    return None if is_message(rows[0]) or (lists == ["segments"] and "label" in rows[0]) else rows


class _Scanner:
    """Walks the outermost level of a JSON file, and leaves each row to Python's parser."""

    def __init__(self, file: SourceFile, text: io.TextIOWrapper) -> None:
        self.file = file
        self.text = text
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.saw_array = False
        self.decode = json.JSONDecoder().raw_decode

    def values(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if self._take("["):
                self.saw_array = True
                yield from self._elements()
            else:
                yield self._value()

    def _elements(self) -> Iterator[tuple[int, Any]]:
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise self.file.error(self.line, "a comma or the closing ] is missing", "Is the file cut short?")

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = self.decode(self.buffer, self.position)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", self.position)
                # No JSON token holds a newline, so an error before one is not for want of more text.
                if self.buffer.find("\n", at) < 0 and self._read_more():
                    continue
                self._move_to(at)
                raise self.file.error(self.line, _json_problem(error), "Correct the file, or write it again.") from None
            line = self.line
            self._move_to(end)
            return line, value

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self.position += found
        return found

    def _peek(self) -> str:
        """The next character that is not space, or nothing at the end of the file."""
        while True:
            space = _SPACE.match(self.buffer, self.position)
            self._move_to(space.end() if space else self.position)
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        pending = self.buffer[self.position :]
        if len(pending) >= LONGEST_ROW:
            raise self.file.too_long(self.line)
        try:
            # Doubling keeps the work on a long row linear.
            more = self.text.read(max(_READ_AHEAD, len(pending)))
        except UnicodeError as error:
            raise self.file.undecodable(self.line + pending.count("\n"), error) from None
        if more:
            self.buffer, self.position = pending + more, 0
        return bool(more)


def _decode_leniently(file: SourceFile, number: int, line: str) -> Any:
    """Python's own parser is slower, but reads the NaN that Python writes and says where a line goes wrong."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        hint = 'Each line must be one JSON object. If rows span lines, set `format = "json"`.'
        raise file.error(number, _json_problem(error), hint) from None


def _json_problem(error: Exception) -> str:
    return f"this is not valid JSON ({getattr(error, 'msg', 'too large or too deeply nested')})"


def _as_object(file: SourceFile, number: int, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    raise file.error(number, "a row must be a JSON object", 'Write each row like {"text": "…"}.')
