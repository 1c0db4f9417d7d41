"""Checkpoints and adapters small enough to write by hand, for tests that should not wait for torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

WIDTH = 4
VOCABULARY = 64
LAYER = "model.layers.0.self_attn.q_proj"


def write_safetensors(file, shapes, seed=0):
    """Random float32 tensors of the given shapes."""
    random = np.random.default_rng(seed)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: random.normal(size=shape).astype("float32") for name, shape in shapes.items()}, file)
    return Path(file)


def write_checkpoint(folder, seed=0, **config):
    """A folder that can be stored and bound, though not loaded. It has 272 parameters."""
    folder = Path(folder)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), f"{LAYER}.weight": (WIDTH, WIDTH)}
    write_safetensors(folder / "model.safetensors", shapes, seed)
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", "vocab_size": VOCABULARY} | config))
    return folder


def write_adapter(folder, seed=0, *, module=LAYER, width=WIDTH, **config):
    """A LoRA of rank 2 that fits `write_checkpoint`. It has 16 parameters."""
    folder = Path(folder)
    shapes = {"lora_A": (2, width), "lora_B": (width, 2)}
    named = {f"base_model.model.{module}.{factor}.weight": shape for factor, shape in shapes.items()}
    write_safetensors(folder / "adapter_model.safetensors", named, seed)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    return folder
