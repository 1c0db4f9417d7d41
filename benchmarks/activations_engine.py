"""The parts of the activations benchmark that need torch, kept out of the process that measures peak memory."""

import sys
import time
from pathlib import Path

import msgspec
import torch

from artifactstore import Store
from artifactstore.plugin import Chunk
from artifactstore.runs.inputs import InputViews
from artifactstore.slices.table import TABLE_FILE, map_table
from evaluators import activations
from evaluators.engine.loading import load_models

ADAPTERS = 8


def save_adapters(folder: Path) -> None:
    """Rank 16 on every linear layer, with random weights."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for seed in range(ADAPTERS):
        torch.manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.01)
        model.save_pretrained(folder / "adapters" / str(seed))


def time_extraction(folder: Path) -> None:
    """Print the seconds that the prepared spec's chunks take once the model is loaded."""
    store, device = Store(folder / "store"), "cuda" if torch.cuda.is_available() else "cpu"
    spec = store.spec(folder / "spec.json").spec
    params, (cell,) = msgspec.convert(spec.params, activations.Params), spec.cells
    with InputViews(store) as views:
        files, table = views.model_files(spec.models), map_table(views.folder(cell.tokens.artifact) / TABLE_FILE)
        load_models(files, params.dtype, device)
        began = time.perf_counter()
        for start in range(0, len(table), cell.chunk_rows):
            activations.compute(
                Chunk(table.slice(start, cell.chunk_rows), device, lambda done: None, files.copy), params
            )
        print(time.perf_counter() - began)


if __name__ == "__main__":
    {"adapters": save_adapters, "time": time_extraction}[sys.argv[1]](Path(sys.argv[2]))
