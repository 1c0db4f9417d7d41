"""Five-shot GSM8K by generation, after loading."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line
from benchmarks.tasks.after_loading import beside_lm_eval
from benchmarks.tasks.inputs import write_repos


def run(work: Path, scale: int) -> Iterator[Line]:
    keys = {"task": "gsm8k", "shots": 5, "first": 16 * scale}
    batch_sizes = [size for size in (64, 16, 4, 1) if size <= keys["first"]]  # the small ones take many minutes
    yield beside_lm_eval("Five-shot GSM8K", write_repos(work / "data"), keys, batch_sizes, "3x")
