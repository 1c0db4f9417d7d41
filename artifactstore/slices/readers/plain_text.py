"""Plain text, as a row for each line, paragraph or file. Line endings become `\\n`, and nothing else changes."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from artifactstore.slices.readers.base import LONGEST_ROW, Reading, Record, SourceFile


def read_text(file: SourceFile, reading: Reading) -> Iterator[Record]:
    lines = enumerate(file.lines(reading.recipe.encoding), 1)
    match reading.recipe.unit:
        case "file":
            pieces: Iterable[tuple[int, str]] = [_joined(file, lines)]
        case "paragraph":
            runs = groupby(lines, key=lambda numbered: numbered[1].isspace())
            pieces = (_joined(file, run) for is_blank, run in runs if not is_blank)
        case _:
            pieces = ((number, line) for number, line in lines if line.strip())
    for number, text in pieces:
        if "\0" in text:
            raise file.error(number, "this is not text, or is UTF-16", 'Set `format`, or `encoding = "utf-16-le"`.')
        yield number, {"text": text if reading.recipe.unit == "file" else text.removesuffix("\n"), "file": file.name}


def _joined(file: SourceFile, lines: Iterable[tuple[int, str]]) -> tuple[int, str]:
    parts: list[str] = []
    size, number = 0, 0
    for number, line in lines:
        size += len(line)
        if size > LONGEST_ROW:
            raise file.too_long(number)
        parts.append(line)
    return number - len(parts) + 1, "".join(parts)
