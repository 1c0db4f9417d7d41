"""The summary of made-up chunks: what is on disk, and what is held in memory."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import zarr
from pytest import approx

from artifactstore.plugin import Finished, FinishedCell
from evaluators import activations
from evaluators.activations import arrays
from evaluators.activations.pools import ChunkFacts, pack
from manifests.digest import digest_of
from manifests.result import HeatMap
from manifests.spec import Cell, Tokens
from tests.support.in_process import spec_of

LAYERS, WIDTH = 4, 2048
ROW_BYTES = LAYERS * WIDTH * 4


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(arrays, "SHARD_BYTES", 20 * ROW_BYTES)
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 2 * ROW_BYTES)


def made_up(model, numbers, factor=1.0, chunk_rows=7):
    """Every state of the row `rN` is filled with N times the factor, and each row is a group of its own."""

    def outputs():
        for start in range(0, len(numbers), chunk_rows):
            held = np.array(numbers[start : start + chunk_rows])
            names = [f"r{number}" for number in held]
            rows = pa.table({"row": start + np.arange(len(held)), "id": names, "group": names})
            states = np.repeat(held * factor, LAYERS * WIDTH).astype(np.float32).reshape(-1, LAYERS, WIDTH)
            yield pack(rows, {"mean": states}, ChunkFacts("plain", list("0123"), WIDTH))

    tokens = Tokens(digest_of(repr(numbers).encode()), digest_of(b""), len(numbers), 0, 0, 0)
    return FinishedCell(Cell((model,), "s", tokens, chunk_rows), outputs)


def summarise(folder, *cells):
    Path(folder).mkdir()
    spec = spec_of(cells, ["base"])
    return activations.summarise(Finished(spec, cells, Path(folder)), activations.Params(pool="mean"))


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_equal_states_give_equal_files_however_they_were_chunked():
    for folder, size in (("one", 7), ("other", 33)):
        summarise(folder, made_up("base", range(1, 51), chunk_rows=size), made_up("new", range(1, 51), 2, size))

    assert files_in("one") == files_in("other")
    assert zarr.open_array("one/activations.zarr/new/s/mean")[:, 3, -1].tolist() == list(range(2, 102, 2))


def test_a_shard_of_zeros_is_written_too():
    summarise("out", made_up("base", range(50), factor=0))

    array = zarr.open_array("out/activations.zarr/base/s/mean")
    assert len(files_in("out/activations.zarr/base/s/mean/c")) == -(-50 // array.shards[0]) == 3


def test_a_cell_with_rows_missing_is_never_saved():
    short = FinishedCell(made_up("base", range(50)).cell, made_up("base", range(49)).outputs)

    with pytest.raises(RuntimeError, match="49 of 50"):
        summarise("out", short)


def test_rows_pair_up_by_id_when_each_model_has_its_own():
    summary = summarise("out", made_up("base", range(1, 51)), made_up("new", [2, 99, 45, 3], 1.5), made_up("far", [77]))

    new, far = summary.comparisons
    norms = zarr.open_array("out/activations.zarr/new/s/mean_shift_norm")[:, 0] / np.sqrt(WIDTH)
    assert norms == approx([1, np.nan, 22.5, 1.5], nan_ok=True)
    assert new.headline.value == approx(0.5) and new.verdict.endswith("Only 3 of its 4 rows could be compared.")
    assert far.headline.value is None and "no row" in far.verdict


def test_a_fleet_is_drawn_as_a_heat_map():
    fleet = [made_up(f"m{number}", [1, 2], 1 + number) for number in range(9)]

    shifts = summarise("out", *fleet, made_up("base", [1, 2])).views[0]

    assert isinstance(shifts, HeatMap) and shifts.values == [approx([number] * LAYERS) for number in range(9)]


def test_ten_times_the_rows_and_groups_take_the_same_memory():
    peaks = []
    for folder, rows in (("warm", 2), ("few", 60), ("many", 600)):
        tracemalloc.start()
        summarise(folder, made_up("base", range(rows)), made_up("new", range(rows), 2))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert peaks[2] - peaks[1] < 0.05 * 540 * ROW_BYTES


def test_no_summary_imports_torch():
    modules = "evaluators.activations.state_summary, evaluators.marker, evaluators.drift"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
