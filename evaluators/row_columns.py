"""The columns that a recipe names under `by` and `keep`, set beside an evaluator's numbers for the same rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Finished
from manifests.rows import Row
from manifests.spec import Slice


def column_types(finished: Finished) -> dict[str, pa.DataType]:
    """Those of all the slices, since rows.parquet has one schema. A column of mixed or nested values is text."""
    found: dict[str, set[type]] = defaultdict(set)
    for bound in finished.spec.slices:
        for name in bound.by:
            found[name].add(str)
        for row in finished.rows(bound.name) if bound.keep else ():
            for name in bound.keep:
                found[name].add(_kind(row.columns.get(name)))
    types = {(bool,): pa.bool_(), (int,): pa.int64(), (float,): pa.float64(), (float, int): pa.float64()}
    kinds = {name: sorted(each - {type(None)}, key=str) for name, each in found.items()}
    return {name: types.get(tuple(each), pa.string()) for name, each in kinds.items()}


def _kind(value: Any) -> type:
    return str if type(value) is int and abs(value) > 2**53 else type(value)


class RowColumns:
    """Of one slice."""

    def __init__(self, bound: Slice, rows: Callable[[], Iterable[Row]], types: Mapping[str, pa.DataType]) -> None:
        ids, values = [], dict[str, list[Any]]({name: [] for name in types})
        for row in rows() if bound.by or bound.keep else ():
            ids.append(row.id)
            for name, column in values.items():
                own = row.by if name in bound.by else row.columns if name in bound.keep else {}
                column.append(own.get(name))
        self._ids = pa.array(ids, pa.string())
        self._columns = {name: _array(column, types[name]) for name, column in values.items()}

    def column(self, name: str, table: pa.Table) -> pa.ChunkedArray:
        """For each line of a table that has `id`."""
        return self._columns[name].take(pc.index_in(table["id"].cast(pa.string()), self._ids))

    def added_to(self, table: pa.Table) -> pa.Table:
        """A column gives way to one of the evaluator's own."""
        for name in self._columns:
            label = name
            while label in ("model", "slice", *table.column_names):
                label += "_kept"
            table = table.append_column(label, self.column(name, table))
        return table


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        values = [each if isinstance(each, str | None) else msgspec.json.encode(each).decode() for each in values]
    return pa.array(values, kind)
