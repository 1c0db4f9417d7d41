"""Results of `generate`, made in the test's own process and stored, and verdicts on them."""

import json
from dataclasses import dataclass

import msgspec
import pytest

from manifests.result import RESULT_FILE, CellResult, Result
from manifests.run import Environment
from tests.support.in_process import Outcome, evaluated
from tests.support.slices import write_jsonl
from tests.support.tiny_models import VOCABULARY, save_model

STOPS = list(range(5, VOCABULARY, 12))  # so that a random model's samples vary in length
PROMPTS = [{"id": f"q{number}", "prompt": f"What is {number} and {number}?"} for number in range(4)]


@dataclass(frozen=True)
class Drawn:
    outcome: Outcome
    source: str  # for a slice
    samples: list
    skipped: list

    def verdicts(self, file, accepted=(), silent=()):
        """Accept these (id, sample) or (model, id, sample), and give feedback on all but the `silent`."""
        lines = []
        for each in self.samples:
            names = {(each["id"], each["sample"]), (each["model"], each["id"], each["sample"])}
            line = {name: each[name] for name in ("model", "slice", "id", "sample")}
            feedback = "" if names & set(silent) else f"not {each['id']}.{each['sample']}"
            lines.append(line | {"accepted": bool(names & set(accepted)), "feedback": feedback})
        return {"source": self.source, "verdicts": write_jsonl(file, lines)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder / name, "gpt2", seed) for seed, name in enumerate(("baseline", "other"))}


@pytest.fixture
def one(models):
    return {"baseline": models["baseline"]}


def draw(store, models, rows=PROMPTS, *, dropped=(), **params):
    params = {"max_new_tokens": 12, "stop": STOPS} | params
    outcome = evaluated(store, "generate", models, rows, dropped=dropped, **params)
    cells = [
        CellResult(cell.model, cell.slice, "dropped" if cell.model in dropped else "complete", {}, cell.chunks, 0)
        for cell in outcome.spec.cells
    ]
    result = Result(store.spec("spec.json").digest, "generate", Environment("cpu", {}), cells, (), (), (), (), True)
    (outcome.folder / RESULT_FILE).write_bytes(msgspec.json.encode(result))
    samples, skipped = (read_jsonl(outcome.folder / name) for name in ("samples.jsonl", "skipped.jsonl"))
    return Drawn(outcome, store.add(outcome.folder, kind="result").digest, samples, skipped)


def read_jsonl(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]
