"""Each built-in evaluator's honest result reproduces, and one with the two models' numbers swapped does not."""

from importlib.metadata import distribution

import pytest

from tests.support.chess_games import random_games, write_pgn
from tests.support.in_process import write_recipe
from tests.support.reproducing import TEXTS, computed, edit_json, findings_for, signed, summarised
from tests.support.sampling import PROMPTS, STOPS, draw
from tests.support.task_data import write_task_data
from tests.support.tiny_models import CONTEXT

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
    if named:
        forged = summarised(store, document, chunks[::-1])
    else:
        forged = edit_json(summarised(store, document, chunks), lambda result: result["comparisons"].pop())
    assert findings_for(store, signed(store, document, forged), rows=3).outcome == "differs"
