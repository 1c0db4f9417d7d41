"""A sealed result on a terminal, as `compare`, `eval` and `result` print it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from artifactstore import leaders
from artifactstore.breakdowns import BreakdownTable, breakdown_tables
from artifactstore.cli.app import App
from artifactstore.cli.summary import source_words
from artifactstore.terminal import page_width, paragraph, table
from artifactstore.text import count, interval, number
from manifests.digest import short
from manifests.result import CellResult, Comparison, Ranking, Result, with_caveats

if TYPE_CHECKING:
    from artifactstore.api import SealedResult

MOST_SIDE_BY_SIDE = 4
MOST_IN_WORDS = 3  # candidates; more get a line each
MOST_ON_A_SCREEN = 12  # comparisons
FEWEST_COLUMNS = 4
MOST_BREAKDOWN_COLUMNS = 8

_log = logging.getLogger(__name__)


def show_result(app: App, sealed: "SealedResult") -> None:
    app.report(sealed.to_json(), lambda: _result_lines(sealed))
    if sealed.stale and app.json:
        _log.warning("%s", sealed.stale)
    sealed.require_gate_met()


def _result_lines(sealed: "SealedResult") -> Iterator[str]:
    result = sealed.result
    yield f"Result {short(sealed.artifact.digest)} of spec {short(result.spec)} ({result.evaluator})"
    yield from _models(sealed.sources)
    yield from (leads := [line for lead in leaders.leads(result) for line in ("", *paragraph(lead))])
    long_rankings = {each.slice: each for each in result.rankings if len(each.places) > MOST_IN_WORDS}
    for name in dict.fromkeys(cell.slice for cell in result.cells):
        yield ""
        yield from _metrics(name, [cell for cell in result.cells if cell.slice == name and cell.status == "complete"])
        if ranking := long_rankings.get(name):
            yield ""
            yield from _ranking(result, ranking)
        for comparison in result.comparisons:
            if comparison.slice == name and (not ranking or comparison.candidate in ranking.unranked):
                yield ""
                yield from _verdict(comparison)
        for each in breakdown_tables(result, name):
            yield from _breakdown(each)
    yield from leads if len(result.comparisons) > MOST_ON_A_SCREEN else ()  # they have scrolled away
    if remarks := list(_remarks(sealed)):
        yield ""
        yield from (line for remark in remarks for line in paragraph(remark))


def _models(sources: Mapping[str, str]) -> list[str]:
    """What the names stand for. Of many models, only the baseline is given."""
    names = list(sources)[: 1 if len(sources) > MOST_SIDE_BY_SIDE else None]
    return [f"  {name} is {source}" for name in names for source in source_words(name, sources[name])]


def _metrics(slice_name: str, cells: Sequence[CellResult]) -> list[str]:
    """The numbers: a column for each model if that fits, else a line for each with as many metrics as fit."""
    numbers = (name for cell in cells for name, value in cell.metrics.items() if isinstance(value, int | float | None))
    header = [slice_name, *dict.fromkeys(numbers)]
    rows = [[cell.model or "", *(number(cell.metrics.get(name)) for name in header[1:])] for cell in cells]
    models, *metrics = zip(header, *rows, strict=True)
    side_by_side = table(models, metrics, right=models[1:])
    if len(cells) <= MOST_SIDE_BY_SIDE and _fits(side_by_side):
        return side_by_side
    for shown in range(len(header), 0, -1):
        lines = table(header[:shown], [row[:shown] for row in rows], right=header[1:])
        if _fits(lines) or shown <= FEWEST_COLUMNS:
            break
    return lines + ([f"--json also gives {', '.join(header[shown:])}."] if header[shown:] else [])


def _fits(lines: Sequence[str]) -> bool:
    return max(map(len, lines)) <= page_width()


def _ranking(result: Result, ranking: Ranking) -> Iterator[str]:
    comparisons = leaders.comparisons_of(result, ranking)
    header = ["candidate", ranking.metric, "95% interval", f"against {comparisons[0].baseline}", "against the best"]
    rows = []
    for place, each in zip(ranking.places, comparisons, strict=True):
        estimate = each.estimates[ranking.metric]
        figures = number(estimate.value), interval(estimate.ci95)
        standings = leaders.against_baseline(ranking, estimate), leaders.standing(ranking, place)
        rows.append([leaders.with_step(result, place.model), *figures, *standings])
    yield from table(header, rows, right=header[1:3])
    yield from paragraph(f"{comparisons[0].basis or ''} {leaders.METHOD}".lstrip())


def _verdict(comparison: Comparison) -> Iterator[str]:
    yield from paragraph(comparison.verdict)
    if interval := comparison.headline.ci95:
        low, high = map(number, interval)
        yield f"  {comparison.metric} {number(comparison.headline.value)}, 95% interval {low} to {high}"
    yield from paragraph(comparison.basis or "", first="  ")


def _breakdown(found: BreakdownTable) -> list[str]:
    lines = table(found.header, found.rows, right=found.header[1:])
    if len(found.header) > MOST_BREAKDOWN_COLUMNS and not _fits(lines):
        return ["", *paragraph(f"{found.caption} is too wide for here. The report and --json have it.")]
    return ["", f"{found.caption}:", *lines, *paragraph(found.note)]


def _remarks(sealed: "SealedResult") -> Iterator[str]:
    result, texts = sealed.result, {caveat.text for caveat in sealed.caveats}
    yield from (f"Caveat: {caveat.text}" if caveat.weakens else caveat.text for caveat in sealed.caveats)
    yield from (note for note in result.notes if note not in texts)
    if sealed.stale:
        yield sealed.stale
    if result.what_was_checked:
        yield result.what_was_checked
    if reused := sum(cell.reused_chunks for cell in result.cells):
        yield f"Reused {reused:,} of {count(sum(cell.chunks for cell in result.cells), 'chunk')} from earlier work."
    met = f"met{with_caveats(sealed.caveats)}"
    for check in result.gate:
        yield f"Gate {check.label}: {met if check.met else 'NOT MET'}; {check.reason}."
