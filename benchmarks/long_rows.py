"""SmolLM2-135M in float32 on 16 rows of 512 tokens of WikiText-2, beside the fastest peers. Our check is on.

After loading, every token is scored, beside CTranslate2's `score_batch`. Each row's loss must agree to 1e-4.

As one command, `artstore compare` stands beside `llama-perplexity`, which scores each row's second half, and so we do.
Their perplexities must agree to 1e-4. The peer is given a GGUF file and the rows' text, and we the checkpoint and the
rows' token ids: once with an empty store, and once with a store that has the model and no result.

A peer first tries its settings on a few rows, and then runs with the fastest. None of them lowers its precision.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from artifactstore import Store
from benchmarks import llama_cpp
from benchmarks.harness import ARTSTORE, REPOSITORY, Line, Timing, data_file, peer_programs, timed
from benchmarks.in_process import compute_cell
from benchmarks.llama_cpp import THREADS, WINDOW
from benchmarks.scoring import require_equal
from benchmarks.scoring_inputs import SMOL, as_ctranslate2, downloaded, write_recipe
from evaluators import matched_nll

ROWS, TRIAL_ROWS = 16, max(2, int(THREADS))
TOLERANCE = 1e-4

Windows = list[list[int]]


class Settings(NamedTuple):
    """CTranslate2's. Its workers share the cores."""

    library: str
    workers: int = 1
    batch_size: int = 1


LIBRARIES = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL": {"CT2_USE_MKL": "1"}}


def run(work: Path, scale: int) -> Iterator[Line]:
    model, tokens = downloaded(SMOL), ROWS * scale * WINDOW
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    text = data_file("text/wikitext2_raw_test_hfjoin.txt").read_text(encoding="utf-8")
    encoded = tokenizer.encode(text)
    windows = [encoded.ids[start : start + WINDOW] for start in range(0, tokens, WINDOW)]
    # A little more than is scored, since the last word of a cut text may be split another way.
    (work / "text.txt").write_text(text[: encoded.offsets[tokens + 32][1]], encoding="utf-8")
    yield _after_loading(work / "loaded", model, windows)
    yield from _as_one_command(work / "command", model, windows, work / "text.txt")


def _after_loading(folder: Path, model: Path, windows: Windows) -> Line:
    store, recipe = Store(folder / "store"), write_recipe(folder, [model], [{"tokens": each} for each in windows])
    ours = compute_cell(store, store.prepare(recipe).document.spec, matched_nll)

    programs, converted = peer_programs("ctranslate2"), as_ctranslate2(model, folder)

    def score(settings: Settings, rows: Windows) -> tuple[float, list[float]]:
        (folder / "rows.json").write_text(json.dumps(rows))
        script = (programs / "python", "-P", REPOSITORY / "benchmarks" / "peers" / "ctranslate2_scoring.py")
        done = timed(*script, converted, folder / "rows.json", *settings[1:], env=LIBRARIES[settings.library])
        found = json.loads(done.stdout)
        return found["seconds"], found["losses"]

    shares = [(1, 1), (1, TRIAL_ROWS), (int(THREADS), 1)]
    trials = (Settings(library, *share) for library in LIBRARIES for share in shares)
    best = min(trials, key=lambda settings: score(settings, windows[:TRIAL_ROWS])[0])
    seconds, losses = score(best, windows)
    label = f"Scoring: SmolLM2-135M, {len(windows)} rows of {WINDOW} tokens"
    require_equal(label, ours.output["loss"].to_pylist(), losses, TOLERANCE)
    peer = f"CTranslate2 on {best.library}, `inter_threads={best.workers}`, batches of {best.batch_size}"
    return Line(label, Timing(ours.seconds), peer, Timing(seconds), "1.3x")


def _as_one_command(folder: Path, model: Path, windows: Windows, text: Path) -> Iterator[Line]:
    write_recipe(folder, [model], llama_cpp.as_it_scores(windows))
    gguf = llama_cpp.smol_as_gguf(folder / "model.gguf")

    def score(settings: tuple[object, ...], rows: int) -> Timing:
        return llama_cpp.perplexity(gguf, "-f", text, "--chunks", rows, *llama_cpp.FLOAT32_CACHE, *settings)

    trials = (("-fa", fused, "-b", tokens, "-ub", tokens) for fused in ("on", "off") for tokens in (WINDOW, 2 * WINDOW))
    best = min(trials, key=lambda settings: score(settings, 2).seconds)
    theirs = score(best, len(windows))
    (perplexity,) = re.findall(r"Final estimate: PPL = ([\d.]+)", theirs.stderr)

    timed(ARTSTORE, "--store", "stocked", "add", model, "--name", "smol", cwd=folder)
    peer = f"`llama-perplexity {' '.join(map(str, best))}`"
    for store, name, label in (("stocked", "smol", "`compare`"), ("empty", model, "`compare` into an empty store")):
        ours = timed(ARTSTORE, "--store", store, "compare", name, "--data", "rows.jsonl", "--yes", "--json", cwd=folder)
        found = json.loads(ours.stdout)["cells"][0]["metrics"]["perplexity"]
        require_equal(label, [found], [float(perplexity)], TOLERANCE)
        yield Line(f"{label}, their second halves, perplexity {found:.3f}", ours, peer, theirs, "1.5x")
