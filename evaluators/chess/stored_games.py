"""Reproduces games. Only a few have their legal moves scored, so those are drawn and compared by themselves."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from evaluators.chess.chess_summary import LEGALITY
from evaluators.reproducible import Reproduction


class StoredGames(Reproduction):
    def rare_rows(self, tokens: pa.Table) -> Sequence[int]:
        return list(tokens["row"].filter(pc.match_substring(tokens["columns"], '"moves"')).to_pylist())

    def lines(self, table: pa.Table) -> pa.Table:
        for name in (each.total for each in LEGALITY if {each.total, "checked_plies"} <= set(table.column_names)):
            unscored = pc.and_(pc.equal(table["checked_plies"], 0), pc.equal(table[name], 0))
            table = table.set_column(table.column_names.index(name), name, pc.if_else(unscored, None, table[name]))
        return table
