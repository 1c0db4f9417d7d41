"""The process in which lm-eval runs: `child.py FOLDER`, which holds the job and receives the outcome.

To record, a stand-in model notes each document's requests. To replay, the requests are built again and must be the
same, and each model's responses go through lm-eval's own filters, metrics and groups. A chat is recorded as its turns,
so one record serves every template.

This file is run by its path and imports nothing of artstore's. It opens no connection and starts no program.
"""

import json
import math
import random
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NoReturn

import msgspec

JOB, DOCUMENTS, OUTCOME = "job.json", "documents.jsonl", "outcome.json"
BOOTSTRAPS = 1000  # for lm-eval's own standard errors of corpus metrics; its 100,000 can take hours

_TURNS = "\0turns:"
_FORBIDDEN = ("socket.connect", "socket.getaddrinfo", "socket.sendto", "subprocess.Popen", "os.system", "os.exec")

Place = tuple[str, int]  # a task, and a document's number in it


class Job(msgspec.Struct):
    task: str
    files: list[str]  # the YAML of the task and of its members
    datasets: dict[str, str]  # a folder for each repo
    shots: int | None
    first: int | None
    chat: bool
    seeds: dict[str, int]
    responses: list[str] | None = None  # to replay: for each model a file, with a line for each of `DOCUMENTS`


class Chat(msgspec.Struct):
    turns: list[dict[str, str]]
    answered: bool  # the last turn is the start of the answer, and is to be continued


class Generation(msgspec.Struct):
    until: list[str]
    max_gen_toks: int
    temperature: float  # 0 is greedy
    top_p: float
    repeats: int


class Requests(msgspec.Struct, omit_defaults=True):
    """One document's. With neither `continuations` nor `generation`, its one context is a text to score whole."""

    contexts: list[str | Chat]
    continuations: list[tuple[int, str]] = []  # each after the context of this number
    generation: Generation | None = None


class Document(msgspec.Struct):
    task: str
    number: int
    requests: Requests
    question: str = ""  # without shots
    answer: str = ""


class Metric(msgspec.Struct):
    """One of lm-eval's figures, as a sum over documents where it is one."""

    kind: Literal["mean", "perplexity", "corpus"]  # for a perplexity, the sums give its log
    higher_is_better: bool | None
    by_task: dict[str, float]  # lm-eval's own figure
    shares: dict[str, float]  # how much each task counts in the figure of the whole
    terms: dict[str, dict[int, tuple[float, float]]]  # by task and document: what it adds above and below the line


class Figures(msgspec.Struct):
    """Of one model."""

    results: dict[str, Any]  # lm-eval's results JSON
    metrics: dict[str, Metric]
    pooled: bool  # lm-eval has no figure for the whole, so all documents count alike


class Outcome(msgspec.Struct):
    error: str = ""
    hint: str = ""


class Refusal(BaseException):
    """No `Exception`, since lm-eval would log it and go on."""


def figures_file(folder: Path, model: int) -> Path:
    return folder / f"figures-{model}.msgpack"


def _shut_off(job: Job) -> None:
    def forbid(event: str, arguments: object) -> None:
        if event in _FORBIDDEN:
            raise PermissionError(f"A task runs offline and starts no program ({event})")

    def download_metric(name: str, *arguments: object, **options: object) -> NoReturn:
        raise Refusal(f"the code of its metric `{name}` would be downloaded", "Choose another task.")

    sys.addaudithook(forbid)
    sys.modules["evaluate"] = stand_in = module_from_spec(ModuleSpec("evaluate", None))
    vars(stand_in).update(load=download_metric)

    import datasets

    def load_pinned(path: str, *arguments: Any, revision: object = None, **options: Any) -> Any:
        if path not in job.datasets:
            raise Refusal(f"its code loads the dataset {path}, which its YAML does not name", "Choose another task.")
        return load_dataset(job.datasets[path], *arguments, **options)

    load_dataset, datasets.load_dataset = datasets.load_dataset, load_pinned


