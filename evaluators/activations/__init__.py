"""Each model's hidden states on each slice, pooled by row and saved as zarr, with their shift from the baseline's."""

import pyarrow as pa

from artifactstore.plugin import Chunk, Finished, Inputs, Plan, Summary
from evaluators.activations.pools import Params
from evaluators.reproducible import Reproduction

EXAMPLE = """\
[models]  # the others are compared with the one named baseline
baseline = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
tuned = { base = "baseline", adapter = "sweep/*" }  # one model for each folder

[slices.battery]  # every model runs on every slice
source = "contexts.jsonl"  # with a column text: system prompts, say
cross = "probes.jsonl"     # each context is followed by each probe (messages, or prompt and completion), and is a group
"""


def plan(inputs: Inputs, params: Params) -> Plan:
    from evaluators.activations.state_plan import plan_extraction

    return plan_extraction(inputs, params)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    from evaluators.activations.extraction import extract

    return extract(chunk, params)


def summarise(finished: Finished, params: Params) -> Summary:
    from evaluators.activations.state_summary import summarise_states

    return summarise_states(finished, params)


def reproduction(params: Params) -> Reproduction:
    from evaluators.activations.stored_states import StoredStates

    return StoredStates(params)
