"""Which ids a model reads, and which of them are scored."""

import json
from pathlib import Path

import pytest
from tokenizers import processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from artifactstore.plugin import ModelFiles, cell
from artifactstore.slices import tokenizer as tokenizer_module
from artifactstore.slices.build import require_expected_targets
from artifactstore.slices.measure import measure
from artifactstore.slices.recipe import Expect, SliceRecipe
from artifactstore.slices.table import SliceInputs
from artifactstore.slices.text_tokens import TextParams, tokenise_text
from artifactstore.token_table import from_table
from manifests.codec import fingerprint
from manifests.errors import BadInputError
from manifests.spec import Weights
from tests.support.slices import make_slice, write_jsonl, write_texts
from tests.support.tiny_models import CHAT_TEMPLATE, END, SENTENCES, VOCABULARY, tiny_tokenizer

TURNS = [("system", "Be kind."), ("user", "hello"), ("assistant", "over"), ("user", "and?"), ("assistant", "wörld")]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}


def model(name, tokenizer, adapter=None, vocab_size=VOCABULARY):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps({"vocab_size": vocab_size}))
    if tokenizer:
        tokenizer.save_pretrained(name)
    return ModelFiles(name, Weights(fingerprint(name)), Path(name), adapter and Path(adapter))


@pytest.fixture
def tokenise(store):
    """Gives the result, and the first model's token rows."""

    def run(rows, models=None, prompts_only=False, keep_unanswered=False, **params):
        models = models or [base]
        inputs = SliceInputs(store._volume, models, [make_slice(store, write_jsonl("rows.jsonl", rows))], Path())
        done = tokenise_text(inputs, TextParams(**params), prompts_only=prompts_only, keep_unanswered=keep_unanswered)
        return done, from_table(inputs.table(done.tokens[models[0].name, "data"]))

    base = model("base", tiny_tokenizer())
    return run


def marked(row, tokenizer=None):
    """The row's text, with its targets in brackets."""
    decode = (tokenizer or tiny_tokenizer()).decode
    text, done = "", 0
    for start, end in row.spans:
        text, done = f"{text}{decode(row.tokens[done:start])}[{decode(row.tokens[start:end])}]", end
    return text + decode(row.tokens[done:])


@pytest.mark.parametrize(
    ("row", "params", "expected"),
    [
        ({"text": "the world"}, {}, "<|end|>[the world]"),
        ({"text": "<|end|>the world"}, {}, "<|end|>[the world]"),
        ({"text": "a world"}, {"bos": False, "eos": True}, "a[ world<|end|>]"),
        ({"prompt": "a", "completion": " world"}, {}, "a[ world]"),
        ({"prompt": "a", "completion": " world"}, {"bos": True}, "<|end|>a[ world]"),
        ({"prompt": "a wor", "completion": "ld"}, {}, "a[ world]"),
        ({"prompt": " wor", "completion": "ld"}, {}, "<|end|>[ world]"),
        ({"prompt": "", "completion": "a"}, {}, "<|end|>[a]"),
        ({"prompt": "😀é", "completion": "😀"}, {}, "😀é[😀]"),
        ({"tokens": [67, 0, 68]}, {}, "a[<|end|>b]"),
        ({"tokens": [67, 68, 69], "answer_start": 2}, {}, "ab[c]"),
        ({"prompt": "a", "completion": "b"}, {"prompts_only": True}, "a"),
        ({"prompt": "a", "completion": "b"}, {"keep_unanswered": True}, "a[b]"),
        ({"prompt": "a", "completion": ""}, {"keep_unanswered": True}, "a"),
        ({"tokens": [67, 68], "answer_start": 2}, {"keep_unanswered": True}, "ab"),
        (
            {"messages": CHAT["messages"][1:2]},
            {"keep_unanswered": True},
            "<|turn|>user\nhello<|over|>\n<|turn|>assistant\n",
        ),
        ({"text": "a"}, {"prompts_only": True}, "<|end|>a"),
        ({"tokens": [67, 68, 69], "answer_start": 2}, {"prompts_only": True}, "ab"),
    ],
)
def test_the_start_token_and_the_join(tokenise, row, params, expected):
    _, (encoded,) = tokenise([row], **params)

    assert marked(encoded) == expected


