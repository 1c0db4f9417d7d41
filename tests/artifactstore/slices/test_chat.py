"""A chat row is the text that its template writes for all of it, and `show` prints that."""

import json
from functools import partial
from pathlib import Path

import pytest

from artifactstore.slices import chat as chat_module
from artifactstore.slices.table import SliceInputs
from artifactstore.slices.text_tokens import TextParams, tokenise_text
from artifactstore.token_table import from_table
from evaluators.harness.encoding import RequestEncoder
from evaluators.harness.tasks import REQUESTS
from manifests.errors import BadInputError
from tests.artifactstore.slices.test_layouts import ANSWER, ASK, CALLS, CONTEXT, SYSTEM, TOOL, say
from tests.artifactstore.slices.test_text_tokens import marked, model
from tests.support.cli import artstore
from tests.support.slices import make_slice, write_jsonl
from tests.support.tiny_models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

HEAD = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}:"
CALLING = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
ASKED = "<|turn|>user:High water?<|over|><|turn|>assistant:"
THINKING = ANSWER | {"reasoning_content": "Hm."}
LAST_THOUGHT = "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def template(body="{{ m.content }}" + CALLING, ready=""):
    return HEAD + body + "<|over|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:" + ready + "{% endif %}"


@pytest.fixture
def read(store):
    """Gives a row's text with its targets in brackets, its bytes, and the caveats."""
    base = model("base", tiny_tokenizer())

    def run(row, source=None, training=(), prompts_only=False, **params):
        bound = make_slice(store, write_jsonl("rows.jsonl", [row]), training=training)
        inputs = SliceInputs(store._volume, [base], [bound], Path())
        done = tokenise_text(inputs, TextParams(chat_template=source, **params), prompts_only=prompts_only)
        inputs.audited_slices()
        (encoded,) = from_table(inputs.table(done.tokens["base", "data"]))
        return marked(encoded), encoded.bytes, [each for each in inputs.caveats if "leaves out" in each]

    return run


@pytest.mark.parametrize("arguments", [{"port": "Oban", "day": 3}, '{"port":"Oban","day":3}'])
def test_a_call_is_scored_after_its_tools_with_its_arguments_in_order(read, arguments):
    turn = say("assistant", None, tool_calls=[{"name": "tide", "arguments": arguments}])

    text, size, _ = read({"messages": [ASK, turn, say("tool", "4"), ANSWER], "tools": [TOOL]}, template())

    assert text.startswith(json.dumps([TOOL]) + ASKED + '[tide{"port": "Oban", "day": 3}<|over|>]<|turn|>tool:4')
    assert size == len('{"name": "tide", "arguments": {"port": "Oban", "day": 3}}At noon.')


def test_a_rows_template_arguments_come_before_the_recipes(read):
    source = template(ready="{% if not think %}<think></think>{% endif %}").replace(
        "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
    )
    row, thinking = {"messages": [ASK, ANSWER]}, {"chat_template_kwargs": {"think": True}}

    assert read(row, source, **thinking)[0] == ASKED + "[<think></think>At noon.<|over|>]"
    row["chat_template_kwargs"] = {"think": False}
    assert read(row, source, **thinking)[0] == ASKED + "<think></think>[At noon.<|over|>]"
    assert read(row, source, prompts_only=True)[0] == ASKED + "<think></think>"


@pytest.mark.parametrize(
    ("answer", "expected", "size"),
    [("<think>Hm.</think>Yes.", "[Yes.<|over|>]", 4), ("<table>", "[<table><|over|>]", 7)],
)
def test_a_generation_prompt_that_the_turn_does_not_follow_is_not_scored(read, answer, expected, size):
    source = template("{{ m.content.rpartition('</think>')[2] }}", ready="<think>")

    text, counted, caveats = read({"messages": [ASK, say("assistant", answer)]}, source)

    assert (text, counted, len(caveats)) == (ASKED + expected, size, int("think" in answer))


def test_reasoning_counts_where_it_is_written_and_is_reported_where_it_is_not(read):
    text, size, caveats = read({"messages": [ASK, THINKING] * 2}, template(LAST_THOUGHT + "{{ m.content }}"))

    assert text == f"{ASKED}[At noon.<|over|>]{ASKED}[<think>Hm.</think>At noon.<|over|>]"
    assert size == len("At noon.Hm.At noon.")
    assert caveats == ["In 1 row of data, the chat template of base leaves out reasoning."]


@pytest.mark.parametrize("masked", [False, True])
def test_a_turn_that_is_only_context_is_not_scored(read, masked):
    words = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|over|>{% endgeneration %}"
    source = template().replace(
        "{{ m.content }}" + CALLING + "<|over|>", words + "{% else %}{{ m.content }}<|over|>{% endif %}"
    )

    text, size, _ = read({"messages": [ASK, ANSWER, ASK, CONTEXT, ASK, ANSWER]}, source if masked else template())

    assert (text, size) == (f"{ASKED}[At noon.<|over|>]{ASKED}At noon.<|over|>{ASKED}[At noon.<|over|>]", 16)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [ASK, ANSWER], "tools": [TOOL]}, "the row's `tools`"),
        ({"messages": [ASK, CALLS, ANSWER]}, "the `tool_calls` of turn 2"),
        ({"messages": [ASK, THINKING]}, "the reasoning of turn 2"),
        ({"messages": [say("narrator", "Dusk."), ASK, ANSWER]}, "turn 1, whose role is `narrator`"),
    ],
)
def test_what_the_template_leaves_out_is_refused_by_name_or_counted(read, row, named):
    source = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'narrator'")

    with pytest.raises(BadInputError, match=named):
        read(row, source)
    text, size, caveats = read(row, source, unwritten="allow")

    assert text.endswith("[At noon.<|over|>]\n") and size == 8 and len(caveats) == 1


