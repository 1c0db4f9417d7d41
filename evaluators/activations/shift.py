"""How far one pool's states lie from the baseline's, for each row and layer. It keeps three numbers a row."""

import numpy as np
import pyarrow as pa
import zarr

from evaluators.activations.arrays import Appender
from evaluators.activations.chunks import Array
from evaluators.activations.params import Pool
from evaluators.statistics import bounded, mean_over_rows
from manifests.result import Estimate

# With the range of each.
MEASURES = {"relative_shift": (0.0, np.inf), "shift_norm": (0.0, np.inf), "cosine": (-1.0, 1.0)}


def metric_names(pool: Pool) -> list[str]:
    return [f"{pool}_{measure}" for measure in MEASURES]


class Shift:
    def __init__(
        self, pool: Pool, group: zarr.Group, dimensions: dict[str, int], baseline: zarr.Group, places: Array | None
    ) -> None:
        """`places` is where the baseline has each line, or -1. With None, the two have the same lines."""
        self._pool, self._places, self._lines_done = pool, places, 0
        self._baseline = zarr.open_array(baseline.store_path / pool, mode="r")
        self._norms = Appender(group, f"{pool}_shift_norm", dimensions, np.float32)
        self._cosines = Appender(group, f"{pool}_cosine", dimensions, np.float32)
        self._layer_totals = np.zeros((len(MEASURES), dimensions["layer"]))
        self._row_means: list[Array] = []
        self.paired_rows = 0

    def add(self, vectors: Array, per_row: Array) -> None:
        lines = np.arange(len(vectors)) + self._lines_done
        self._lines_done += len(vectors)
        partners = lines if self._places is None else self._places[lines]
        measures = np.full((len(vectors), *self._layer_totals.shape), np.nan)
        if (paired := partners >= 0).any():
            measures[paired] = _measures(vectors if paired.all() else vectors[paired], self._read(partners[paired]))
        self._norms.append(measures[:, 1])
        self._cosines.append(measures[:, 2])
        by_row = np.add.reduceat(measures, np.cumsum(per_row) - per_row) / per_row[:, None, None]
        # A state of length zero has no direction, so its row counts as little as one with no partner.
        sound = np.isfinite(by_row.sum(axis=(1, 2)))
        self._layer_totals += by_row[sound].sum(axis=0)
        self.paired_rows += int(sound.sum())
        self._row_means.append(np.where(sound[:, None], by_row.mean(axis=2), np.nan))

    def _read(self, lines: Array) -> Array:
        in_a_run = (np.diff(lines) == 1).all()
        return np.asarray(self._baseline.oindex[slice(lines[0], lines[-1] + 1) if in_a_run else lines])

    def by_row(self) -> dict[str, Array]:
        """Each row's mean over the layers, or NaN."""
        return dict(zip(metric_names(self._pool), np.concatenate(self._row_means).T, strict=True))

    def by_layer(self) -> dict[str, list[float]]:
        """Each layer's mean over the rows."""
        means = (self._layer_totals / self.paired_rows).tolist()
        return {f"{name}_by_layer": values for name, values in zip(metric_names(self._pool), means, strict=True)}

    def estimates(self, groups: pa.ChunkedArray) -> dict[str, Estimate]:
        columns = zip(self.by_row().items(), MEASURES.values(), strict=True)
        return {name: bounded(mean_over_rows(values, groups), *limits) for (name, values), limits in columns}


def _measures(states: Array, baseline: Array) -> Array:
    """[vectors, measures, layers], in the order of `MEASURES`."""
    moved = np.subtract(states, baseline, dtype=np.float32)
    norm, squared_length = np.sqrt(_dot(moved, moved)), _dot(baseline, baseline)
    with np.errstate(divide="ignore", invalid="ignore"):
        cosine = _dot(states, baseline) / np.sqrt(_dot(states, states) * squared_length)
        return np.stack([norm / np.sqrt(squared_length), norm, cosine.clip(-1, 1)], axis=1)


def _dot(one: Array, other: Array) -> Array:
    return np.asarray(np.einsum("vlw,vlw->vl", one, other, dtype=np.float64))
