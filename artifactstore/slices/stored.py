"""A slice's file: a line of JSON for each row, written so that equal rows are equal bytes."""

import hashlib
import string
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from artifactstore.slices.texts import is_target
from artifactstore.store.artifacts import Artifact
from manifests.digest import short
from manifests.errors import BadInputError
from manifests.rows import ROWS_FILE, Row

Batch = list[tuple[int, Row]]

# These bound the memory of tokenising. They also decide a token table's bytes, and so its digest.
_BATCH_ROWS = 2048
_BATCH_BYTES = 2**19

_WHITE_SPACE = string.whitespace.encode()

_encode = msgspec.json.Encoder(order="deterministic").encode
_decode = msgspec.json.Decoder(Row).decode


def write_rows(file: Path, rows: Iterable[Row]) -> int:
    written = 0
    with file.open("wb", buffering=2**20) as out:
        for row in rows:
            out.write((_chat_line(row) if row.messages else _encode(row)) + b"\n")
            written += 1
    return written


def _chat_line(row: Row) -> bytes:
    """Within calls, tools and template arguments the order of keys is content, since a template writes them in it."""
    turns = row.messages or ()
    beside = (turn for each in (*(row.choices or ()), row.shots) if isinstance(each, tuple) for turn in each)
    if not (row.tools or row.chat_template_kwargs or any("tool_calls" in turn for turn in chain(turns, beside))):
        return _encode(row)
    turns = tuple(dict(sorted(turn.items())) for turn in turns)
    return msgspec.json.encode(
        replace(row, messages=turns, columns=dict(sorted(row.columns.items())), by=dict(sorted(row.by.items())))
    )


def rows_in(file: Path) -> Iterator[Row]:
    with file.open("rb") as lines:
        yield from map(_decode, lines)


def holds_rows(artifact: Artifact) -> bool:
    return [entry.path for entry in artifact.manifest.files] == [ROWS_FILE]


def read_rows(artifact: Artifact) -> Iterator[Row]:
    for batch in read_batches(artifact):
        for _, row in batch:
            yield row


def read_batches(artifact: Artifact) -> Iterator[Batch]:
    """A slice's rows with their numbers, in batches that the rows alone decide."""
    if not holds_rows(artifact):
        raise BadInputError(f"{short(artifact.digest)} is not a slice", hint="Make one with `artstore slice`.")
    with artifact.open(ROWS_FILE) as lines:
        yield from _batches(lines, short(artifact.digest))


def batches_in(file: Path) -> Iterator[Batch]:
    with file.open("rb") as lines:
        yield from _batches(lines, file.name)


def _batches(lines: Iterable[bytes], where: str) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for number, line in enumerate(lines):
        try:
            batch.append((number, _decode(line)))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadInputError(
                f"Line {number + 1:,} of {where} is not a slice's row: {error}",
                hint="Make the slice again with `artstore slice`.",
            ) from None
        # `by` does not count, so that adding it leaves the token table, and so the finished work, as it was.
        size += len(line) - (len(b',"by":' + _encode(by)) if (by := batch[-1][1].by) else 0)
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def unanswered(row: Row) -> Row:
    """A row as it is put to a model: without its completion or final assistant turn, unless that is a prefill."""
    if row.messages and is_target(row.messages[-1]):
        return replace(row, messages=row.messages[:-1])
    if row.tokens:
        return replace(row, tokens=row.tokens[: row.answer_start], answer_start=None, targets=None)
    return replace(row, completion=None, answer_start=None)


def content_key(row: Row) -> bytes:
    """Equal for rows that say the same, whatever their ids and columns. An empty row has the empty key.

    Text, a prompt with its completion and chat are alike. White space does not count, since each has its own at joins.
    """
    if content := row.tokens or row.moves:
        data = b"list" + _encode(content)
    elif said := squeezed(_words(row)):
        data = b"text" + said
    else:
        return b""
    return hashlib.blake2b(data, digest_size=16).digest()


def squeezed(text: str) -> bytes:
    """A text without its ASCII white space."""
    return text.encode().translate(None, _WHITE_SPACE)


def _words(row: Row) -> str:
    if not row.messages:
        return row.text or (row.prompt or "") + (row.completion or "")
    calls = (_encode(turn["tool_calls"]).decode() for turn in row.messages if turn.get("tool_calls"))
    return "".join([*(turn["content"] for turn in row.messages), *calls])
