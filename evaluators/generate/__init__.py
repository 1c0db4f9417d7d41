"""Sample answers to prompts, each from a seed of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from artifactstore.plugin import Chunk, Finished, Inputs, ModelFiles, Plan, ResultSource, Summary
from artifactstore.slices.text_tokens import TextParams, tokenise_text, vocabulary_size
from artifactstore.text import count, reasons
from artifactstore.token_table import TokenRow
from evaluators.engine.sample_text import end_tokens, unapplied_settings
from evaluators.generate.answers import Extractor
from evaluators.generate.drawing import Params, Request, draw_chunk
from evaluators.generate.sample_summary import measures_of, summarise_samples
from evaluators.paired import gateable
from evaluators.reproducible import Reproduction
from evaluators.whole_rows import token_rows
from manifests.errors import BadInputError
from manifests.rows import Row
from manifests.samples import Answer, origin_of
from manifests.spec import Cell

EXAMPLE = """\
[models]  # each answers every prompt
baseline = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
# tuned = { base = "baseline", adapter = "adapters/r16" }

[slices.problems]
source = "problems.jsonl"  # with a column prompt, or messages
# template = "Solve {{ question }}"  # or a Jinja file: makes each prompt from the row's columns
# chat = true                        # give each prompt as a user's turn, through the chat template
# gold = "answer"                    # the right answers, for `extract` under [params]
# shots = { source = "train.jsonl", n = 5 }
# keep = ["answer"]                  # columns to copy into samples.jsonl, for a checker

