"""Each block's mean state over each row's answer, by nnsight or by merging, saving and reloading every adapter.

Both sort the rows by length, batch them, pool inside the pass and never run the head. Given several batch sizes, the
script times each after loading and keeps the best.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def encoded(folder):
    """Each row's ids, and where its answer starts."""
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    whole = tokenizer([row["prompt"] + row["completion"] for row in rows])
    return [(ids, whole.char_to_token(n, len(rows[n]["prompt"]))) for n, ids in enumerate(whole.input_ids)]


@torch.no_grad()
def answer_means(read, rows, batch_size):
    order, means = sorted(range(len(rows)), key=lambda number: len(rows[number][0])), []
    for first in range(0, len(rows), batch_size):
        batch = [rows[number] for number in order[first : first + batch_size]]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in batch], batch_first=True)
        weights = torch.zeros(len(batch), 1, ids.shape[1])
        for line, (tokens, start) in zip(weights, batch, strict=True):
            line[0, start : len(tokens)] = 1 / (len(tokens) - start)
        # Padding on the right needs no mask, and without one attention takes its fastest path.
        means.append(torch.cat(read(ids.to(DEVICE), weights.to(DEVICE)), dim=1).cpu())
    return torch.cat(means).numpy()[np.argsort(order)]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE)


def traced(model):
    import nnsight

    wrapped = nnsight.NNsight(model)

    def read(ids, weights):
        with wrapped.trace(ids, use_cache=False) as tracer:
            means = nnsight.save([weights @ block.output for block in wrapped.model.layers])
            tracer.stop()
        return means

    return read


def hooked(model):
    def read(ids, weights):
        means = []
        hooks = [block.register_forward_hook(lambda *call: means.append(weights @ call[2])) for block in blocks]
        model.model(ids, use_cache=False)
        for hook in hooks:
            hook.remove()
        return means

    blocks = model.model.layers
    return read


def by_nnsight(folder, rows, batch_sizes):
    read, seconds = traced(load(folder / "base")), {}
    if len(batch_sizes) > 1:
        answer_means(read, [(rows[0][0][:36], 1)], 1)  # touches the weights once
    for batch_size in batch_sizes:
        began = time.perf_counter()
        means = answer_means(read, rows, batch_size)
        seconds[batch_size] = time.perf_counter() - began
        if seconds[batch_size] > 1.05 * min(seconds.values()):
            break  # larger batches have begun to lose
    best = min(seconds, key=seconds.get)
    return {"baseline": means}, {"batch_size": best, "seconds": seconds[best]}


def by_merging(folder, rows, batch_sizes):
    """The base is run again beside each adapter. The time that this takes is also given, so it can be left out."""
    from peft import PeftModel

    found, on_base = {}, []
    for adapter in sorted((folder / "adapters").iterdir()):
        base = load(folder / "base")
        began = time.perf_counter()
        found["baseline"] = answer_means(hooked(base), rows, *batch_sizes)
        on_base.append(time.perf_counter() - began)
        with tempfile.TemporaryDirectory(dir=folder) as merged:
            PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(merged)
            found[f"tuned.{adapter.name}"] = answer_means(hooked(load(merged)), rows, *batch_sizes)
    return found, {"repeated_seconds": sum(on_base[1:])}


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
way, work, *sizes = sys.argv[1:]
states, report = {"nnsight": by_nnsight, "merge": by_merging}[way](Path(work), encoded(Path(work)), [*map(int, sizes)])
np.savez(Path(work, "peer.npz"), **states)
print(json.dumps(report))
