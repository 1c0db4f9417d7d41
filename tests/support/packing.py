"""Safetensors files written byte by byte, and runs of checkpoints that lie close together, to pack and to prune."""

import json
import random

import numpy as np

from artifactstore.store.chains import Chains
from tests.support.stored import add_files

WEIGHTS = "model.safetensors"
CONFIG = {"config.json": json.dumps({"model_type": "toy", "vocab_size": 64}).encode()}


def safetensors(tensors, padding=b""):
    """From `{name: (dtype, shape, data)}`, in that order."""
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode() + padding
    return len(text).to_bytes(8, "little") + text + b"".join(data for _, _, data in tensors.values())


def tensors_at(step, elements=4096, seed=0):
    """Two bfloat16 tensors after so many small steps of a random walk."""
    chance = np.random.default_rng(seed)
    weights = chance.normal(0, 0.1, (2, elements))
    for _ in range(step):
        weights += chance.normal(0, 1e-4, weights.shape)
    halves = (weights.astype("<f4").view("<u4") >> 16).astype("<u2")
    names = ("model.embed_tokens.weight", "model.layers.0.self_attn.q_proj.weight")
    return {name: ("BF16", (64, elements // 64), half.tobytes()) for name, half in zip(names, halves, strict=True)}


def checkpoint(step, **options):
    return CONFIG | {WEIGHTS: safetensors(tensors_at(step, **options))}


def renewing(versions, elements=4096):
    """Files of which each renews another third of the last one's tensors, so that long chains would pay."""
    chance, tensors, files = random.Random(0), {}, []
    for version in range(versions):
        for number in range(3) if not version else [version % 3]:
            weights = tensors_at(0, elements, seed=chance.getrandbits(32))
            tensors[f"layer{number}.weight"] = weights["model.embed_tokens.weight"]
        files.append(CONFIG | {WEIGHTS: safetensors(tensors)})
    return files


def add_run(store, versions, name="run", **options):
    return [add_files(store, checkpoint(step, **options), name=name) for step in range(versions)]


def weights_of(artifact):
    return artifact.entry(WEIGHTS).digest


def bases_of(store, artifact):
    """None if its weights are not packed."""
    return Chains(store._volume).bases.get(weights_of(artifact))


def packed_path(store, artifact):
    return store.root / "packed" / weights_of(artifact).removeprefix("sha256:")


def room(store):
    """Of all that could hold weights."""
    files = (file for folder in ("blobs", "packed", "leases") for file in (store.root / folder).rglob("*"))
    return sum(file.lstat().st_size for file in files if not file.is_dir() and not file.is_symlink())


def store_format(store):
    return json.loads((store.root / "store.json").read_text())["format"]
