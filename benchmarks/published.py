"""GPT-2's published figures on LAMBADA and WikiText-2, through the command line. They are the same at any scale."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.harness import Line, Timing, data_file
from benchmarks.scoring import evaluate
from benchmarks.scoring_inputs import CONTEXT, GPT2, Rows, downloaded, last_words, write_recipe


def run(work: Path, scale: int) -> Iterator[Line]:
    timing, metrics = score(work / "lambada", last_words())
    # LAMBADA's perplexity is per word, and so per row.
    perplexity = math.exp(metrics["nll"] * metrics["targets"] / metrics["rows"])
    found = f"perplexity {perplexity:.3f} over {metrics['targets']:,} targets, accuracy {metrics['exact_match']:.2%}"
    yield _line("LAMBADA", timing, found, "perplexity 40.055 over 6,573 targets, accuracy 32.56%")

    timing, metrics = score(work / "wikitext", wikitext_blocks())
    found = f"perplexity {metrics['perplexity']:.3f} over {metrics['targets']:,} targets"
    yield _line("WikiText-2", timing, found, "perplexity 29.940 over 287,363 targets")


def wikitext_blocks() -> Rows:
    """The test set as one string, cut into rows of token ids with nothing added."""
    text = data_file("text/wikitext2_raw_test_hfjoin.txt").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(downloaded(GPT2) / "tokenizer.json")).encode(text).ids
    return [{"tokens": ids[start : start + CONTEXT]} for start in range(0, len(ids), CONTEXT)]


def score(folder: Path, rows: Rows) -> tuple[Timing, dict[str, Any]]:
    write_recipe(folder, [downloaded(GPT2)], rows)
    timing = evaluate(folder)
    return timing, json.loads(timing.stdout)["cells"][0]["metrics"]


def _line(name: str, timing: Timing, found: str, published: str) -> Line:
    if found != published:
        raise RuntimeError(f"On {name} the published figures are {published}, and ours are {found}")
    return Line(f"gpt2 on {name}: {found}", timing, target="the published figures")
