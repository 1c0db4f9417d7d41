"""Choices, `gold` and preference pairs, as people's files hold them."""

import csv
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.slices import make_slice, refusal, slice_rows, write_jsonl
from tests.support.tiny_models import tiny_tokenizer

QUIZ = [
    ("What runs past the mill?", ["The river", "It's the road", "A dog"], 0),
    ("What is two and three?", ["four", "six", "five"], 2),
    ("Is the bridge of stone?", ["no", "yes"], 1),
]
ASKED = {"prompt": "question", "choices": "choices"}


def quiz(choices=lambda texts: {"choices": texts}, gold=lambda texts, at: at, rows=QUIZ):
    return [{"question": question, **choices(texts), "gold": gold(texts, at)} for question, texts, at in rows]


def write_csv(name, rows, cell=lambda value: value if isinstance(value, str) else json.dumps(value)):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
    return name


def write_parquet(name, rows):
    pq.write_table(pa.Table.from_pylist(rows), name)
    return name


def golds(store, choices, values, **keys):
    rows = [{"question": "?", "choices": choices, "gold": each} for each in values]
    return [row.gold for row in slice_rows(store, write_jsonl("q.jsonl", rows), **ASKED | keys)]


def user(text):
    return {"content": text, "role": "user"}


def assistant(text, **more):
    return {"content": text, "role": "assistant", **more}


def labelled(texts):
    return list("123" if len(texts) == 2 else "ABC")[: len(texts)]


