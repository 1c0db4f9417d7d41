"""Folders in the layout of a dataset repo on the Hub, which `datasets` loads offline."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def write_repo(folder, configurations):
    """`configurations` has for each name the rows of each split."""
    folder, listed = Path(folder), []
    for name, splits in configurations.items():
        (folder / name).mkdir(parents=True)
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), folder / name / f"{split}-00000-of-00001.parquet")
        listed.append({"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in splits]})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n")
    return folder
