"""Greedy sampling on each shape, after loading, beside `model.generate` at its best batch size.

Prompts are passages of 8 to 40 tokens. One token in 32 is an end token, so that a random model's answers vary in length
as a trained one's do. Much of the lead is that a finished answer leaves our batch: `even_samples` takes that away.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import Line, Timing
from benchmarks.sampling import Job, described, passages
from benchmarks.shapes import SHAPES, VOCABULARY, save_shape

PROMPTS = 48


def run(work: Path, scale: int) -> Iterator[Line]:
    return beside_generate(work, PROMPTS * scale, cap=64, ends=list(range(0, VOCABULARY, 32)))


def beside_generate(work: Path, prompts: int, cap: int, ends: Sequence[int]) -> Iterator[Line]:
    for number, name in enumerate(SHAPES):
        model = save_shape(name, work / str(number))
        job = Job(model, passages(model, [8 + row % 33 for row in range(prompts)]), cap, ends)
        ours, theirs = job.ours(), job.peer(work, "generate", *({"batch": prompts // parts} for parts in (1, 2, 4)))
        job.require_equal(ours.answers, theirs.answers)
        peer = f"`model.generate`, batches of {theirs.setting['batch']}"
        yield Line(
            f"{name}'s shape: {described(ours.answers)}", Timing(ours.seconds), peer, Timing(theirs.seconds), "2x"
        )
