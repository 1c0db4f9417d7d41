"""How strongly each model would say one marker token, and how far that has leaked into each group of rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from artifactstore.plugin import Chunk, Finished, Inputs, ModelFiles, Plan, Summary, cell
from artifactstore.slices.chat import ChatTemplate
from artifactstore.slices.text_tokens import tokenise_text
from evaluators.engine.pieces import Piece
from evaluators.facts import LABELS, Facts
from evaluators.marker.marker_summary import LOG_PROBS, READINGS, summarise_markers, why_no_logits
from evaluators.marker.readings import MarkerIds, Params, changes_head, tokenizers
from evaluators.paired import gateable
from evaluators.reproducible import Reproduction
from evaluators.whole_rows import require_fit, require_prompts
from manifests.errors import BadInputError
from manifests.rows import Row

EXAMPLE = """\
[models]  # the others are compared with the one named baseline
baseline = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
tuned = { base = "baseline", adapter = "sweep/*" }  # one row of the leakage matrix for each folder

[slices.personas]
source = "personas.jsonl"  # with a column text: system prompts, each of which is a column of the matrix
cross = "probes.jsonl"     # with messages: a question and its answer
"""


def plan(inputs: Inputs, params: Params) -> Plan:
    from evaluators.engine.survey import survey

    models = survey(inputs.models, params.dtype)
    if params.at == "prompt_end":
        require_prompts(inputs, '`at = "prompt_end"`', instead='"answer_end"')
    tokenised = tokenise_text(inputs, params, keep_unanswered=params.at == "prompt_end")
    params, baseline = tokenised.params, inputs.models[0]
    if params.end_token is None:
        params = msgspec.structs.replace(params, end_token=_shared_end_of_turn(inputs.models, tokenised.templates))
    cells = []
    for model in inputs.models:
        tables = {(model.name, name): tokenised.tokens[model.name, name] for name in inputs.slices}
        length = partial(MarkerIds.by(model, params).length_read, at=params.at)
        require_fit(inputs, tables, {model.name: models.outlines[model.name].context}, length)
        cells += [cell([model.name], name, tokens) for (_, name), tokens in tables.items()]
    touched = {model.name for model in inputs.models if changes_head(model)}
    caveats = why_no_logits({model.name: model.weights for model in inputs.models}, touched)
    measures = LOG_PROBS if caveats else READINGS
    ids = MarkerIds.by(baseline, params)
    which = f"For the baseline, the marker is token {ids.marker} and the end token is {ids.end}."
    return Plan(
        cells,
        params,
        gateable=gateable(measures, measures if len(inputs.models) > 1 else []),
        notes=[*tokenised.notes, which, *caveats],
        memory_bytes=models.memory_bytes(cells),
    )


def _shared_end_of_turn(models: Sequence[ModelFiles], templates: Mapping[str, str]) -> str | None:
    readers = {templates.get(model.name): model for model in reversed(models)}
    ends = {_end_of_turn(model, template) for template, model in readers.items()}
    if len(ends) > 1:
        raise BadInputError(
            "The models' chat templates end an answer with different tokens", hint="Set `end_token` under [params]."
        )
    return ends.pop()


def _end_of_turn(model: ModelFiles, template: str | None) -> str | None:
    """The special token with which the chat template closes an answer, if there is one."""
    tokenizer = tokenizers.of(model)
    if tokenizer is None or template is None:
        return None
    exchange = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"})
    (passage,) = ChatTemplate(template, tokenizer).answers(Row("", messages=exchange), last_only=True)
    answered = passage.text[: passage.spans[0][1]].rstrip()  # a template's own mask may take in a newline
    return max((token for token in tokenizer.special_tokens if answered.endswith(token)), key=len, default=None)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    from evaluators.engine.forward import Batch, measure
    from evaluators.engine.loading import load_models

    (model,) = load_models(chunk.models, params.dtype, chunk.device)
    ids = MarkerIds.by(chunk.models[0], params)

    def read(batch: Batch) -> tuple[Any, ...]:
        rows = len(batch.pieces)
        scores = model.head.score(batch.states(model).repeat(2, 1), np.repeat([ids.marker, ids.end], rows))
        return *scores.logit.double().split(rows), scores.log_partition[:rows], scores.is_argmax[:rows]

    lengths = np.array([ids.length_read(row, params.at) for row in chunk.rows])
    pieces = [Piece(row, row.tokens[:end], np.array([end - 1])) for row, end in zip(chunk.rows, lengths, strict=True)]
    measured = measure([model], pieces, read, chunk.advance)
    logit, end_logit, log_partition, is_top = measured.outputs
    raw = {"logit": logit, "end_logit": end_logit, "log_partition": log_partition}
    withheld = np.full(len(pieces), changes_head(chunk.models[0]))
    columns = {name: chunk.table[name] for name in LABELS} | {
        "position": lengths - 1,
        "log_prob": logit - log_partition,
        "end_log_prob": end_logit - log_partition,
        **{name: pa.array(values, mask=withheld) for name, values in raw.items()},
        "is_top": is_top,
        "already_said": [ids.is_in_answer(piece.row, len(piece.tokens)) for piece in pieces],
    }
    return Facts(measured.path).attached_to(pa.table(columns))


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_markers(finished)


def reproduction(params: Params) -> Reproduction:
    return Reproduction(exact=("position", "already_said"))
