"""What `artstore reproduce` must know of an evaluator: how its result's files hold what `compute` returned.

`Reproduction` suits an evaluator whose rows.parquet has every column of its chunks. Any other subclasses it, and gives
an instance from a function `reproduction(params)` in its module.
"""

import filecmp
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from artifactstore.plugin import Chunk, Evaluator, Finished, Inputs, Plan, Summary
from artifactstore.token_table import TokenRow
from evaluators.facts import LABELS
from evaluators.noise import Agreement, Precision, exactly, holds_numbers, within_noise
from evaluators.paired import join_turns
from evaluators.rows_file import ROWS_PARQUET
from manifests.spec import Cell

# What reading a file raises when it is not as the evaluator writes it.
UNREADABLE_FILE = (
    pa.ArrowException,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    LookupError,
    TypeError,
    ValueError,
)


class NotCheckedError(Exception):
    """The result lacks what its figures need. The message is signed and shared, so it quotes no row."""


class Reproduction:
    """`folder` is always the result's, whose files are a stranger's data."""

    file = ROWS_PARQUET  # without which no row can be compared
    worked_out: Sequence[str] = ()  # further columns of rows.parquet to compare, which `fresh_lines` adds
    not_in_rows: Sequence[str] = ()  # metrics that rest on the chunks' facts, and so read "not checked"
    quoted: str = "(?!)"  # a regular expression for where a verdict quotes one of those
    # For files that the summary writes, by their ending (".json", or ".zarr/" for a folder): a function that names the
    # parts in which the result's differs from the one that is written again. Parquet and JSON Lines need none.
    unequal_parts: Mapping[str, Callable[[Path, Path], list[str]]] = {}

    def __init__(self, exact: Sequence[str] = (), largest: Sequence[str] = ()) -> None:
        """`exact` names further columns of numbers that no rounding can move, and `largest` is as for `join_turns`."""
        self.exact, self.largest = (*LABELS, "targets", "bytes", *exact), largest

    def plan(self, evaluator: Evaluator, inputs: Inputs, params: Any) -> Plan:
        """The cells of the whole run, from the parameters as its spec has them."""
        return evaluator.plan(inputs, params)

    def rare_rows(self, tokens: pa.Table) -> Sequence[int]:
        """The numbers of rows that get work which others do not. Some of them are drawn besides the sample."""
        return ()

    def to_check(self, folder: Path, cell: Cell, rows: list[TokenRow]) -> list[TokenRow]:
        """The drawn rows as `compute` is to get them. Their `columns` may take what it needs from the result."""
        return rows

    def compute(self, evaluator: Evaluator, chunk: Chunk, params: Any) -> pa.Table:
        return evaluator.compute(chunk, params)

    def stored(self, folder: Path, cell: Cell, like: pa.Table) -> Iterator[pa.Table]:
        """The cell's chunks according to the result, cut in any way. `like` is a fresh line, with its facts."""
        table = stored_rows(folder, cell)
        held = [name for name in (*like.column_names, *self.worked_out) if name in table.column_names]
        yield table.select(held).replace_schema_metadata(like.schema.metadata)

    def lines(self, table: pa.Table) -> pa.Table:
        """Stored or fresh chunks as they are compared. Each line has its `row`, or else its `id`."""
        return join_turns(table, self.largest) if "row" in table.column_names else table

    def fresh_lines(self, finished: Finished, cell: Cell, passes: Sequence[pa.Table]) -> list[pa.Table]:
        """The same for each pass over the drawn rows. It may add what the summary works out for a row."""
        return list(map(self.lines, passes))

    def compare(
        self, claimed: pa.Table, fresh: pa.Table, moved: Sequence[pa.Table], precision: Precision
    ) -> Iterator[Agreement]:
        """The `lines` of the drawn rows, column by column. `moved` are further fresh ones, which show the noise."""
        for field in (field for field in fresh.schema if field.name in claimed.column_names):
            if field.name in self.exact or not holds_numbers(field.type):
                yield exactly(field.name, claimed[field.name], fresh[field.name])
            else:
                yield within_noise(field.name, claimed, fresh, moved, precision)

    def summarise(self, evaluator: Evaluator, finished: Finished, params: Any) -> Summary:
        """Of what `stored` gave."""
        return evaluator.summarise(finished, params)


def with_total(table: pa.Table, column: str) -> pa.Table:
    """With the sum of each of a column's lists, in whose mean a smaller shift shows than in the lists themselves."""
    lists = table[column].combine_chunks()
    totals = np.bincount(lists.value_parent_indices(), lists.flatten().to_numpy(zero_copy_only=False), len(table))
    return table.add_column(0, f"sum of {column}", pa.array(totals, pa.float64(), mask=np.asarray(lists.is_null())))


def same_bytes(claimed: Path, found: Path) -> bool:
    """Of two files, or of all that the first of two folders holds."""
    if claimed.is_dir():
        return all(same_bytes(each, found / each.name) for each in claimed.iterdir())
    return found.is_file() and filecmp.cmp(claimed, found, shallow=False)


def stored_rows(folder: Path, cell: Cell) -> pa.Table:
    """A cell's lines of rows.parquet."""
    return pq.read_table(
        folder / ROWS_PARQUET, filters=(pc.field("model") == cell.model) & (pc.field("slice") == cell.slice)
    )