# A correction round asks again where no sample was accepted:
# source = "round0.spec.json"
# verdicts = "verdicts0.jsonl"  # id, sample, accepted, feedback
# template = "{{ prompt }}{{ completion }} is wrong: {{ feedback }}"
"""


@dataclass
class _Demand:
    """What one token table asks for."""

    rows: int = 0  # that are not skipped
    tokens: int = 0  # at most
    clipped: int = 0
    skips: Counter[str] = field(default_factory=Counter)


def plan(inputs: Inputs, params: Params) -> Plan:
    """Tells the approver how much may be drawn, what will be skipped, and what is not applied."""
    from evaluators.engine.survey import survey

    _require_prompts(inputs)
    gold_notes = list(_gold_notes(inputs, params))
    models = survey(inputs.models, params.dtype)
    tokenised = tokenise_text(inputs, TextParams.of(params), prompts_only=True)
    for model in inputs.models:
        _require_usable(model, tokenised.tokenizers[model.name], params)
    context, _ = models.windows(params.context, None)
    params = replace(params, chat_template=tokenised.params.chat_template, context=context)
    demands = {}
    cells = []
    for model in inputs.models:
        for name in inputs.slices:
            tokens = tokenised.tokens[model.name, name]
            if tokens.artifact not in demands:
                demands[tokens.artifact] = _demand(name, token_rows(inputs, tokens), params)
            demand = demands[tokens.artifact]
            chunk_rows = max(1, params.chunk_samples * tokens.rows // (params.n * demand.rows))
            cells.append(Cell((model.name,), name, tokens, chunk_rows))
    asked = [demands[cell.tokens.artifact] for cell in cells]
    notes = [*tokenised.notes, *_demand_notes(asked, params), *gold_notes]
    caveats = list(_demand_caveats(asked, params))
    caveats += [
        each for model in inputs.models for each in _model_caveats(model, tokenised.tokenizers[model.name], params)
    ]
    measures = measures_of(params)
    judged = gateable(measures, measures if len(inputs.models) > 1 else [])
    return Plan(cells, params, judged, notes, memory_bytes=models.memory_bytes(cells), caveats=caveats)


def _require_prompts(inputs: Inputs) -> None:
    for name in inputs.slices:
        if isinstance(origin_of(next(inputs.rows(name)).columns), Answer):
            raise BadInputError(
                f"Slice {name} holds answers that were already sampled, not prompts",
                hint="For a correction round, give the slice `verdicts` and a `template`.",
            )


def _gold_notes(inputs: Inputs, params: Params) -> Iterator[str]:
    for name in inputs.slices:
        if params.extract:
            Extractor(params.extract).right_answers(name, inputs.rows(name))
        elif (first := next(inputs.rows(name))).gold is not None and not first.shots:
            yield f"Without `extract` under [params], no sample is checked against the `gold` of {name}."
    if params.extract and params.temperature:
        yield f"Accuracy is that of samples at temperature {params.temperature:g}; 0 gives greedy answers."


def _require_usable(model: ModelFiles, tokenizer: Any, params: Params) -> None:
    if params.extract and tokenizer is None:
        raise BadInputError(f"`extract` reads text, and {model.name} has no tokenizer", hint="Give it a `tokenizer`.")
    for stop in params.stop:
        if isinstance(stop, str) and tokenizer is None:
            raise BadInputError(f"`stop` has {stop!r:.80}, and {model.name} has no tokenizer", hint="Give token ids.")
        if isinstance(stop, int) and 0 < (size := vocabulary_size(model)) <= stop:
            raise BadInputError(
                f"`stop` has {stop}, and the vocabulary of {model.name} has ids 0 to {size - 1}", hint="Correct it."
            )


def _demand(slice_name: str, rows: Iterator[TokenRow], params: Params) -> _Demand:
    demand = _Demand()
    for request in (Request.of(row, params) for row in rows):
        if request.skip:
            demand.skips[f"because {request.skip}"] += params.n
        else:
            demand.rows += 1
            demand.tokens += request.cap * params.n
            demand.clipped += params.n * (request.cap < params.max_new_tokens)
    if not demand.rows:
        raise BadInputError(
            f"Slice {slice_name} leaves nothing to draw{reasons(demand.skips)}",
            hint='Shorten the prompts, raise `trajectory_cap`, or set `no_feedback = "fresh"`, as the reasons say.',
        )
    return demand


def _demand_notes(demands: Sequence[_Demand], params: Params) -> Iterator[str]:
    samples, tokens = params.n * sum(demand.rows for demand in demands), sum(demand.tokens for demand in demands)
    yield f"It draws {count(samples, 'sample')}, of at most {count(tokens, 'token')} in all."
    for reason, number in sorted(sum((demand.skips for demand in demands), Counter[str]()).items()):
        yield f"It skips {count(number, 'sample')} {reason}."


def _demand_caveats(demands: Sequence[_Demand], params: Params) -> Iterator[str]:
    if clipped := sum(demand.clipped for demand in demands):
        yield f"The context or the trajectory cap leaves {count(clipped, 'sample')} less than `max_new_tokens`."
    if params.temperature == 0 and params.n > 1:
        yield f"At temperature 0, a prompt's {params.n:,} samples are all the same."


def _model_caveats(model: ModelFiles, tokenizer: Any, params: Params) -> Iterator[str]:
    stops = end_tokens(model, tokenizer, params.stop)
    end = getattr(tokenizer, "eos_token_id", None)
    if not stops and not params.stop:
        yield f"{model.name} has no end token, so each of its samples runs to the cap. `stop` names one."
    elif end is not None and end not in stops and tokenizer.eos_token not in params.stop:
        yield f"{model.name} does not stop at its tokenizer's end token, {end}. `stop = [{end}]` would add it."
    if ignored := unapplied_settings(model):
        yield f"The generation config of {model.name} sets {', '.join(ignored)}, which is not applied."


def compute(chunk: Chunk, params: Params) -> pa.Table:
    return draw_chunk(chunk, params)


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_samples(finished, params)


def result_rows(source: ResultSource) -> Iterator[Row]:
    from evaluators.generate.sampled_rows import rows_from_samples

    return rows_from_samples(source)


def reproduction(params: Params) -> Reproduction:
    from evaluators.generate.stored_samples import StoredSamples

    return StoredSamples(params)
