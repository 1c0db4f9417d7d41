"""The summary of made-up readings."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pytest import approx

from artifactstore.plugin import Finished, FinishedCell
from evaluators.facts import Facts
from evaluators.marker.marker_summary import READINGS, summarise_markers
from manifests.digest import digest_of
from manifests.spec import Cell, Tokens
from tests.support.in_process import spec_of


def readings(model, numbers, factor):
    """Every reading of the row `rN` is N times the factor, and each row is a group of its own."""
    names, flags = [f"r{number:03}" for number in numbers], [False] * len(numbers)
    values = np.array(numbers, float) * factor
    columns = {"id": names, "group": names, "is_top": flags, "already_said": flags}
    table = Facts("plain").attached_to(pa.table(columns | {each.name: values for each in READINGS}))
    tokens = Tokens(digest_of(repr(numbers).encode()), digest_of(b""), len(numbers), 0, 0, 0)
    return FinishedCell(Cell((model,), "s", tokens, len(numbers)), [table].__iter__)


def summarise(folder, *cells):
    spec = spec_of(cells, ["base"], {"at": "answer_end"})
    return summarise_markers(Finished(spec, cells, folder))


def test_rows_pair_up_by_id_when_each_model_has_its_own(tmp_path):
    summary = summarise(
        tmp_path, readings("base", [1, 2, 3], 1), readings("new", [3, 9, 1], 2), readings("far", [7], 1)
    )

    new, far = summary.comparisons
    assert summary.views[0].values == [[1, 3, None, None], [None] * 4]
    assert new.headline.value == approx(2) and new.verdict.endswith("Only 2 of its 3 rows could be compared.")
    assert far.headline.value is None and "no row in common" in far.verdict


def test_a_fleets_heat_map_shows_the_groups_that_moved_most_and_the_file_has_them_all(tmp_path):
    fleet = [readings(f"m{number}", range(100), 2 + number) for number in range(64)]

    heat_map = summarise(tmp_path, readings("base", range(100), 1), *fleet).views[0]

    assert heat_map.columns == [f"r{number:03}" for number in range(40, 100)] and len(heat_map.rows) == 64
    assert heat_map.values[63][-1] == 64 * 99
    assert len(pq.read_table(tmp_path / "leakage.parquet")) == 6400
