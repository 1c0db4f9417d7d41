"""CSV and TSV. The header is the first line that names a column the recipe needs, and it settles the separator."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from artifactstore.slices.columns import content_names, used_names
from artifactstore.slices.readers.base import LONGEST_ROW, Reading, Record, SourceFile
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.where import folded

_TITLE_LINES = 20
_QUOTE_HINT = "Quote any cell that holds a separator or a quote. If quotes are plain text, set `quoting = false`."


def read_delimited(file: SourceFile, reading: Reading) -> Iterator[Record]:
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
    for name in names:
        if folded(name) in used_names(reading.recipe) and names.count(name) > 1:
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
