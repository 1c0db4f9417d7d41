"""What a reader is: a function that streams one file as raw rows, each a place and the values of its columns."""

import io
import lzma
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, repeat
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import pyarrow as pa

from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.where import UNMATCHED, Where
from manifests.errors import BadInputError

RawRow = tuple[int, dict[str, Any]]

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
LONGEST_ROW = 64 * 2**20  # characters, or token ids

_BLOCK_LINES = 256
_BLOCK_SIZE = 2**20  # characters


@dataclass(frozen=True)
class SourceFile:
    name: str  # as the user knows it; its endings give the format and the compression
    path: Path
    label: str = ""  # for a row, in place of a name that holds a folder of this machine

    @property
    def codec(self) -> str | None:
        return CODECS.get(PurePath(self.name).suffix.lower())

    @property
    def suffix(self) -> str:
        """The ending that gives the format: `.csv` for `a.CSV.gz`."""
        name = PurePath(self.name.lower())
        return (name.with_suffix("") if self.codec else name).suffix

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file's bytes, decompressed."""
        with self.path.open("rb") as raw:
            if not self.codec:
                yield raw
                return
            try:
                with lzma.open(raw) if self.codec == "xz" else pa.CompressedInputStream(raw, self.codec) as stream:
                    yield io.BufferedReader(stream, 2**20)
            except (OSError, EOFError, lzma.LZMAError) as error:
                raise BadInputError(
                    f"{self.name} is not a whole {self.codec} file: {error}", hint="Download or compress it again."
                ) from None

    def lines(self, encoding: str | None, newline: str | None = None) -> Iterator[str]:
        """The file's lines with their endings, and without a byte-order mark. `newline` is as for `open`."""
        for block in self.blocks(encoding, newline):
            yield from block

    def blocks(self, encoding: str | None, newline: str | None = None) -> Iterator[list[str]]:
        """The same, several at a time. The lines before a fault come first, since `first` may need no more."""
        number, wanted = 1, 1
        with self.open() as stream:
            text = io.TextIOWrapper(stream, encoding or "utf-8", newline=newline)
            lines = iter(partial(text.readline, LONGEST_ROW), "")
            while True:
                block: list[str] = []
                fault: Exception | None = None
                try:
                    block.extend(islice(lines, wanted))
                except UnicodeError as error:
                    fault = self.undecodable(number + len(block), error)
                except (OSError, EOFError, lzma.LZMAError) as error:
                    fault = error
                if (longest := max(map(len, block), default=0)) == LONGEST_ROW:
                    del block[list(map(len, block)).index(longest) :]
                    fault = self.too_long(number + len(block))
                if not (block or fault):
                    return
                yield list(map(str.removeprefix, block, repeat("\ufeff")))
                if fault:
                    raise fault
                number, wanted = number + len(block), max(1, min(2 * wanted, _BLOCK_LINES, _BLOCK_SIZE // longest))

    def place(self, number: int, unit: str = "line") -> str:
        return f"{self.name}, {unit} {number:,}"

    def error(self, line: int, problem: str, hint: str, unit: str = "line") -> BadInputError:
        return BadInputError(f"{self.place(line, unit)}: {problem}", hint=hint)

    def too_long(self, line: int) -> BadInputError:
        return self.error(line, f"a row may have at most {LONGEST_ROW:,} characters", "Cut it into several rows.")

    def undecodable(self, line: int, error: UnicodeError) -> BadInputError:
        """`line` is the one that was being read; the decoder works ahead of it."""
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        return self.error(
            line,
            f"this is not {getattr(error, 'encoding', 'valid')} text",
            'Set `encoding` to the one that the file was saved in, such as "cp1252", "latin-1" or "utf-16".',
        )


@dataclass
class Reading:
    """One pass over a source, shared by its files."""

    recipe: RowsRecipe
    where: Where
    locate: Callable[[str], SourceFile]  # a further file that the recipe names
    # Rows that a reader passed over, by reason. `first` may stop the reading at any row and the counts go into
    # the spec, so count a row when the reading gets to it, however far ahead the parsing is.
    left_out: Counter[str] = field(default_factory=Counter)
    rows: int = 0  # the raw rows so far, with those that did not match `where`
    may_skim: bool = False  # a reader may count rows that do not match `where`, and not give them
    skimmed: bool = False  # it has done so for the row that it now gives, which is therefore known to match

    def pass_over(self, rows: int) -> None:
        """Count raw rows that do not match `where`."""
        self.rows += rows
        self.left_out[UNMATCHED] += rows


@dataclass(frozen=True)
class Reader:
    read: Callable[[SourceFile, Reading], Iterator[RawRow]]
    suffixes: tuple[str, ...]
    options: tuple[str, ...] = ()  # the recipe's keys that only some formats take
    unit: str = "line"  # what a raw row's place counts
    typed: bool = True  # false when every value is a string, whatever it stands for
    filters: bool = False  # it applies `Reading.where` itself, and counts the rest under `where.UNMATCHED`
