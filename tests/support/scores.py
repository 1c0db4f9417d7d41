"""The least that the comparison loop can be given: cells with one number for each row."""

import pyarrow as pa

from artifactstore.plugin import FinishedCell
from evaluators.paired import Rows, Summariser
from evaluators.statistics import Measure
from manifests.digest import digest_of
from manifests.spec import Cell, Tokens


class Scores(Summariser):
    measures = (Measure("score", "score", unit="points"),)

    def read(self, finished, baseline):
        return Rows(finished.cell, pa.concat_tables(finished.outputs()))


def scored(model, ids, scores, slice_name="s", **columns):
    ids = list(ids)
    usual = {"id": ids, "group": pa.nulls(len(ids), pa.string()), "score": pa.array(scores, pa.float64())}
    tokens = Tokens(digest_of(b""), digest_of(b""), len(ids), 0, 0, 0)
    return FinishedCell(Cell((model,), slice_name, tokens, 1), [pa.table(usual | columns)].__iter__)
