"""Many adapters on one base, beside lm-eval started once for each; and the bookkeeping of a thousand cells."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from benchmarks.harness import ARTSTORE, Line, Timing, timed
from benchmarks.scoring import evaluate, lm_eval_command, require_equal
from benchmarks.scoring_inputs import SMOL, downloaded, last_words, write_recipe
from tests.support.lab import Lab
from tests.support.tiny_models import save_adapter

ADAPTERS, ROWS = 16, 32


def run(work: Path, scale: int) -> Iterator[Line]:
    yield from _bookkeeping(work / "grid", 1000 * scale)
    yield from _adapters(work / "sweep", ROWS * scale)


def _adapters(folder: Path, count: int) -> Iterator[Line]:
    base = downloaded(SMOL)
    rows = [row | {"prompt": " ".join(row["prompt"].split()[-20:])} for row in last_words(count)]
    recipe = write_recipe(folder, [base], rows)
    recipe.write_text(recipe.read_text() + '[models.fleet]\nbase = "model0"\nadapter = "adapters/*"\n')
    adapters = [folder / "adapters" / f"a{number}" for number in range(ADAPTERS + 1)]
    for seed, adapter in enumerate(adapters[:-1]):
        save_adapter(adapter, base, seed, r=16, target_modules=["q_proj", "v_proj"])

    ours = evaluate(folder)
    timed(ARTSTORE, "--store", "store", "get", "spec.json", "result", cwd=folder)
    theirs = [lm_eval_command(folder, base, rolling=False, adapter=adapter) for adapter in adapters[:-1]]
    losses = pq.read_table(folder / "result" / "rows.parquet")["loss"].to_pylist()[count:]  # after the base's
    require_equal("adapters", losses, [loss for _, of_adapter in theirs for loss in of_adapter], 1e-4)
    total = Timing(sum(each.seconds for each, _ in theirs), max(each.peak_bytes or 0 for each, _ in theirs))
    label = f"`prepare` to `result`, SmolLM2-135M and {ADAPTERS} adapters, {count} short rows"
    yield Line(label, ours, "`lm_eval` for each adapter", total, "3x")

    save_adapter(adapters[-1], base, ADAPTERS, r=16, target_modules=["q_proj", "v_proj"])
    again = evaluate(folder)
    computed = [cell["model"] for cell in json.loads(again.stdout)["cells"] if not cell["reused_chunks"]]
    assert computed == [f"fleet.a{ADAPTERS}"], computed
    yield Line("The same with one more adapter, which alone is computed", again)


def _bookkeeping(folder: Path, cells: int) -> Iterator[Line]:
    """The evaluator does next to nothing, so all of the time is the machinery's."""
    folder.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        lab = Lab(folder, patch)
        slices = {f"slices_s{number}": {"source": "rows.jsonl", "first": number} for number in range(1, 10)}
        lab.write_recipe(models=[f"m{n}" for n in range(cells // 10)], rows=10, params={"chunk_rows": 10}, **slices)
        steps = {"prepare": [], "approve": ["spec.json", "--yes"], "eval": ["--worker"], "status": ["spec.json"]}
        timings = {step: timed(ARTSTORE, step, *rest, cwd=folder) for step, rest in steps.items()}
    assert len(lab.traced()) == cells
    yield Line(f"`prepare`, {cells:,} cells", timings["prepare"])
    yield Line(f"`eval`, {cells:,} cells that compute nothing", timings["eval"], target=f"under {cells * 0.02:g} s")
    yield Line(f"`status`, {cells:,} cells", timings["status"], target="under 1 s" if cells == 1000 else "")
