"""An evaluator's own work, timed in this process once its model is loaded, and a plain loop to set beside it."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional as F

from artifactstore import Store
from artifactstore.checking import CellChecks
from artifactstore.plugin import Chunk
from artifactstore.specs.inputs import InputFiles
from artifactstore.store.volume import Volume
from artifactstore.token_table import TokenRow, from_table
from benchmarks.harness import Line, Timing
from evaluators.engine.cpu_kernels import on_onednn
from evaluators.engine.loading import load_models
from evaluators.engine.model import Model
from manifests.spec import Spec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BFLOAT16 = DEVICE == "cuda" or on_onednn(torch.device("cpu"), torch.bfloat16)
BATCH = 8
IGNORED = -100


class Computed(NamedTuple):
    seconds: float
    gpu_bytes: int  # at the peak, beyond the weights
    output: pa.Table
    rows: list[TokenRow]
    model: Model


def compute_cell(store: Store, spec: Spec, evaluator: Any) -> Computed:
    """All the chunks of a spec that has one cell."""
    params, (cell,) = msgspec.convert(spec.params, evaluator.Params), spec.cells
    with InputFiles(Volume(store.root)) as views:
        files, table = views.model_files(spec.models), views.table(cell.tokens)
        (model,) = load_models(files, params.dtype, DEVICE)
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        weights, began = torch.cuda.memory_allocated(), time.perf_counter()
        parts = (table.slice(start, cell.chunk_rows) for start in range(0, len(table), cell.chunk_rows))
        chunks = (Chunk(part, DEVICE, lambda tokens: None, files.copy) for part in parts)
        checks = CellChecks(cell.tokens.tokens)
        outputs = [checks.compute(partial(evaluator.compute, chunk, params)) for chunk in chunks]
        seconds = time.perf_counter() - began
    gpu_bytes = torch.cuda.max_memory_allocated() - weights
    return Computed(seconds, gpu_bytes, pa.concat_tables(outputs), from_table(table), model)


def beside_plain_loop(label: str, recipe: Path, evaluator: Any, model: Any, target: str) -> Line:
    """For a recipe of one cell, on this very model. Neither side's time includes loading it."""
    store = Store(recipe.parent.parent / "in-process-store")
    ours = compute_cell(store, store.prepare(recipe).document.spec, evaluator)
    loop = partial(_plain_loop, model.to(DEVICE), ours.model.autocast)
    loop(ours.rows[:1])  # touches the weights once, as loading has for us
    weights, began = torch.cuda.memory_allocated(), time.perf_counter()
    expected = loop(ours.rows)
    theirs = Timing(time.perf_counter() - began, torch.cuda.max_memory_allocated() - weights)
    np.testing.assert_allclose(ours.output["loss"].to_pylist(), expected, rtol=5e-3)
    label = f"Scoring: {label}, {len(ours.rows):,} rows, {sum(row.targets for row in ours.rows):,} targets"
    return Line(label, Timing(ours.seconds, ours.gpu_bytes), f"loop, batches of {BATCH}", theirs, target)


def _plain_loop(model: Any, autocast: torch.dtype | None, rows: Sequence[TokenRow]) -> list[float]:
    """In every row, the targets start at the same place and run to the end."""
    losses = []
    with torch.inference_mode(), torch.autocast(DEVICE, autocast, enabled=bool(autocast)):
        for batch in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
            sequences = [torch.tensor(row.tokens, dtype=torch.long) for row in batch]
            ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=IGNORED).to(DEVICE)
            first = batch[0].spans[0][0]
            logits = model(
                ids[:, :-1].clamp(min=0), use_cache=False, logits_to_keep=ids.shape[1] - first
            ).logits.float()
            by_token = F.cross_entropy(
                logits.flatten(0, 1), ids[:, first:].flatten(), ignore_index=IGNORED, reduction="none"
            )
            losses += by_token.view(len(batch), -1).sum(1).tolist()
    return losses
