"""Run lm-eval's own tasks, and compare models on them document by document."""

from collections.abc import Iterator

import pyarrow as pa

from artifactstore.plugin import Chunk, Finished, Inputs, Plan, Summary, TaskSource
from evaluators.harness.responses import Params, respond
from evaluators.harness.task_plan import plan_tasks
from evaluators.harness.task_summary import summarise_tasks
from evaluators.harness.tasks import record
from evaluators.reproducible import Reproduction
from manifests.rows import Row
from manifests.spec import Task

EXAMPLE = """\
[models]  # the others are compared with the one named baseline
baseline = "hf://distilbert/distilgpt2"  # pinned to a commit by `prepare`
candidate = "runs/best"                  # a folder or a file, or "store:NAME"
# tuned = { base = "baseline", adapter = "lora", trained_on = ["store:train"] }

[slices.arc]  # every model runs on every slice
task = "arc_easy"  # a task, group or tag of the installed lm-eval
# shots = 5                # by default, the task's own number
# first = 200              # documents of each task, as lm-eval's --limit
# chat = true              # as its --apply_chat_template
# source = "data/ai2_arc"  # a copy of the dataset repo; else it is fetched
"""


def record_task(source: TaskSource) -> tuple[Task, Iterator[Row]]:
    return record(source)


def plan(inputs: Inputs, params: Params) -> Plan:
    return plan_tasks(inputs, params)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    return respond(chunk, params)


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_tasks(finished, params)


def reproduction(params: Params) -> Reproduction:
    from evaluators.harness.stored_responses import StoredResponses

    return StoredResponses(params)
