"""Each policy's drift in numbers, words and figures. It holds one cell's rows at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from artifactstore.plugin import Finished, Summary
from artifactstore.text import count
from evaluators.drift.columns import Params
from evaluators.drift.rows import RATIO_EDGES, Drifted
from evaluators.paired import by_slice, in_order
from evaluators.rows_file import RowsFile
from evaluators.statistics import all_with_holm
from evaluators.verdicts import interval_words
from evaluators.views import MOST_SERIES, MOST_SLICES, furthest_rows
from manifests.result import AnyView, Comparison, Estimate, Histogram

BINS = 41  # odd, so that zero is the middle of one
SHOWN = 0.995  # of the targets lie within a histogram; the rest are counted in its outer bins


def summarise_drift(finished: Finished, params: Params) -> Summary:
    reference = f"recorded {params.logprobs}" if params.logprobs else finished.spec.models[0].name
    planned = len({cell.model for cell in finished.spec.cells})
    metrics, comparisons = {}, []
    views: list[AnyView] = []
    with RowsFile(finished.folder) as rows_file:
        for number, (name, cells) in enumerate(by_slice(finished).items()):
            counts: dict[str, npt.NDArray[np.int64]] = {}
            estimates, examples = {}, []
            for each in cells:
                drifted, model = Drifted(each, params), each.cell.models[0]
                rows_file.write(each.cell, drifted.table)
                estimates[model] = drifted.estimates()
                metrics[model, name] = drifted.metrics(estimates[model])
                if number < MOST_SLICES and len(counts) < MOST_SERIES:
                    counts[model] = drifted.ratio_counts
                    examples += _examples(drifted)
            views += [_histogram(name, counts), *examples] if counts else []
            for model, found in all_with_holm(estimates, planned).items():
                verdict = _verdict(reference, model, found, metrics[model, name], params)
                comparisons.append(Comparison(reference, model, name, next(iter(found)), found, verdict))
    return Summary(in_order(finished, metrics), comparisons, views)


def _verdict(
    reference: str, policy: str, estimates: Mapping[str, Estimate], metrics: Mapping[str, Any], params: Params
) -> str:
    headline = next(iter(estimates.values()))
    amount = f"{headline.value:.4g} nats per token ({interval_words(headline, '.4g')})"
    if not headline.value and not metrics["largest_log_ratio"]:
        words = [f"{policy} has not drifted from {reference}: every log-ratio is 0."]
    else:
        words = [
            f"{policy} differs from the {reference} by {amount}."
            if params.logprobs
            else f"{policy}'s KL from {reference} is {amount}, and they agree on the likeliest token "
            f"{metrics['top1_agreement']:.1%} of the time.",
            f"The log-ratio is past ±{params.max_log_ratio:g} in {metrics['rows_past_limit']:,} of "
            f"{count(metrics['rows'], 'row')}, and the effective sample size is {metrics['ess']:,.1f}.",
        ]
    if params.reward:
        words.append(
            f"Advantage is zero in {metrics['zero_advantage_groups']:,} of {count(metrics['groups'], 'group')}."
        )
    return " ".join(words)


def _examples(drifted: Drifted) -> list[AnyView]:
    rows, ratios = drifted.counted["row"].to_numpy(), drifted.column("log_ratio")
    title = f"Rows that drifted most: {drifted.cell.label}"
    return [furthest_rows(title, drifted.cell.slice, "log-ratio", rows, ratios)] if ratios.any() else []


def _histogram(slice_name: str, counts: Mapping[str, npt.NDArray[np.int64]]) -> Histogram:
    """Even bins over the range that the targets fill, read off the running totals of the chunks' finer ones."""
    totals = {model: np.concatenate([[0], np.cumsum(found)]) for model, found in counts.items()}
    tails = [np.interp([(1 - SHOWN) / 2, (1 + SHOWN) / 2], each / each[-1], RATIO_EDGES) for each in totals.values()]
    reach = max(float(np.abs(tails).max()), 1e-4)
    edges = np.linspace(-reach, reach, BINS + 1)
    series = {
        model: np.diff([0, *np.interp(edges[1:-1], RATIO_EDGES, total).round(), total[-1]]).astype(int).tolist()
        for model, total in totals.items()
    }
    label = "log-ratio of a token, policy over reference (the outer bins hold the tails)"
    return Histogram(f"Log-ratios: {slice_name}", label, edges.tolist(), series)
