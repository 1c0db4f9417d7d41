"""The parts of the activations benchmark that need torch, kept out of the process that measures peak memory."""

import sys
from pathlib import Path

import torch

from artifactstore import Store
from benchmarks.in_process import compute_cell
from evaluators import activations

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
    store = Store(folder / "store")
    print(compute_cell(store, store.spec(folder / "spec.json").spec, activations).seconds)


if __name__ == "__main__":
    {"adapters": save_adapters, "time": time_extraction}[sys.argv[1]](Path(sys.argv[2]))
