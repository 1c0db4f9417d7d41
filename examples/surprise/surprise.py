"""An evaluator of one's own: the share of targets to which a model gives less than some probability."""

import math
from typing import Annotated

import msgspec
import numpy as np
import pyarrow as pa

from artifactstore.plugin import Chunk, Finished, Inputs, Plan, Summary, cell
from artifactstore.slices.text_tokens import TextParams, tokenise_text
from evaluators.engine.pieces import windows
from evaluators.rows_file import RowsFile


class Params(TextParams, frozen=True, kw_only=True):
    below: Annotated[float, msgspec.Meta(gt=0, lt=1, description="A target less likely than this surprises.")] = 0.01
    context: Annotated[int, msgspec.Meta(ge=1, description="Tokens that the model reads at once.")] = 128


def plan(inputs: Inputs, params: Params) -> Plan:
    tokenised = tokenise_text(inputs, params)
    return Plan([cell([model], name, tokens) for (model, name), tokens in tokenised.tokens.items()], tokenised.params)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    from evaluators.engine.forward import measure
    from evaluators.engine.loading import load_models

    (model,) = load_models(chunk.models, "float32", chunk.device)
    pieces = [piece for row in chunk.rows for piece in windows(row, params.context, params.context)]
    measured = measure([model], pieces, lambda b: (model.head.score(b.states(model), b.targets).loss,), chunk.advance)
    targets = np.array([row.targets for row in chunk.rows])
    surprises = np.add.reduceat(measured.outputs[0] > -math.log(params.below), targets.cumsum() - targets, dtype=int)
    return pa.table({"id": chunk.table["id"], "targets": targets, "surprises": surprises})


def summarise(finished: Finished, params: Params) -> Summary:
    metrics = []
    with RowsFile(finished.folder) as rows:
        for each in finished.cells:
            table = pa.concat_tables(each.outputs())
            rows.write(each.cell, table)
            metrics.append({"surprise": int(table["surprises"].to_numpy().sum()) / each.cell.tokens.targets})
    return Summary(metrics)
