"""JSON Lines that do not match `where` are passed over from those columns alone, which must change no outcome."""

import json
import random
from pathlib import Path

import pytest

from tests.support.slices import make_slice, refusal

ODD = [{"year": True}, {"Year": 1}, {}, {"year": float("nan")}]


@pytest.mark.parametrize("where", [{"year": {"min": 1}}, {"year": 1}, {"year": "1", "kind": "a"}])
@pytest.mark.parametrize("keys", [{}, {"first": 300}])
def test_the_rows_and_counts_are_those_of_a_json_file_which_is_never_skimmed(store, where, keys):
    draw = random.Random(0)
    years = [{"year": draw.choice([0, 0, 1, 1.0, "1", None])} for _ in range(4000)]
    years[700::900] = ODD
    rows = [{"text": f"row {n}", "kind": draw.choice("ab")} | year for n, year in enumerate(years)]
    Path("rows.json").write_text(json.dumps(rows))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" * (1 + (n == 1200)) for n, row in enumerate(rows)))

    skimmed, read = (make_slice(store, name, where=where, **keys) for name in ("rows.jsonl", "rows.json"))

    assert skimmed == read and 300 <= read.rows < 3000


@pytest.mark.parametrize("line", [b'{"text": "x", "year": "soon"}', b'{"text": x, "year": 0}', b'{"text": "\xff"}'])
def test_a_fault_is_placed_and_does_not_stop_the_rows_before_it(store, line):
    good = [json.dumps({"text": "x" * 100, "year": n % 2}).encode() for n in range(700)]
    Path("rows.jsonl").write_bytes(b"\n".join([*good, line, *good]))
    where = {"year": {"min": 1}}

    assert "rows.jsonl, line 701:" in refusal(store, "rows.jsonl", where=where)
    assert make_slice(store, "rows.jsonl", where=where, first=300).rows == 300
