"""Five-shot MMLU on each shape, after loading, beside lm-eval at its best batch size."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line
from benchmarks.shapes import SHAPES, save_shape
from benchmarks.tasks.after_loading import beside_lm_eval
from benchmarks.tasks.inputs import write_repos

QUESTIONS = 16


def run(work: Path, scale: int) -> Iterator[Line]:
    keys = {"task": "mmlu_marketing", "shots": 5, "first": QUESTIONS * scale}
    data = write_repos(work / "data")
    for number, name in enumerate(SHAPES):
        model = save_shape(name, work / str(number))
        yield beside_lm_eval("Five-shot MMLU", data, keys, (1, 4), "3x", (f"{name}'s shape", model))
