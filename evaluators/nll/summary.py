"""The summary of scored cells. It goes a slice at a time, and holds only the baseline's rows and one candidate's."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.nll.comparison import Pair, conclude
from evaluators.nll.measures import MEASURES, Measure
from evaluators.nll.scored import Scored
from evaluators.nll.views import MOST_SLICES, SliceViews, heat_maps
from evaluators.rows_file import RowsFile
from manifests.result import AnyView, Comparison


def summarise_scoring(finished: Finished, measures: Sequence[Measure] = MEASURES) -> Summary:
    """Columns added to `score_chunk`'s go into rows.parquet, and further `measures` may name them."""
    spec = finished.spec
    planned = Counter(cell.slice for cell in spec.cells if cell.model != spec.baseline)
    by_slice: dict[str, list[FinishedCell]] = defaultdict(list)
    for each in sorted(finished.cells, key=lambda each: each.cell.model != spec.baseline):
        by_slice[each.cell.slice].append(each)
    metrics, notes = {}, []
    comparisons: list[Comparison] = []
    views: list[AnyView] = []
    with RowsFile(finished.folder) as rows_file:
        for number, (name, cells) in enumerate(by_slice.items()):
            baseline: Scored | None = None
            differences, figures = [], SliceViews(name)
            for scored in map(Scored, cells):
                rows_file.write(scored.cell, scored.table)
                metrics[scored.cell.model, name] = scored.metrics(measures)
                pair = Pair(baseline, scored) if baseline else None
                figures.add(scored, pair)
                if pair:
                    differences.append(pair.compare(measures))
                elif scored.cell.model == spec.baseline:
                    baseline = scored
            comparisons += conclude(differences, planned[name])
            views += figures.views() if number < MOST_SLICES else []
            if baseline is None:
                notes.append(f"The baseline was dropped on {name}, so nothing is compared there.")
    in_order = [metrics[each.cell.model, each.cell.slice] for each in finished.cells]
    return Summary(in_order, comparisons, [*heat_maps(spec, comparisons), *views], notes)
