"""Runs lm-eval's side of a task in a child process: at `prepare` to make the slice, and at the end to get its figures.

A document is a row. Its text is its question and right answer, which the held-out audit and the report read, and its
requests are in a column.
"""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from artifactstore.plugin import DatasetPart, TaskSource
from artifactstore.progress import track
from evaluators.harness import child
from evaluators.harness.catalogue import Catalogue, Config, tasks_folder
from evaluators.harness.child import Document, Figures, Job, Outcome, Requests
from evaluators.harness.measures import Corpus, columns_of, measures_of
from manifests.digest import digest_of
from manifests.errors import ArtstoreError, BadInputError
from manifests.rows import Row
from manifests.spec import BY_TASK, Task

REQUESTS = "requests"  # the column
SEEDS = {"random": 0, "numpy": 1234, "fewshot": 1234}  # lm-eval's defaults

# The child gets no other variable, and so no token or key.
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "NLTK_DATA", "PYTHONHOME", "PYTHONPATH")
_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_TOKEN_PATH": os.devnull,
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
    "DISABLE_MULTIPROC": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",  # a prompt may list a set
    "CUDA_VISIBLE_DEVICES": "",
}
_catalogue = cache(Catalogue)


def record(source: TaskSource) -> tuple[Task, Iterator[Row]]:
    recipe, selection = source.recipe, _catalogue(tasks_folder()).select(source.recipe.task)
    data = source.datasets(_dataset_parts(selection.tasks.values()))
    task = Task(recipe.task, version("lm_eval"), selection.files, data, recipe.shots, recipe.first, recipe.chat, SEEDS)
    with track(f"Recording the requests of {task.name}", None, "documents"):
        problem = _run(task, {repo: source.files(digest) for repo, digest in data.items()}, source.scratch)
    if problem.error:
        hint = "Check that `source` is a whole copy of the task's dataset repo, with its README.md."
        raise BadInputError(f"The task `{task.name}` cannot be run: {problem.error}", problem.hint or hint)
    figures = _figures(source.scratch, 0)
    measures = measures_of([columns_of(figures)])
    if not measures:
        raise BadInputError(f"The task `{task.name}` has no metric that is a number", "Choose another task.")
    shots = {name: figures.results["n-shot"][name] for name in figures.results["configs"]}
    with_intervals = tuple(each.name for each in measures if not isinstance(each, Corpus))
    task = msgspec.structs.replace(task, parts=shots, metrics=with_intervals)
    return task, _rows(source.scratch / child.DOCUMENTS)


def _dataset_parts(configs: Iterable[Config]) -> dict[str, list[DatasetPart]]:
    parts = defaultdict(list)
    for config in configs:
        options = config.get("dataset_kwargs") or {}
        part = DatasetPart(config.get("dataset_name"), options.get("data_files"), options.get("revision"))
        parts[config["dataset_path"]].append(part)
    return parts


def _rows(file: Path) -> Iterator[Row]:
    for each in child.read_lines(file, Document):
        content: dict[str, Any] = {"prompt": each.question, "completion": each.answer}
        if any(isinstance(context, child.Chat) for context in each.requests.contexts):
            turns = zip(("user", "assistant"), content.values(), strict=True)
            content = {"messages": tuple({"role": role, "content": text} for role, text in turns)}
        columns, by = {REQUESTS: msgspec.to_builtins(each.requests)}, {BY_TASK: each.task}
        yield Row(f"{each.task}/{each.number}", **content, columns=columns, by=by)


def document_of(row_id: str) -> child.Place:
    task, _, number = row_id.rpartition("/")
    return task, int(number)


def requests_of(row: Row) -> Requests:
    return msgspec.convert(row.columns[REQUESTS], Requests)


def replay(
    task: Task, data: Mapping[str, Path], rows: Iterable[Row], responses: Sequence[Iterable[Any]], scratch: Path
) -> list[Figures]:
    """Each model's figures. `responses` has for each model and row a list, or the scores of a text in its place."""
    _require_as_recorded(task)
    _write_lines(scratch / child.DOCUMENTS, (Document(*document_of(row.id), requests_of(row)) for row in rows))
    files = [scratch / f"responses-{number}.jsonl" for number in range(len(responses))]
    for file, lines in zip(files, responses, strict=True):
        _write_lines(file, lines)
    if (problem := _run(task, data, scratch, list(map(str, files)))).error:
        raise ArtstoreError(f"The task `{task.name}` cannot be summarised: {problem.error}", problem.hint)
    return [_figures(scratch, number) for number in range(len(files))]


def _require_as_recorded(task: Task) -> None:
    folder = tasks_folder()
    hint = "Install the same lm-eval, or prepare the recipe again. Finished chunks are reused."
    if (installed := version("lm_eval")) != task.version:
        raise ArtstoreError(f"The spec was prepared with lm-eval {task.version}, and here it is {installed}", hint)
    for path, digest in task.files.items():
        if not (folder / path).is_file() or digest_of((folder / path).read_bytes()) != digest:
            raise ArtstoreError(f"lm-eval's file {path} has changed since the spec was prepared", hint)


def _run(task: Task, data: Mapping[str, Path], scratch: Path, responses: list[str] | None = None) -> Outcome:
    """Each run has a new cache, since a task that shuffles gives other requests when `datasets` remembers a step."""
    files = [str(tasks_folder() / path) for path in task.files if path.endswith(".yaml")]
    folders = {repo: str(folder.absolute()) for repo, folder in data.items()}
    job = Job(task.name, files, folders, task.shots, task.first, task.chat, task.seeds, responses)
    (scratch / child.JOB).write_bytes(msgspec.json.encode(job))
    place = str(scratch.absolute())
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    done = subprocess.run(
        [sys.executable, "-P", child.__file__, place],
        cwd=scratch,
        env=inherited | _SETTINGS | {"HF_HOME": place, "TMPDIR": place},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    if not (scratch / child.OUTCOME).exists():  # killed, or out of memory or disk space, so worth another attempt
        raise ChildProcessError(f"lm-eval ended with {done.returncode}: {done.stderr[-500:].decode(errors='replace')}")
    return msgspec.json.decode((scratch / child.OUTCOME).read_bytes(), type=Outcome)


def _figures(scratch: Path, model: int) -> Figures:
    return msgspec.msgpack.decode(child.figures_file(scratch, model).read_bytes(), type=Figures)


def _write_lines(file: Path, values: Iterable[Any]) -> None:
    with file.open("wb") as out:
        out.writelines(msgspec.json.encode(each) + b"\n" for each in values)
