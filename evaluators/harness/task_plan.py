"""Plans a cell for each model and task, and tells the approver where a figure will not be the one that others quote."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from msgspec.structs import replace

from artifactstore.plugin import Inputs, ModelFiles, Plan, cell
from artifactstore.slices.text_tokens import TextParams, tokenise_text
from artifactstore.text import count, listed
from evaluators.engine.pieces import common_length
from evaluators.engine.sample_text import unapplied_settings
from evaluators.harness.encoding import RequestEncoder
from evaluators.harness.responses import DEFAULT_CONTEXT, GENERATION, Params
from evaluators.likelihoods import SHARED
from evaluators.whole_rows import token_rows
from manifests.errors import BadInputError
from manifests.spec import Cell, Task, Tokens

CHUNK_SAMPLES = 256
_LEAST_COST = 1 / 16  # of a line's tokens, however many it shares, since a chunk holds them all in memory


@dataclass
class _Demand:
    """What one token table asks for."""

    needs: list[int] = field(default_factory=list)  # the context for each line's longest request
    cost: float = 0.0  # tokens, without those that the line before has too
    repeats: int = 0  # the most; 0 if nothing is generated
    longest_answer: int = 0
    draws: bool = False  # at random


def plan_tasks(inputs: Inputs, params: Params) -> Plan:
    from evaluators.engine.survey import survey

    tasks = _tasks(inputs)
    models = survey(inputs.models, params.dtype)
    models.windows(params.context, None)  # refuses more than some model reads
    reading = TextParams(chat_template=params.chat_template, chat_template_kwargs=params.chat_template_kwargs)
    tokenised = tokenise_text(inputs, reading, around=partial(RequestEncoder, max_gen_toks=params.max_gen_toks))
    tables = {tokens.artifact: tokens for tokens in tokenised.tokens.values()}
    demands = {digest: _demand(inputs, tokens) for digest, tokens in tables.items()}
    cells, models_of = [], defaultdict(list)
    for model in inputs.models:
        context = params.context or models.outlines[model.name].context or DEFAULT_CONTEXT
        for name in inputs.slices:
            tokens = tokenised.tokens[model.name, name]
            cells.append(_cell(model.name, name, tokens, demands[tokens.artifact]))
            for caveat in _cell_caveats(model, name, demands[tokens.artifact], context):
                models_of[caveat].append(model.name)
    caveats = [caveat for name, task in tasks.items() for caveat in _task_caveats(name, task)]
    caveats += [f"For {listed(list(dict.fromkeys(names)))}, {caveat}." for caveat, names in models_of.items()]
    if params.max_gen_toks:
        if not any(demand.repeats for demand in demands.values()):
            raise BadInputError("`max_gen_toks` would have no effect, since no task generates", hint="Remove it.")
        caveats.append(f"At most {count(params.max_gen_toks, 'token')} are generated, whatever a task's own limit.")
    prefixes = ("delta_", "") if len(inputs.models) > 1 else ("",)
    return Plan(
        cells,
        replace(params, chat_template=tokenised.params.chat_template),
        gateable={name: [start + each for start in prefixes for each in task.metrics] for name, task in tasks.items()},
        notes=[*(_described(name, task) for name, task in tasks.items()), *tokenised.notes],
        memory_bytes=models.memory_bytes(cells),
        caveats=caveats,
    )


def _tasks(inputs: Inputs) -> dict[str, Task]:
    tasks = {}
    for name in inputs.slices:
        if (task := inputs.task(name)) is None:
            hint = 'Give it one, such as `task = "arc_easy"`. For questions of your own, use the evaluator `choice`.'
            raise BadInputError(f"Slice {name} names no `task`", hint)
        tasks[name] = task
    return tasks


def _demand(inputs: Inputs, tokens: Tokens) -> _Demand:
    demand, before = _Demand(), None
    for line in token_rows(inputs, tokens):
        length = len(line.tokens)
        demand.cost += max(length - (common_length(before.tokens, line.tokens) if before else 0), length * _LEAST_COST)
        before = line
        if generation := line.columns.get(GENERATION):
            demand.needs.append(length + generation["max_gen_toks"])
            demand.repeats = max(demand.repeats, generation["repeats"])
            demand.longest_answer = max(demand.longest_answer, generation["max_gen_toks"])
            demand.draws |= generation["temperature"] > 0
        elif line.spans[0][0] > 1:  # a text after a start token alone is read in windows, and loses nothing
            ends = [line.columns[SHARED], *(end for _, end in line.spans)]
            demand.needs.append(ends[0] + max(end - start for start, end in pairwise(ends)) - 1)
    return demand


def _cell(model: str, name: str, tokens: Tokens, demand: _Demand) -> Cell:
    if demand.repeats:
        return Cell((model,), name, tokens, max(1, CHUNK_SAMPLES // demand.repeats))
    return cell([model], name, tokens, demand.cost / tokens.rows)


def _cell_caveats(model: ModelFiles, name: str, demand: _Demand, context: int) -> Iterator[str]:
    """Each is said once, of all the models that it holds for."""
    if demand.longest_answer >= context:
        raise BadInputError(
            f"Slice {name} generates up to {demand.longest_answer:,} tokens, and {model.name} reads only {context:,}",
            hint="Set a lower `max_gen_toks` under [params].",
        )
    if cut := sum(need > context for need in demand.needs):
        yield f"the start is cut from {count(cut, 'document')} of {name} to fit {context:,} tokens, as under lm-eval"
    if demand.draws:
        yield f"{name} is sampled at random, so it differs by chance from lm-eval's, which may also apply a top-k"
    if demand.repeats and (ignored := unapplied_settings(model)):
        yield f"the generation config sets {listed(ignored)}, which lm-eval applies and this does not"


def _task_caveats(name: str, task: Task) -> Iterator[str]:
    if task.shots is not None and (fixed := [part for part, shots in task.parts.items() if shots != task.shots]):
        yield f"In {name}, lm-eval runs {listed(fixed)} with no shots, whatever `shots` says."


def _described(name: str, task: Task) -> str:
    shots = sorted(set(task.parts.values()))
    words = [f"{name} is `{task.name}` of lm-eval {task.version}"]
    words += [count(len(task.parts), "task")] if len(task.parts) > 1 else []
    words += [count(shots[0], "shot") if len(shots) == 1 else f"{shots[0]} to {shots[-1]} shots"]
    words += [f"the first {count(task.first, 'document')}{' of each' * (len(task.parts) > 1)}"] if task.first else []
    return ", ".join([*words, *(["as chat"] if task.chat else []), f"on {listed(list(task.data))}."])
