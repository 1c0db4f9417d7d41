"""Answer means at every layer of SmolLM2-135M, beside nnsight and beside merging each adapter to disk."""

import json
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
import zarr

from benchmarks.harness import ARTSTORE, REPOSITORY, Line, Timing, peer_programs, timed
from benchmarks.scoring import evaluate
from benchmarks.scoring_inputs import SMOL, Rows, downloaded, pages, questions

SYSTEM_WORDS = 120
BATCH_SIZES = (1, 4, 8, 32)
TOLERANCE = 1e-4
RECIPE = """
evaluator = "activations"
[slices.rows]
source = "rows.jsonl"
[models]
baseline = "base"
"""
FLEET = 'tuned = { base = "baseline", adapter = "adapters/*" }\n'


def run(work: Path, scale: int) -> Iterator[Line]:
    shared = _folder(work / "shared", _battery(2 * scale, 8))
    batch_size = yield from _beside_nnsight(f"{2 * scale} system prompts × 8 questions", shared, "2x")
    alone = _folder(work / "alone", questions(16 * scale))
    yield from _beside_nnsight(f"{16 * scale} questions, no system prompt", alone, "1x")
    fleet = _folder(work / "fleet", _battery(scale, 8), FLEET)
    yield from _beside_merging(f"8 adapters, {scale * 8} questions under {scale} of those prompts", fleet, batch_size)


def _battery(contexts: int, probes: int) -> Rows:
    """Each system prompt is the start of a Wikipedia page, and is about as long as a question with its answer."""
    texts = [page["text"].split() for page in pages(contexts)]
    systems = [" ".join(texts[number % len(texts)][:SYSTEM_WORDS]) for number in range(contexts)]
    return [
        probe | {"prompt": f"{number}. {system}\n\n{probe['prompt']}"}
        for number, system in enumerate(systems)
        for probe in questions(probes)
    ]


def _folder(folder: Path, rows: Rows, models: str = "") -> Path:
    folder.mkdir()
    (folder / "base").symlink_to(downloaded(SMOL))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "artstore.toml").write_text(RECIPE + models)
    return folder


def _beside_nnsight(label: str, folder: Path, target: str) -> Generator[Line, None, int]:
    """Returns nnsight's best batch size."""
    best = json.loads(_peer("nnsight", folder, *BATCH_SIZES).stdout)
    ours, theirs = evaluate(folder), _peer("nnsight", folder, best["batch_size"])
    _require_equal(folder)
    extracting, peer = Timing(float(_engine("time", folder).stdout)), f"nnsight, batches of {best['batch_size']}"
    yield Line(f"Extracting answer means: {label}", extracting, peer, Timing(best["seconds"]), target)
    yield Line(f"The same from `prepare` to `result`: {label}", ours, peer, theirs)
    return int(best["batch_size"])


def _beside_merging(label: str, folder: Path, batch_size: int) -> Iterator[Line]:
    _engine("adapters", folder)
    ours, theirs = evaluate(folder), _peer("merge", folder, batch_size)
    _require_equal(folder)
    label, once = f"`prepare` to `result`: {label}", theirs.seconds - json.loads(theirs.stdout)["repeated_seconds"]
    yield Line(label, ours, "merge, save and reload, with the base run beside each", theirs, "3x")
    yield Line(label, ours, "the same with the base run once", Timing(once, theirs.peak_bytes))


def _engine(step: str, folder: Path) -> Timing:
    return timed(sys.executable, "-m", "benchmarks.activations_engine", step, folder, cwd=REPOSITORY)


def _peer(way: str, folder: Path, *batch_sizes: int) -> Timing:
    script = REPOSITORY / "benchmarks" / "peers" / "activations.py"
    return timed(peer_programs("models") / "python", "-P", script, way, folder, *batch_sizes)


def _require_equal(folder: Path) -> None:
    timed(ARTSTORE, "--store", "store", "get", "spec.json", "result", cwd=folder)
    for model, theirs in np.load(folder / "peer.npz").items():
        ours = zarr.open_array(folder / "result" / "activations.zarr" / model / "rows" / "answer_mean")[:]
        errors = np.linalg.norm(ours - theirs, axis=2) / np.linalg.norm(theirs, axis=2)
        if not errors.max() <= TOLERANCE:
            raise RuntimeError(f"The states of {model} differ from the peer's by {errors.max():.2g} of their length")
