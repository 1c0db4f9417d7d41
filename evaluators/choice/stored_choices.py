"""Reproduces choices. Small changes that all favour the right choice show in its margin, and in no single number."""

from collections.abc import Sequence

import pyarrow as pa

from artifactstore.plugin import Finished
from evaluators.choice.choice_summary import Questions
from evaluators.reproducible import Reproduction, with_total
from manifests.spec import Cell


class StoredChoices(Reproduction):
    worked_out = ("margin", "acc", "acc_norm")

    def lines(self, table: pa.Table) -> pa.Table:
        return with_total(table, "logprobs")

    def fresh_lines(self, finished: Finished, cell: Cell, passes: Sequence[pa.Table]) -> list[pa.Table]:
        drawn = set(passes[0]["row"].to_pylist())
        questions = Questions(row for number, row in enumerate(finished.rows(cell.slice)) if number in drawn)
        found = []
        for table in passes:
            columns = questions.columns(table)
            for name in self.worked_out:
                table = table.append_column(name, pa.array(columns[name]))
            found.append(self.lines(table))
        return found
