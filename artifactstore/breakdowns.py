"""A result's breakdowns as tables of text, which the terminal, the page and the Markdown all show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from artifactstore.text import count, interval, number
from manifests.result import Breakdown, Comparison, Result

MOST_IN_FULL = 3  # candidates that get a table each; more share one, without the intervals
NO_VALUE = "(none)"


class BreakdownTable(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str


def by_column(result: Result, slice_name: str | None = None) -> dict[str, list[Breakdown]]:
    """Under captions such as "val by subject"."""
    found = defaultdict(list)
    for each in result.breakdowns:
        if slice_name in (None, each.slice):
            found[f"{each.slice} by {each.by}"].append(each)
    return found


def candidates_in(parts: Sequence[Breakdown]) -> list[str]:
    return list(dict.fromkeys(each.candidate for part in parts for each in part.comparisons))


def comparisons_of(candidate: str, parts: Sequence[Breakdown]) -> list[tuple[Breakdown, Comparison]]:
    return [(part, each) for part in parts for each in part.comparisons if each.candidate == candidate]


def breakdown_tables(result: Result, slice_name: str | None = None) -> Iterator[BreakdownTable]:
    for caption, parts in by_column(result, slice_name).items():
        if not (candidates := candidates_in(parts)):
            yield from _alone(caption, parts)
        elif len(candidates) <= MOST_IN_FULL:
            yield from (_of_candidate(caption, parts, name) for name in candidates)
        else:
            yield _of_many(caption, parts, candidates)


def _alone(caption: str, parts: Sequence[Breakdown]) -> Iterator[BreakdownTable]:
    for model in dict.fromkeys(name for part in parts for name in part.metrics):
        own = {part.value or NO_VALUE: part.metrics[model] for part in parts if model in part.metrics}
        names = list(next(iter(own.values())))
        rows = [[value, *(number(metrics.get(name)) for name in names)] for value, metrics in own.items()]
        yield BreakdownTable(f"{model} on {caption}", [parts[0].by, *names], rows, "")


def _of_candidate(caption: str, parts: Sequence[Breakdown], candidate: str) -> BreakdownTable:
    found = comparisons_of(candidate, parts)
    baseline, metric = found[0][1].baseline, found[0][1].metric
    sides = (baseline, candidate) if metric.startswith("delta_") else ()
    rows = []
    for part, each in found:
        figures = (part.metrics[model].get(metric.removeprefix("delta_")) for model in sides)
        numbers = map(number, (part.metrics[candidate].get("rows"), *figures))
        rows.append([part.value or NO_VALUE, *numbers, _marked(each), interval(each.headline.ci95)])
    header = [parts[0].by, "rows", *sides, metric, "95% interval"]
    return BreakdownTable(f"{candidate} on {caption}", header, rows, _note(parts, [each for _, each in found]))


def _of_many(caption: str, parts: Sequence[Breakdown], candidates: Sequence[str]) -> BreakdownTable:
    comparisons = [each for part in parts for each in part.comparisons]
    marked = [{each.candidate: _marked(each) for each in part.comparisons} for part in parts]
    values = [part.value or NO_VALUE for part in parts]
    if len(candidates) < len(parts):
        rows = [
            [value, *(own.get(name, "-") for name in candidates)] for value, own in zip(values, marked, strict=True)
        ]
        header = [parts[0].by, *candidates]
    else:
        rows, header = [[name, *(own.get(name, "-") for own in marked)] for name in candidates], ["candidate", *values]
    metrics = " or ".join(dict.fromkeys(each.metric for each in comparisons))
    return BreakdownTable(f"{metrics} on {caption}", header, rows, _note(parts, comparisons))


def _marked(comparison: Comparison) -> str:
    """The mark comes first, so that the digits of a column stay in line."""
    return "* " * comparison.headline.is_clear + number(comparison.headline.value)


def _note(parts: Sequence[Breakdown], comparisons: Sequence[Comparison]) -> str:
    widened = f"The intervals are widened for {count(len(parts), 'value')}, so that all hold together."
    is_tested = any(each.headline.p_value is not None for each in comparisons)
    return f"{widened} A * marks a difference that is clear." if is_tested else widened
