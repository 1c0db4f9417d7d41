"""The summary of scored cells. It goes a slice at a time, and holds only the baseline's rows and one candidate's."""

from collections.abc import Sequence

from artifactstore.plugin import Finished, Summary
from evaluators.nll.comparison import Pair, conclude
from evaluators.nll.measures import MEASURES, Measure
from evaluators.nll.scored import Scored
from evaluators.nll.views import SliceViews, heat_maps
from evaluators.paired import by_slice, candidates_of, dropped_baselines, in_order
from evaluators.rows_file import RowsFile
from evaluators.views import MOST_SLICES
from manifests.result import AnyView, Comparison


def summarise_scoring(finished: Finished, measures: Sequence[Measure] = MEASURES) -> Summary:
    """Columns added to `score_chunk`'s go into rows.parquet, and further `measures` may name them."""
    spec = finished.spec
    metrics = {}
    comparisons: list[Comparison] = []
    views: list[AnyView] = []
    with RowsFile(finished.folder) as rows_file:
        for number, (name, cells) in enumerate(by_slice(finished).items()):
            baseline: Scored | None = None
            differences, figures = {}, SliceViews(name)
            for scored in map(Scored, cells):
                rows_file.write(scored.cell, scored.table)
                model = scored.cell.models[0]
                metrics[model, name] = scored.metrics(measures)
                pair = Pair(baseline, scored) if baseline else None
                figures.add(scored, pair)
                if pair:
                    differences[model] = pair.compare(measures)
                elif model == spec.baseline:
                    baseline = scored
            if baseline:
                comparisons += conclude(name, baseline.cell.models[0], differences, len(candidates_of(spec)))
            views += figures.views() if number < MOST_SLICES else []
    views = [*heat_maps(spec, comparisons), *views]
    return Summary(in_order(finished, metrics), comparisons, views, dropped_baselines(finished))
