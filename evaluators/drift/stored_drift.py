"""Reproduces drift. A reader may lack the spec that drew the samples, so the parameters say how they were drawn."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from artifactstore.plugin import Evaluator, Inputs, Plan
from evaluators.drift.columns import Params
from evaluators.reproducible import Reproduction


class StoredDrift(Reproduction):
    not_in_rows = ("forward_kl_p50", "forward_kl_p90", "forward_kl_p99", "forward_kl_p999", "p_change_percentiles")
    quoted = r"99th percentile of \S+"

    def plan(self, evaluator: Evaluator, inputs: Inputs, params: Params) -> Plan:
        def source_params(slice_name: str) -> Mapping[str, Any]:
            return inputs.source_params(slice_name) or {"temperature": params.temperature, "top_p": 1}

        told: Any = copy(inputs)
        told.source_params = source_params
        return evaluator.plan(told, params)
