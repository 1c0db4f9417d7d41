"""ARC-Easy and HellaSwag with no shots, after loading."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line
from benchmarks.tasks.after_loading import beside_lm_eval
from benchmarks.tasks.inputs import write_repos


def run(work: Path, scale: int) -> Iterator[Line]:
    data = write_repos(work / "data")
    for label, task, first, sizes in (
        ("ARC-Easy", "arc_easy", 150, (8, 32, 128)),
        ("HellaSwag", "hellaswag", 60, (2, 8, 32)),
    ):
        yield beside_lm_eval(label, data, {"task": task, "shots": 0, "first": first * scale}, sizes, "5x")
