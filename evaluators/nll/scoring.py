"""Scores a chunk: one model predicts the targets of its rows."""

from typing import Any

import numpy as np
import pyarrow as pa

from artifactstore.plugin import Chunk
from evaluators.engine.pieces import windows
from evaluators.facts import LABELS, Facts

# Each bucket of positions is about 1.4 times as wide as the last.
POSITION_EDGES = np.unique(np.round(2 ** np.arange(0, 31, 0.5)).astype(np.int64))


class ChunkFacts(Facts, frozen=True):
    loss_by_position: list[float]
    targets_by_position: list[int]


def score_chunk(chunk: Chunk, params: Any) -> pa.Table:
    """For each line of the chunk: its targets, their summed loss in nats, and how many were the argmax."""
    from evaluators.engine.forward import measure_losses
    from evaluators.engine.loading import load_models

    (model,) = load_models(chunk.models, params.dtype, chunk.device)

    pieces = [piece for row in chunk.rows for piece in windows(row, params.context, params.stride)]
    measured = measure_losses(model, pieces, chunk.advance)
    losses, correct = measured.outputs
    targets = np.array([row.targets for row in chunk.rows])
    firsts = np.cumsum(targets) - targets
    positions = np.concatenate([piece.target_positions for piece in pieces])
    buckets = np.searchsorted(POSITION_EDGES, positions, side="right") - 1
    facts = ChunkFacts(measured.path, np.bincount(buckets, losses).tolist(), np.bincount(buckets).tolist())
    columns = {name: chunk.table[name] for name in (*LABELS, "bytes")} | {
        "targets": targets,
        "loss": np.add.reduceat(losses, firsts),
        "correct": np.add.reduceat(correct, firsts, dtype=np.int64),
    }
    return facts.attached_to(pa.table(columns))
