"""Whole commands on 200 five-shot MMLU questions, and our memory at ten times the documents."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line
from benchmarks.scoring import evaluate
from benchmarks.scoring_inputs import SMOL, downloaded
from benchmarks.tasks.equal import require_same_documents
from benchmarks.tasks.inputs import lm_eval_command, write_recipe, write_repos

PYTHIA = "EleutherAI/pythia-14m"
BATCH_SIZES = (1, 4)  # each has been the best in `tasks.mmlu` on some CPU


def run(work: Path, scale: int) -> Iterator[Line]:
    data, model = write_repos(work / "data"), downloaded(SMOL)
    write_recipe(work / "mmlu", data, [model], [{"task": "mmlu_marketing", "shots": 5, "first": 200}])
    ours = evaluate(work / "mmlu")
    options = ("--tasks", "mmlu_marketing", "--num_fewshot", 5, "--limit", 200, "--batch_size")
    tries = {size: lm_eval_command(data, model, work / f"peer-{size}", *options, size) for size in BATCH_SIZES}
    best = min(tries, key=lambda size: tries[size][0].seconds)
    theirs, samples, _ = tries[best]
    require_same_documents(work / "mmlu", samples)
    label = "`prepare` to `result`, SmolLM2-135M, 200 five-shot MMLU questions"
    yield Line(label, ours, f"`lm_eval`, batches of {best}", theirs, "5x")

    # A small model, so that the weights do not hide what the documents take.
    for first in (230, 2300):
        write_recipe(work / str(first), data, [downloaded(PYTHIA)], [{"task": "arc_easy", "shots": 2, "first": first}])
        timing = evaluate(work / str(first))
        rows = json.loads(timing.stdout)["cells"][0]["metrics"]["rows"]
        yield Line(
            f"`prepare` to `result`, pythia-14m, {rows:,} two-shot ARC-Easy questions", timing, target="flat memory"
        )
