"""Compare models by how often they find the right one of several answers likeliest."""

from collections.abc import Iterator
from typing import Annotated

import pyarrow as pa
from msgspec import Meta
from msgspec.structs import replace

from artifactstore.plugin import Chunk, Finished, Inputs, Plan, Summary, cell
from artifactstore.slices.text_tokens import PromptParams, TextParams, tokenise_text
from artifactstore.text import count
from evaluators.choice.choice_summary import MEASURES, summarise_choices
from evaluators.choice.choice_tokens import ChoiceEncoder
from evaluators.engine.params import Context, Dtype
from evaluators.facts import LABELS, Facts
from evaluators.likelihoods import requests_in, score_requests
from evaluators.paired import gateable
from evaluators.reproducible import Reproduction
from evaluators.whole_rows import token_rows
from manifests.errors import BadInputError
from manifests.spec import Tokens

EXAMPLE = """\
[models]  # the others are compared with the one named baseline
baseline = "hf://distilbert/distilgpt2"
candidate = "runs/best"  # it may have another tokenizer

[slices.quiz]
## With the columns prompt, choices and gold, or chosen and rejected
source = "quiz.jsonl"
# template = "Question: {{ question }}\\nAnswer:"  # or prompt = "question"
# choices = "options"  # a list, a field such as "choices.text", or ["A", "B"]
# gold = "label"       # an index from 0, a letter, or the choice's text
# choice_labels = ["A", "B", "C", "D"]  # scored in place of the choices' words
# shots = { source = "dev.jsonl", n = 5 }
# chat = true          # give each prompt as a user's turn
"""


class Params(PromptParams, frozen=True, kw_only=True):
    eos: Annotated[bool, Meta(description="Add an end token to each choice that is plain text, and score it")] = False
    dtype: Dtype = "float32"
    context: Context = None

    @property
    def column_keys(self) -> tuple[str, ...]:
        return ("choices",)


def plan(inputs: Inputs, params: Params) -> Plan:
    from evaluators.engine.survey import survey

    notes = [note for name in inputs.slices for note in _row_notes(inputs, name)]
    models = survey(inputs.models, params.dtype)
    tokenised = tokenise_text(inputs, TextParams.of(params), around=ChoiceEncoder)
    context, _ = models.windows(params.context, None)
    cells = [
        cell([model.name], name, tokenised.tokens[model.name, name])
        for model in inputs.models
        for name in inputs.slices
    ]
    tables = {
        name: {each.tokens.artifact: each.tokens for each in cells if each.slice == name} for name in inputs.slices
    }
    caveats = [
        f"In {count(rows, 'row')} of {name}, the prompt and a choice exceed {context:,} tokens and lose their start."
        for name in inputs.slices
        if (rows := max(_rows_too_long(inputs, each, context) for each in tables[name].values()))
    ]
    return Plan(
        cells,
        replace(params, chat_template=tokenised.params.chat_template, context=context),
        gateable(MEASURES, MEASURES if len(inputs.models) > 1 else []),
        [*tokenised.notes, *notes],
        memory_bytes=models.memory_bytes(cells),
        caveats=caveats,
    )


def _row_notes(inputs: Inputs, name: str) -> Iterator[str]:
    """What suggests that the file was misread, or is at fault."""
    repeats, blanks, first_is_right = 0, 0, False
    for row in inputs.rows(name):
        if not row.choices or not isinstance(row.gold, int):
            raise BadInputError(f"Slice {name}: row {row.id} has no choices", hint="Name a file of questions.")
        repeats += row.choices.count(row.choices[row.gold]) > 1
        blanks += "" in row.choices
        first_is_right |= row.gold == 0
    if repeats:
        yield f"In {count(repeats, 'row')} of {name} the right choice stands twice. A tie goes to the earlier one."
    if blanks:
        yield f"In {count(blanks, 'row')} of {name} a choice is empty, and is scored as white space."
    if not first_is_right:
        yield f"The first choice is right in no row of {name}. A number in `gold` counts from 0."


def _rows_too_long(inputs: Inputs, tokens: Tokens, context: int) -> int:
    rows = token_rows(inputs, tokens) if tokens.longest > context + 1 else ()
    return sum(any(len(ids) > context + 1 for ids, _ in requests_in(row)) for row in rows)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    from evaluators.engine.loading import load_models

    assert params.context
    (model,) = load_models(chunk.models, params.dtype, chunk.device)
    found = score_requests(model, chunk.rows, params.context, chunk.advance)
    columns = {name: chunk.table[name] for name in LABELS} | {"logprobs": found.logprobs}
    return Facts(found.path).attached_to(pa.table(columns))


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_choices(finished)


def reproduction(params: Params) -> Reproduction:
    from evaluators.choice.stored_choices import StoredChoices

    return StoredChoices()
