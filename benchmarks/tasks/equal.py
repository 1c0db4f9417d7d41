"""Each document's responses and metrics, and each task's figures, are those of a live `lm_eval --model hf`."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.harness import ARTSTORE, Line, Timing, timed
from benchmarks.scoring import evaluate, require_equal
from benchmarks.scoring_inputs import SMOL, downloaded
from benchmarks.tasks.inputs import BLIMP, Samples, lm_eval_command, write_recipe, write_repos

ZERO_SHOT = ("arc_easy", "hellaswag", "winogrande", "truthfulqa_mc2", f"blimp_{BLIMP}")
FIVE_SHOT = ("mmlu", "gsm8k")
MAX_GEN_TOKS = 96


def run(work: Path, scale: int) -> Iterator[Line]:
    data = write_repos(work / "data")
    for chat in (False, True):
        yield seven_tasks(work / ("chat" if chat else "plain"), data, scale, chat=chat)


def seven_tasks(folder: Path, data: Path, scale: int, *, chat: bool) -> Line:
    model, runs = downloaded(f"{SMOL}-Instruct"), [(ZERO_SHOT, 0, 5 * scale), (FIVE_SHOT, 5, 2 * scale)]
    slices = [{"task": task, "shots": n, "first": first, "chat": chat} for tasks, n, first in runs for task in tasks]
    write_recipe(folder, data, [model], slices, max_gen_toks=MAX_GEN_TOKS, samples=True)
    ours, seconds, samples, results = evaluate(folder), 0.0, Samples(), dict[str, Any]()
    for tasks, shots, first in runs:
        options = ["--tasks", ",".join(tasks), "--num_fewshot", shots, "--limit", first]
        options += ["--gen_kwargs", f"max_gen_toks={MAX_GEN_TOKS}", *(["--apply_chat_template"] if chat else [])]
        timing, more_samples, more_results = lm_eval_command(data, model, folder / f"peer-{shots}", *options)
        seconds, samples, results = seconds + timing.seconds, samples | more_samples, results | more_results
    require_same_documents(folder, samples)
    _require_same_figures(json.loads(ours.stdout), results)
    label = f"Seven tasks {'with' if chat else 'without'} a chat template: all {len(samples)} documents are equal"
    return Line(label, ours, "`lm_eval`, batches of 1", Timing(seconds))


def require_same_documents(folder: Path, samples: Samples) -> None:
    """`folder` has a recipe that was evaluated."""
    timed(ARTSTORE, "--store", "store", "get", "spec.json", "result", cwd=folder)
    lines = {line["id"]: line for line in pq.read_table(folder / "result" / "rows.parquet").to_pylist()}
    if lines.keys() != samples.keys():
        raise RuntimeError(f"Only one side has {sorted(lines.keys() ^ samples.keys())}")
    for document, line in lines.items():
        responses = [each for (each,) in samples[document][0]["resps"]]
        if line["logprobs"]:
            require_equal(document, line["logprobs"], [float(logprob) for logprob, _ in responses], 1e-4)
        elif line["texts"] != responses:
            raise RuntimeError(f"{document}: we generated {line['texts']}, and lm-eval {responses}")
        for sample in samples[document]:
            _require_same(document, line, {f"{name},{sample['filter']}": sample[name] for name in sample["metrics"]})


def _require_same_figures(result: Mapping[str, Any], results: Mapping[str, Any]) -> None:
    for cell in result["cells"]:
        _require_same(cell["slice"], cell["metrics"], results[cell["slice"]])
    for part in result["breakdowns"]:
        _require_same(part["value"], *part["metrics"].values(), results[part["value"]])


def _require_same(label: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """TruthfulQA's metric is a probability, which rounds as the likelihoods do. All others are counts."""
    for key, value in theirs.items():
        if (
            "," in key
            and "_stderr" not in key
            and not math.isclose(ours[key.removesuffix(",none")], value, abs_tol=1e-4)
        ):
            raise RuntimeError(f"{label}: our {key} is {ours[key.removesuffix(',none')]}, and lm-eval's is {value}")