LAYOUTS = {
    "a list": ("choices", quiz()),
    "padded with nulls": ("choices", quiz(lambda texts: {"choices": [*texts, None][:3]})),
    "letters": ("choices", quiz(gold=lambda texts, at: ["A", "(b)", "C."][at])),
    "texts": ("choices", quiz(gold=lambda texts, at: texts[at].upper() + " ")),
    "marks": ("choices", quiz(gold=lambda texts, at: [int(each == at) for each in range(len(texts))])),
    "ARC on the Hub": (
        "choices.text",
        quiz(lambda texts: {"choices": {"text": texts, "label": labelled(texts)}}, lambda t, at: labelled(t)[at]),
    ),
    "ARC as published": (
        "item.options.text",
        quiz(
            lambda t: {"item": {"options": [{"text": a, "label": b} for a, b in zip(t, labelled(t), strict=True)]}},
            lambda texts, at: labelled(texts)[at],
        ),
    ),
    "an object": ("choices", quiz(lambda t: {"choices": dict(zip("xyz", t, strict=False))}, lambda t, at: "xyz"[at])),
    "columns": (list("ABC"), quiz(lambda t: dict(zip("ABC", [*t, ""], strict=False)), lambda t, at: "ABC"[at])),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_slice_in_every_format(store, layout):
    choices, rows = LAYOUTS[layout]
    files = [write_jsonl("q.jsonl", rows), write_csv("q.csv", rows), write_csv("pandas.csv", rows, str)]
    files.append(write_parquet("q.parquet", rows))

    found = [slice_rows(store, file, prompt="question", choices=choices) for file in files]

    assert [(row.prompt, list(row.choices), row.gold) for row in found[0]] == QUIZ
    assert all(each == found[0] for each in found)


def test_a_template_sees_a_list_in_a_cell_as_a_list_even_as_numpy_prints_it(store):
    file = write_csv("q.csv", quiz(), lambda v: f"[{' '.join(map(repr, v))}]" if isinstance(v, list) else v)
    template = "{{ question }}{% for each in choices %} {{ 'ABC'[loop.index0] }}. {{ each }}{% endfor %}"

    first, _, last = slice_rows(store, file, template=template, choices="choices", choice_labels=list("ABC"))

    assert first.prompt == "What runs past the mill? A. The river B. It's the road C. A dog"
    assert (first.choices, last.choices, last.gold) == (("A", "B", "C"), ("A", "B"), 1)


def test_a_number_is_an_index_or_a_text_as_the_whole_file_says(store):
    assert golds(store, ["2", "1", "7"], [2, 1, 0]) == [2, 1, 0]
    assert golds(store, ["2", "1", "7"], [2, 1, 0], first=1) == [2]
    assert golds(store, [2, 1, 7], ["2", 1.0, 7]) == [0, 1, 2]
    assert golds(store, ["2", "1", "0"], [2, 1], gold_as="text") == [0, 1]
    assert golds(store, ["red", "blue"], [0, "B", "blue"]) == [0, 1, 1]
    assert golds(store, ["red", "blue"], ["1", "B", 2], gold_as="from-1") == [0, 1, 1]
    assert golds(store, ["no", "yes"], [True, False], gold_as="index") == [1, 0]


@pytest.mark.parametrize(
    ("choices", "values", "keys", "message"),
    [
        (["2", "1", "0"], [1, 2], {}, 'line 2: `gold` is 2, which is ambiguous.*\n.*gold_as = "text"'),
        (["B", "A"], ["A"], {}, "ambiguous"),
        (["red", "blue"], [1, 2], {}, "line 1: .*\n.*from-1"),
        (["red", "blue"], [1, 2], {"first": 1}, "from-1"),
        (["red", "blue", "green"], ["A", "1"], {}, "line 2: .*\n.*from-1"),
        (["yes", "no"], [True], {}, "names none"),
        (["red", "blue"], [0, -1], {}, "line 2: `gold` is -1, which names none"),
        (["red", "blue"], [0, None], {}, "names none"),
        (["red", "blue"], [[1, 1]], {}, "names none"),
        (["red"], [0], {}, "at least two"),
        ("red, blue", [0], {}, "must be a list"),
        ({"text": ["a", "b"]}, [0], {}, 'choices = "choices.text"'),
        (["red", "blue"], [0], {"choices": ["A", "B"]}, "no column or field `A`\n.*choice_labels"),
        (["red", "blue"], [0], {"choice_labels": ["A", "B"]}, "shows none of the choices"),
        (["red", "blue"], [0], {"prompt": None}, 'prompt = "question"'),
        (["red", "blue"], [0], {"gold": "label"}, "no column or field `label`"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(store, choices, values, keys, message):
    file = write_jsonl("q.jsonl", [{"question": "?", "choices": choices, "gold": each} for each in values])

    assert re.search(message, refusal(store, file, **ASKED | keys))


def test_a_question_may_be_missing_only_if_all_are(store):
    blank = [(None, ["Cats run.", "Cats runs."], 0)]

    assert slice_rows(store, write_jsonl("all.jsonl", quiz(rows=blank)), **ASKED)[0].prompt == ""
    assert "line 4: this row's prompt is empty" in refusal(
        store, write_jsonl("q", quiz(rows=QUIZ + blank)), **ASKED, format="jsonl"
    )


def test_the_columns_mean_nothing_unless_they_are_asked_for(store):
    with_them = write_jsonl("a.jsonl", [{"prompt": "?", "choices": ["a", "b"], "gold": 1}])

    assert make_slice(store, with_them) == make_slice(store, write_jsonl("b.jsonl", [{"prompt": "?"}]))


HISTORY = [user("Hello"), assistant("Hi"), user("The sky?")]
ANSWERS = {"chosen": [assistant("Blue.")], "rejected": [assistant("Green.")]}
WHOLE = {name: [*HISTORY, *turns] for name, turns in ANSWERS.items()}


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": HISTORY, **ANSWERS},
        {"prompt": HISTORY, "chosen": "Blue.", "rejected": "Green."},
        WHOLE,
        {"prompt": "Hello ", "messages": WHOLE["chosen"], **WHOLE},
        {"input": {"messages": HISTORY}, "preferred_output": ANSWERS["chosen"], "non_preferred_output": "Green."},
    ],
    ids=["explicit", "answers as text", "implicit", "ultrafeedback", "OpenAI"],
)
def test_a_pair_of_chats_is_one_prompt_and_two_answers(store, pair):
    for file in (write_jsonl("p.jsonl", [pair]), write_csv("p.csv", [pair])):
        (row,) = slice_rows(store, file, choices="choices")

        assert row.messages == (user("Hello"), assistant("Hi", weight=0), user("The sky?"))
        assert (row.choices, row.gold, row.columns) == (((assistant("Blue."),), (assistant("Green."),)), 0, {})


def test_a_plain_pair_without_a_prompt_parts_between_words(store):
    pairs = [("The sky is blue.", "The sky is black."), ("Yes", "Yes indeed"), ("a  b", "a  b")]
    file = write_jsonl("p.jsonl", [{"good": good, "bad": bad} for good, bad in pairs])

    rows = slice_rows(store, file, chosen="good", rejected="bad")

    assert [(row.prompt, *row.choices) for row in rows] == [
        ("The sky is", " blue.", " black."),
        ("", "Yes", "Yes indeed"),
        ("a", "  b", "  b"),
    ]


def test_a_pair_is_never_scored_without_the_question_beside_it(store):
    file = write_jsonl("p.jsonl", [{"question": "The sky?", "chosen": "Blue.", "rejected": "Green."}])
    parted = write_jsonl("c.jsonl", [{"chosen": WHOLE["chosen"], "rejected": [user("Bye"), assistant("Bye")]}])

    assert 'prompt = "question"' in refusal(store, file, choices="choices")
    pair = {"chosen": "Blue.", "rejected": "Green."}
    gaps = write_jsonl("g.jsonl", [pair | {"prompt": "The sky?"}, pair])
    assert "line 2: this row's prompt is empty" in refusal(store, gaps, choices="choices")
    assert "part at turn 1" in refusal(store, parted, choices="choices")


@pytest.mark.parametrize("implicit", [False, True])
def test_pairs_are_split_and_read_again_as_they_were_sliced_for_training(store, implicit):
    pairs = [{"prompt": f"Is {n} even?", "chosen": f" It is {n}.", "rejected": f" Never {n}."} for n in range(40)]
    if implicit:
        pairs = [{side: each["prompt"] + each[side] for side in ("chosen", "rejected")} for each in pairs]
    file, split = write_jsonl("p.jsonl", pairs), {"part": "test", "test": 0.5}

    stored = make_slice(store, file, split=split).artifact

    assert slice_rows(store, stored, choices="choices") == slice_rows(store, file, split=split, choices="choices")


def test_a_question_that_was_trained_on_is_not_held_out_in_any_form(store):
    trained = [{"prompt": QUIZ[0][0], "completion": "Water does."}, {"text": f"{QUIZ[1][0]} five"}]
    training = [make_slice(store, write_jsonl("train.jsonl", trained)).artifact]
    file, keys = write_jsonl("q.jsonl", quiz()), {"choices": "choices", "training": training, "overlap": "drop"}

    assert [row.id for row in slice_rows(store, file, prompt="question", **keys)] == ["2"]
    listing = "Q: {{ question }} {{ choices | join('/') }}"
    assert "0" not in [row.id for row in slice_rows(store, file, template=listing, **keys)]


def test_an_instruction_that_every_row_has_is_no_overlap(store):
    rows = quiz(rows=[("Pick the noun.", [f"cat {n}", f"ran {n}"], 0) for n in range(8)])
    training = [make_slice(store, write_jsonl("train.jsonl", rows[:4]), **ASKED).artifact]

    kept = slice_rows(store, write_jsonl("q.jsonl", rows[3:]), **ASKED, training=training, overlap="drop")

    assert [row.choices[0] for row in kept] == ["cat 4", "cat 5", "cat 6", "cat 7"]


def test_a_row_is_shown_with_each_choice_and_the_right_one(store):
    tiny_tokenizer().save_pretrained("tokenizer")
    stored = make_slice(store, write_jsonl("q.jsonl", quiz()[1:]), **ASKED).artifact

    (row,) = store.preview(stored, tokenizer="tokenizer")

    assert list(row.lines())[1:] == ["  | What is two and three?⟦ four⟧⟦ six⟧⟦ five⟧", "  The right answer: five"]
