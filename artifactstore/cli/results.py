"""A sealed result in a terminal: the cells' metrics, then each verdict in words."""

from collections.abc import Iterator, Sequence

from artifactstore.cli.app import App
from artifactstore.cli.layout import page_width, paragraph, table
from artifactstore.runs.seal import SealedResult
from artifactstore.text import count, number
from manifests.digest import short
from manifests.result import CellResult, Comparison, Result

MOST_SIDE_BY_SIDE = 4
FEWEST_COLUMNS = 4


def show_result(app: App, sealed: SealedResult) -> None:
    app.report(sealed.to_json(), lambda: _lines(sealed))


def _lines(sealed: SealedResult) -> Iterator[str]:
    result = sealed.result
    yield f"Result {short(sealed.artifact.digest)} of spec {short(result.spec)} ({result.evaluator})"
    for name in dict.fromkeys(cell.slice for cell in result.cells):
        yield ""
        yield from _metrics(name, [cell for cell in result.cells if cell.slice == name and cell.status == "complete"])
        for comparison in result.comparisons:
            if comparison.slice == name:
                yield ""
                yield from _verdict(comparison)
    if remarks := list(_remarks(result)):
        yield ""
        yield from (line for remark in remarks for line in paragraph(remark))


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


def _verdict(comparison: Comparison) -> Iterator[str]:
    yield from paragraph(comparison.verdict)
    if interval := comparison.headline.ci95:
        low, high = map(number, interval)
        yield f"  {comparison.metric} {number(comparison.headline.value)}, 95% interval {low} to {high}"


def _remarks(result: Result) -> Iterator[str]:
    for cell in result.cells:
        if cell.status == "dropped":
            yield f"Dropped: {cell.model} on {cell.slice}. {cell.reason}"
    yield from result.notes
    if reused := sum(cell.reused_chunks for cell in result.cells):
        yield f"Reused {reused:,} of {count(sum(cell.chunks for cell in result.cells), 'chunk')} from earlier work."
    for check in result.gate:
        yield f"Gate {check.rule} = {check.limit:g}: {'met' if check.met else 'NOT MET'}; {check.reason}."