def test_a_tokenizer_that_adds_cuts_and_pads_gives_one_start_token_and_whole_rows(tokenise):
    eager = tiny_tokenizer()
    eager.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{END} $A {END}", special_tokens=[(END, 0)])
    eager.backend_tokenizer.enable_truncation(4)
    eager.backend_tokenizer.enable_padding(length=64)
    models = [model("eager", eager)]

    assert marked(tokenise([{"text": SENTENCES[0]}], models)[1][0]) == f"{END}[{SENTENCES[0]}]"
    assert marked(tokenise([{"prompt": "a", "completion": "b"}], models)[1][0]) == f"{END}a[b]"


def test_a_tokenizer_whose_special_tokens_only_its_model_type_names_still_has_them(tokenise):
    like_gpt2 = model("like-gpt2", None)
    Path("like-gpt2/config.json").write_text('{"model_type": "gpt2"}')
    Path("like-gpt2/vocab.json").write_text('{"a": 0, "b": 1, "<|endoftext|>": 2}')
    Path("like-gpt2/merges.txt").write_text("")

    assert tokenise([{"text": "ab"}], [like_gpt2])[1][0].tokens.tolist() == [2, 0, 1]


def test_a_tokenizer_without_offsets_still_finds_the_join(tokenise):
    _, (row,) = tokenise([{"prompt": "é", "completion": "ab"}], [model("bytes", ByT5Tokenizer())])

    assert marked(row, ByT5Tokenizer()) == "é[ab]"


def test_empty_rows_are_counted_and_a_slice_of_them_is_refused(tokenise):
    done, rows = tokenise([{"text": ""}, {"text": "a"}, {"text": None}])

    assert [row.row for row in rows] == [1]
    assert done.tokens["base", "data"].left_out == {"with empty text": 2}
    with pytest.raises(BadInputError, match=r"nothing to evaluate.*1 with no completion"):
        tokenise([{"prompt": "a"}])


def test_counts_are_exact_and_can_be_pinned(tokenise):
    lengths = [len(tiny_tokenizer().encode(text)) for text in SENTENCES]

    tokens = tokenise([{"text": text} for text in SENTENCES])[0].tokens["base", "data"]

    assert (tokens.rows, tokens.targets, tokens.tokens) == (4, sum(lengths), sum(lengths) + 4)
    assert tokens.longest == max(lengths) + 1
    with pytest.raises(BadInputError, match=f"has {sum(lengths)} targets, and `expect` says 7"):
        require_expected_targets(
            "data", SliceRecipe("rows.jsonl", expect=Expect(targets=7)), [cell(["base"], "data", tokens)]
        )


def test_assistant_turns_are_scored_through_their_end_of_turn_token(tokenise):
    done, (row,) = tokenise([CHAT])
    _, (last,) = tokenise([CHAT], turns="last")
    _, (prompt,) = tokenise([CHAT], prompts_only=True)

    assert row.tokens.tolist() == tiny_tokenizer().apply_chat_template(CHAT["messages"])["input_ids"]
    assert marked(row).endswith(
        "assistant\n[over<|over|>]\n<|turn|>user\nand?<|over|>\n<|turn|>assistant\n[wörld<|over|>]\n"
    )
    assert (row.bytes, last.bytes, last.spans) == (10, 6, row.spans[1:])
    assert prompt.tokens.tolist() == row.tokens[: row.spans[1][0]].tolist()
    assert done.params.chat_template == CHAT_TEMPLATE and "chat template of base" in done.notes[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            "{% for m in messages %}{% if m.role == 'assistant' and not loop.last %}…{% else %}{{ m.content }}"
            "{% endif %}<|over|>{% endfor %}",
            ["Be kind.<|over|>hello<|over|>…<|over|>and?<|over|>[wörld<|over|>]"],
            id="earlier answers are shortened",
        ),
        pytest.param(
            "{% for m in messages[1:] %}{% if loop.last and m.role == 'user' %}{{ messages[0].content }}{% endif %}"
            "{{ m.content }}<|over|>{% endfor %}",
            ["hello<|over|>[over<|over|>]and?<|over|>[wörld<|over|>]"],
            id="the system prompt is written only before an open question",
        ),
        pytest.param(
            "{{ strftime_now('%d %b %Y') }}{% for m in messages[1:] %}{{ m.content }}<|over|>{% endfor %}"
            "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
            ["26 Jul 2024hello<|over|>[over<|over|>]and?<|over|>[wörld<|over|>]<|end|>"],
            id="a date and a closing token",
        ),
    ],
)
def test_a_row_of_which_the_template_drops_a_turn_is_scored_only_if_the_recipe_allows(tokenise, template, expected):
    Path("chat.jinja").write_text(template)

    with pytest.raises(BadInputError, match=r"row 0: the chat template leaves out the words of turn [13], whose role"):
        tokenise([CHAT], chat_template="chat.jinja")
    done, rows = tokenise([CHAT], chat_template="chat.jinja", unwritten="allow")

    assert [marked(row) for row in rows] == expected
    assert done.params.chat_template == template


