"""How far each policy has drifted from a reference on the same tokens: exact KL, log-ratios and effective sample size.

The reference is the baseline, or a column of the log-probabilities that a sampler recorded.
"""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import Chunk, Finished, Inputs, ModelFiles, Plan, Summary, cell
from artifactstore.slices.text_tokens import tokenise_text, vocabulary_size
from evaluators.drift.columns import Params, require_columns
from evaluators.drift.rows import metric_names
from evaluators.drift.summary import summarise_drift
from manifests.errors import BadInputError
from manifests.spec import Tokens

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
    tokenised = tokenise_text(inputs, params)
    models = survey(inputs.models, params.dtype)
    context, stride = models.windows(params.context, params.stride)
    cells, notes = [], list(tokenised.notes)
    for policy in policies:
        for name in inputs.slices:
            tokens = tokenised.tokens[policy.name, name]
            for other in reference:
                _require_readable(inputs, policy.name, tokens, other, tokenised.tokens[other.name, name])
            cells.append(cell([policy.name, *(other.name for other in reference)], name, tokens))
    for each in {each.tokens.artifact: each for each in cells}.values():
        notes += require_columns(inputs, each, params)
    if reference and len({vocabulary_size(model) for model in inputs.models}) > 1:
        notes.append("The vocabularies differ in size, so each pair is compared over the token ids that both have.")
    return Plan(
        cells,
        msgspec.structs.replace(tokenised.params, context=context, stride=stride),
        gateable=metric_names(params),
        notes=list(dict.fromkeys(notes)),
        memory_bytes=models.memory_bytes(cells),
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


def compute(chunk: Chunk, params: Params) -> pa.Table:
    from evaluators.drift.divergence import compare_chunk

    return compare_chunk(chunk, params)


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_drift(finished, params)
