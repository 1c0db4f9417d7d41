"""llama.cpp as a peer: a checkpoint as GGUF, and `llama-perplexity` on it. Its programs must be on the path."""

from pathlib import Path

from benchmarks.harness import THREADS, Timing, timed
from benchmarks.scoring_inputs import SMOL, Rows, downloaded
from tests.support.quantised import save_gguf

WINDOW = 512
FLOAT32_CACHE = ("-ctk", "f32", "-ctv", "f32")


def smol_as_gguf(file: Path) -> Path:
    """In float32."""
    return save_gguf(file, downloaded(SMOL), split_by="smollm")


def perplexity(model: Path, *options: object, window: int = WINDOW) -> Timing:
    return timed("llama-perplexity", "-m", model, "-c", window, "-t", THREADS, *options)


def as_it_scores(windows: list[list[int]]) -> Rows:
    """It scores what follows the middle token of each window."""
    return [{"tokens": window, "answer_start": len(window) // 2 + 1} for window in windows]
