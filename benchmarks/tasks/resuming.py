"""Two models on a suite of tasks: a killed run goes on where it was, and a third model computes only its own."""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import ARTSTORE, Line, timed
from benchmarks.scoring import evaluate
from benchmarks.scoring_inputs import downloaded
from benchmarks.tasks.inputs import write_recipe, write_repos

MODELS = [f"EleutherAI/pythia-{size}" for size in ("14m", "31m", "70m")]
SHOTS = {"arc_easy": 0, "hellaswag": 0, "winogrande": 0, "mmlu_marketing": 5, "gsm8k": 2}
KILLED_AFTER = 3  # chunks


def run(work: Path, scale: int) -> Iterator[Line]:
    data, models, folder = write_repos(work / "data"), list(map(downloaded, MODELS)), work / "suite"
    slices = [{"task": task, "shots": shots, "first": 20 * scale} for task, shots in SHOTS.items()]
    write_recipe(folder, data, models[:2], slices, max_gen_toks=32)
    command = (ARTSTORE, "--store", "store")
    timed(*command, "prepare", cwd=folder)
    timed(*command, "approve", "spec.json", "--yes", cwd=folder)
    with subprocess.Popen([*command, "eval", "--worker"], cwd=folder, stderr=subprocess.DEVNULL) as worker:
        while worker.poll() is None and _finished(folder) < KILLED_AFTER:
            time.sleep(0.05)
        worker.kill()
    resumed = timed(*command, "eval", "spec.json", "--json", cwd=folder)
    two = json.loads(resumed.stdout)["cells"]
    reused, chunks = (sum(cell[key] for cell in two) for key in ("reused_chunks", "chunks"))
    if not KILLED_AFTER <= reused < chunks:
        raise RuntimeError(f"{reused} of {chunks} chunks were kept")
    yield Line(f"`eval` after SIGKILL, two models on five tasks: {reused} of {chunks} chunks kept", resumed)

    write_recipe(folder, data, models, slices, max_gen_toks=32)
    timing = evaluate(folder)
    three = json.loads(timing.stdout)["cells"]
    computed = {cell["model"] for cell in three if cell["reused_chunks"] < cell["chunks"]}
    if computed != {"model2"} or _metrics(three[: len(two)]) != _metrics(two):
        raise RuntimeError(f"With a third model, cells were computed for {computed}, or the others' figures moved")
    yield Line("`prepare` to `result` with a third model, which alone is computed", timing)


def _finished(folder: Path) -> int:
    return sum(log.read_text().count("Finished ") for log in (folder / "store").rglob("*log") if log.is_file())


def _metrics(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [cell["metrics"] for cell in cells]
