"""Our side of the scoring benchmark, in a process of its own: `python -m benchmarks.scoring_engine WORK SCALE`.

It writes `jobs.json`: for each workload our time and losses, and the same token ids for the peer to score.
"""

import json
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from artifactstore import Store
from artifactstore.token_table import TokenRow
from benchmarks.in_process import DEVICE, HAS_BFLOAT16, compute_cell
from benchmarks.scoring_inputs import CONTEXT, DISTILGPT2, Workload, downloaded, workloads, write_recipe
from evaluators import matched_nll
from evaluators.engine.cpu_kernels import on_onednn, product
from evaluators.engine.pieces import windows


def model_folder(workload: Workload, folder: Path) -> Path:
    if isinstance(workload.model, str):
        return downloaded(workload.model)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**workload.model)).save_pretrained(folder / "model")
    return folder / "model"


def measure(store: Store, workload: Workload, folder: Path) -> dict[str, Any]:
    checkpoint = model_folder(workload, folder)
    spec = store.prepare(write_recipe(folder, [checkpoint], workload.rows, workload.dtype)).document.spec
    seconds, gpu_bytes, output, rows, model = compute_cell(store, spec, matched_nll)
    job = {key: getattr(workload, key) for key in ("label", "target", "dtype", "peer", "batch_sizes")}
    job |= {"seconds": seconds, "losses": output["loss"].to_pylist(), "device": DEVICE}
    job |= {"peak_bytes": gpu_bytes, "model": str(checkpoint), "context": CONTEXT}
    # lm-eval wants a tokenizer even when it is given ids.
    job["tokenizer"] = str(checkpoint if isinstance(workload.model, str) else downloaded(DISTILGPT2))
    job["rows"] = [[row.tokens.tolist(), row.spans[0][0], row.spans[0][1]] for row in rows]
    if spec.cells[0].tokens.longest > CONTEXT:
        job["texts"] = [row["text"] for row in workload.rows]
    if workload.against_peak_rate and DEVICE == "cpu":
        job |= {"operations": operations(model.module, rows), "rates": multiply_rates()}
    return job


def operations(model: Any, rows: Sequence[TokenRow]) -> int:
    """The multiplications and additions that scoring cannot do without: layers, causal attention and the head."""
    config, lengths = model.config, [len(piece.tokens) for row in rows for piece in windows(row, CONTEXT, CONTEXT)]
    layers = 2 * model.num_parameters(exclude_embeddings=True) * sum(lengths)
    attention = 2 * config.num_hidden_layers * config.hidden_size * sum(length**2 for length in lengths)
    return int(layers + attention + 2 * config.hidden_size * config.vocab_size * sum(row.targets for row in rows))


def multiply_rates(size: int = 2048) -> dict[str, float]:
    """Operations a second on large square float32 matrices, at best."""
    left, right = torch.randn(2, size, size)
    ways = {"torch.matmul": lambda: left @ right}
    if on_onednn(left.device, left.dtype):
        packed = torch.ops.mkldnn._reorder_linear_weight(right, size)
        ways["oneDNN"] = lambda: product(left, packed)
    return {name: 2 * size**3 / min(timeit.repeat(way, number=1, repeat=10)) for name, way in ways.items()}


def main(work: Path, scale: int) -> None:
    store = Store(work / "engine-store")
    jobs = [measure(store, each, work / str(number)) for number, each in enumerate(workloads(scale, HAS_BFLOAT16))]
    (work / "jobs.json").write_text(json.dumps(jobs))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
