"""matched-nll beside lm-eval and a plain loop: scoring alone, then whole commands with their peak memory."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from artifactstore.text import count
from benchmarks.harness import ARTSTORE, REPOSITORY, Line, Timing, peer_programs, timed
from benchmarks.scoring_inputs import CONTEXT, DISTILGPT2, GPT2, Rows, downloaded, last_words, pages, write_recipe

_PAIRS = {"output_type": "loglikelihood", "doc_to_text": "prompt", "doc_to_target": "completion"}
_PAGES = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}


def run(work: Path, scale: int) -> Iterator[Line]:
    yield from _scoring_alone(work, scale)
    label = f"`prepare` to `result`, two models, {100 * scale} LAMBADA rows"
    yield _whole_commands(label, work / "two", [DISTILGPT2, GPT2], last_words(100 * scale), "faster")
    label = "`prepare` to `result`, distilgpt2, long pages"
    yield _whole_commands(label, work / "pages", [DISTILGPT2], pages(4 * scale), "half the memory")


def _scoring_alone(work: Path, scale: int) -> Iterator[Line]:
    timed(sys.executable, "-m", "benchmarks.scoring_engine", work, scale, cwd=REPOSITORY)
    files = [work / "jobs.json", work / "peer.json"]
    timed(peer_programs("models") / "python", "-P", REPOSITORY / "benchmarks" / "peers" / "scoring.py", *files)
    for job, peer in zip(*(json.loads(file.read_text()) for file in files), strict=True):
        require_equal(job["label"], job["losses"], peer["losses"], 1e-4 if job["dtype"] == "float32" else 2e-2)
        label, ours = f"Scoring: {job['label']}, {count(len(job['rows']), 'row')}", _timing(job)
        yield Line(label, ours, f"{job['peer']}, batches of {peer['batch_size']}", _timing(peer), job["target"])
        for name, rate in job.get("rates", {}).items():
            ideal = f"its operations at {name}'s {rate / 1e9:.0f} GFLOP/s"
            yield Line(label, ours, ideal, Timing(job["operations"] / rate), "0.85x")


def _timing(measured: dict[str, Any]) -> Timing:
    return Timing(measured["seconds"], measured["peak_bytes"])


def require_equal(label: str, ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> None:
    # A loss near zero is the small difference of two large logits, so it gets the tolerance of a loss of one.
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=label)


def evaluate(folder: Path) -> Timing:
    """The commands from `prepare` to `result` on the folder's recipe, in a new store. The output is the result."""
    steps = [["prepare"], ["approve", "spec.json", "--yes"], ["eval", "--worker"], ["result", "spec.json", "--json"]]
    timings = [timed(ARTSTORE, "--store", "store", *step, cwd=folder) for step in steps]
    peak = max(each.peak_bytes or 0 for each in timings)
    return Timing(sum(each.seconds for each in timings), peak, timings[-1].stdout)


def _whole_commands(label: str, folder: Path, names: Sequence[str], rows: Rows, target: str) -> Line:
    models = [downloaded(name) for name in names]
    write_recipe(folder, models, rows)
    ours = evaluate(folder)
    timed(ARTSTORE, "--store", "store", "get", "spec.json", "result", cwd=folder)
    theirs = [lm_eval_command(folder, model, rolling="text" in rows[0]) for model in models]
    losses = pq.read_table(folder / "result" / "rows.parquet")["loss"].to_pylist()
    require_equal(label, losses, [loss for _, of_model in theirs for loss in of_model], 1e-4)
    total = Timing(sum(each.seconds for each, _ in theirs), max(each.peak_bytes or 0 for each, _ in theirs))
    return Line(label, ours, "`lm_eval` for each model, batches of 8", total, target)


def lm_eval_command(
    folder: Path, model: Path, rolling: bool, adapter: Path | None = None
) -> tuple[Timing, list[float]]:
    """lm-eval's own command on the folder's rows.jsonl, and each row's loss."""
    task = {"task": "rows", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "target_delimiter": "", **(_PAGES if rolling else _PAIRS)}
    (folder / "rows.yaml").write_text(json.dumps(task))
    output = folder / f"lm-eval-{(adapter or model).name}"
    settings = f"pretrained={model},dtype=float32,max_length={CONTEXT},add_bos_token=False"
    settings += f",peft={adapter}" if adapter else ""
    timing = timed(
        *(peer_programs("models") / "lm_eval", "--model", "hf", "--model_args", settings, "--device", "auto"),
        *("--tasks", "rows.yaml", "--batch_size", 8, "--log_samples", "--output_path", output),
        cwd=folder,
        env={"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")},
    )
    (file,) = output.rglob("samples_*.jsonl")
    with file.open(encoding="utf-8") as samples:
        answers = [json.loads(line)["filtered_resps"][0] for line in samples]
    return timing, [-float(answer if rolling else answer[0]) for answer in answers]
