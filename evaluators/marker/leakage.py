"""The leakage matrix: for each model and each group of rows, the mean difference from the baseline."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evaluators.views import MOST_SLICES
from manifests.result import AnyView, HeatMap

LEAKAGE_FILE = "leakage.parquet"
MOST_GROUPS = 60  # in a heat map; the file has them all
_LABELS = {"delta_log_prob": "log-probability", "delta_logit": "logit"}


class Leakage:
    def __init__(self) -> None:
        self._by_slice: dict[str, list[pa.Table]] = defaultdict(list)

    def add(self, model: str, slice_name: str, rows: pa.Table) -> None:
        """`rows` has `group`, and a column for each difference."""
        deltas = rows.column_names[1:]
        spread = [("delta_log_prob", "count"), ("delta_log_prob", "stddev", pc.VarianceOptions(ddof=1))]
        found = rows.group_by("group", use_threads=False).aggregate([*((name, "mean") for name in deltas), *spread])
        found = found.sort_by("group")
        columns = {"model": [model] * len(found), "slice": [slice_name] * len(found), "group": found["group"]}
        columns |= {"rows": found["delta_log_prob_count"]} | {name: found[f"{name}_mean"] for name in deltas}
        columns["standard_error"] = pc.divide(found["delta_log_prob_stddev"], pc.sqrt(columns["rows"]))
        self._by_slice[slice_name].append(pa.table(columns))

    def write(self, folder: Path) -> None:
        if tables := [table for on_slice in self._by_slice.values() for table in on_slice]:
            pq.write_table(pa.concat_tables(tables), folder / LEAKAGE_FILE, compression="zstd")

    def views(self) -> list[AnyView]:
        slices = [pa.concat_tables(tables) for tables in list(self._by_slice.values())[:MOST_SLICES]]
        return [_heat_map(table, delta) for table in slices for delta in _LABELS if pc.count(table[delta]).as_py()]


def _heat_map(table: pa.Table, delta: str) -> HeatMap:
    sizes = pa.table({"group": table["group"].fill_null("no group"), "size": pc.abs(table[delta])})
    ranked = sizes.group_by("group", use_threads=False).aggregate([("size", "max")])
    groups = ranked.sort_by([("size_max", "descending"), ("group", "ascending")])["group"][:MOST_GROUPS]
    shown = table.set_column(2, "group", sizes["group"]).filter(pc.is_in(sizes["group"], groups.combine_chunks()))
    found = {(line["model"], line["group"]): line[delta] for line in shown.to_pylist()}
    models, columns = pc.unique(table["model"]).to_pylist(), sorted(groups.to_pylist())
    some = f" (the {MOST_GROUPS} groups of {len(ranked):,} that moved most)" if len(ranked) > MOST_GROUPS else ""
    return HeatMap(
        f"Leakage in {_LABELS[delta]}: {table['slice'][0]}{some}",
        f"change in the marker's {_LABELS[delta]}",
        models,
        columns,
        [[found.get((model, group)) for group in columns] for model in models],
    )
