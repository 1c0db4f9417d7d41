"""Building a slice: a source's rows are selected, crossed, given their shots, audited and stored.

A slice is stored only once every check on it has passed.
"""

import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import starmap
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from artifactstore.slices.breakdown import limiting_breakdown_values
from artifactstore.slices.columns import LateCompletionError
from artifactstore.slices.cross import cross
from artifactstore.slices.files import Finder, finding
from artifactstore.slices.held_out import IN_TRAINING, audit_rows
from artifactstore.slices.origin import hashing_meanwhile, source_fact
from artifactstore.slices.recipe import RowsRecipe, Shots, SliceRecipe
from artifactstore.slices.selection import select
from artifactstore.slices.shots import Examples, shots_recipe
from artifactstore.slices.source_rows import named_artifact, read_ahead, source_rows
from artifactstore.slices.split import SourceRow
from artifactstore.slices.stored import content_key, write_rows
from artifactstore.slices.tasks import write_task_rows
from artifactstore.slices.texts import with_calls_as_text
from artifactstore.sources import Source, add
from artifactstore.store.artifacts import Artifact
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from artifactstore.text import reasons
from manifests.digest import Digest
from manifests.errors import BadInputError, about
from manifests.rows import ROWS_FILE, Row
from manifests.spec import BY_TASK, Cell, Slice


def bind_slice(
    store: Volume,
    name: str,
    recipe: SliceRecipe,
    folder: Path,
    *,
    keep: Sequence[str] = (),
    training: Sequence[Digest] = (),
    store_as: str | None = None,
    parents: Sequence[str | Artifact] = (),
    evaluator: object = None,
) -> Slice:
    """Store a slice, checked against the `training` slices. `keep` adds the columns that the evaluator reads."""
    left_out: Counter[str] = Counter()
    bare: dict[bytes, bytes] = {}
    task = None
    with store.writing(), store.scratch() as work, hashing_meanwhile(recipe, folder) as hashing:
        file = work / ROWS_FILE
        with finding(store, folder) as finder:
            if recipe.task:
                with about(f"Slice {name}"):
                    task, rows = write_task_rows(store, recipe, folder, evaluator, file)
                finder.used += [resolve(store, digest) for digest in task.data.values()]
            while not recipe.task:
                try:
                    rows = write_rows(file, _rows(finder, recipe, keep, left_out, work, bare if training else None))
                    break
                except LateCompletionError:  # the finder now knows that the file has them
                    left_out.clear()
        held_out = audit_rows(store, name, file, training, recipe.overlap, bare) if training else None
        if held_out and held_out.action == "drop" and held_out.overlapping_rows:
            left_out[IN_TRAINING] = held_out.overlapping_rows
            rows -= held_out.overlapping_rows
        _require_count(f"Slice {name}", "rows", rows, recipe.expect.rows, reasons(left_out))

        role = recipe.role or next((used.facts["role"] for used in finder.used if "role" in used.facts), None)
        facts = {"rows": rows} | ({"role": role} if role and store_as else {})
        facts |= source_fact(finder, recipe, keep, hashing, dropped=IN_TRAINING in left_out)
        if finder.needs_format_2:
            store.raise_format(2)
        artifact = add(store, file, name=store_as, parents=[*parents, *finder.used], kind="slice", facts=facts)
    parts = _parts(recipe, ())
    by = tuple(dict.fromkeys(column for part in parts for column in part.by_columns))
    kept = tuple(dict.fromkeys(column for part in parts for column in part.keep))
    by = (BY_TASK,) if task and len(task.parts) > 1 else by
    return Slice(name, artifact.digest, rows, role, dict(sorted(left_out.items())), held_out, by, kept, task)


def store_slice(store: Volume, keys: Mapping[str, Any], name: str | None, parents: Sequence[str | Artifact]) -> Slice:
    """Store a slice by itself. `keys` are those of a recipe's slice, with paths from the working folder."""
    try:
        recipe = msgspec.convert(keys, SliceRecipe)
    except msgspec.ValidationError as error:
        raise BadInputError(str(error).replace("`$.", "`"), hint="See `artstore slice --help`.") from None
    return bind_slice(store, name or recipe.source, recipe, Path(), store_as=name, parents=parents)


def require_columns(store: Volume, recipe: SliceRecipe, folder: Path, keep: Sequence[str]) -> None:
    """Refuse a missing file or column as `bind_slice` would, but from the first rows and with no model at hand."""
    if not recipe.task:
        with finding(store, folder) as finder:
            for part in _parts(recipe, keep):
                read_ahead(finder, part)


def require_expected_targets(name: str, recipe: SliceRecipe, cells: Iterable[Cell]) -> None:
    """Check `expect.targets`, which is known only once the evaluator has planned."""
    for cell in cells:
        if cell.slice == name:
            _require_count(cell.label, "targets", cell.tokens.targets, recipe.expect.targets)


def _rows(
    finder: Finder,
    recipe: SliceRecipe,
    keep: Sequence[str],
    left_out: Counter[str],
    work: Path,
    bare: dict[bytes, bytes] | None,
) -> Iterator[Row]:
    """`bare`, if given, is filled with each templated row's key without its template."""

    def rows_of(part: RowsRecipe, counts: Counter[str]) -> Iterator[Row]:
        source = source_rows(finder, part, counts)
        if part.template and bare is not None:
            source = _noting_keys(source, bare)
        rows = select(finder.store, source, part, counts, Path(tempfile.mkdtemp(dir=work)))
        return limiting_breakdown_values(rows, part.by_columns) if part.by else rows

    own, *probes = _parts(recipe, keep)
    rows = rows_of(own, left_out)
    crossed = cross(rows, rows_of(probes[0], Counter()), work) if probes else None
    if not isinstance(recipe.shots, Shots):
        return (row for row, _ in crossed) if crossed else rows
    finder.needs_format_2 = True
    asked = recipe.probes or recipe
    named = named_artifact(finder.store, Source.parse(recipe.shots.source, finder.folder))
    shots = shots_recipe(recipe.shots, asked, is_stored=named is not None and named.kind == "slice")
    examples = Examples(rows_of(shots, Counter()), shots, same_source=shots.source == asked.source)
    return starmap(examples.before, crossed) if crossed else map(examples.before, rows)


def _parts(recipe: SliceRecipe, keep: Sequence[str]) -> list[RowsRecipe]:
    """The slice's own rows, and its probes if it has any. The evaluator's columns are taken from the last of them."""
    if (probes := recipe.probes) is None:
        return [replace(recipe, keep=(*recipe.keep, *keep))]
    return [recipe, replace(probes, keep=(*probes.keep, *(column for column in keep if column not in recipe.keep)))]


def _noting_keys(
    source: Generator[SourceRow, None, None], bare: dict[bytes, bytes]
) -> Generator[SourceRow, None, None]:
    with closing(source):
        for each in source:
            if each.bare:
                bare[content_key(each.row)] = content_key(with_calls_as_text(each.bare))
            yield each


def _require_count(what: str, noun: str, found: int, expected: int | None, detail: str = "") -> None:
    if expected is not None and found != expected:
        raise BadInputError(
            f"{what} has {found:,} {noun}{detail}, and `expect` says {expected:,}",
            hint="Check the source and the filters. If the change is meant, update `expect`.",
        )
