"""lm-eval's metrics as measures, whose sums over documents give its own figures, for a task or a group.

A figure that is no sum over documents, such as BLEU, F1 or a perplexity, has no interval. A perplexity's log is one,
and is given beside it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evaluators.harness.child import Figures, Metric
from evaluators.statistics import TAIL, Accuracy, Clusters, Floats, Measure, Share
from manifests.result import Estimate

Terms = Mapping[str, Mapping[int, tuple[float, float]]]  # by task and document


class Corpus(Measure):
    """Each row holds its task's figure."""

    def estimate(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return Estimate(self.value(totals, weights) if len(totals) else None)

    def estimate_difference(self, totals: Floats, weights: Floats, clusters: Clusters, tail: float = TAIL) -> Estimate:
        return self.estimate(totals, weights, clusters)


@dataclass(frozen=True)
class Column:
    name: str
    terms: Terms
    shares: Mapping[str, float]
    is_sum: bool
    higher_is_better: bool | None

    def of(self, documents: Sequence[tuple[str, int]]) -> tuple[Floats, Floats]:
        """Totals and weights in which each task has its share. A document without this metric has NaN."""
        sizes = {task: sum(weight for _, weight in terms.values()) for task, terms in self.terms.items()}
        scales = {task: self.shares[task] / size for task, size in sizes.items() if size}
        found = np.array([self.terms.get(task, {}).get(number, (np.nan, 0.0)) for task, number in documents])
        # No weight grows, since the interval of a share takes one above 1 for so many trials.
        found *= np.array([[scales.get(task, 0.0)] for task, _ in documents]) / max(scales.values(), default=1.0)
        return found[:, 0], found[:, 1]

    def values(self, documents: Sequence[tuple[str, int]]) -> Floats:
        """Each document's own."""
        terms = (self.terms.get(task, {}).get(number, (0.0, 0.0)) for task, number in documents)
        return np.array([total / weight if weight else np.nan for total, weight in terms])


def columns_of(figures: Figures) -> dict[str, Column]:
    """By lm-eval's name, without the filter where there is none."""
    found = (each for key, metric in figures.metrics.items() for each in _columns(key.removesuffix(",none"), metric))
    return {each.name: each for each in found}


def _columns(name: str, metric: Metric) -> Iterator[Column]:
    if metric.kind != "mean":
        whole = {task: dict.fromkeys(terms, (metric.by_task[task], 1.0)) for task, terms in metric.terms.items()}
        yield Column(name, whole, metric.shares, False, metric.higher_is_better)
    if metric.kind != "corpus":
        name = name if metric.kind == "mean" else f"log_{name}"
        yield Column(name, metric.terms, metric.shares, True, metric.higher_is_better)


def measures_of(models: Sequence[Mapping[str, Column]]) -> list[Measure]:
    """In the task's own order, but with those first that have an interval."""
    names = dict.fromkeys(name for columns in models for name in columns)
    measures = [_measure(name, [columns[name] for columns in models if name in columns]) for name in names]
    return sorted(measures, key=lambda each: isinstance(each, Corpus))


def _measure(name: str, columns: Sequence[Column]) -> Measure:
    kind = _kind(columns)
    measure = kind(name, f"{name} total", f"{name} weight")
    if kind is Corpus or columns[0].higher_is_better is None:  # candidates are ranked by a test on their rows
        return measure
    return replace(measure, better="higher" if columns[0].higher_is_better else "lower")


def _kind(columns: Sequence[Column]) -> type[Measure]:
    if not all(each.is_sum for each in columns):
        return Corpus
    terms = {term for each in columns for of_task in each.terms.values() for term in of_task.values() if term[1]}
    if not all(weight == 1 and 0 <= total <= 1 for total, weight in terms):
        return Measure
    is_right_or_wrong = all(total in (0, 1) for total, _ in terms) and columns[0].higher_is_better is not False
    return Accuracy if is_right_or_wrong else Share
