import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from manifests.errors import BadInputError
from tests.support.cli import artstore_json
from tests.support.in_process import write_recipe
from tests.support.lab import wait_for
from tests.support.sampling import PROMPTS, STOPS, draw, read_jsonl
from tests.support.tiny_models import CONTEXT, reference_model, save_adapter, save_model, tiny_tokenizer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), "llama")


def ids_of(drawn):
    return {(each["id"], each["sample"]): each["completion_ids"] for each in drawn.samples}


def test_a_record_says_what_was_asked_and_what_was_drawn(store, base):
    drawn, tokenizer = draw(store, {"m": base}, n=5, seed=7), tiny_tokenizer()

    assert list(ids_of(drawn)) == [(row["id"], sample) for row in PROMPTS for sample in range(5)]
    assert {each["finish_reason"] for each in drawn.samples} == {"stop", "length"}
    for each in drawn.samples:
        ids, stopped = each["completion_ids"], each["finish_reason"] == "stop"
        assert each["prompt_ids"] == tokenizer.encode(PROMPTS[each["row"]]["prompt"])
        assert stopped == (ids[-1] in [0, *STOPS]) and (stopped or len(ids) == 12)
        assert each["text"] == tokenizer.decode(ids[: len(ids) - stopped])
        assert len(each["logprobs"]) == each["trajectory_tokens"] == len(ids)
        assert (each["max_new_tokens"], each["cap"], each["context_clipped"], each["parent"]) == (12, 12, False, None)
        assert each["seed"] == int(
            hashlib.sha256(b'[7,"%b",%d,0]' % (each["id"].encode(), each["sample"])).hexdigest()[:12], 16
        )
    (metrics,) = drawn.outcome.summary.metrics
    assert metrics["tokens"] == sum(map(len, ids_of(drawn).values())) == sum(drawn.outcome.lines("m")["tokens"])
    assert sum(drawn.outcome.summary.views[0].series["m"]) == metrics["samples"] == 20
    assert metrics["path"].startswith("paged cache")
    assert drawn.outcome.summary.contains_inputs and drawn.outcome.spec.memory_bytes


def test_a_sample_depends_on_the_seed_and_not_on_the_rows_chunks_or_cap_around_it(store, base):
    first = ids_of(draw(store, {"m": base}, n=3))

    others = ids_of(draw(store, {"m": base}, PROMPTS[:0:-1], n=2, chunk_samples=1, max_new_tokens=5))

    assert others == {key: first[key][:5] for key in others}
    assert len({tuple(ids) for ids in first.values()}) > 9
    assert ids_of(draw(store, {"m": base}, n=3, seed=1)) != first


def test_the_context_clips_a_sample_or_skips_it(store, base):
    rows = [{"id": length, "tokens": [3] * length} for length in (CONTEXT - 12, CONTEXT - 2, CONTEXT)]

    drawn = draw(store, {"m": base}, rows, temperature=0, stop=[])

    assert [(each["cap"], each["context_clipped"]) for each in drawn.samples] == [(12, False), (2, True)]
    assert [(each["id"], each["reason"]) for each in drawn.skipped] == [("128", "the prompt fills the context")]
    assert "It skips 1 sample because the prompt fills the context." in drawn.outcome.spec.notes


def test_chat_rows_end_where_generate_would_end_them(store):
    folder = save_model("chat", "qwen2")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS, "top_k": 20}))
    conversations = [[{"role": "user", "content": row["prompt"]}] for row in PROMPTS]

    drawn = draw(store, {"m": folder}, [{"messages": each} for each in conversations], temperature=0, stop=[])

    for conversation, each in zip(conversations, drawn.samples, strict=True):
        inputs = tiny_tokenizer().apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        expected = reference_model(folder).generate(**inputs, do_sample=False, max_new_tokens=12)
        assert each["prompt_ids"] + each["completion_ids"] == expected[0].tolist()
    assert "stop" in {each["finish_reason"] for each in drawn.samples}
    assert "The generation config of m sets top_k, which is not applied." in drawn.outcome.spec.caveats


def test_a_sample_ends_with_the_token_that_completes_a_stop_string(store, base):
    tokenizer, settings = tiny_tokenizer(), {"n": 6, "max_new_tokens": 30}
    free = draw(store, {"m": base}, stop=[], **settings).samples
    # Each starts inside one token and ends inside another. The last would be completed by any text after a prompt.
    stops = [each["text"][11:19] for each in free[::3] if each["text"][11:19]] + ["he", f"?{free[1]['text'][:2]}"]

    stopped = draw(store, {"m": base}, stop=stops, **settings).samples

    for whole, each in zip(free, stopped, strict=True):
        texts = [tokenizer.decode(whole["completion_ids"][:end]) for end in range(1, len(whole["completion_ids"]) + 1)]
        first = next((text for text in texts if any(stop in text for stop in stops)), None)
        if first is None:
            assert each == whole | {name: each[name] for name in ("logprobs", "model_logprobs")}
        else:
            assert each["completion_ids"] == whole["completion_ids"][: texts.index(first) + 1]
            assert (each["text"], each["finish_reason"]) == (
                re.split("|".join(map(re.escape, stops)), first)[0],
                "stop",
            )
    assert 8 <= sum(each["text"] != whole["text"] for each, whole in zip(stopped, free, strict=True)) < len(free)


