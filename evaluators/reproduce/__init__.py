"""Runs as the evaluator of a reader's own spec: some of a result's rows afresh, and its figures from its rows.

All that is computed is computed by the installed evaluator that the result's spec names. The result is only data.
"""

import pyarrow as pa

from artifactstore.plugin import Chunk, Finished, Inputs, Plan, Summary
from evaluators.reproduce.recomputing import Params, recompute


def plan(inputs: Inputs, params: Params) -> Plan:
    """`inputs.folder` holds the result's files."""
    from evaluators.reproduce.sample import plan_sample

    return plan_sample(inputs, params)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    return recompute(chunk, params)


def summarise(finished: Finished, params: Params) -> Summary:
    from evaluators.reproduce.findings import summarise_findings

    return summarise_findings(finished, params)
