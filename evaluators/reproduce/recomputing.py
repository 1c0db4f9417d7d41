"""Computes a chunk of the drawn rows as the result's evaluator does, and then again to measure the noise."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from artifactstore.plugin import BaseParams, Chunk, Evaluator
from artifactstore.specs.registry import load_evaluator
from evaluators.noise import COARSE, PRECISIONS, Precision, rounded_otherwise
from evaluators.reproducible import Reproduction
from manifests.digest import Digest
from manifests.spec import Cell, Positive, SpecDocument, Weights

_PASS = "_pass"  # 0 for the fresh numbers, and from 1 for those that were rounded otherwise


class Params(BaseParams, frozen=True, kw_only=True):
    evaluator: str
    result: Digest
    rows: Positive | None  # to draw from each cell; None is all
    seed: str
    params: dict[str, Any]  # the evaluator's own
    spec: str  # the result's, as it is stored
    same_source: bool  # the evaluator is the very one that this spec binds
    # `plan` sets these:
    cells: tuple[Cell, ...] = ()  # of the whole run, tokenised here
    noise_passes: Positive = 1


@dataclass
class Original:
    """The run that is reproduced, with the installed code for it."""

    asked: Params

    @cached_property
    def document(self) -> SpecDocument:
        return SpecDocument.from_canonical(self.asked.spec.encode(), "The result's spec")

    @cached_property
    def evaluator(self) -> Evaluator:
        return load_evaluator(self.asked.evaluator)

    @cached_property
    def params(self) -> BaseParams:
        return msgspec.convert(self.asked.params, self.evaluator.Params)

    @cached_property
    def reproduction(self) -> Reproduction:
        own = getattr(self.evaluator, "reproduction", None)
        return own(self.params) if own else Reproduction()

    def precision(self, models: Iterable[Weights]) -> Precision:
        """The coarsest among a cell's models."""
        dtypes = [each.dtype or self.asked.params.get("dtype", "float32") for each in models]
        return max((PRECISIONS.get(str(each), COARSE) for each in dtypes), default=PRECISIONS["float32"])


def recompute(chunk: Chunk, params: Params) -> pa.Table:
    original = Original(params)

    def one_pass(given: Chunk) -> pa.Table:
        return original.reproduction.compute(original.evaluator, given, original.params.for_compute())

    passes = [one_pass(chunk)]
    uncounted = replace(chunk, advance=lambda tokens: chunk.advance(0))
    for draw in range(params.noise_passes if chunk.models else 0):
        with rounded_otherwise(original.precision(model.weights for model in chunk.models), draw):
            passes.append(one_pass(uncounted))
    return pa.concat_tables(each.append_column(_PASS, pa.repeat(n, len(each))) for n, each in enumerate(passes))


def one_pass_of(table: pa.Table, number: int) -> pa.Table:
    return table.filter(pc.equal(table[_PASS], number)).drop_columns(_PASS)