def test_a_text_keeps_the_space_that_sentencepiece_would_drop(store):
    folder = save_model("words", "gpt2", tokenizer_size=None, vocab_size=3, bos_token_id=None, eos_token_id=None)
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "▁c": 2}, unk_token="▁a"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)

    (sample,) = draw(store, {"m": folder}, [{"prompt": "a b"}], stop=[], max_new_tokens=3).samples

    assert sample["text"] == "".join(f" {'abc'[token]}" for token in sample["completion_ids"])


def test_a_loaders_model_is_sampled_without_a_cache(store):
    source = "import torch\ndef build(config):\n    return torch.nn.Embedding(9, 9)\n"
    Path("own").mkdir()
    Path("model.py").write_text(source)
    torch.save({"weight": torch.eye(9).roll(1, dims=1)}, "own/model.pt")

    own = {"source": "own", "loader": "model.py:build"}
    drawn = draw(store, {"m": own}, [{"tokens": [7, 1]}, {"tokens": [4]}], temperature=0, stop=[6])

    assert [(each["completion_ids"], each["text"]) for each in drawn.samples] == [
        ([2, 3, 4, 5, 6], None),
        ([5, 6], None),
    ]
    assert drawn.outcome.summary.metrics[0]["path"].startswith("no cache")


def test_models_are_compared_by_length_unless_the_baseline_is_dropped(store, base):
    models = {"baseline": base, "tuned": {"base": "baseline", "adapter": save_adapter("lora", base)}}

    summary = draw(store, models, n=4, gate={"max_delta_truncated": 1}).outcome.summary
    without = draw(store, models, n=4, dropped=["baseline"])

    before, after = summary.metrics
    assert before["tokens"] != after["tokens"]
    assert summary.comparisons[0].headline.value == pytest.approx(after["mean_tokens"] - before["mean_tokens"])
    assert {each["model"] for each in without.samples} == {"tuned"}
    assert not without.outcome.summary.comparisons and "baseline was dropped" in without.outcome.summary.notes[0]


def test_chunks_are_shared_across_names_and_never_across_policies(store, base):
    def key(name="m", model=base, **params):
        return store.prepare(write_recipe("generate", {name: model}, PROMPTS, **params)).document.spec.cell_keys[0]

    changes = [{"seed": 1}, {"temperature": 0.5}, {"top_p": 0.5}, {"stop": [4]}, {"max_new_tokens": 3}]
    keys = [key(), key(model=save_model("other", "llama", seed=1)), *(key(**change) for change in changes)]

    assert key("renamed") == keys[0]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("rows", "params", "message"),
    [
        (PROMPTS, {"stop": [""]}, "stop"),
        (PROMPTS, {"stop": [320]}, "ids 0 to 319"),
        (PROMPTS, {"temperature": -1}, "temperature"),
        (PROMPTS, {"top_p": 0}, "top_p"),
        (PROMPTS, {"n": 10**9}, "65536"),
        ([{"tokens": [3] * CONTEXT}], {}, "nothing to draw.*fills the context"),
    ],
)
def test_what_cannot_work_is_refused_at_prepare(store, base, rows, params, message):
    with pytest.raises(BadInputError, match=message):
        store.prepare(write_recipe("generate", {"m": base}, rows, **params))


def test_the_summaries_import_no_torch():
    code = "import sys, evaluators.generate, evaluators.pass_at_k; sys.exit('torch' in sys.modules)"

    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_run_that_is_killed_and_resumed_has_each_sample_exactly_once(lab, base):
    rows = [{"id": f"q{number}", "prompt": f"Row {number}:"} for number in range(30)]
    expected = draw(lab.store, {"m": base}, rows, n=2, chunk_samples=2, max_new_tokens=40, stop=[])
    lab.store.approve("spec.json")

    first = lab.start("eval", "spec.json")
    wait_for(lambda: lab.store.status("spec.json").cells[0].finished_chunks >= 2, seconds=200)
    lab.kill_all()
    first.communicate()
    wait_for(lambda: not lab.processes())
    saved = lab.store.status("spec.json").cells[0].finished_chunks
    (cell,) = artstore_json("eval", "spec.json")["cells"]

    assert 2 <= saved == cell["reused_chunks"] < cell["chunks"] == 30
    samples = read_jsonl(lab.store.result("spec.json").artifact.get("out") / "samples.jsonl")
    assert [(each["id"], each["sample"], each["completion_ids"]) for each in samples] == [
        (*key, ids) for key, ids in ids_of(expected).items()
    ]
