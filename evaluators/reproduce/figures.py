"""Whether a result's figures, intervals, verdicts, gate and tables follow from its rows.

The installed evaluator summarises those rows again. A figure must come out the same in any version, an interval under
the same method, and words and tables from the same source. What differs otherwise is "not checked", and is given as it
comes out today.
"""

import filecmp
import math
import re
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from artifactstore.caveats import caveats_of
from artifactstore.plugin import Finished, Summary
from artifactstore.privacy import with_strings, without_paths
from artifactstore.runs.draft import result_of
from artifactstore.text import listed, number
from evaluators.reproduce.recomputing import Original
from evaluators.reproducible import UNREADABLE_FILE, NotCheckedError, Reproduction
from manifests.errors import UNREADABLE, ArtstoreError
from manifests.reproduction import Outcome
from manifests.result import RESULT_FILE, Result

MOST_REMARKS = 12  # of each kind

_CLOSE = {"rel_tol": 1e-6, "abs_tol": 1e-12}  # sums in another order, and p-values found by bisection
# These tell how the run went, or rest on what its chunks held besides their rows.
_NOT_FROM_ROWS = {"path", "check", "chunks", "reused_chunks", "views", "notes", "caveats", "environment"}
_NOT_FROM_ROWS |= {"contains_inputs", "labels_are_names", "interval_method"}
_OF_INTERVALS = {"ci95", "p_value", "p_holm", "units", "basis", "verdict", "met", "reason", "rankings"}
_WORDS = ("verdict", "basis")
_LABELS = ("model", "candidate", "rule", "slice", "by", "value")
_ABSENT = object()


@dataclass
class Remarks:
    differences: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    _falls_short: bool = False

    def fall_short(self, what: str) -> None:
        """Without this, nothing backs the result's numbers."""
        self.not_checked.insert(0, what)
        self._falls_short = True

    @property
    def outcome(self) -> Outcome:
        if self.differences or self._falls_short:
            return "differs" if self.differences else "not checked"
        return "reproduced in part" if self.not_checked else "reproduced"

    def in_brief(self) -> Iterator[tuple[str, ...]]:
        for remarks in (self.differences, self.not_checked):
            distinct = [each[:500] for each in dict.fromkeys(remarks)]
            more = [f"and {len(distinct) - MOST_REMARKS:,} more"] if distinct[MOST_REMARKS:] else []
            yield (*distinct[:MOST_REMARKS], *more)


class _Value(NamedTuple):
    """One value of result.json."""

    place: tuple[str, ...]
    claimed: Any
    found: Any

    @property
    def agrees(self) -> bool:
        return _same(self.claimed, self.found)

    @property
    def rests_on_intervals(self) -> bool:
        return any(key.rpartition(".")[2] in _OF_INTERVALS for key in self.place)  # a metric may start with a model

    @property
    def name(self) -> str:
        return " / ".join(each for each in self.place if each not in ("metrics", "estimates"))


def check_figures(original: Original, finished: Finished, folder: Path, remarks: Remarks, *, guessed: bool) -> int:
    """How many values agree. `finished` has the result's own rows; if `guessed`, with stand-ins in some columns."""
    text = (folder / RESULT_FILE).read_bytes()
    claimed = msgspec.json.decode(text, type=Result)
    with tempfile.TemporaryDirectory(dir=finished.folder) as work:
        try:
            summary = original.hook.summarise(original.evaluator, replace(finished, folder=Path(work)), original.params)
        except NotCheckedError as error:
            remarks.fall_short(f"the figures, since {error}")
            return 0
        except UNREADABLE:
            raise
        except (ArtstoreError, AssertionError, ArithmeticError, *UNREADABLE_FILE) as error:
            traceback.print_exc()  # into the log alone, since it may quote a row
            remarks.fall_short(f"the figures, since the result's rows cannot be summarised ({type(error).__name__})")
            return 0
        _check_files(folder, Path(work), remarks, strict=original.asked.same_source and not guessed)
    found = _result_from(finished, claimed, summary)
    published = with_strings(msgspec.json.decode(msgspec.json.encode(found.to_json())), without_paths)
    values = _from_rows(original.hook, _values((), msgspec.json.decode(text), published), remarks)
    same_source = original.asked.same_source
    same_method = same_source or (claimed.interval_method == found.interval_method and finished.spec.format > 1)
    if not same_method:
        remarks.not_checked += _by_another_method(values, claimed, found)
    for each in values:
        if not each.agrees and (same_method or not each.rests_on_intervals):
            _object_to(each, remarks, same_source=same_source, guessed=guessed)
    remarks.not_checked += _lacking_caveats(finished, claimed, found, summary)
    return sum(each.agrees for each in values if isinstance(each.claimed, float | int | list))


