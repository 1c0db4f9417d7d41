"""What a report leaves out of the spec, the result and the audit: paths, quoted rows and, if need be, labels."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from artifactstore.audit import Audit
from artifactstore.caveats import caveats_of
from artifactstore.privacy import HIDDEN, strings_in, with_strings, without_paths
from artifactstore.results.row_text import QUOTES_A_ROW, quotes_a_row, slice_rows
from artifactstore.store.artifacts import load_artifact
from artifactstore.store.volume import Volume
from manifests.errors import BadInputError
from manifests.result import AnyView, CellResult, Examples, HeatMap, Result
from manifests.spec import Spec

_TOO_COMMON = re.compile(r"\d{1,3}|.", re.DOTALL)  # to be looked for within a sentence


def shown_spec(spec: Spec) -> Spec:
    words = {name: with_strings(getattr(spec, name), without_paths) for name in ("params", "notes", "caveats", "title")}
    models = tuple(replace(each, description=_without_parents(each.description)) for each in spec.models)
    return replace(spec, models=models, **words)


def shown_result(store: Volume, spec: Spec, result: Result, *, labels: bool) -> Result:
    cells = [
        replace(cell, reason=QUOTES_A_ROW)
        if cell.reason and quotes_a_row(store, spec, cell.slice, cell.reason)
        else cell
        for cell in result.cells
    ]
    result = replace(result, cells=tuple(cells))
    if not labels:
        result = _without_labels(store, spec, result)
    views = tuple(_changed(view, AnyView, partial(without_paths, keep_names=labels)) for view in result.views)
    rest: Result = _changed(replace(result, views=()), Result, without_paths)
    return replace(rest, views=views)


def shown_audit(audit: Audit, sealed: Result, shown: Result, spec: Spec) -> Audit:
    """It repeats why each cell was dropped, and the caveats."""
    reasons = {one.reason: other.reason for one, other in zip(sealed.cells, shown.cells, strict=True) if one.reason}

    def as_shown(detail: str) -> str:
        start, _, reason = detail.partition(" was dropped: ")
        return f"{start} was dropped: {reasons[reason]}" if reason in reasons else detail

    caveats = caveats_of(shown_spec(spec), shown)
    texts = tuple(caveat.text for caveat in caveats)
    steps = [
        replace(step, details=texts if step.name == "caveats" else tuple(map(as_shown, step.details)))
        for step in audit.steps
    ]
    return replace(audit, steps=steps, caveats=caveats)


def _without_parents(description: str) -> str:
    return re.sub(r"(?<=; parent )(?![0-9a-f]{12} ).+?(?= (not )?read as training data)", HIDDEN, description)


def _changed(record: Any, kind: Any, change: Callable[[str], str]) -> Any:
    return msgspec.convert(with_strings(msgspec.to_builtins(record), change), kind)


def _without_labels(store: Volume, spec: Spec, result: Result) -> Result:
    own = {each.name for each in spec.models} | {each.name for each in spec.slices}
    labels = _labels_in(store, spec, result)
    numbered: dict[str, str] = {}
    telling = sorted((each for each in labels - own if not _TOO_COMMON.fullmatch(each)), key=len, reverse=True)
    pattern = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, telling)) or '(?!)'})(?!\w)")

    def number(label: str) -> str:
        return numbered.setdefault(label, f"label {len(numbered) + 1}")

    def words(text: str) -> str:
        return pattern.sub(lambda found: number(found[0]), text)

    def axis(names: Collection[str]) -> list[str]:
        if own.issuperset(names):
            return list(names)
        is_all_labels = labels.issuperset(set(names) - {"no group"})
        return [number(name) if is_all_labels and name in labels else words(name) for name in names]

    def view(each: AnyView) -> AnyView:
        each = replace(each, **{name: words(getattr(each, name)) for name in _captions(each)})
        if isinstance(each, HeatMap):
            return replace(each, rows=axis(each.rows), columns=axis(each.columns))
        if isinstance(each, Examples):
            return each
        return replace(each, series=dict(zip(axis(each.series), each.series.values(), strict=True)))

    def cell(each: CellResult) -> CellResult:
        return replace(each, metrics=with_strings(each.metrics, words), reason=each.reason and words(each.reason))

    notes, cells = tuple(map(words, result.notes)), tuple(map(cell, result.cells))
    caveats = result.caveats and tuple(replace(each, text=words(each.text)) for each in result.caveats)
    breakdowns = tuple(replace(each, value=each.value and number(each.value)) for each in result.breakdowns)
    result = replace(result, breakdowns=breakdowns)
    return replace(result, views=tuple(map(view, result.views)), notes=notes, cells=cells, caveats=caveats)


def _captions(view: AnyView) -> list[str]:
    return [name for name in view.__struct_fields__ if name == "title" or name.endswith("label")]


def _labels_in(store: Volume, spec: Spec, result: Result) -> set[str]:
    """The ids and groups that stand somewhere in the result. Without the slices, any name on an axis may be one."""
    text = "\0".join(set(strings_in(msgspec.to_builtins([result.views, result.notes, result.cells]))))
    with suppress(BadInputError):
        rows = (row for each in spec.slices for row in slice_rows(load_artifact(store, each.artifact)))
        labels = (label for row in rows for label in (row.id, row.group) if label)
        forms = (form for label in labels for form in (label, without_paths(label, keep_names=True)))
        return {form for form in forms if form in text}
    return {name for view in result.views if isinstance(view, HeatMap) for name in (*view.rows, *view.columns)}
