"""Whether a result's figures, intervals, verdicts and gate follow from its rows.

The installed evaluator summarises those rows again. A figure must come out the same in any version, an interval under
the same method, and words from the same source. What differs otherwise is "not checked", and is given as it
comes out today.
"""

import re
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from artifactstore.caveats import caveats_of
from artifactstore.plugin import Finished, Summary
from artifactstore.privacy import with_strings, without_paths
from artifactstore.runs.draft import result_of
from artifactstore.text import listed, number
from evaluators.noise import nearly_equal
from evaluators.reproduce.files import check_files
from evaluators.reproduce.recomputing import Original
from evaluators.reproduce.remarks import Remarks
from evaluators.reproducible import UNREADABLE_FILE, NotCheckedError, Reproduction
from manifests.errors import UNREADABLE, ArtstoreError
from manifests.result import RESULT_FILE, Result

# These tell how the run went, or rest on what its chunks held besides their rows.
_ABOUT_THE_RUN = {"views", "notes", "caveats", "environment", "contains_inputs", "labels_are_names", "interval_method"}
_ABOUT_A_CELLS_RUN = {"path", "check", "chunks", "reused_chunks"}
_OF_INTERVALS = {"ci95", "p_value", "p_holm", "units", "basis", "verdict", "met", "reason", "rankings"}
_WORDS = ("verdict", "basis")
_LABELS = ("model", "candidate", "rule", "slice", "by", "value")  # if text; in a ranking, `value` is not
_ABSENT = object()


class _Value(NamedTuple):
    """One value of result.json."""

    place: tuple[str, ...]
    claimed: Any
    found: Any

    @property
    def agrees(self) -> bool:
        return nearly_equal(self.claimed, self.found)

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
            summary = original.reproduction.summarise(
                original.evaluator, replace(finished, folder=Path(work)), original.params
            )
        except NotCheckedError as error:
            remarks.fall_short(f"the figures, since {error}")
            return 0
        except UNREADABLE:
            raise
        except (ArtstoreError, AssertionError, ArithmeticError, *UNREADABLE_FILE) as error:
            traceback.print_exc()  # into the log alone, since it may quote a row
            remarks.fall_short(f"the figures, since the result's rows cannot be summarised ({type(error).__name__})")
            return 0
        strict = original.asked.same_source and not guessed
        check_files(original.reproduction, folder, Path(work), remarks, strict=strict)
    found = _result_from(finished, claimed, summary)
    published = with_strings(msgspec.json.decode(msgspec.json.encode(found.to_json())), without_paths)
    values = _from_rows(original.reproduction, _values((), msgspec.json.decode(text), published), remarks)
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
    # By place, since elsewhere such a key may be the name of a model.
    passed_over = _ABOUT_THE_RUN if not place else _ABOUT_A_CELLS_RUN if place[0] == "cells" else ()
    for key in claimed | found:
        if key not in passed_over:
            yield from _values((*place, key), claimed.get(key, _ABSENT), found.get(key, _ABSENT))


def _from_rows(reproduction: Reproduction, values: Iterable[_Value], remarks: Remarks) -> list[_Value]:
    found, others = [], list[str]()
    for value in values:
        if names := [key for key in value.place if key in reproduction.not_in_rows]:
            others += names if value.claimed is not _ABSENT else []
        elif value.place[-1] == "verdict" and isinstance(value.claimed, str) and isinstance(value.found, str):
            found.append(_Value(value.place, *(re.sub(reproduction.quoted, "…", each) for each in value[1:])))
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
        label = ", ".join(each[key] for key in _LABELS if isinstance(each.get(key), str))
        seen[label] += 1
        labelled[f"({label})" + "'" * (seen[label] - 1)] = each
    return labelled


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
