"""Scored generation."""

import numpy as np
import pytest

from evaluators.generate.answers import Extractor
from manifests.errors import BadInputError
from manifests.result import Flips
from tests.support import sampling
from tests.support.in_process import write_recipe
from tests.support.sampling import PROMPTS, draw
from tests.support.slices import write_jsonl
from tests.support.tiny_models import CONTEXT, tiny_tokenizer

models, one = sampling.models, sampling.one  # fixtures


@pytest.mark.parametrize(
    ("setting", "text", "answer"),
    [
        ("last-number", "48/2 = <<48/2=24>>24 clips.\n#### 1,072", "1072"),
        ("last-number", "So she pays $1,200.50.", "1200.5"),
        ("last-number", "It is 100.00 or so", "100"),
        ("last-number", "a loss of -$5", "-5"),
        ("last-number", "pages 10-15", "15"),
        ("last-number", "x = −.50", "-0.5"),
        ("last-number", "1,2,30", "30"),
        ("last-number", "So...7", "7"),
        ("last-number", "about 3/4", "3/4"),
        ("last-number", "9" * 40, "9" * 40),
        ("last-number", "nobody knows", None),
        ("whole", " Paris\n", "Paris"),
        ("whole", "\n", None),
        (r"#### (.*)", "so 3\n#### 72 \n#### 9", "72"),
        (r"\b[A-D]\b", "The answer is C.", "C"),
        (r"is (\w+)|^(\w+)$", "yes", "yes"),
    ],
)
def test_an_answer_is_found_in_one_spelling(setting, text, answer):
    assert Extractor(setting)(text) == answer


def test_accuracy_is_the_share_of_samples_whose_answer_is_that_of_gold(store, models):
    def letter(text):
        return next((each for each in text if "a" <= each <= "z"), None)

    free = draw(store, models, n=2, stop=[])
    # The baseline's first sample is right in the even rows, and the other's in the odd ones.
    golds = [letter(free.samples[2 * row + 8 * (row % 2)]["text"]) or "z" for row in range(4)]
    rows = [row | {"gold": f"#### {gold}."} for row, gold in zip(PROMPTS, golds, strict=True)]

    drawn = draw(store, models, rows, n=2, stop=[], extract="[a-z]", gate={"min_delta_acc": -1, "min_acc": 0})

    right = np.array([letter(each["text"]) == golds[each["row"]] for each in free.samples])
    before, after = right.reshape(2, 4, 2).mean(2)
    assert [each["marked"] for each in drawn.samples] == [
        {"answer": letter(each["text"]), "gold": golds[each["row"]], "correct": is_right}
        for each, is_right in zip(free.samples, right, strict=True)
    ]
    assert [each["acc"] for each in drawn.outcome.summary.metrics] == [before.mean(), after.mean()]
    (comparison,) = drawn.outcome.summary.comparisons
    assert (comparison.metric, comparison.headline.value) == ("delta_acc", (after - before).mean())
    assert comparison.flips == {"delta_acc": Flips((after > before).sum(), (after < before).sum())}
    assert (after > before).any() and (after < before).any()
    assert drawn.outcome.spec.cell_keys == free.outcome.spec.cell_keys and "marked" not in free.samples[0]


def test_a_question_that_fills_the_context_counts_as_wrong(store, one):
    text = draw(store, one, PROMPTS[:1], stop=[]).samples[0]["text"]
    rows = [PROMPTS[0] | {"gold": text}, {"id": "long", "prompt": "7 " * CONTEXT, "gold": "x"}]

    assert draw(store, one, rows, stop=[], extract="whole").outcome.summary.metrics[0]["acc"] == 0.5


def test_a_correction_round_keeps_its_shots_and_its_gold(store, one):
    rows = [row | {"gold": number} for number, row in enumerate(PROMPTS)]
    first = draw(
        store,
        one,
        {"source": write_jsonl("q.jsonl", rows), "shots": {"source": "q.jsonl", "n": 1}},
        extract="last-number",
    )

    again = first.verdicts("verdicts.jsonl") | {"template": "{{ prompt }} No."}
    last = draw(store, one, again, extract="last-number").samples[-1]

    assert tiny_tokenizer().decode(last["prompt_ids"]) == "What is 0 and 0? 0\n\nWhat is 3 and 3? No."
    assert last["marked"]["gold"] == "3"


def test_a_prompt_that_ends_with_the_assistants_words_is_continued(store, one):
    turns = [{"role": "user", "content": "Two and three?"}, {"role": "assistant", "content": "It is"}]
    tokenizer = tiny_tokenizer()

    prefilled, answered = draw(store, one, [{"prompt": turns}, {"messages": turns}]).samples

    assert prefilled["prompt_ids"] == tokenizer.apply_chat_template(turns, continue_final_message=True)["input_ids"]
    assert answered["prompt_ids"] == tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("row", "extract", "message"),
    [
        ({"answer": 5}, "whole", "line 1: no column is named gold"),
        ({"gold": ""}, "whole", "must be the right answer"),
        ({"gold": "five"}, "last-number", "finds no answer in the `gold` of row 0"),
        ({"gold": "5"}, "last_number", "finds no answer"),
        ({"gold": "5"}, "(", "not a regular expression"),
    ],
)
def test_what_cannot_be_marked_is_refused_at_prepare(store, one, row, extract, message):
    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe("generate", one, [{"prompt": "?"} | row], extract=extract))
