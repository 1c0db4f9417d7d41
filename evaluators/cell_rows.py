"""A finished cell as a line for each row of its slice. It is held in memory, so it suits a few numbers a row."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from evaluators.statistics import Floats


def floats(table: pa.Table, column: str) -> Floats:
    """NaN where a row has no value."""
    return np.asarray(table[column].to_numpy(), np.float64)


def join_turns(table: pa.Table, largest: Collection[str] = ()) -> pa.Table:
    """A chat row whose turns were rendered apart has a line for each. They stand side by side, perhaps in two chunks.

    Numbers are added up, except in the columns of which the `largest` is kept. All else comes from the first line.
    """
    firsts = np.flatnonzero(np.diff(table["row"].to_numpy(), prepend=-1))
    if len(firsts) == len(table):
        return table
    joined = table.take(firsts)
    for number, field in enumerate(table.schema):
        if field.name != "row" and (pa.types.is_integer(field.type) or pa.types.is_floating(field.type)):
            combine = np.maximum if field.name in largest else np.add
            values = combine.reduceat(table[field.name].to_numpy(), firsts)
            joined = joined.set_column(number, field, pa.array(values, from_pandas=True).cast(field.type))
    return joined
