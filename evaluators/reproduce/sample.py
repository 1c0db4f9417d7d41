"""Plans a reproduction: the slices are tokenised here, and rows are drawn from them by the reader's seed.

Every model of a slice gets the same draw. A few altered rows can move a mean as far as many, and a draw would miss
them, so the rows that stand out most in the result are computed too.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from artifactstore.plugin import Inputs, Plan
from artifactstore.token_table import TokenRow, from_table
from evaluators.reproduce.recomputing import Original, Params
from evaluators.reproducible import UNREADABLE_FILE, stored_rows
from evaluators.statistics import Floats, Numbers
from evaluators.units import partners
from manifests.codec import decode, fingerprint
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError
from manifests.result import RESULT_FILE, Result
from manifests.rows import Row
from manifests.spec import Cell

CHOSEN_SHARE = 0.1  # of the draw, for rows that stand out and again for rare ones
NOISE_ROWS = 32  # on fewer, the noise is measured in several passes
MOST_PASSES = 8


def plan_sample(inputs: Inputs, params: Params) -> Plan:
    original, folder = Original(params), inputs.folder
    whole = _plan_whole(original, inputs)
    result = decode((folder / RESULT_FILE).read_bytes(), Result, "The result")
    dropped = {(cell.model, cell.slice) for cell in result.cells if cell.status == "dropped"}
    finished = [cell for cell in whole.cells if (cell.model, cell.slice) not in dropped]
    file = original.reproduction.file
    if not finished or (finished[0].models and not (folder / file).exists()):
        raise BadInputError(
            f"The result has no {file if finished else 'finished cell'}, so no row can be compared",
            hint="Do not count it as reproduced. An evaluator that keeps its rows elsewhere needs `reproduction`.",
        )
    cells = [_sampled(original, inputs, cell, finished) if cell.models else cell for cell in finished]
    fewest = min(cell.tokens.rows for cell in cells)
    passes = min(math.ceil(NOISE_ROWS / fewest), MOST_PASSES)
    done, in_all = (sum(cell.tokens.tokens for cell in each) for each in (cells, finished))
    how = "once" if passes == 1 else f"{passes} times"
    note = f"It computes {done / max(in_all, 1):.1%} of the run's tokens, and {how} more to measure the noise."
    planned = replace(params, params=msgspec.to_builtins(whole.params), cells=tuple(whole.cells), noise_passes=passes)
    return Plan(cells, planned, notes=[note] if done else [], memory_bytes=whole.memory_bytes)


def _plan_whole(original: Original, inputs: Inputs) -> Plan:
    try:
        params = original.params
    except msgspec.ValidationError as error:
        raise BadInputError(
            f"The installed `{original.asked.evaluator}` does not take the spec's parameters: {error}",
            hint="Install the version that made the result. `artstore audit` names it.",
        ) from None
    whole = original.reproduction.plan(original.evaluator, inputs, params)
    # A spec holds what a file said, never its name, so one that `plan` fills in has pointed at a file of the reader's.
    planned = msgspec.json.decode(msgspec.json.encode(whole.params))
    given = {name: value for name, value in original.asked.params.items() if value is not None}
    if changed := [name for name, value in given.items() if planned.get(name) != value]:
        raise BadInputError(
            f"The spec's `{changed[0]}` is not as the installed `{original.asked.evaluator}` would write it",
            hint="Install the version that made the result. `artstore audit` names it.",
        )
    return whole


def drawn_rows(tokens: pa.Table, params: Params, slice_name: str) -> Numbers:
    """The numbers of the rows that are drawn at random from a token table."""
    return _draw(np.unique(tokens["row"]), params.rows, fingerprint([params.seed, slice_name]))


def _draw(numbers: Numbers, wanted: int | None, seed: Digest) -> Numbers:
    lots = np.random.default_rng(list(seed.encode())).random(numbers.max(initial=0) + 1)
    return numbers[np.argsort(lots[numbers])[:wanted]]


def _sampled(original: Original, inputs: Inputs, cell: Cell, cells: Sequence[Cell]) -> Cell:
    params, tokens = original.asked, inputs.table(cell.tokens)
    numbers = drawn_rows(tokens, params, cell.slice)
    further = math.ceil(len(numbers) * CHOSEN_SHARE)
    rare = _draw(np.array(original.reproduction.rare_rows(tokens), np.int64), further, fingerprint(params.seed))
    first = next(each for each in cells if each.slice == cell.slice)
    wanted = pc.or_(
        pc.is_in(tokens["row"], pa.array(np.append(numbers, rare))),
        pc.is_in(tokens["id"], _standing_out(inputs.folder, cell, first, further)),
    )
    rows = original.reproduction.to_check(inputs.folder, cell, from_table(tokens.filter(wanted)))
    return replace(cell, tokens=inputs.tokenise(cell.slice, _Drawn(rows, cell)))


def _standing_out(folder: Path, cell: Cell, first: Cell, most: int) -> pa.Array:
    """The ids of the rows that lie furthest from the others in some column, alone or less the first model's."""
    with suppress(*UNREADABLE_FILE):  # the comparison will say so
        table, other = stored_rows(folder, cell), stored_rows(folder, first)
        places = partners(table["id"], other["id"])
        furthest = np.zeros(len(table))
        for name in (field.name for field in table.schema if pa.types.is_floating(field.type)):
            values = table[name].to_numpy()
            for each in (values, np.where(places >= 0, values - other[name].to_numpy()[places], np.nan)):
                furthest = np.fmax(furthest, _deviations(each))
        order = np.argsort(-furthest, kind="stable")[:most]
        return table["id"].take(order[furthest[order] > 0]).combine_chunks().cast(pa.string())
    return pa.array([], pa.string())


def _deviations(values: Floats) -> Floats:
    known = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        return np.abs(values - np.median(known)) / known.std() if len(known) else np.zeros(len(values))


class _Drawn:
    """Implements `plugin.Encoder`, with rows that are tokenised already."""

    def __init__(self, rows: Collection[TokenRow], cell: Cell) -> None:
        self._by_number = defaultdict(list)
        for row in rows:
            self._by_number[row.row].append(row)
        self.vocabulary = cell.tokens.vocabulary
        self.key = digest_of(msgspec.json.encode([cell.tokens.artifact, [(row.row, row.columns) for row in rows]]))

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterator[TokenRow | str]:
        for number, _ in rows:
            yield from self._by_number.get(number, ["not drawn"])
