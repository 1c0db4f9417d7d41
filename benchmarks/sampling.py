"""Greedy sampling in float32 with the model loaded, by our engine and by a peer. Our time includes the check."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from artifactstore.checking import CellChecks
from artifactstore.token_table import TokenRow
from benchmarks.harness import REPOSITORY, THREADS, Timing, data_file, timed
from benchmarks.in_process import DEVICE
from evaluators.engine.loading import load_models
from evaluators.engine.sampling import Completion, Sampler
from tests.support.tiny_models import model_files

TIE = 1e-3  # between two logits, where rounding may pick either token

Ids = list[list[int]]
Setting = Mapping[str, Any]


class Sampled(NamedTuple):
    seconds: float
    answers: Ids
    setting: Setting = {}
    process: Timing | None = None  # a peer's, from its start to its end


@dataclass(frozen=True)
class Job:
    model: Path
    prompts: Ids
    cap: int
    ends: Sequence[int] = ()
    converted: Path | None = None  # the model in the peer's own format

    def ours(self) -> Sampled:
        rows = [TokenRow(n, str(n), None, np.array(ids, np.int32), (), None) for n, ids in enumerate(self.prompts)]
        completions = [Completion(row, self.cap, seed=0) for row in rows]
        (model,) = load_models([model_files(self.model)], "float32", DEVICE)

        def complete() -> pa.Table:
            Sampler(0, 1, set(self.ends)).complete(model, completions, lambda finished: None)
            return pa.table({})

        began = time.perf_counter()
        CellChecks(sum(map(len, self.prompts))).compute(complete)
        return Sampled(time.perf_counter() - began, [each.ids for each in completions])

    def peer(self, work: Path, engine: str, *settings: Setting, python: object = sys.executable, **env: str) -> Sampled:
        """At the best of these settings, which are tried in order until one loses."""
        file, script = work / "job.json", REPOSITORY / "benchmarks" / "peers" / "generate.py"
        file.write_text(json.dumps(asdict(self) | {"device": DEVICE, "threads": int(THREADS)}, default=str))
        process = timed(python, "-P", script, file, engine, *map(json.dumps, settings), env=env)
        return Sampled(**json.loads(process.stdout.splitlines()[-1]), process=process)

    def require_equal(self, ours: Ids, theirs: Ids) -> None:
        for prompt, one, other in zip(self.prompts, ours, theirs, strict=True):
            if one != other and not self._part_at_a_tie(prompt, one, other):
                raise RuntimeError(f"The answers differ: ours is {one}, and the peer's is {other}")

    def _part_at_a_tie(self, prompt: list[int], one: list[int], other: list[int]) -> bool:
        at = next((place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)
        if at is None:
            return False
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        logits = model(torch.tensor([prompt + one[:at]])).logits[0, -1]
        return bool(abs(logits[one[at]] - logits[other[at]]) <= TIE)


def passages(model: Path, lengths: Sequence[int]) -> Ids:
    """Stretches of WikiText, one after another."""
    text = data_file("text/wikitext2_raw_test_hfjoin.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(model)(text[: 10 * sum(lengths)])["input_ids"]
    return [part.tolist() for part in np.split(np.array(ids), np.cumsum(lengths))[:-1]]


def described(answers: Ids) -> str:
    lengths = [len(answer) for answer in answers]
    return f"{len(answers):,} answers of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all"
