"""`samples` with no end tokens: every answer is equally long, which is the best case for `model.generate`."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line
from benchmarks.shapes.samples import PROMPTS, beside_generate


def run(work: Path, scale: int) -> Iterator[Line]:
    return beside_generate(work, PROMPTS * scale, cap=24, ends=())
