"""Score sampled answers, and the rounds that corrected them, from a checker's verdicts. It runs no model."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np
import pyarrow as pa
from msgspec import Meta

from artifactstore.plugin import BaseParams, Chunk, Finished, Inputs, Plan, Summary
from artifactstore.token_table import TokenRow, from_table
from evaluators.paired import gateable
from evaluators.pass_at_k.round_summary import measures_of, summarise_rounds
from evaluators.pass_at_k.rounds import Round, link, read_rounds, require_linked, require_whole
from manifests.codec import fingerprint
from manifests.errors import BadInputError
from manifests.rows import Row
from manifests.samples import ORIGIN, Answer, origin_of
from manifests.spec import Cell, Positive

CHUNK_SAMPLES = 65_536

EXAMPLE = """\
[slices.round0]  # a slice for each round, and no [models]
source = "round0.spec.json"   # a finished spec of `generate`, or "store:DIGEST"
verdicts = "verdicts0.jsonl"  # id, sample, accepted; and model, if it sampled from several

# [slices.round1]
# source = "round1.spec.json"
# verdicts = "verdicts1.jsonl"
"""


_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("model", "prompt_id", "group", "digest", "parent")),
        *((name, pa.int64()) for name in ("round", "among", "completion_tokens")),
        ("accepted", pa.bool_()),
    ]
)


class Params(BaseParams, frozen=True, kw_only=True):
    summary_only: ClassVar = ("k",)

    k: Annotated[
        tuple[Positive, ...], Meta(description="The numbers of tries; by default 1, 2, 4, … and the samples a row has")
    ] = ()


class _Verdicts:
    """Implements `plugin.Encoder`. A line keeps what is known of a sample, and none of its tokens."""

    vocabulary = key = fingerprint("verdicts")

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterator[TokenRow]:
        for number, row in rows:
            if not isinstance(origin_of(row.columns), Answer) or not isinstance(row.columns.get("accepted"), bool):
                raise BadInputError(
                    "its rows are not samples with verdicts",
                    hint="Its `source` must be a result of `generate`, with `verdicts` and no `template`.",
                )
            names = ("model", "prompt_id", "round", "accepted", "completion_tokens", ORIGIN)
            columns = {name: row.columns[name] for name in names}
            yield TokenRow(number, row.id, row.group, np.empty(0, np.int32), (), None, columns)


def plan(inputs: Inputs, params: Params) -> Plan:
    if inputs.models:
        raise BadInputError("`pass-at-k` runs no model", hint="Remove [models]; the samples say who drew them.")
    cells = [Cell((), name, inputs.tokenise(name, _Verdicts()), CHUNK_SAMPLES) for name in inputs.slices]
    by_slice = [
        read_rounds(cell.slice, (_sample_lines(pa.table(batch)) for batch in inputs.table(cell.tokens).to_batches()))
        for cell in cells
    ]
    rounds = [each for of_slice in by_slice for each in of_slice]
    require_whole(rounds)
    link(rounds)
    require_linked(rounds)
    tries = _tries(params.k, [each for each in rounds if each.number == 0])
    judged = {}
    for name, of_slice in zip(inputs.slices, by_slice, strict=True):
        measures = measures_of(of_slice[0].number, tries)
        judged[name] = gateable(measures, measures if len(of_slice) > 1 else [])
    return Plan(cells, Params(k=tries), judged)


def _tries(asked: Sequence[int], first_rounds: Sequence[Round]) -> tuple[int, ...]:
    fewest = min(first_rounds, key=lambda each: each.samples_per_row)
    most = fewest.samples_per_row
    if max(asked, default=1) > most:
        raise BadInputError(
            f"`k` is {max(asked):,}, and each row of {fewest.slice} has only {most:,} to choose from",
            hint="Lower `k`, or sample again with a larger `n`.",
        )
    return tuple(sorted(set(asked) or {most, *(2**power for power in range(most.bit_length()))}))


def _sample_lines(tokens: pa.Table) -> pa.Table:
    """A line for each sample of a token table. One that was skipped has no digest."""
    lines = [row.columns | row.columns[ORIGIN] | {"group": row.group} for row in from_table(tokens)]
    return pa.Table.from_pylist(lines, _SCHEMA)


def compute(chunk: Chunk, params: Params) -> pa.Table:
    return _sample_lines(chunk.table)


def summarise(finished: Finished, params: Params) -> Summary:
    return summarise_rounds(finished, params.k)
