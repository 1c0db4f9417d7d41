"""Greedy sampling on each shape, after loading, beside `model.generate` at its best batch size.

Prompts are passages of 8 to 40 tokens. One token in 32 is an end token, so that a random model's answers vary in length
as a trained one's do, and much of the lead is that a finished answer leaves our batch. A second job has no ends.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Line, Timing
from benchmarks.sampling import Job, described, passages
from benchmarks.shapes import SHAPES, VOCABULARY, save_shape

PROMPTS, CAP, EVEN_LENGTH = 48, 64, 24
ENDS = list(range(0, VOCABULARY, 32))


def run(work: Path, scale: int) -> Iterator[Line]:
    for number, name in enumerate(SHAPES):
        model = save_shape(name, work / str(number))
        prompts = passages(model, [8 + row % 33 for row in range(PROMPTS * scale)])
        for job, target in ((Job(model, prompts, CAP, ENDS), "2x"), (Job(model, prompts, EVEN_LENGTH), "")):
            ours = job.ours()
            theirs = job.peer(work, "generate", *({"batch": PROMPTS * scale // parts} for parts in (1, 2, 4, 8)))
            job.require_equal(ours.answers, theirs.answers)
            label, peer = f"{name}'s shape: {described(ours.answers)}", "`model.generate`, batches of"
            yield Line(label, Timing(ours.seconds), f"{peer} {theirs.setting['batch']}", Timing(theirs.seconds), target)
