"""Greedy answers to instructions, of a few tokens up to the cap, beside `model.generate` at its best batch size."""

import json
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from artifactstore import Store
from benchmarks.harness import ARTSTORE, Line, Timing, data_file, timed
from benchmarks.sampling import Job, Sampled, described
from benchmarks.scoring_inputs import downloaded
from evaluators.engine.sample_text import end_tokens
from manifests.samples import SAMPLES_FILE
from tests.support.tiny_models import model_files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 48
CAP = 256
LONGEST_PROMPT = 250  # characters; a few long ones would make the peer's padding the main cost
FIRST_BATCHES = 24, 96  # at the usual size, and at larger ones

RECIPE = f"""
evaluator = "generate"
[models]
baseline = "store:model"
[slices.tasks]
source = "tasks.jsonl"
[params]
temperature = 0
max_new_tokens = {CAP}
"""


def run(work: Path, scale: int) -> Iterator[Line]:
    folder = downloaded(MODEL)
    store = Store(work / ".artstore")
    store.add(folder, name="model", select=lambda paths: [path for path in paths if "/" not in path])
    _write_tasks(work / "tasks.jsonl", PROMPTS * scale)
    (work / "artstore.toml").write_text(RECIPE)
    document = store.prepare(work / "artstore.toml").document
    store.approve(document)

    command = timed(ARTSTORE, "eval", "spec.json", cwd=work)
    with store.result(document).artifact.open(SAMPLES_FILE) as lines:
        samples = [json.loads(line) for line in lines]
    prompts, answers = ([sample[name] for sample in samples] for name in ("prompt_ids", "completion_ids"))
    job = Job(folder, prompts, CAP, sorted(end_tokens(model_files(folder), None)))
    theirs, again = _best_peer(job, work), job.ours()
    for ours in (answers, again.answers):
        job.require_equal(ours, theirs.answers)

    label, peer = f"Sampling with the model loaded: {described(answers)}", "`model.generate`, batches of"
    yield Line(label, Timing(again.seconds), f"{peer} {theirs.setting['batch']}", Timing(theirs.seconds), "2x")
    yield Line("The same as a whole `eval`", command, "that script", theirs.process)


def _write_tasks(file: Path, prompts: int) -> None:
    """A task that comes round again gets a number in front, so that no two prompts share their work."""
    lines = data_file("text/self_instruct_chat.jsonl").read_text("utf-8").splitlines()
    asked = [next(turn["content"] for turn in json.loads(line)["messages"] if turn["role"] == "user") for line in lines]
    tasks = [task for task in asked if len(task) <= LONGEST_PROMPT]
    with file.open("w") as out:
        for number, task in enumerate(islice(cycle(tasks), prompts)):
            content = task if number < len(tasks) else f"{number}. {task}"
            out.write(json.dumps({"messages": [{"role": "user", "content": content}]}) + "\n")


def _best_peer(job: Job, work: Path) -> Sampled:
    """Double the batch while that helps, and halve it if the first size was the best. Each is a whole script's run."""
    runs: dict[int, Sampled] = {}

    def improves(size: int) -> bool:
        runs[size] = job.peer(work, "generate", {"batch": size})
        return best() == size

    def best() -> int:
        return min(runs, key=lambda size: runs[size].seconds)

    size = FIRST_BATCHES[len(job.prompts) > PROMPTS]
    while improves(size) and size < len(job.prompts):
        size *= 2
    while (smaller := best() // 2) and smaller not in runs:
        improves(smaller)
    return runs[best()]