def test_training_rows_need_not_suit_the_template_of_the_evaluation(read, store):
    trained = make_slice(store, write_jsonl("train.jsonl", [{"messages": [SYSTEM, CALLS], "tools": [TOOL]}]))

    assert read({"messages": [ASK, say("assistant", "ab " * 80)]}, training=[trained.artifact])[1] == 240


def test_rows_with_tools_go_through_the_template_for_tools(store, read):
    Path("base/additional_chat_templates").mkdir()
    Path("base/additional_chat_templates/tool_use.jinja").write_text(template())

    assert read({"messages": [ASK, ANSWER], "tools": [TOOL]})[0] == json.dumps([TOOL]) + ASKED + "[At noon.<|over|>]"
    assert read({"messages": [ASK, ANSWER]})[0].endswith("assistant\n[At noon.<|over|>]\n")


def test_the_turns_that_are_rendered_grow_as_the_chat_does(read, monkeypatch):
    rendered = []
    in_form = chat_module._in_form
    monkeypatch.setattr(chat_module, "_in_form", lambda *given: rendered.append(1) or in_form(*given))
    results = [say("tool", f"/tmp/{number}" if number % 2 else "") for number in range(100)]
    turns = [turn for result in results for turn in (ASK, CALLS, result, ANSWER)]

    assert read({"messages": turns}, template())[0].count("<|over|>]") == 200
    assert len(rendered) < 4 * len(turns)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [67, 68, 69, 70], "labels": [-100, 68, -100, 70]}, "a[b]c[d]"),
        ({"segments": [{"label": n % 2 == 1, "text": text} for n, text in enumerate("1234")]}, "<|end|>1[2]3[4]"),
    ],
)
def test_a_row_may_name_several_ranges_of_targets(read, row, expected):
    assert read(row)[0] == expected


def test_show_and_prepare_print_a_row_as_the_model_reads_it(store):
    tiny_model().save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    rows = [{"messages": [say("user", "\x1b[2J⟦"), ANSWER]}, {"messages": [ASK]}, {"messages": [ASK, ANSWER]}]
    store.slice(write_jsonl("rows.jsonl", rows), name="chats")
    Path("artstore.toml").write_text(
        'evaluator = "matched-nll"\n[models]\nm = "tiny"\n[slices.s]\nsource = "store:chats"\n'
    )
    expected = ["<|turn|>user", r"\x1b[2J\u27e6<|over|>", "<|turn|>assistant", "⟦At noon.<|over|>⟧", ""]

    first, *lines, second = artstore("show", "chats", "--tokenizer", "tiny", "--rows", "2").stdout.splitlines()
    prepared = artstore("prepare")

    assert first.startswith("Row 0: ") and lines == [f"  | {line}" for line in expected]
    assert second == "Row 1: left out, as a row with no assistant turn"
    assert "\n".join(lines) in prepared.stderr
    assert "noon" not in prepared.stdout + Path("spec.json").read_text()


def test_a_system_turn_that_is_left_out_of_a_single_exchange_is_refused(read):
    source = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")

    with pytest.raises(BadInputError, match="whose role is `system`"):
        read({"messages": [SYSTEM, ASK, ANSWER]}, source)


@pytest.mark.parametrize("counted", ["m.content", "m.content | string"])
def test_targets_are_not_guessed_where_the_template_rewrites_a_turn(read, counted):
    with pytest.raises(BadInputError, match="the turns cannot be found"):
        read({"messages": [ASK, ANSWER, ASK, ANSWER]}, template("{{ " + counted + " | length }} {{ m.content }}"))


def test_a_tasks_chat_is_continued_and_a_description_that_the_template_refuses_is_a_caveat(store):
    asked = {"turns": [SYSTEM, ASK, say("assistant", "At")], "answered": True}
    row = {"messages": [ASK, ANSWER], REQUESTS: {"contexts": [asked], "continuations": [[0, " noon."]]}}
    bound = make_slice(store, write_jsonl("rows.jsonl", [row]), keep=[REQUESTS])
    inputs = SliceInputs(store._volume, [model("base", tiny_tokenizer())], [bound], Path())
    source = template("{{ raise_exception('No system turn') if m.role == 'system' else m.content }}")

    done = tokenise_text(inputs, TextParams(chat_template=source), around=partial(RequestEncoder, max_gen_toks=None))

    (encoded,) = from_table(inputs.table(done.tokens["base", "data"]))
    assert marked(encoded).endswith(f"{ASKED}At[ noon.]")
    assert any("the task's description" in caveat for caveat in inputs.caveats)
