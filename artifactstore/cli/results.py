"""A sealed result in a terminal: the cells' metrics, then each verdict in words."""

from collections.abc import Iterator, Sequence

from artifactstore.cli.app import App, page_width, paragraph, table
from artifactstore.runs.seal import SealedResult
from artifactstore.text import count, number
from manifests.digest import short
from manifests.result import CellResult, Result

MOST_SIDE_BY_SIDE = 4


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
                yield from paragraph(comparison.verdict)
    if remarks := list(_remarks(result)):
        yield ""
        yield from (line for remark in remarks for line in paragraph(remark))


def _metrics(slice_name: str, cells: Sequence[CellResult]) -> list[str]:
    scalars = (name for cell in cells for name, value in cell.metrics.items() if not isinstance(value, list | dict))
    header = [slice_name, *dict.fromkeys(scalars)]
    rows = [[cell.model or "", *(number(cell.metrics.get(name)) for name in header[1:])] for cell in cells]
    if len(cells) <= MOST_SIDE_BY_SIDE:
        header, *rows = map(list, zip(header, *rows, strict=True))
        return table(header, rows, right=header[1:])
    while len((lines := table(header, rows, right=header[1:]))[0]) > page_width() and len(header) > 4:
        header, rows = header[:-1], [row[:-1] for row in rows]  # --json has them all
    return lines


def _remarks(result: Result) -> Iterator[str]:
    for cell in result.cells:
        if cell.status == "dropped":
            yield f"Dropped: {cell.model} on {cell.slice}. {cell.reason}"
    yield from result.notes
    if reused := sum(cell.reused_chunks for cell in result.cells):
        yield f"Reused {reused:,} of {count(sum(cell.chunks for cell in result.cells), 'chunk')} from earlier work."
    for check in result.gate:
        yield f"Gate {check.rule} = {check.limit:g}: {'met' if check.met else 'NOT MET'}; {check.reason}."
