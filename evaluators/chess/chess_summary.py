"""The figures that chess adds to matched NLL, and how they break down by ply and by the mover's rating."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from artifactstore.plugin import Finished, FinishedCell, Summary
from evaluators.nll.loss_summary import MEASURES, summarise_scoring
from evaluators.statistics import Distance, Share
from evaluators.views import MOST_MODELS, MOST_SLICES, foremost
from manifests.result import Lines, Ranking

LEGALITY_PARQUET = "legality.parquet"
PLY_BAND = 10
RATING_BAND = 200

LOSSES = (
    *(each for each in MEASURES if each.per == "targets"),
    Distance("nats_per_ply", "loss", "plies", unit="nats per ply"),
)
LEGALITY = (
    Share("legal_rate", "legal", "checked_plies", unit="share of greedy moves that are legal"),
    Share("legal_probability", "legal_mass", "checked_plies", unit="probability on legal moves"),
    Share("move_match", "matched", "checked_plies", unit="share of greedy moves that were played"),
)
_AXES = {"ply": f"ply, in bands of {PLY_BAND}", "rating": f"rating of the side to move, in bands of {RATING_BAND}"}

Band = dict[str, Any]  # a line of legality.parquet


def summarise_games(finished: Finished, classes: int) -> Summary:
    """Also writes legality.parquet. `classes` is the tokenizer's number of tokens."""
    summary = summarise_scoring(finished, (*LOSSES, *LEGALITY))
    metrics, caveats = [], []
    bands: list[Band] = []
    for each, scored in zip(finished.cells, summary.metrics, strict=True):
        by_band = _Bands(each)
        metrics.append({**scored, **by_band.counts})
        bands += by_band.lines()
        if scored["nll"] > math.log(classes):
            caveats.append(f"{each.cell.label} does worse than guessing. Was it trained with this tokenizer?")
    if bands:
        pq.write_table(pa.Table.from_pylist(bands), finished.folder / LEGALITY_PARQUET)
    slices = [each.name for each in finished.spec.slices[:MOST_SLICES]]
    rankings = {each.slice: each for each in summary.rankings}
    views = [view for name in slices for view in _views(name, bands, finished.spec.baseline, rankings.get(name))]
    return replace(summary, metrics=metrics, caveats=caveats, views=[*summary.views, *views])


class _Bands:
    """One cell's checked plies, summed by band."""

    def __init__(self, finished: FinishedCell) -> None:
        self._cell = finished.cell
        self.counts = {"plies": 0, "legality_games": 0, "legality_plies": 0}
        # By axis and the band's start: the number of plies, then the sum of each of `LEGALITY`.
        self._sums: dict[tuple[str, int], Any] = defaultdict(lambda: np.zeros(1 + len(LEGALITY)))
        for table in finished.outputs():
            self.counts["plies"] += pc.sum(table["plies"]).as_py()
            for game in table.filter(pc.field("checked_plies") > 0).to_pylist():
                self._add(game)

    def _add(self, game: dict[str, Any]) -> None:
        self.counts["legality_games"] += 1
        self.counts["legality_plies"] += game["checked_plies"]
        for ply, figures in enumerate(zip(*(game[f"{each.total}_by_ply"] for each in LEGALITY), strict=True)):
            self._sums["ply", ply // PLY_BAND * PLY_BAND + 1] += (1, *figures)
            if (rating := game["black_elo" if ply % 2 else "white_elo"]) is not None:
                self._sums["rating", rating // RATING_BAND * RATING_BAND] += (1, *figures)

    def lines(self) -> Iterator[Band]:
        for (axis, start), (plies, *sums) in sorted(self._sums.items()):
            band = {"model": self._cell.model, "slice": self._cell.slice, "by": axis, "start": start}
            means = {each.name: float(total / plies) for each, total in zip(LEGALITY, sums, strict=True)}
            yield band | {"plies": int(plies)} | means


def _views(slice_name: str, bands: Sequence[Band], baseline: str | None, ranking: Ranking | None) -> Iterator[Lines]:
    for axis, label in _AXES.items():
        by_model = defaultdict(list)
        for band in bands:
            if (band["slice"], band["by"]) == (slice_name, axis):
                by_model[band["model"]].append(band)
        shown = [(model, by_model[model]) for model in foremost(by_model, MOST_MODELS, baseline, ranking)]
        for each in LEGALITY if shown else ():
            # Every model was checked on the same plies, so all have the same bands.
            starts = [float(band["start"]) for band in shown[0][1]]
            series = {model: [band[each.name] for band in own] for model, own in shown}
            title = f"{each.name.replace('_', ' ').capitalize()} by {axis}: {slice_name}"
            yield Lines(title, label, each.unit, starts, series)