def _result_from(finished: Finished, claimed: Result, summary: Summary) -> Result:
    metrics = iter(summary.metrics)
    cells = [
        msgspec.structs.replace(cell, metrics=dict(next(metrics)) if cell.status == "complete" else {})
        for cell in claimed.cells
    ]
    return result_of(claimed.spec, finished.spec, claimed.environment, cells, summary)


def _values(place: tuple[str, ...], claimed: Any, found: Any) -> Iterator[_Value]:
    claimed, found = _by_label(claimed), _by_label(found)
    if not (isinstance(claimed, dict) and isinstance(found, dict)):
        yield _Value(place, claimed, found)
        return
    for key in claimed | found:
        if key not in _NOT_FROM_ROWS:
            yield from _values((*place, key), claimed.get(key, _ABSENT), found.get(key, _ABSENT))


def _from_rows(hook: Reproduction, values: Iterable[_Value], remarks: Remarks) -> list[_Value]:
    found, others = [], list[str]()
    for value in values:
        if names := [key for key in value.place if key in hook.not_in_rows]:
            others += names if value.claimed is not _ABSENT else []
        elif value.place[-1] == "verdict" and isinstance(value.claimed, str) and isinstance(value.found, str):
            found.append(_Value(value.place, *(re.sub(hook.quoted, "…", each) for each in value[1:])))
        else:
            found.append(value)
    if others:
        remarks.not_checked.append(f"{listed(list(dict.fromkeys(others)))}, which the rows cannot give")
    return found


def _by_label(value: Any) -> Any:
    """A list of cells, comparisons or the like, by what each is about."""
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        return value
    labelled, seen = {}, Counter[str]()
    for each in value:
        label = ", ".join(str(each[key]) for key in _LABELS if each.get(key) is not None)
        seen[label] += 1
        labelled[f"({label})" + "'" * (seen[label] - 1)] = each
    return labelled


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    if type(one) in (int, float) and type(other) in (int, float) and float in (type(one), type(other)):
        return abs(one) < 1e308 and math.isclose(one, other, **_CLOSE)
    return bool(one == other)


def _object_to(value: _Value, remarks: Remarks, *, same_source: bool, guessed: bool) -> None:
    is_whole_entry = len(value.place) == 2  # a comparison or a rule, rather than a field that versions may differ in
    if value.claimed is _ABSENT or value.found is _ABSENT:
        lack = "is missing from the result" if value.claimed is _ABSENT else "does not come from the rows"
        if is_whole_entry or (same_source and len(value.place) > 1):
            remarks.differences.append(f"{value.name} {lack}")
        elif value.found is _ABSENT:
            remarks.not_checked.append(f"`{value.place[-1]}`, which this version does not work out")
        return
    words = f"{value.name} is {_shown(value.claimed)}, and the rows give {_shown(value.found)}"
    if value.place[-1] == "reason" or (value.place[-1] in _WORDS and not same_source):
        remarks.not_checked.append(f"the words of {value.name}, which from the rows now read: {value.found}")
    elif guessed:
        remarks.fall_short(f"a figure that may rest on what the rows do not hold: {words}")
    else:
        remarks.differences.append(words)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{listed([_shown(each) for each in value])}]"
    return f"{value:.8g}" if isinstance(value, float) else msgspec.json.encode(value).decode()