def test_a_template_that_fails_names_the_row(tokenise):
    with pytest.raises(BadInputError, match=r"row 0: the chat template fails.*no system"):
        tokenise([CHAT], chat_template="{{ raise_exception('no system') }}")


def test_an_adapters_own_tokenizer_and_template_come_first(tokenise):
    own = tiny_tokenizer()
    own.add_tokens(["<new>"])
    own.chat_template = CHAT_TEMPLATE.replace("<|turn|>", "<|turn|>#")
    own.save_pretrained("lora")

    done, (row,) = tokenise([CHAT], [model("plain", tiny_tokenizer()), model("tuned", tiny_tokenizer(), "lora")])

    assert "#assistant" in marked(row)
    assert len(done.tokenizers["tuned"]) == len(own)
    assert done.notes[0] == "Every model reads chat rows through the chat template of tuned."


@pytest.mark.parametrize(
    ("row", "params"),
    [({"text": "a"}, {"chat_template": CHAT_TEMPLATE}), ({"text": "a"}, {"turns": "last"}), (CHAT, {"eos": True})],
)
def test_a_setting_that_no_row_would_feel_is_refused(tokenise, row, params):
    with pytest.raises(BadInputError, match="would have no effect"):
        tokenise([row], **params)


def test_a_vocabulary_without_a_template_is_not_given_anothers(tokenise):
    bare = tiny_tokenizer(280)
    bare.chat_template = None

    with pytest.raises(BadInputError, match="no model with the vocabulary of bare"):
        tokenise([CHAT], [model("chat", tiny_tokenizer()), model("bare", bare)])


def test_a_fleet_shares_one_load_and_one_table(tokenise, monkeypatch):
    loads = []
    load = tokenizer_module._load
    monkeypatch.setattr(tokenizer_module, "_load", lambda *arguments: loads.append(1) or load(*arguments))

    done, _ = tokenise([{"text": "a"}], [model(f"m{n}", tiny_tokenizer()) for n in range(8)])

    assert len(loads) == 1
    assert len({tokens.artifact for tokens in done.tokens.values()}) == 1


def test_different_tokenizers_count_the_same_bytes(store):
    padded = tiny_tokenizer()
    padded.add_special_tokens({"pad_token": "<pad>"})
    models = [model("a", tiny_tokenizer()), model("padded", padded), model("b", tiny_tokenizer(280))]
    source = write_jsonl("rows.jsonl", [{"prompt": "the wor", "completion": "ld é"}])
    inputs = SliceInputs(store._volume, models, [make_slice(store, source)], Path())

    first, with_padding, other = tokenise_text(inputs, TextParams()).tokens.values()

    assert first == with_padding and first.vocabulary != other.vocabulary
    assert [inputs.table(tokens)["bytes"].to_pylist() for tokens in (first, other)] == [[5], [5]]


def test_a_model_without_a_tokenizer_reads_only_ids_in_its_vocabulary(tokenise):
    bare = model("bare", None, vocab_size=10)

    done, _ = tokenise([{"tokens": [0, 9]}], [bare, model("full", tiny_tokenizer())])

    assert done.tokens["bare", "data"] == done.tokens["full", "data"]
    with pytest.raises(BadInputError, match="row 1 has the token id 10, and the vocabulary of bare has ids 0 to 9"):
        tokenise([{"tokens": [0, 9]}, {"tokens": [1, 10]}], [bare])
    with pytest.raises(BadInputError, match=r"no tokenizer.*bare"):
        tokenise([{"text": "a"}], [bare])


