"""JSON Lines and JSON. Both stream: no more than one row is held at a time."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec

from artifactstore.slices.readers.base import LONGEST_ROW, Reading, Record, SourceFile

_PIECE = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")


def read_jsonl(file: SourceFile, reading: Reading) -> Iterator[Record]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(file.lines(reading.recipe.encoding), 1):
        try:
            value = decode(line)
        except (msgspec.DecodeError, RecursionError):
            if not line.strip():
                continue
            value = _decode_leniently(file, number, line)
        yield number, value if type(value) is dict else _as_record(file, number, value)


def read_json(file: SourceFile, reading: Reading) -> Iterator[Record]:
    """An array of rows, an object that holds one such array, or rows one after another."""
    with file.open() as stream:
        scanner = _Scanner(file, io.TextIOWrapper(stream, reading.recipe.encoding or "utf-8"))
        values = scanner.values()
        head = list(islice(values, 2))
        if len(head) == 1 and not scanner.saw_array and (inner := _wrapped_rows(head[0][1])):
            head = [(head[0][0], value) for value in inner]
        for line, value in chain(head, values):
            yield line, _as_record(file, line, value)


def _wrapped_rows(document: Any) -> list[Any] | None:
    """The rows of a document like {"version": 2, "data": […]}. A list of messages is one row, not several."""
    values = document.values() if isinstance(document, dict) else ()
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 and not {"role", "from"} & lists[0][0].keys() else None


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
                raise self.file.error(self.line, _describe(error), "Correct the file, or write it again.") from None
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
            more = self.text.read(max(_PIECE, len(pending)))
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
        raise file.error(number, _describe(error), hint) from None


def _describe(error: Exception) -> str:
    return f"this is not valid JSON ({getattr(error, 'msg', 'too large or too deeply nested')})"


def _as_record(file: SourceFile, number: int, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"text": value}
    raise file.error(number, "a row must be a JSON object", 'Write each row like {"text": "…"}.')
