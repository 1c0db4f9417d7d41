"""Each built-in evaluator's honest result reproduces, and one with the two models' numbers swapped does not."""

import re
from importlib.metadata import distribution

import pytest
import zarr

from manifests.errors import BadInputError
from tests.support.chess_games import random_games, write_pgn
from tests.support.in_process import write_recipe
from tests.support.reproducing import TEXTS, computed, edit_json, findings_for, signed, summarised
from tests.support.sampling import PROMPTS, STOPS, draw
from tests.support.slices import write_jsonl
from tests.support.task_data import write_task_data
from tests.support.tiny_models import CHAT_TEMPLATE, CONTEXT

BUILT_IN = sorted(distribution("artstore").entry_points.select(group="artstore.evaluators").names)
TURNS = [{"role": role, "content": text} for text in ("one", "two") for role in ("user", "assistant")]
CHATS = [{"messages": [{"role": "system", "content": text}, *TURNS], "group": text[:2]} for text in TEXTS[:8]]
QUESTIONS = [{"prompt": text, "choices": ["a", "the mill", "two"], "gold": len(text) % 3} for text in TEXTS[:12]]


def verdicts(store, models):
    return {}, draw(store, models, n=2).verdicts("v.jsonl", [("q0", 0), ("baseline", "q1", 1)]), {}


CASES = {
    "matched-nll": lambda store, models: (models, CHATS, {"context": 32}),
    "chess": lambda store, models: (models, {"source": write_pgn("g.pgn", random_games(8, 6))}, {"legality_games": 2}),
    "activations": lambda store, models: (models, CHATS, {"pool": ["mean", "tokens"], "save_as": "float16"}),
    "marker": lambda store, models: (models, CHATS, {"marker": 40}),
    "drift": lambda store, models: (models | {"same": models["baseline"]}, CHATS, {}),
    "generate": lambda store, models: (
        models,
        [*PROMPTS, {"id": "long", "prompt": "9" * CONTEXT}],
        {"n": 2, "max_new_tokens": 8, "stop": [*STOPS, "e"]},
    ),
    "pass-at-k": verdicts,
    "choice": lambda store, models: (models, QUESTIONS, {}),
    "lm-eval": lambda store, models: (
        models,
        {"task": "arc_easy", "source": write_task_data("data") / "allenai/ai2_arc", "first": 6},
        {},
    ),
}


@pytest.mark.parametrize("evaluator", BUILT_IN)
def test_a_built_in_evaluator_can_be_reproduced(store, models, evaluator):
    named, rows, params = CASES[evaluator](store, models)
    document = store.prepare(write_recipe(evaluator, named, rows, **params)).document
    chunks = computed(store, document)

    honest = findings_for(store, signed(store, document, summarised(store, document, chunks)), rows=3)

    assert honest.ok and honest.figures > 5, honest
    assert [each[:14] for each in honest.not_checked] == (["forward_kl_p50"] if evaluator == "drift" else [])
    if evaluator == "lm-eval":  # in one forgery with the swap, since each reproduction starts lm-eval four times
        forged = summarised(store, document, chunks[::-1])
        file = forged / "lm-eval/s/candidate.json"
        file.write_text(re.sub(r'"acc,none": [\d.]+', '"acc,none": 0.99', file.read_text()))
    elif named:
        forged = summarised(store, document, chunks[::-1])
    else:
        forged = edit_json(summarised(store, document, chunks), lambda result: result["comparisons"].pop())
    findings = findings_for(store, signed(store, document, forged), rows=3)
    assert findings.outcome == "differs"
    if evaluator == "lm-eval":
        assert "lm-eval/s/candidate.json: `results` does not follow from the rows" in findings.differences


def test_a_mean_of_states_must_follow_from_the_states_within_rounding(store, models):
    document = store.prepare(write_recipe("activations", models, CHATS, pool=["mean"])).document
    chunks = computed(store, document)

    def with_means_times(factor):
        folder = summarised(store, document, chunks)
        means = zarr.open_array(folder / "activations.zarr/candidate/s/mean_by_group", mode="r+")
        means[:] = means[:] * factor
        return findings_for(store, signed(store, document, folder), rows=1)

    assert with_means_times(1 + 1e-6).outcome == "reproduced"
    assert with_means_times(1.01).differences == (
        "activations.zarr: `candidate/s/mean_by_group` does not follow from the rows",
    )


def test_models_with_settings_of_their_own_reproduce_beside_a_template_for_the_others(store, models):
    own = {"dtype": "bfloat16", "system": "Be brief.", "chat_template": f"Own {CHAT_TEMPLATE}"}
    named = {"baseline": models["baseline"]} | {key: {"like": "baseline", key: value} for key, value in own.items()}
    rows = {"source": write_jsonl("q.jsonl", QUESTIONS), "chat": True, "by": "gold"}
    document = store.prepare(write_recipe("choice", named, rows, chat_template=f"Shared {CHAT_TEMPLATE}")).document
    chunks = computed(store, document)

    def rounded_otherwise(result):
        result["rankings"][0]["places"][0]["value"] += 1e-15

    folder = edit_json(summarised(store, document, chunks), rounded_otherwise)
    findings = findings_for(store, signed(store, document, folder), rows=3)

    assert findings.outcome == "reproduced", findings
    assert len({str(cell[0]["logprobs"][0]) for cell in chunks}) == len(named)


@pytest.mark.parametrize("evaluator", [each for each in BUILT_IN if each not in ("pass-at-k", "lm-eval")])
def test_a_recipe_without_models_is_refused(store, models, evaluator):
    _, rows, params = CASES[evaluator](store, models)

    with pytest.raises(BadInputError, match=r"needs a (model|policy)"):
        store.prepare(write_recipe(evaluator, {}, rows, **params))
