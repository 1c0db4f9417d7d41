import pytest

from manifests.errors import BadInputError
from tests.support.slices import make_slice, refusal, slice_rows, write_jsonl
from tests.support.tiny_models import tiny_tokenizer

SUMS = [{"q": f"{n} + 1?", "a": str(n + 1), "choices": [str(n + 1), "none"], "gold": "A"} for n in range(5)]


@pytest.fixture
def read(store):
    """Each row's text as a model reads it, with its targets in brackets."""
    tiny_tokenizer().save_pretrained("tokenizer")
    write_jsonl("dev.jsonl", [SUMS[0], *SUMS[:3]])
    write_jsonl("test.jsonl", SUMS[1::2])

    def texts(source="test.jsonl", **keys):
        rows = store.preview(make_slice(store, source, **keys).artifact, tokenizer="tokenizer", rows=9)
        return ["".join(f"[{each.text}]" if each.target else each.text for each in row.pieces) for row in rows]

    return texts


def test_rows_get_the_first_distinct_shots_and_never_themselves(read):
    shots = {"source": "dev.jsonl", "n": 2, "header": "Sums.\n"}

    assert read(template="Q: {{ q }}", choices="choices", shots=shots) == [
        "Sums.\nQ: 0 + 1? 1\n\nQ: 2 + 1? 3\n\nQ: 1 + 1?[ 2][ none]",
        "Sums.\nQ: 0 + 1? 1\n\nQ: 1 + 1? 2\n\nQ: 3 + 1?[ 4][ none]",
    ]


def test_a_row_is_not_its_own_shot_in_another_form_either(store, read):
    answered = make_slice(store, "test.jsonl", prompt="q", completion="a").artifact
    retemplated = {"source": "test.jsonl", "n": 1, "template": "Example: {{ q }}"}

    assert read(prompt="q", choices="choices", shots={"source": answered, "n": 1})[0].startswith("3 + 1?4")
    assert read(prompt="q", gold="a", shots=retemplated)[0] == "Example: 3 + 1? 4\n\n1 + 1?"


def test_shots_stand_before_a_context_and_are_read_as_its_probes_are(read):
    probes = {"source": "test.jsonl", "prompt": "q", "choices": "choices"}
    contexts = write_jsonl("contexts.jsonl", [{"text": "Add. "}])

    first = read(contexts, cross=probes, shots={"source": "dev.jsonl", "n": 1})[0]

    assert first == "0 + 1? 1\n\nAdd. 1 + 1?[ 2][ none]"


def test_a_probe_is_not_its_own_shot_and_a_stored_one_keeps_its_shots(store, read):
    keys, shots = {"prompt": "q", "choices": "choices"}, {"source": "test.jsonl", "n": 1}
    contexts = write_jsonl("contexts.jsonl", [{"text": "Add. "}])
    stored = make_slice(store, "test.jsonl", **keys, shots=shots).artifact

    texts = read(contexts, cross={"source": "test.jsonl"} | keys, shots=shots)

    assert texts == ["3 + 1? 4\n\nAdd. 1 + 1?[ 2][ none]", "1 + 1? 2\n\nAdd. 3 + 1?[ 4][ none]"]
    assert read(contexts, cross=stored) == texts


def test_a_probe_with_an_answer_is_asked_and_brings_its_own_breakdown(store, read):
    probes = {"source": "test.jsonl", "text": "q", "gold": "a", "by": "a"}
    contexts = write_jsonl("contexts.jsonl", [{"text": "Add. ", "a": "x", "tone": "curt"}])

    row, _ = slice_rows(store, contexts, cross=probes, by="tone")

    assert (row.prompt, row.completion, row.gold, row.by) == ("Add. 1 + 1?", None, "2", {"tone": "curt", "a": "2"})
    with pytest.raises(BadInputError, match="both the contexts and the probes"):
        store.slice(contexts, cross=probes, by="a")


def test_a_shot_is_answered_by_its_completion_or_else_its_gold(read):
    shots = {"source": "dev.jsonl", "n": 1, "separator": "\n"}

    assert read(prompt="q", completion="a", shots=shots)[0] == "0 + 1?1\n1 + 1?[2]"
    assert read(prompt="q", gold="a", shots=shots)[0] == "0 + 1? 1\n1 + 1?"
    assert read(prompt="q", gold="a", shots=shots | {"gold": "gold", "where": {"a": 3}})[0] == "2 + 1? A\n1 + 1?"


def test_in_a_chat_the_shots_are_turns_after_the_system_message_and_no_targets(read):
    rows = [{"system": "Add.", "prompt": each["q"], "completion": each["a"]} for each in SUMS[:2]]

    assert read(write_jsonl("chat.jsonl", rows), system="system", shots={"source": "chat.jsonl", "n": 1})[0] == (
        "<|turn|>system\nAdd.<|over|>\n<|turn|>user\n1 + 1?<|over|>\n<|turn|>assistant\n2<|over|>\n"
        "<|turn|>user\n0 + 1?<|over|>\n<|turn|>assistant\n[1<|over|>]\n"
    )


def test_shots_may_be_the_training_data_and_hide_no_overlap(store, read):
    keys = {"prompt": "q", "completion": "a"}
    training = make_slice(store, "dev.jsonl", **keys).artifact

    rows = slice_rows(
        store, "test.jsonl", **keys, shots={"source": training, "n": 1}, training=[training], overlap="drop"
    )

    assert [(row.shots, row.prompt) for row in rows] == [("0 + 1?1\n\n", "3 + 1?")]


@pytest.mark.parametrize(
    ("keys", "n", "message"),
    [
        ({"prompt": "q", "gold": "a"}, 3, "asks for 3, and dev.jsonl has 2 distinct rows besides row 0 itself"),
        ({"prompt": "q"}, 1, "Row 0 of dev.jsonl has no answer"),
        ({"text": "q"}, 1, "needs rows with a prompt"),
    ],
)
def test_shots_that_cannot_be_given_are_refused(store, read, keys, n, message):
    assert message in refusal(store, "test.jsonl", **keys, shots={"source": "dev.jsonl", "n": n})


def test_a_shot_without_its_question_is_refused(store, read):
    shots = {"source": write_jsonl("gaps.jsonl", [SUMS[0], SUMS[2] | {"q": None}]), "n": 2}

    assert "Row 1 of gaps.jsonl has an empty prompt" in refusal(store, "test.jsonl", prompt="q", gold="a", shots=shots)