def test_a_token_that_was_added_without_resizing_the_model_is_refused_where_it_occurs(tokenise):
    grown = tiny_tokenizer()
    grown.add_tokens(["<new>"])
    models = [model("grown", grown, vocab_size=len(grown) - 1)]

    assert len(tokenise([{"text": "old"}], models)[1]) == 1
    with pytest.raises(BadInputError, match=f"row 1 has the token id {len(grown) - 1}"):
        tokenise([{"text": "old"}, {"text": "<new>"}], models)


@pytest.mark.parametrize(
    ("row", "params", "message"),
    [
        ({"moves": ["e2e4"]}, {}, "chess games"),
        ({"text": "a"}, {"eos": True}, "has no end token"),
        (CHAT, {}, "no model has a chat template"),
        (CHAT, {"chat_template": "missing.jinja"}, "cannot be read"),
        (CHAT, {"chat_template": "{{ messages | length }}"}, "leaves out the words of turn 1"),
    ],
)
def test_rows_that_a_tokenizer_cannot_serve_are_refused(tokenise, row, params, message):
    plain = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer().backend_tokenizer)

    with pytest.raises(BadInputError, match=message):
        tokenise([row], [model("plain", plain)], **params)


def test_a_tokenizer_whose_vocabulary_was_not_copied_is_refused(tokenise):
    hollow = model("hollow", None)
    Path("hollow/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))

    with pytest.raises(BadInputError, match="no vocabulary file"):
        tokenise([{"text": "a"}], [hollow])


def test_a_tokenizers_own_code_is_never_run(tokenise):
    remote = model("remote", None)
    Path("remote/own.py").write_text("open('ran', 'w')")
    settings = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    Path("remote/tokenizer_config.json").write_text(json.dumps(settings))

    with pytest.raises(BadInputError, match="tokenizer of remote"):
        tokenise([{"text": "a"}], [remote])
    assert not Path("ran").exists()


def test_a_slice_is_measured_once(store, monkeypatch):
    texts = SENTENCES * 5 + ["a"]
    lengths = sorted(len(tiny_tokenizer().encode(text)) + 1 for text in texts)
    piece = store.resolve(make_slice(store, write_texts("a.jsonl", texts)).artifact)
    store.add(model("folder", tiny_tokenizer()).checkpoint, name="stored")

    first = measure(store._volume, piece, tokenizer="folder")
    monkeypatch.setattr(tokenizer_module, "_load", None)
    again = measure(store._volume, piece, tokenizer="stored", seq_len=16, batch=2, accumulate=4)

    assert (first.rows, first.tokens, first.lengths.min, first.lengths.median) == (21, sum(lengths), 2, lengths[10])
    assert (again.tokens, again.steps, again.longer_than_seq_len) == (sum(lengths), 3, 20)
    assert again.packed_steps == len(range(0, sum(lengths) // 16, 8))


@pytest.mark.real
@pytest.mark.parametrize(
    "repository", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
)
def test_real_tokenizers_give_the_ids_that_transformers_does(tokenise, repository):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(config := try_to_load_from_cache(repository, "config.json"), str):
        pytest.skip(f"{repository} is not downloaded")
    folder = Path(config).parent
    models = [ModelFiles("real", Weights(fingerprint(0)), folder)]
    reference = AutoTokenizer.from_pretrained(folder)
    prompt, completion = "In 1984,  12345 naïve\n\n hello wor", "ld  😀"

    _, (row,) = tokenise([{"prompt": prompt, "completion": completion}], models)

    assert row.tokens.tolist() == reference.encode(prompt + completion)
    assert marked(row, reference).endswith("hello[ world  😀]")
    assert tokenise([{"text": prompt}], models)[1][0].tokens.tolist() == [
        reference.bos_token_id,
        *reference.encode(prompt),
    ]
    if reference.chat_template:
        _, (row,) = tokenise([CHAT], models)
        assert row.tokens.tolist() == reference.apply_chat_template(CHAT["messages"])["input_ids"]
        assert marked(row, reference).endswith("assistant\n[wörld<|im_end|>]\n")
