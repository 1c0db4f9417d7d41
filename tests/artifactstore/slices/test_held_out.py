"""What an evaluation slice shares with the training slices is found, and is never passed over in silence."""

import random
from pathlib import Path

import pytest

from artifactstore.slices import held_out
from artifactstore.slices.inputs import SliceInputs
from artifactstore.slices.text_encoder import TextEncoder, TextParams
from manifests.codec import fingerprint
from tests.support.slices import make_slice, refusal, slice_texts, write_jsonl, write_texts


@pytest.fixture
def training(store):
    rows = [
        {"id": "t1", "prompt": "seen ", "completion": "before", "n": 1},
        {"id": "t2", "prompt": "", "completion": ""},
    ]
    return [make_slice(store, write_jsonl("train.jsonl", rows), keep=["n"]).artifact]


@pytest.fixture
def leaky():
    return write_texts("validation.jsonl", ["new", "seen before\n", "", "seen before"])


def test_equal_content_is_refused_whatever_its_id_and_columns(store, training, leaky):
    message = refusal(store, leaky, training=training)

    assert "shares 2 rows" in message and "the id 1, and is row t1" in message and 'overlap = "drop"' in message


def test_equal_rows_are_dropped_or_allowed_only_in_so_many_words(store, training, leaky):
    dropped = make_slice(store, leaky, training=training, overlap="drop")
    allowed = make_slice(store, leaky, training=training, overlap="allow")

    assert (dropped.rows, dropped.held_out.equal_rows, dropped.left_out) == (2, 2, {"also in the training data": 2})
    assert slice_texts(store, dropped.artifact) == ["new", ""]
    assert (allowed.rows, allowed.held_out.equal_rows, allowed.held_out.training) == (4, 2, tuple(training))
    assert make_slice(store, leaky).held_out is None


def test_training_data_that_is_not_a_slice_is_refused(store, leaky):
    assert "artstore slice sha256:" in refusal(store, leaky, training=[store.add(leaky).digest])


@pytest.mark.parametrize("runs_at_once", [1, 2**24])
def test_shared_runs_among_the_targets_equal_a_search_of_every_run(store, monkeypatch, runs_at_once):
    monkeypatch.setattr(held_out, "_RUNS_AT_ONCE", runs_at_once)
    monkeypatch.setattr("artifactstore.slices.stored._BATCH_ROWS", 16)
    draw, length = random.Random(0), held_out.RUN_LENGTH
    train = [draw.choices(range(100), k=draw.randrange(40, 160)) for _ in range(40)]
    end_to_end = [token for row in train for token in row]
    rows = []
    for _ in range(150):
        start = draw.randrange(len(end_to_end) - 100)
        copied = end_to_end[start : start + draw.randrange(length - 2, length + 12)]
        rows.append({"tokens": [100] * 5 + copied + [100], "answer_start": draw.randrange(1, 10)})
    training = make_slice(store, write_jsonl("train.jsonl", [{"tokens": row} for row in train]))
    piece = make_slice(store, write_jsonl("validation.jsonl", rows), training=[training.artifact])
    inputs = SliceInputs(store, [], [piece], Path())
    inputs.tokenise("data", TextEncoder(None, fingerprint("ids"), TextParams()))

    def runs(ids):
        return {tuple(ids[start : start + length]) for start in range(len(ids) - length + 1)}

    seen = set().union(*map(runs, train))
    expected = sum(bool(runs(row["tokens"][row["answer_start"] :]) & seen) for row in rows)
    assert 20 < expected < 130
    assert inputs.audited_slices()[0].held_out.rows_with_shared_runs == expected
