"""From each choice's log-probability to what a model picks. As in lm-eval, a tie goes to the earliest choice."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from artifactstore.plugin import Finished, FinishedCell, Summary
from artifactstore.slices.texts import answered, choice_text
from evaluators.flips import accuracy_verdict, flipped_rows
from evaluators.paired import Metrics, Pair, Rows, Summariser, compare
from evaluators.statistics import Accuracy, Distance, Floats, Measure, Numbers
from evaluators.verdicts import Finding
from evaluators.views import MOST_MODELS, furthest_rows
from manifests.result import AnyView, Examples, Histogram
from manifests.rows import Row
from manifests.spec import Spec

ACC = Accuracy("acc", "acc")
MARGIN = Measure("margin", "margin", unit="nats", better="higher")
PROBABILITY = Distance("probability", "probability", highest=1.0, better="higher")
MEASURES = (ACC, Accuracy("acc_norm", "acc_norm"), PROBABILITY, MARGIN)
BINS = 20
_MARGIN = "margin of the right choice, in nats"


def summarise_choices(finished: Finished) -> Summary:
    return compare(finished, partial(_Choices, rows_of=finished.rows))


class Questions:
    """What a slice's rows say of their choices, which stand end to end in each array."""

    def __init__(self, rows: Iterable[Row]) -> None:
        golds, sizes = [], []
        lengths: list[int] = []
        first_equal: list[int] = []
        for row in rows:
            choices = row.choices or ()
            golds.append(row.gold)
            sizes.append(len(choices))
            first_equal += [len(lengths) + choices.index(each) for each in choices]
            lengths += [len(choice_text(each)) for each in choices]
        self.gold, self.sizes, self._lengths, self._first_equal = map(np.array, (golds, sizes, lengths, first_equal))
        self._firsts = np.cumsum(self.sizes) - self.sizes

    def columns(self, table: pa.Table) -> dict[str, npt.NDArray[np.generic]]:
        """What follows from a table's `logprobs`. Equal choices get the first one's, so that they tie."""
        logprobs = pc.list_flatten(table["logprobs"]).to_numpy()[self._first_equal]
        with np.errstate(divide="ignore", invalid="ignore"):
            per_character = np.where(self._lengths > 0, logprobs / self._lengths, -np.inf)
        picked, picked_norm = self._first_best(logprobs), self._first_best(per_character)
        right, others = logprobs[self._firsts + self.gold], logprobs.copy()
        others[self._firsts + self.gold] = -np.inf
        return {
            "gold": self.gold,
            "picked": picked,
            "picked_norm": picked_norm,
            "acc": picked == self.gold,
            "acc_norm": picked_norm == self.gold,
            "probability": np.exp(right - np.logaddexp.reduceat(logprobs, self._firsts)),
            "margin": right - np.maximum.reduceat(others, self._firsts),
        }

    def _first_best(self, scores: Floats) -> Numbers:
        best = np.flatnonzero(scores == np.repeat(np.maximum.reduceat(scores, self._firsts), self.sizes))
        return np.asarray(best[np.searchsorted(best, self._firsts)] - self._firsts)


class _Choices(Summariser[Rows]):
    measures = MEASURES

    def __init__(self, spec: Spec, cells: Sequence[FinishedCell], rows_of: Callable[[str], Iterable[Row]]) -> None:
        super().__init__(spec, cells)
        self._questions = Questions(rows_of(self.slice))
        self._probabilities: dict[str, list[int]] = {}
        self._examples: dict[str, list[Examples]] = {}

    def scored_rows(self, rows_of: Callable[[str], Iterable[Row]]) -> Iterable[Row]:
        return map(_with_all_that_is_scored, rows_of(self.slice))

    def read(self, finished: FinishedCell, baseline: Rows | None) -> Rows:
        rows = Rows.of_chunks(finished)
        for name, column in self._questions.columns(rows.table).items():
            rows.table = rows.table.append_column(name, pa.array(column))
        rows.derived["chance"] = 1 / self._questions.sizes
        return rows

    def figures(self, rows: Rows) -> Metrics:
        ties = int((rows.column("margin") == 0).sum())
        return super().figures(rows) | {"chance": float(rows.column("chance").mean()), "ties": ties}

    def verdict(self, finding: Finding) -> str:
        return accuracy_verdict(finding)

    def keep(self, rows: Rows, pair: Pair | None) -> None:
        self._probabilities[rows.model] = np.histogram(rows.column("probability"), BINS, (0, 1))[0].tolist()
        views: Sequence[Examples] = []
        pickers = [rows]
        if pair and pair.baseline:
            views = flipped_rows(pair, ACC, (f"change in the {_MARGIN}", pair.differences(MARGIN)))
            pickers = [pair.baseline, rows]
        elif len(self.cells) == 1 and len(wrong := np.flatnonzero(rows.column("acc") == 0)):
            title = f"Rows that are furthest from right: {rows.cell.label}"
            views = [furthest_rows(title, self.slice, _MARGIN, wrong, rows.column("margin")[wrong])]
        self._examples[rows.model] = [
            replace(view, picks={each.model: each.table["picked"].take(view.rows).to_pylist() for each in pickers})
            for view in views
        ]

    def views(self) -> list[AnyView]:
        shown = {model: self._probabilities[model] for model in self.foremost(self._probabilities, MOST_MODELS)}
        title, edges = f"Probability of the right choice: {self.slice}", np.linspace(0, 1, BINS + 1).tolist()
        examples = (view for model in shown for view in self._examples[model])
        return [Histogram(title, "its share of the choices' probability", edges, shown), *examples]


def _with_all_that_is_scored(row: Row) -> Row:
    """Two questions are equal if their prompts, right choices and other choices are, in whatever order."""
    texts = list(map(choice_text, row.choices or ()))
    return answered(row, "\0".join([texts.pop(int(row.gold or 0)), *sorted(texts)]))
