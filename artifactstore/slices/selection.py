"""Which rows a slice takes (`split`, `sample` and `first`).

Every choice is a hash, so it is the same in any version of Python, on any machine.
"""

import heapq
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from operator import attrgetter
from pathlib import Path

from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.split import SourceRow, take_part, uniform
from artifactstore.slices.stored import rows_in, write_rows
from artifactstore.store.volume import Volume
from artifactstore.text import reasons
from manifests.errors import BadInputError
from manifests.rows import Row


def select(
    store: Volume, source: Generator[SourceRow, None, None], recipe: RowsRecipe, left_out: Counter[str], work: Path
) -> Iterator[Row]:
    """Apply `split`, `sample` and `first`, keeping the source's order."""
    with closing(source):
        rows: Iterator[Row] = map(attrgetter("row"), source)
        if recipe.split:
            rows = take_part(store, source, recipe, left_out, work / "part.jsonl")
        if recipe.sample:
            rows = _sample(rows, recipe, left_out, work / "sample.jsonl")
        found = 0
        for row in islice(rows, recipe.first):
            found += 1
            yield row
    if not found:
        raise BadInputError(f"{recipe.source} gives no rows{reasons(left_out)}", "Check the file and the filters.")
    _require_enough(recipe, "first", found, left_out)


def _require_enough(recipe: RowsRecipe, key: str, found: int, left_out: Counter[str]) -> None:
    if found < (asked := getattr(recipe, key) or 0):
        raise BadInputError(
            f"`{key}` asked for {asked:,} rows, and {recipe.source} has {found:,}{reasons(left_out)}",
            hint=f"Lower `{key}`, or remove it to take every row.",
        )


def _sample(rows: Iterable[Row], recipe: RowsRecipe, left_out: Counter[str], spool: Path) -> Iterator[Row]:
    """The rows whose positions hash lowest, so that a larger sample holds every smaller one of its seed."""
    purpose = b"sample %d " % recipe.seed
    lowest: list[tuple[float, int]] = []  # a heap of (minus the hash, line in the spool)
    seen = 0

    def candidates() -> Iterator[Row]:
        nonlocal seen
        line = 0
        for row in rows:
            entry = (-uniform(purpose, b"%d" % seen), line)
            seen += 1
            if len(lowest) != recipe.sample:
                heapq.heappush(lowest, entry)
            elif heapq.heappushpop(lowest, entry) is entry:
                continue
            line += 1
            yield row

    # Rows wait on disk, since a sample of long documents may not fit in memory.
    write_rows(spool, candidates())
    _require_enough(recipe, "sample", seen, left_out)
    if seen > len(lowest):
        left_out["not in the sample"] += seen - len(lowest)
    chosen = {line for _, line in lowest}
    return (row for line, row in enumerate(rows_in(spool)) if line in chosen)
