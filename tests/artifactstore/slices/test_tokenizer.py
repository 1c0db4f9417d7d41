"""Encoding a word at a time gives exactly what encoding the whole text does, and its library is in a chunk's key."""

import random

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from artifactstore.slices import words
from artifactstore.slices.text_tokens import TextEncoder, TextParams
from artifactstore.slices.tokenizer import Tokenizer
from artifactstore.token_table import to_table
from manifests.codec import fingerprint
from manifests.rows import Row
from tests.support.in_process import write_recipe
from tests.support.real_data import real_file
from tests.support.tiny_models import save_model

BITS = [*"ab1 .'\n\r\t", " ", " ", "  ", "'s", "234", "é", "e\u0301", "\u0301", "😀", "\xa0", "\x1c", "\x85", "<x>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
LLAMA3, QWEN2 = (pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.PATTERNS)


def awkward_texts(number):
    draw = random.Random(0)
    return ["".join(draw.choices(BITS, k=draw.randrange(1, 20))) for _ in range(number)]


def trained(steps, normalizer=None, added=()):
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.normalizer = normalizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(awkward_texts(500), trainer)
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def assert_as_the_library(library, texts):
    draw = random.Random(1)
    spans = [[tuple(sorted(draw.sample(range(len(text) + 1), 2)))] for text in texts]
    tokenizer, whole_texts = Tokenizer(library, fingerprint(0)), Tokenizer(library, fingerprint(0))
    whole_texts.words = None

    found = tokenizer.encode(texts[:100], spans[:100]) + tokenizer.encode(texts[100:], spans[100:])

    assert [ids.tolist() for ids, _ in found] == library(texts, add_special_tokens=False)["input_ids"]
    assert found == whole_texts.encode(texts, spans)
    for few in ([], [""], ["", "a", ""]):
        assert tokenizer.encode(few, [[]] * len(few)) == whole_texts.encode(few, [[]] * len(few))
    return tokenizer.words is not None


@pytest.mark.parametrize(
    ("parts", "by_word"),
    [
        ({"steps": [GPT2], "added": [AddedToken("<x>", lstrip=True), "  "]}, True),
        ({"steps": [pre_tokenizers.Digits(individual_digits=True), GPT2]}, True),
        ({"steps": [LLAMA3, BYTES], "added": ["<x>"]}, True),
        ({"steps": [QWEN2, BYTES], "normalizer": normalizers.NFC()}, True),
        ({"steps": [BYTES]}, False),
        ({"steps": [pre_tokenizers.ByteLevel(add_prefix_space=True)]}, False),
        ({"steps": [pre_tokenizers.Metaspace(split=False)]}, False),
        ({"steps": [GPT2], "normalizer": normalizers.Prepend("a")}, False),
        ({"steps": [GPT2], "added": [AddedToken("<x>", rstrip=True)]}, False),
        ({"steps": [GPT2], "added": ["a b"]}, False),
    ],
)
def test_ids_and_spans_are_those_of_the_whole_text(parts, by_word, monkeypatch):
    monkeypatch.setattr(words, "_CACHED_WORDS", 10)

    assert assert_as_the_library(trained(**parts), awkward_texts(2_000)) == by_word


@pytest.mark.parametrize("bos", ["auto", True, False])
@pytest.mark.parametrize("last", [{"text": "a"}, {"text": "<s>a"}, {"text": ""}, {"text": "a b", "targets": ((1, 3),)}])
def test_a_batch_of_plain_texts_gives_the_table_that_its_rows_give_beside_a_prompt(bos, last):
    library = trained([GPT2])
    library.add_special_tokens({"bos_token": "<s>"})
    encoder = TextEncoder(Tokenizer(library, fingerprint(0)), fingerprint(0), TextParams(bos=bos))
    rows = [Row(str(n), "g", text, columns={"n": n}) for n, text in enumerate(awkward_texts(50))] + [Row("z", **last)]

    tables = [
        to_table([each for each in encoder.encode(list(enumerate(batch))) if not isinstance(each, str)])
        for batch in (rows, [*rows, Row("no completion", prompt="a")])
    ]

    assert tables[0] == tables[1] and len(tables[0]) > 40


def test_no_character_that_the_library_takes_for_white_space_can_end_a_word():
    every = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    spaces = normalizers.Replace(Regex(r"\S+"), "").normalize_str(every)

    assert " " in spaces and spaces.isspace()
    for space in spaces:
        data = np.frombuffer(f"a{space} b".encode(), np.uint8)
        assert len(data) - 2 not in words._cuts(data, np.array([0, len(data)]))


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_real_tokenizers_on_real_text(name):
    lines = real_file("text/self_instruct_chat.jsonl").read_text("utf-8").replace("\\n", "\n").split("}]}")
    try:
        library = AutoTokenizer.from_pretrained(name, local_files_only=True)
    except OSError:
        pytest.skip(f"{name} is not downloaded")

    assert assert_as_the_library(library, lines + awkward_texts(2_000))


@pytest.mark.parametrize(("evaluator", "params"), [("generate", {"max_new_tokens": 4}), ("marker", {"marker": 7})])
def test_an_evaluator_that_computes_with_a_tokenizer_lists_its_library(store, tmp_path, evaluator, params):
    models = {"baseline": save_model(tmp_path / "model", "gpt2")}
    recipe = write_recipe(evaluator, models, [{"prompt": "One and", "completion": " two"}], **params)

    assert "tokenizers" in store.prepare(recipe).document.spec.evaluator.libraries


@pytest.mark.parametrize("byte_fallback", [True, False])
def test_a_sentencepiece_tokenizer_keeps_text_unless_it_cannot_spell_it(byte_fallback):
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *"▁abc\n", *(f"<0x{byte:02X}>" for byte in range(256 * byte_fallback))]
    tokenizer = Tokenizer(LlamaTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[]), None)

    assert all(map(tokenizer.keeps, ["a b", " a  b ", "a <unk> b</s>c", "\nab</s>"]))
    assert tokenizer.keeps("a é b") == byte_fallback
