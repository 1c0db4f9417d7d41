"""One cell's states, streamed into its zarr group a chunk at a time. What stays in memory is each row's labels."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from artifactstore.plugin import FinishedCell
from evaluators.activations.arrays import Appender, GroupSums, write_labels
from evaluators.activations.chunks import ChunkFacts, flat, unpack, vectors_per_row
from evaluators.activations.params import Params, Pool
from evaluators.activations.shift import Shift
from evaluators.facts import path_metric
from evaluators.paired import partners, same_tokens
from evaluators.rows_file import LABELS


class Saved:
    def __init__(
        self, finished: FinishedCell, group: zarr.Group, params: Params, baseline: "Saved | None", work: Path
    ) -> None:
        self.cell, self.group, self._params = finished.cell, group, params
        self.facts = ChunkFacts.of(next(finished.outputs()))
        self._paths: set[str] = set()
        self._shape = {"layer": len(self.facts.layers), "hidden": self.facts.width}
        self.shifts = self._shifts(finished, baseline) if baseline and self.is_shaped_like(baseline) else {}
        with ExitStack() as files:
            shape = (len(self.facts.layers), self.facts.width)
            by_row: list[Pool] = [pool for pool in params.pools if pool != "tokens"]
            sums = {pool: files.enter_context(GroupSums(work, shape)) for pool in by_row}
            self.labels = self._write_states(finished.outputs(), sums)
            self._write_means(sums)
        self._write_labels()

    def metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {"rows": len(self.labels), "tokens": self.cell.tokens.tokens}
        metrics |= {"layers": len(self.facts.layers), "hidden": self.facts.width, "layer_names": self.facts.layers}
        for shift in self.shifts.values():
            metrics |= shift.by_layer() if shift.paired_rows else {}
        return metrics | path_metric(self._paths)

    def is_shaped_like(self, other: "Saved") -> bool:
        return (self.facts.layers, self.facts.width) == (other.facts.layers, other.facts.width)

    def _lines(self, pool: Pool) -> dict[str, int]:
        return {"token": self.cell.tokens.tokens} if pool == "tokens" else {"row": self.cell.tokens.rows}

    def _shifts(self, finished: FinishedCell, baseline: "Saved") -> dict[Pool, Shift]:
        places, pools = None, list(self._params.pools)
        if not same_tokens(self.cell, baseline.cell):
            ids = pa.chunked_array([table["id"].to_pylist() for table in finished.outputs()])
            places, pools = partners(ids, baseline.labels["id"]), [pool for pool in pools if pool != "tokens"]
        layers = {"layer": len(self.facts.layers)}
        return {pool: Shift(pool, self.group, self._lines(pool) | layers, baseline.group, places) for pool in pools}

    def _write_states(self, tables: Iterable[pa.Table], sums: dict[Pool, GroupSums]) -> pa.Table:
        pools, dtype = self._params.pools, self._params.save_as
        arrays = {pool: Appender(self.group, pool, self._lines(pool) | self._shape, dtype) for pool in pools}
        ids = Appender(self.group, "token_ids", self._lines("tokens"), np.int32) if "tokens" in pools else None
        labels, lengths = [], []
        for table in tables:
            self._paths.add(ChunkFacts.of(table).path)
            # `take` copies, and so lets go of the buffer that the labels share with the states.
            labels.append(table.select(LABELS).take(np.arange(len(table))))
            for pool in pools:
                vectors = unpack(table, pool)
                arrays[pool].append(vectors)
                if pool in sums:
                    sums[pool].add(table["group"], vectors)
                if pool in self.shifts:
                    self.shifts[pool].add(vectors, vectors_per_row(table, pool))
            if ids:
                ids.append(flat(table, "token_ids"))
                lengths.append(vectors_per_row(table, "tokens"))
        for array in arrays.values():
            array.require_full()
        if ids:
            write_labels(self.group, "offsets", "boundary", np.cumsum(np.concatenate([[0], *lengths])))
        return pa.concat_tables(labels)

    def _write_means(self, sums: dict[Pool, GroupSums]) -> None:
        sizes = next(iter(sums.values())).rows if sums else {}
        if not sizes:
            return
        names = sorted(sizes)
        write_labels(self.group, "group_name", "group_name", np.array(names, object))
        write_labels(self.group, "group_rows", "group_name", np.array([sizes[name] for name in names]))
        for pool, totals in sums.items():
            dimensions = {"group_name": len(names)} | self._shape
            array = Appender(self.group, f"{pool}_by_group", dimensions, self._params.save_as)
            for mean in totals.means(names):
                array.append(mean[None])

    def _write_labels(self) -> None:
        write_labels(self.group, "layer", "layer", np.array(self.facts.layers, object))
        write_labels(self.group, "row", "row", self.labels["row"].to_numpy())
        for name in ("id", "group"):
            write_labels(self.group, name, "row", self.labels[name].fill_null("").to_numpy())
