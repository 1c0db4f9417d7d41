"""Greedy answers to instructions, of a few tokens up to the cap, beside `model.generate` at its best batch size."""

import json
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from artifactstore import Store
from artifactstore.specs.inputs import InputFiles
from artifactstore.store.volume import Volume
from artifactstore.token_table import TokenRow
from benchmarks.harness import ARTSTORE, Line, Timing, data_file, timed
from benchmarks.in_process import DEVICE
from evaluators.engine.loading import load_models
from evaluators.engine.sample_text import end_tokens
from evaluators.engine.sampling import Completion, Sampler
from manifests.samples import SAMPLES_FILE
from manifests.spec import Spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 48
CAP = 256
LONGEST_PROMPT = 250  # characters; a few long ones would make the peer's padding the main cost
FIRST_BATCHES = 24, 96  # at the usual size, and at larger ones
TIE = 1e-3  # between two logits, where rounding may pick either token

RECIPE = f"""
evaluator = "generate"
[models]
baseline = "store:model"
[slices.tasks]
source = "tasks.jsonl"
[params]
temperature = 0
max_new_tokens = {CAP}
"""
# It is given the prompts' ids, and batches them by length.
PEER = """
import json, sys, time, torch, transformers
folder, size, cap, device = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
prompts, end = json.load(open("prompts.json")), model.generation_config.eos_token_id
order, answers = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), {}
began = time.perf_counter()
for first in range(0, len(order), size):
    rows = order[first : first + size]
    width = max(len(prompts[row]) for row in rows)
    ids = torch.tensor([[end] * (width - len(prompts[row])) + prompts[row] for row in rows])
    mask = torch.tensor([[0] * (width - len(prompts[row])) + [1] * len(prompts[row]) for row in rows])
    with torch.inference_mode():
        output = model.generate(ids.to(device), attention_mask=mask.to(device), do_sample=False, max_new_tokens=cap)
    for row, new in zip(rows, output[:, width:].tolist()):
        answers[row] = new[: new.index(end) + 1] if end in new else new
print(json.dumps({"seconds": time.perf_counter() - began, "answers": [answers[row] for row in sorted(answers)]}))
"""

Ids = list[list[int]]


def run(work: Path, scale: int) -> Iterator[Line]:
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    store = Store(work / ".artstore")
    store.add(folder, name="model", select=lambda paths: [path for path in paths if "/" not in path])
    _write_tasks(work / "tasks.jsonl", PROMPTS * scale)
    (work / "artstore.toml").write_text(RECIPE)
    document = store.prepare(work / "artstore.toml").document
    store.approve(document)

    command = timed(ARTSTORE, "eval", "spec.json", cwd=work)
    with store.result(document).artifact.open(SAMPLES_FILE) as lines:
        samples = [json.loads(line) for line in lines]
    prompts, answers = ([sample[name] for sample in samples] for name in ("prompt_ids", "completion_ids"))
    (work / "prompts.json").write_text(json.dumps(prompts))
    size, script = _best_peer(work, folder, len(prompts))
    theirs = json.loads(script.stdout)
    seconds, again = _sample_here(store, document.spec, prompts)
    for ours in (answers, again):
        _require_equal(folder, prompts, ours, theirs["answers"])

    lengths = [len(answer) for answer in answers]
    job = f"{len(prompts):,} answers of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all"
    peer = f"`model.generate`, batches of {size}"
    yield Line(f"Sampling with the model loaded: {job}", Timing(seconds), peer, Timing(theirs["seconds"]), "2x")
    yield Line("The same as a whole `eval`", command, "that script", script)


def _write_tasks(file: Path, prompts: int) -> None:
    """A task that comes round again gets a number in front, so that no two prompts share their work."""
    lines = data_file("text/self_instruct_chat.jsonl").read_text("utf-8").splitlines()
    asked = [next(turn["content"] for turn in json.loads(line)["messages"] if turn["role"] == "user") for line in lines]
    tasks = [task for task in asked if len(task) <= LONGEST_PROMPT]
    with file.open("w") as out:
        for number, task in enumerate(islice(cycle(tasks), prompts)):
            content = task if number < len(tasks) else f"{number}. {task}"
            out.write(json.dumps({"messages": [{"role": "user", "content": content}]}) + "\n")


def _best_peer(work: Path, folder: str, prompts: int) -> tuple[int, Timing]:
    """Double the batch while that helps, and halve it if the first size was the best."""
    runs: dict[int, Timing] = {}

    def improves(size: int) -> bool:
        runs[size] = timed(sys.executable, "-c", PEER, folder, size, CAP, DEVICE, cwd=work)
        return best() == size

    def best() -> int:
        return min(runs, key=lambda size: json.loads(runs[size].stdout)["seconds"])

    size = FIRST_BATCHES[prompts > PROMPTS]
    while improves(size) and size < prompts:
        size *= 2
    while (smaller := best() // 2) and smaller not in runs:
        improves(smaller)
    return best(), runs[best()]


def _sample_here(store: Store, spec: Spec, prompts: Ids) -> tuple[float, Ids]:
    rows = [
        TokenRow(number, str(number), None, np.array(ids, np.int32), (), None) for number, ids in enumerate(prompts)
    ]
    completions = [Completion(row, CAP, seed=0) for row in rows]
    with InputFiles(Volume(store.root)) as views:
        (files,) = views.model_files(spec.models)
        (model,) = load_models([files], "float32", DEVICE)
        sampler = Sampler(0, 1, end_tokens(files, None, ()))
    began = time.perf_counter()
    sampler.complete(model, completions, lambda tokens: None)
    return time.perf_counter() - began, [each.ids for each in completions]


def _require_equal(folder: str, prompts: Ids, ours: Ids, theirs: Ids) -> None:
    for prompt, one, other in zip(prompts, ours, theirs, strict=True):
        if one != other:
            at = next(place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            logits = model(torch.tensor([prompt + one[:at]])).logits[0, -1]
            if abs(logits[one[at]] - logits[other[at]]) > TIE:
                raise RuntimeError(f"The answers differ: ours is {one}, and the peer's is {other}")