def _by_another_method(values: list[_Value], claimed: Result, found: Result) -> Iterator[str]:
    unequal = (each for each in values if each.claimed is not _ABSENT and not each.agrees)
    if not any(each.rests_on_intervals for each in unequal):
        return
    method = f"the method `{claimed.interval_method:.60}`" if claimed.interval_method else "an earlier method"
    yield f"the intervals and the verdicts{' and the gate' * bool(found.gate)}, which are by {method}"
    for check in found.gate:
        yield f"by today's method, the gate {check.label} is {'met' if check.met else 'NOT MET'}: {check.reason}"
    for each in found.comparisons:
        ends = f" ({each.metric} {' to '.join(map(number, each.headline.ci95))})" if each.headline.ci95 else ""
        yield f"by today's method, on {each.slice}: {each.verdict.removesuffix('.')}{ends}"


def _lacking_caveats(finished: Finished, claimed: Result, found: Result, summary: Summary) -> Iterator[str]:
    if claimed.caveats is not msgspec.UNSET:
        told = {caveat.text for caveat in claimed.caveats}
        for caveat in caveats_of(finished.spec, found, of_summary=summary.caveats):
            if caveat.weakens and (text := without_paths(caveat.text)) not in told:
                yield f"a caveat that the result lacks, or words otherwise: {text}"


def _check_files(claimed: Path, found: Path, remarks: Remarks, *, strict: bool) -> None:
    for name in sorted({each.name for each in claimed.iterdir()} - {RESULT_FILE}):
        if _same_bytes(claimed / name, found / name):
            continue
        unequal = {".parquet": _unequal_columns, ".jsonl": _unequal_fields}.get(Path(name).suffix)
        if unequal is None or not (found / name).is_file():
            remarks.not_checked.append(f"the rest of {name}, whose bytes come out otherwise here")
            continue
        try:
            parts = listed(unequal(claimed / name, found / name))
        except UNREADABLE_FILE:
            parts = "the layout"
        if parts and strict:
            remarks.differences.append(f"{name}: {parts} does not follow from the rows")
        elif parts:
            remarks.not_checked.append(f"{parts} in {name}, which this version works out otherwise")


def _unequal_fields(claimed: Path, found: Path) -> list[str]:
    names: dict[str, None] = {}
    with claimed.open("rb") as theirs, found.open("rb") as ours:
        for lines in zip(theirs, ours, strict=True):
            one, other = (msgspec.json.decode(line, type=dict) for line in lines)
            names |= dict.fromkeys(f"`{name}`" for name, value in one.items() if other.get(name, _ABSENT) != value)
    return list(names)


def _same_bytes(one: Path, other: Path) -> bool:
    if one.is_dir():
        return all(_same_bytes(each, other / each.name) for each in one.iterdir())
    return other.is_file() and filecmp.cmp(one, other, shallow=False)


def _unequal_columns(claimed: Path, found: Path) -> list[str]:
    theirs, ours = (_in_order(pq.read_table(file)) for file in (claimed, found))
    if len(theirs) != len(ours):
        return ["the number of lines"]
    return [f"`{name}`" for name in theirs.column_names if not _same_column(theirs, ours, name)]


def _in_order(table: pa.Table) -> pa.Table:
    labels = [(name, "ascending") for name in ("slice", "model") if name in table.column_names]
    return table.sort_by(labels) if labels else table


def _same_column(theirs: pa.Table, ours: pa.Table, name: str) -> bool:
    if name not in ours.column_names:
        return False
    if not pa.types.is_floating(ours[name].type):
        return bool(theirs[name].equals(ours[name]))
    claimed, found = (pc.cast(each[name], pa.float64()).to_numpy() for each in (theirs, ours))
    return bool(np.allclose(claimed, found, rtol=_CLOSE["rel_tol"], atol=_CLOSE["abs_tol"], equal_nan=True))
