"""GPT-2's published figures on LAMBADA, WikiText-2 and Winogrande, through the command line, at any scale."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.harness import Line, Timing, data_file
from benchmarks.scoring import evaluate
from benchmarks.scoring_inputs import CONTEXT, GPT2, Rows, downloaded, last_words, write_recipe
from benchmarks.tasks import inputs


def run(work: Path, scale: int) -> Iterator[Line]:
    for check in (lambada, wikitext, winogrande):
        yield check(work / check.__name__)


def lambada(folder: Path) -> Line:
    timing, metrics = _score(folder, last_words())
    # LAMBADA's perplexity is per word, and so per row.
    perplexity = math.exp(metrics["nll"] * metrics["targets"] / metrics["rows"])
    _require("LAMBADA", (perplexity, metrics["targets"], 100 * metrics["exact_match"]), (40.055, 6_573, 32.56))
    found = f"perplexity {perplexity:.4f} over {metrics['targets']:,} targets, accuracy {metrics['exact_match']:.2%}"
    return Line(f"gpt2 on LAMBADA: {found}", timing, target="40.055, 32.56%")


def wikitext(folder: Path) -> Line:
    timing, metrics = _score(folder, _wikitext_blocks())
    _require("WikiText-2", (metrics["perplexity"], metrics["targets"]), (29.940, 287_363))
    found = f"perplexity {metrics['perplexity']:.4f} over {metrics['targets']:,} targets"
    return Line(f"gpt2 on WikiText-2: {found}", timing, target="29.940")


def winogrande(folder: Path) -> Line:
    inputs.write_recipe(folder, inputs.write_repos(folder / "data"), [downloaded(GPT2)], [{"task": "winogrande"}])
    timing, metrics = _evaluated(folder)
    if (accuracy := round(metrics["acc"], 4)) != 0.5162:
        raise RuntimeError(f"On Winogrande the published accuracy is 0.5162, and ours is {accuracy}")
    return Line(f"gpt2 on lm-eval's Winogrande: accuracy {accuracy}", timing, target="0.5162")


def _wikitext_blocks() -> Rows:
    """The test set as one string, cut into rows of token ids with nothing added."""
    text = data_file("text/wikitext2_raw_test_hfjoin.txt").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(downloaded(GPT2) / "tokenizer.json")).encode(text).ids
    return [{"tokens": ids[start : start + CONTEXT]} for start in range(0, len(ids), CONTEXT)]


def _score(folder: Path, rows: Rows) -> tuple[Timing, dict[str, Any]]:
    write_recipe(folder, [downloaded(GPT2)], rows)
    return _evaluated(folder)


def _evaluated(folder: Path) -> tuple[Timing, dict[str, Any]]:
    timing = evaluate(folder)
    return timing, json.loads(timing.stdout)["cells"][0]["metrics"]


def _require(name: str, found: tuple[float, ...], published: tuple[float, ...]) -> None:
    """The perplexity comes first, and may be off by less than one in its last published digit.

    torch's float32 log-softmax, which gave the published figures, is itself low by 7e-6 nats a token on GPT-2.
    """
    if abs(found[0] - published[0]) >= 0.001 or tuple(round(figure, 2) for figure in found[1:]) != published[1:]:
        raise RuntimeError(f"On {name} the published figures are {published}, and ours are {found}")
