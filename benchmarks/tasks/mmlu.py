"""Five-shot MMLU, after loading. The subject has 234 questions, which is the most at any scale."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line
from benchmarks.tasks.after_loading import beside_lm_eval
from benchmarks.tasks.inputs import write_repos


def run(work: Path, scale: int) -> Iterator[Line]:
    keys = {"task": "mmlu_marketing", "shots": 5, "first": 120 * scale}
    yield beside_lm_eval("Five-shot MMLU", write_repos(work / "data"), keys, (1, 4, 16), "12x")
