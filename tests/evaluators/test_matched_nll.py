"""matched-nll from a user's rows to a summary, in one process."""

import math
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pytest import approx

from artifactstore.plugin import Chunk, Finished, FinishedCell
from artifactstore.slices.table import SliceInputs
from evaluators import matched_nll
from manifests.errors import BadInputError
from tests.support.in_process import spec_of
from tests.support.scoring import plain_scores, token_row
from tests.support.slices import make_slice, write_jsonl, write_texts
from tests.support.tiny_models import SENTENCES, model_files, reference_model, save_model, tiny_tokenizer


def planned(store, source, models, **params):
    inputs = SliceInputs(store._volume, models, [make_slice(store, source)], Path())
    return inputs, matched_nll.plan(inputs, matched_nll.Params(**params))


def evaluated(store, source, models, **params):
    """The plan, the summary and the lines of rows.parquet."""
    inputs, plan = planned(store, source, models, **params)
    cells = []
    for cell, files in zip(plan.cells, models, strict=True):
        chunk = Chunk(inputs.table(cell.tokens), "cpu", lambda tokens: None, lambda files=files: [files])
        cells.append(FinishedCell(cell, lambda done=(matched_nll.compute(chunk, plan.params),): iter(done)))  # noqa: B008
    spec = spec_of(cells)
    summary = matched_nll.summarise(Finished(spec, cells, Path()), plan.params)
    return plan, summary, pq.read_table("rows.parquet").to_pydict()


def two_models(**second):
    return [model_files(save_model("a"), name="a"), model_files(save_model("b", seed=1, **second), name="b")]


def differences(plan):
    return [name for name in plan.gateable["data"] if name.startswith("delta_")]


def test_every_token_of_a_text_is_scored_and_the_difference_is_paired(store):
    rows = [token_row(0, [0, *tiny_tokenizer()(text).input_ids]) for text in SENTENCES]
    before, after = (plain_scores(reference_model(each.checkpoint), rows)[0] for each in two_models())
    targets = sum(row.targets for row in rows)

    plan, summary, lines = evaluated(store, write_texts("t.jsonl", SENTENCES), two_models())

    assert lines["loss"] == approx(before + after, rel=1e-5)
    assert summary.metrics[0]["bits_per_byte"] == approx(sum(before) / len("".join(SENTENCES)) / math.log(2))
    assert summary.comparisons[0].headline.value == approx((sum(after) - sum(before)) / targets, abs=1e-5)
    assert set(differences(plan)) == set(summary.comparisons[0].estimates)


def test_a_text_longer_than_the_smallest_context_is_read_in_windows(store):
    text, models = " ".join(SENTENCES), two_models(max_position_embeddings=32)
    ids = [0, *tiny_tokenizer()(text).input_ids]
    ends = [*range(33, len(ids), 10), len(ids)]
    cut = [token_row(0, ids[end - 33 : end], 33 - end + done) for done, end in zip([1, *ends], ends, strict=False)]

    plan, _, lines = evaluated(store, write_texts("t.jsonl", [text]), models, stride=10)

    assert (plan.params.context, lines["targets"]) == (32, [len(ids) - 1] * 2)
    assert lines["loss"][0] == approx(sum(plain_scores(reference_model("a"), cut)[0]), rel=1e-5)
    assert "windows of 32 that move by 10" in plan.notes[-1]


def test_only_the_assistant_s_turns_of_a_chat_are_scored(store):
    turns = [("user", "hello"), ("assistant", "the river"), ("user", "and?"), ("assistant", "five")]
    source = write_jsonl("c.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])

    _, _, lines = evaluated(store, source, two_models()[:1])

    assert lines["targets"] == [len(tiny_tokenizer()("the river<|over|>five<|over|>").input_ids)]


def test_models_with_different_tokenizers_are_compared_and_gated_by_the_byte(store):
    plan, summary, _ = evaluated(store, write_texts("t.jsonl", SENTENCES), two_models(tokenizer_size=280))

    first, second = (metrics["bits_per_byte"] for metrics in summary.metrics)
    assert differences(plan) == [summary.comparisons[0].metric] == ["delta_bits_per_byte"]
    assert summary.comparisons[0].headline.value == approx(second - first)


def test_only_what_every_comparison_will_have_can_be_gated(store):
    source, models = write_jsonl("ids.jsonl", [{"tokens": [5, 6, 7]}]), two_models()

    assert differences(planned(store, source, models)[1]) == ["delta_nll", "delta_token_accuracy", "delta_exact_match"]
    assert planned(store, source, models[:1])[1].gateable == {"data": ["nll", "token_accuracy", "exact_match"]}


@pytest.mark.parametrize(
    ("params", "message"), [({"context": 129}, "the model a reads at most 128"), ({"stride": 200}, "would be skipped")]
)
def test_windows_that_cannot_work_are_refused_at_plan(store, params, message):
    with pytest.raises(BadInputError, match=message):
        planned(store, write_texts("t.jsonl", SENTENCES), two_models(), **params)
