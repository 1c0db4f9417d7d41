"""How far each policy has drifted from a reference on the same tokens: exact KL, log-ratios and effective sample size.

The reference is the baseline, or a column of the log-probabilities that a sampler recorded.
"""

from collections.abc import Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Chunk, Column, Finished, Inputs, ModelFiles, Plan, Summary, cell
from artifactstore.slices.text_tokens import tokenise_text, vocabulary_size
from artifactstore.token_table import TokenRow
from evaluators.drift.columns import Params, is_truncated, recorded, reward_of
from evaluators.drift.drift_summary import LARGEST, measures_for, summarise_drift
from evaluators.reproducible import Reproduction
from evaluators.whole_rows import token_rows
from manifests.errors import BadInputError, about
from manifests.samples import Answer, origin_of
from manifests.spec import Cell, Tokens

EXAMPLE = """\
[models]  # the one named baseline is the reference, unless `logprobs` names a column
baseline = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
policy = { base = "baseline", adapter = "runs/step-200" }

[slices.rollouts]
source = "rollouts.jsonl"  # with prompt and completion, or messages, or tokens and answer_start
group = "prompt_id"        # the completions of one prompt
"""


def plan(inputs: Inputs, params: Params) -> Plan:
    from evaluators.engine.survey import survey

    reference = [] if params.logprobs else inputs.models[:1]
    policies = inputs.models[len(reference) :]
    if not policies:
        raise BadInputError(
            "drift needs a policy and a reference, and there is one model",
            hint="Add a model, or set `logprobs` to a column of recorded log-probabilities.",
        )
    params, notes = _as_sampled(inputs, params)
    tokenised = tokenise_text(inputs, params)
    models = survey(inputs.models, params.dtype)
    context, stride = models.windows(params.context, params.stride)
    cells, caveats = [], []
    for policy in policies:
        for name in inputs.slices:
            tokens = tokenised.tokens[policy.name, name]
            for other in reference:
                _require_same_prompting(policy, other)
                _require_readable(inputs, policy.name, tokens, other, tokenised.tokens[other.name, name])
            cells.append(cell([policy.name, *(other.name for other in reference)], name, tokens))
    for each in {each.tokens.artifact: each for each in cells}.values():
        caveats += _require_columns(inputs, each, params)
    if reference and len({vocabulary_size(model) for model in inputs.models}) > 1:
        caveats.append("The vocabularies differ in size, so each pair is compared over the token ids that both have.")
    return Plan(
        cells,
        msgspec.structs.replace(tokenised.params, context=context, stride=stride),
        gateable=[each.key for each in measures_for(params)],
        notes=[*tokenised.notes, *notes],
        memory_bytes=models.memory_bytes(cells),
        caveats=list(dict.fromkeys(caveats)),
    )


def _as_sampled(inputs: Inputs, params: Params) -> tuple[Params, list[str]]:
    """Read the models as `generate` read its own when it recorded the column, or a model would drift from itself."""
    if params.logprobs not in ("logprobs", "model_logprobs"):
        return params, []
    readings = {_reading(inputs, name, params) for name in inputs.slices}
    if len(readings) > 1:
        raise BadInputError(
            "The slices' log-probabilities were recorded at different temperatures",
            hint='Give each slice a recipe of its own, or set `logprobs = "model_logprobs"`.',
        )
    ((column, temperature),) = readings
    if params.temperature not in (1, temperature):
        raise BadInputError(
            f"`temperature` is {params.temperature:g}, and these samples can be compared only at {temperature:g}",
            hint="Remove it: drift reads artstore's own samples as they were recorded.",
        )
    found = msgspec.structs.replace(params, logprobs=Column(column), temperature=temperature)
    note = f"The models are read at temperature {temperature:g} against `{column}`, as that was recorded."
    return found, [note] if found != params else []


def _reading(inputs: Inputs, slice_name: str, params: Params) -> tuple[str, float]:
    """The column and the temperature at which the sampler itself shows no drift."""
    if not isinstance(origin_of(next(inputs.rows(slice_name)).columns), Answer):
        return str(params.logprobs), params.temperature
    sampler = inputs.source_params(slice_name)
    if params.logprobs == "logprobs" and sampler and sampler["temperature"] > 0 and sampler["top_p"] == 1:
        return "logprobs", sampler["temperature"]
    # No temperature gives a greedy or a cut distribution.
    return "model_logprobs", 1.0


def _require_same_prompting(policy: ModelFiles, reference: ModelFiles) -> None:
    if len({(each.weights.system, each.weights.chat_template) for each in (policy, reference)}) > 1:
        raise BadInputError(
            f"drift gives {reference.name} the tokens of {policy.name}, so `system` and `chat_template` must agree",
            hint="`matched-nll` compares prompts and templates.",
        )


def _require_readable(inputs: Inputs, policy: str, tokens: Tokens, reference: ModelFiles, own: Tokens) -> None:
    """The reference reads the policy's tokens, which on a slice of sampled answers are not its own."""
    size, unlike = vocabulary_size(reference), tokens.artifact != own.artifact
    unknown = unlike and 0 < size <= pc.max(pc.list_flatten(inputs.table(tokens)["tokens"])).as_py()
    if unknown or tokens.vocabulary != own.vocabulary:
        raise BadInputError(
            f"{reference.name} cannot read the tokens of {policy}, since their tokenizers differ",
            hint="drift compares token by token. `matched-nll` compares such models in bits per byte.",
        )


def _require_columns(inputs: Inputs, planned: Cell, params: Params) -> list[str]:
    """Checks every value, and gives a caveat if any rows are masked."""
    if not (params.logprobs or params.truncated or params.reward):
        return []
    with about(f"Slice {planned.slice}"):
        masked = sum(_checked(token_rows(inputs, planned.tokens), params))
    if masked == planned.tokens.rows:
        raise BadInputError(f"Slice {planned.slice}: every row is truncated", hint="Remove `truncated`.")
    note = f"On {planned.slice}, {masked:,} of {planned.tokens.rows:,} rows are masked as truncated."
    return [note] if masked else []


def _checked(rows: Iterator[TokenRow], params: Params) -> Iterator[bool]:
    for row in rows:
        if params.logprobs:
            recorded(row, params.logprobs)
        if params.reward:
            reward_of(row, params.reward)
        yield is_truncated(row, params.truncated)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    from evaluators.drift.divergence import compare_chunk

    return compare_chunk(chunk, params)


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_drift(finished, params)


def reproduction(params: Params) -> Reproduction:
    from evaluators.drift.stored_drift import StoredDrift

    return StoredDrift(exact=("masked", "reward"), largest=LARGEST)