def _load_tasks(job: Job) -> Any:
    """What `simple_evaluate` does before it evaluates. That would also index every task, and describe this machine."""
    import numpy as np
    from lm_eval import utils
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import TaskIndex
    from lm_eval.tasks._yaml_loader import load_yaml

    utils.env.from_string = cache(utils.env.from_string)  # it would compile a template each time that it fills one in
    manager = TaskManager(include_defaults=False)
    for file in map(Path, job.files):
        if {"task", "group"} & (config := load_yaml(file, resolve_func=False)).keys():
            TaskIndex.process_cfg(config, file, manager.task_index)
    random.seed(job.seeds["random"])
    np.random.seed(job.seeds["numpy"])
    loaded = manager.load([job.task])
    for task in loaded["tasks"].values():
        own = task.get_config("num_fewshot")
        task.set_config(key="num_fewshot", value=(own or 0) if job.shots is None or own == 0 else job.shots)
        task.set_fewshot_seed(seed=job.seeds["fewshot"])
    return loaded


def _as_turns(turns: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    return _TURNS + msgspec.json.encode(Chat(turns, not add_generation_prompt)).decode()


def _build_requests(job: Job, loaded: Any) -> dict[Place, list[Any]]:
    """All before any is read, so that a task which draws random numbers draws those that it would under lm-eval."""
    found = defaultdict(list)
    for name, task in loaded["tasks"].items():
        task.build_all_requests(
            limit=job.first,
            apply_chat_template=job.chat,
            fewshot_as_multiturn=job.chat,
            chat_template=_as_turns if job.chat else None,
        )
        for each in task.instances:
            found[name, each.doc_id].append(each)
    return dict(found)


def _requests_of(instances: list[Any]) -> Requests:
    from lm_eval.models.utils import normalize_gen_kwargs

    first, texts = instances[0], list(dict.fromkeys(each.args[0] for each in instances))
    requests = Requests(
        [msgspec.json.decode(t[len(_TURNS) :], type=Chat) if t.startswith(_TURNS) else t for t in texts]
    )
    if first.request_type == "loglikelihood":
        requests.continuations = [(texts.index(each.args[0]), each.args[1]) for each in instances]
    elif first.request_type == "generate_until":
        given = normalize_gen_kwargs(first.args[1])
        temperature = float(given.get("temperature", 0)) if given["do_sample"] else 0.0
        until = [each for each in given["until"] if each]
        requests.generation = Generation(
            until, given["max_gen_toks"], temperature, float(given.get("top_p", 1)), first.repeats
        )
    return msgspec.convert(msgspec.to_builtins(requests), Requests)  # a task may give a number where text belongs


def _question_and_answer(task: Any, doc: Any) -> tuple[str, str]:
    question, answer = task.doc_to_text(doc), task.doc_to_target(doc)
    choices = dict(enumerate(task.doc_to_choice(doc))) if task.config.doc_to_choice is not None else {}
    if task.multiple_input:
        return str(choices.get(question, "")), str(answer)
    answer = next(iter(answer), "") if isinstance(answer, list) else answer
    return str(question), str(choices.get(answer, answer) if isinstance(answer, int) else answer)


def _record(job: Job, loaded: Any, folder: Path) -> None:
    """Also goes through the metrics once, with made-up responses, to learn their names and that they work offline."""
    responses = {}
    with (folder / DOCUMENTS).open("wb") as out:
        for (name, number), instances in _build_requests(job, loaded).items():
            texts = _question_and_answer(loaded["tasks"][name], instances[0].doc)
            document = Document(name, number, _requests_of(instances), *texts)
            out.write(msgspec.json.encode(document) + b"\n")
            responses[name, number] = _made_up(document)
    _keep_only(loaded, responses)
    figures_file(folder, 0).write_bytes(msgspec.msgpack.encode(_evaluate(job, loaded, responses, bootstraps=0)))


def _made_up(document: Document) -> list[Any]:
    requests = document.requests
    if requests.generation:
        return [document.answer] * requests.generation.repeats
    choices = len(requests.continuations) or 1
    return [(-1.0 - (document.number + each) % choices, False) for each in range(choices)]


def _replay(job: Job, loaded: Any, folder: Path) -> None:
    built, places = _build_requests(job, loaded), []
    for document in read_lines(folder / DOCUMENTS, Document):
        places.append(place := (document.task, document.number))
        if place not in built or _requests_of(built[place]) != document.requests:
            raise Refusal(
                f"the requests of document {document.number} of {document.task} are not those that were scored",
                "Prepare the recipe again. If that does not help, the task is not the same twice and cannot be used.",
            )
    _keep_only(loaded, set(places))
    for model, file in enumerate(job.responses or ()):
        lines = dict(zip(places, read_lines(Path(file), list | dict), strict=True))
        for name, task in loaded["tasks"].items():
            _use_scores(task, {id(each.doc): lines[name, each.doc_id] for each in task.instances})
        responses = {place: [""] if isinstance(line, dict) else line for place, line in lines.items()}
        figures_file(folder, model).write_bytes(msgspec.msgpack.encode(_evaluate(job, loaded, responses, BOOTSTRAPS)))


def _use_scores(task: Any, lines: dict[int, Any]) -> None:
    """A document whose line has scores in place of its text gets those. lm-eval judges it once for each filter."""
    filters = {doc: iter(task._filters) for doc, line in lines.items() if isinstance(line, dict)}

    def process_results(doc: Any, responses: Any) -> dict[str, Any]:
        scores: dict[str, Any] = type(task).process_results(task, doc, responses)
        if id(doc) not in filters:
            return scores
        ending = f",{next(filters[id(doc)]).name}".removesuffix(",none")
        given = {name: lines[id(doc)].get(name + ending, score) for name, score in scores.items()}
        return {name: math.nan if score is None else score for name, score in given.items()}

    task.process_results = process_results


def read_lines(file: Path, kind: Any) -> Iterator[Any]:
    with file.open("rb") as lines:
        yield from map(msgspec.json.Decoder(kind).decode, lines)


def _keep_only(loaded: Any, documents: Container[Place]) -> None:
    """Fixes each task's requests as they are built. Those left out were built too, since they use up random shots."""
    for name, task in list(loaded["tasks"].items()):
        task._instances = [each for each in task.instances if (name, each.doc_id) in documents]
        task.build_all_requests = partial(_forget_responses, task)
        task.doc_iterator = partial(_documents_of, task)
        if not task.instances:
            del loaded["tasks"][name]


def _forget_responses(task: Any, **settings: object) -> None:
    for each in task.instances:
        each.resps, each.filtered_resps = [], {}


def _documents_of(task: Any, **settings: object) -> Iterator[tuple[int, Any]]:
    return iter({each.doc_id: each.doc for each in task.instances}.items())


def _evaluate(job: Job, loaded: Any, responses: dict[Place, list[Any]], bootstraps: int) -> Figures:
    from lm_eval.evaluator import evaluate

    names = {id(each): name for name, task in loaded["tasks"].items() for each in task.instances}

    def respond(form: Callable[[Any], Any], instances: list[Any]) -> list[Any]:
        found: list[Any] = []
        for document, own in groupby(instances, key=lambda each: (names[id(each)], each.doc_id)):
            repeats = len(list(own)) // len(responses[document])  # of a likelihood, which is the same each time
            found += [form(each) for each in responses[document] for _ in range(repeats)]
        return found

    forms: dict[str, Any] = {"loglikelihood": tuple, "loglikelihood_rolling": itemgetter(0), "generate_until": str}
    model = types.SimpleNamespace(rank=0, world_size=1, **{name: partial(respond, f) for name, f in forms.items()})
    results = evaluate(model, loaded, bootstrap_iters=bootstraps)
    metrics = _metrics(loaded["tasks"], results, results.pop("samples"))
    pooled = len(loaded["tasks"]) > 1 or job.task in loaded["groups"]
    if whole := _aggregated(loaded["groups"].get(job.task), results, metrics):
        metrics, pooled = whole, False
    return Figures(_published(job, results), metrics, pooled)


def _metrics(tasks: dict[str, Any], results: Any, samples: dict[str, list[Any]]) -> dict[str, Metric]:
    """Those that are numbers. One that some task does not sum over its documents is a corpus metric in all."""
    metrics: dict[str, Metric] = {}
    for name, task in tasks.items():
        values = defaultdict(list)
        for sample in samples[name]:
            for metric in sample["metrics"]:
                values[metric, sample["filter"]].append((sample["doc_id"], sample[metric]))
        for (metric, filter_name), items in values.items():
            key, own = f"{metric},{filter_name}", results["results"][name]
            if not isinstance(own[key], str) and hasattr(own[key], "__float__"):
                kind, term = _as_sum(task.aggregation().get(metric))
                found = metrics.setdefault(key, Metric(kind, task.higher_is_better().get(metric), {}, {}, {}))
                found.kind = kind if kind == found.kind else "corpus"
                found.by_task[name], found.shares[name] = float(own[key]), own["sample_len"]
                found.terms[name] = {number: term(value) for number, value in items}
    return metrics


def _as_sum(aggregation: Any) -> tuple[Any, Callable[[Any], tuple[float, float]]]:
    from lm_eval.api import metrics

    forms: dict[Any, tuple[str, Callable[[Any], tuple[float, float]]]] = {
        metrics.mean: ("mean", lambda value: (float(value), 1.0)),
        metrics.nanmean: ("mean", lambda value: (0.0, 0.0) if math.isnan(value) else (float(value), 1.0)),
        metrics.bits_per_byte: ("mean", lambda pair: (-pair[0] / math.log(2), float(pair[1]))),
        metrics.perplexity: ("perplexity", lambda value: (-float(value), 1.0)),
        metrics.weighted_perplexity: ("perplexity", lambda pair: (-float(pair[0]), float(pair[1]))),
    }
    return forms.get(aggregation or metrics.mean, ("corpus", lambda value: (0.0, 1.0)))


def _aggregated(group: Any, results: Any, metrics: dict[str, Metric]) -> dict[str, Metric]:
    """The metrics that a group aggregates, with its weights."""
    found = {}
    for rule in getattr(group, "aggregate_metric_list", None) or ():
        for key in metrics:
            if key.rpartition(",")[0] == rule.metric and key in results["results"][group.name]:
                shares = metrics[key].shares if rule.weight_by_size else dict.fromkeys(metrics[key].shares, 1.0)
                found[key] = msgspec.structs.replace(metrics[key], shares=shares)
    return found


def _published(job: Job, results: dict[str, Any]) -> dict[str, Any]:
    """Without paths, or the addresses at which functions lie."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", type(value).__name__)

    import lm_eval

    for config in results["configs"].values():
        config.get("metadata", {}).pop("config_source", None)
    seeds = {f"{name}_seed": seed for name, seed in job.seeds.items()}
    results["config"] = {"limit": job.first, "bootstrap_iters": BOOTSTRAPS, **seeds}
    results |= {"lm_eval_version": lm_eval.__version__, "fewshot_as_multiturn": job.chat}
    return dict(json.loads(re.sub(r" at 0x[0-9a-f]+>", ">", json.dumps(results, default=plain))))


def _main(folder: Path) -> None:
    job, outcome = msgspec.json.decode((folder / JOB).read_bytes(), type=Job), Outcome()
    try:
        _shut_off(job)
        (_record if job.responses is None else _replay)(job, _load_tasks(job), folder)
    except Refusal as refusal:
        outcome = Outcome(*refusal.args)
    except ImportError as error:
        outcome = Outcome(f"it needs another package: {error}", "Install that, and run the command again.")
    except Exception as error:
        outcome = Outcome(f"lm-eval failed with {type(error).__name__}: {error!s:.500}")
    (folder / OUTCOME).write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
