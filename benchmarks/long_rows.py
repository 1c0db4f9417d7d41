"""SmolLM2-135M in float32 on 16 rows of 512 tokens of WikiText-2, beside the fastest peers. Our check is on.

After loading, every token is scored, beside CTranslate2's `score_batch`. It first tries its libraries, workers and
batch sizes on a few rows, and then runs with the fastest. Each row's loss must agree to 1e-4.

As one command, `artstore compare` stands beside `llama-perplexity`, which scores each row's second half, and so we do.
The peer is given a GGUF file and the rows' text. We are given the rows' token ids and the checkpoint, which we first
copy into an empty store. The peer runs twice: all in float32, where the perplexities must agree to 1e-4, and with its
faster flash attention, which rounds keys and values to float16, where they must agree to 1e-3.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from artifactstore import Store
from benchmarks import llama_cpp
from benchmarks.harness import ARTSTORE, REPOSITORY, THREADS, Line, Timing, data_file, peer_programs, timed
from benchmarks.in_process import compute_cell
from benchmarks.llama_cpp import WINDOW
from benchmarks.scoring import require_equal
from benchmarks.scoring_inputs import CTRANSLATE2_LIBRARIES, SMOL, as_ctranslate2, downloaded, write_recipe
from evaluators import matched_nll

ROWS, TRIAL_ROWS = 16, max(2, THREADS)
TOLERANCE = 1e-4
LLAMA_BATCH = 1024  # tokens; a little faster than one window at a time

Windows = list[list[int]]


class Settings(NamedTuple):
    """CTranslate2's. Its workers share the cores."""

    library: str
    workers: int = 1
    batch_size: int = 1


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
    script = (programs / "python", "-P", REPOSITORY / "benchmarks" / "peers" / "ctranslate2_scoring.py")

    def score(settings: Settings, rows: Windows) -> tuple[float, list[float]]:
        (folder / "rows.json").write_text(json.dumps(rows))
        done = timed(
            *script,
            converted,
            folder / "rows.json",
            *settings[1:],
            THREADS,
            env=CTRANSLATE2_LIBRARIES[settings.library],
        )
        found = json.loads(done.stdout)
        return found["seconds"], found["losses"]

    shares = [(1, 1), (1, TRIAL_ROWS), (THREADS, 1)]
    trials = (Settings(library, *share) for library in CTRANSLATE2_LIBRARIES for share in shares)
    best = min(trials, key=lambda settings: score(settings, windows[:TRIAL_ROWS])[0])
    seconds, losses = score(best, windows)
    label = f"Scoring: SmolLM2-135M, {len(windows)} rows of {WINDOW} tokens"
    require_equal(label, ours.output["loss"].to_pylist(), losses, TOLERANCE)
    peer = f"CTranslate2 on {best.library}, `inter_threads={best.workers}`, batches of {best.batch_size}"
    return Line(label, Timing(ours.seconds), peer, Timing(seconds), "1.3x")


def _as_one_command(folder: Path, model: Path, windows: Windows, text: Path) -> Iterator[Line]:
    write_recipe(folder, [model], llama_cpp.as_it_scores(windows))
    ours = timed(ARTSTORE, "--store", "store", "compare", model, "--data", "rows.jsonl", "--yes", "--json", cwd=folder)
    found = json.loads(ours.stdout)["cells"][0]["metrics"]["perplexity"]
    label = f"`compare` on their second halves, perplexity {found:.3f}"

    gguf = llama_cpp.smol_as_gguf(folder / "model.gguf")
    options = ("-f", text, "--chunks", len(windows), "-b", LLAMA_BATCH, "-ub", LLAMA_BATCH, *llama_cpp.FLOAT32_CACHE)
    for flash, peer, tolerance in (("off", "in float32", TOLERANCE), ("on", "with flash attention", 10 * TOLERANCE)):
        theirs = llama_cpp.perplexity(gguf, *options, "-fa", flash)
        (perplexity,) = re.findall(r"Final estimate: PPL = ([\d.]+)", theirs.stderr)
        require_equal(label, [found], [float(perplexity)], tolerance)
        yield Line(label, ours, f"`llama-perplexity` {peer}", theirs, "1.5x")
