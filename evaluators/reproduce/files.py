"""Whether a result's other files are those that its rows give when they are summarised again."""

from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from artifactstore.text import listed
from evaluators.noise import ABSOLUTE_ROUNDING, RELATIVE_ROUNDING
from evaluators.reproduce.remarks import Remarks
from evaluators.reproducible import UNREADABLE_FILE, Reproduction, same_bytes
from manifests.result import RESULT_FILE

_ABSENT = object()


def check_files(reproduction: Reproduction, claimed: Path, found: Path, remarks: Remarks, *, strict: bool) -> None:
    """Unless it is `strict`, another version may have written them, and what differs is only "not checked"."""
    by_suffix = {".parquet": _unequal_columns, ".jsonl": _unequal_fields, **reproduction.unequal_parts}

    def check(name: Path) -> None:
        theirs, ours = claimed / name, found / name
        unequal = by_suffix.get(name.suffix + "/" * ours.is_dir())
        if same_bytes(theirs, ours):
            return
        if unequal and ours.exists():
            try:
                parts = listed(unequal(theirs, ours))
            except UNREADABLE_FILE:
                parts = "the layout"
            if parts and strict:
                remarks.differences.append(f"{name}: {parts} does not follow from the rows")
            elif parts:
                remarks.not_checked.append(f"{parts} in {name}, which this version works out otherwise")
        elif theirs.is_dir() and ours.is_dir():
            for each in sorted(theirs.iterdir()):
                check(name / each.name)
        else:
            remarks.not_checked.append(f"the rest of {name}, whose bytes come out otherwise here")

    for name in sorted({each.name for each in claimed.iterdir()} - {RESULT_FILE}):
        check(Path(name))


def _unequal_fields(claimed: Path, found: Path) -> list[str]:
    names: dict[str, None] = {}
    with claimed.open("rb") as theirs, found.open("rb") as ours:
        for lines in zip(theirs, ours, strict=True):
            one, other = (msgspec.json.decode(line, type=dict) for line in lines)
            names |= dict.fromkeys(f"`{name}`" for name, value in one.items() if other.get(name, _ABSENT) != value)
    return list(names)


def _unequal_columns(claimed: Path, found: Path) -> list[str]:
    theirs, ours = (_in_order(pq.read_table(file)) for file in (claimed, found))
    if len(theirs) != len(ours):
        return ["the number of lines"]
    return [f"`{name}`" for name in theirs.column_names if not _same_column(theirs, ours, name)]


def _in_order(table: pa.Table) -> pa.Table:
    labels = [(name, "ascending") for name in ("slice", "model") if name in table.column_names]
    return table.sort_by(labels) if labels else table


def _same_column(theirs: pa.Table, ours: pa.Table, name: str) -> bool:
    if name not in ours.column_names:
        return False
    if not pa.types.is_floating(ours[name].type):
        return bool(theirs[name].equals(ours[name]))
    claimed, found = (pc.cast(each[name], pa.float64()).to_numpy() for each in (theirs, ours))
    return bool(np.allclose(claimed, found, rtol=RELATIVE_ROUNDING, atol=ABSOLUTE_ROUNDING, equal_nan=True))
