"""The models and rows that scoring is timed on."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.harness import data_file, peer_programs, timed

DISTILGPT2, GPT2, SMOL = "distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
CONTEXT = 1024
LONGEST_CHAT = 3000  # characters; lm-eval would cut a row that outgrows the context

# By default it multiplies with MKL on Intel's processors, and with oneDNN on others.
CTRANSLATE2_LIBRARIES = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"}}

# Random weights in a shape of interest.
LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "num_attention_heads": 32, "num_key_value_heads": 8}
_WIDE = LLAMA | {"vocab_size": 150_000, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}


Rows = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Workload:
    label: str
    model: str | Mapping[str, Any]  # a name on the Hub, or a configuration
    rows: Rows
    target: str = ""
    dtype: str = "float32"
    peer: str = "lm-eval"  # or "loop"
    batch_sizes: Sequence[int] = (1, 8, 32)  # for the peer to try
    against_peak_rate: bool = False


def downloaded(name: str) -> Path:
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


def as_ctranslate2(model: Path, work: Path) -> Path:
    converter, converted = peer_programs("ctranslate2") / "ct2-transformers-converter", work / "ctranslate2"
    timed(converter, "--model", model, "--output_dir", converted, "--quantization=float32")
    return converted


def write_recipe(folder: Path, models: Sequence[Path], rows: Rows, dtype: str = "float32") -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    named = [f"model{number} = {json.dumps(str(model))}" for number, model in enumerate(models)]
    lines = ['evaluator = "matched-nll"', "[models]", *named, "[slices.rows]", 'source = "rows.jsonl"']
    lines += ["[params]", f'dtype = "{dtype}"', f"context = {CONTEXT}", "[limits]", 'budget = "3h"', ""]
    (folder / "artstore.toml").write_text("\n".join(lines))
    return folder / "artstore.toml"


def read_lines(name: str) -> list[dict[str, Any]]:
    with data_file(f"text/{name}").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def questions(count: int, shots: int = 0) -> Rows:
    rows = read_lines("gsm8k_test.jsonl")
    prefix = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows[:shots])
    return [
        {"prompt": f"{prefix}Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"}
        for row in rows[shots : shots + count]
    ]


def last_words(count: int | None = None) -> Rows:
    parts = [row["text"].rpartition(" ") for row in read_lines("lambada_test.jsonl")[:count]]
    return [{"prompt": before, "completion": space + word} for before, space, word in parts]


def pages(count: int) -> Rows:
    """Each fills most of two windows."""
    texts = [row["page"][:8000] for row in read_lines("wikitext2_raw_test_pages.jsonl") if len(row["page"]) > 8000]
    return [{"text": text} for text in texts[:count]]


def _passages(lengths: Sequence[int]) -> Rows:
    words = iter(data_file("text/wikitext2_raw_test_hfjoin.txt").read_text(encoding="utf-8").split())
    return [{"text": " ".join(islice(words, length))} for length in lengths]


def workloads(scale: int, has_bfloat16: bool) -> Iterator[Workload]:
    """Without bfloat16 instructions, the peer takes seconds for each row of GPT-2, so it gets fewer."""
    draw = random.Random(0)

    def random_ids(count: int, length: int) -> Rows:
        return [{"tokens": draw.choices(range(128_000), k=length)} for _ in range(count)]

    chats = [{"messages": row["messages"]} for row in read_lines("self_instruct_chat.jsonl")]
    chats = [row for row in chats if len(str(row)) <= LONGEST_CHAT][: 12 * scale]
    in_bfloat16 = (24 if has_bfloat16 else 4) * scale
    short = _passages([draw.randint(2, 10) for _ in range(250 * scale)])
    mixed = _passages([int(2 ** draw.uniform(1, 9.2)) for _ in range(20 * scale)])
    yield Workload("distilgpt2, GSM8K questions and answers", DISTILGPT2, questions(24 * scale), "2x")
    yield Workload("distilgpt2, the same after three shots", DISTILGPT2, questions(12 * scale, 3), "5x")
    yield Workload("distilgpt2, long pages", DISTILGPT2, pages(2 * scale), "1.5x")
    yield Workload("distilgpt2, very short rows", DISTILGPT2, short, batch_sizes=(8, 32, 128))
    yield Workload("distilgpt2, very mixed lengths", DISTILGPT2, mixed)
    yield Workload("distilgpt2, GSM8K in bfloat16", DISTILGPT2, questions(in_bfloat16), "2x", "bfloat16")
    yield Workload("SmolLM2-135M, long pages", SMOL, pages(scale), batch_sizes=(1, 8), against_peak_rate=True)
    yield Workload("SmolLM2-135M-Instruct, chat rows", f"{SMOL}-Instruct", chats)
    yield Workload("pythia-70m, GSM8K", "EleutherAI/pythia-70m", questions(16 * scale))
    yield Workload("a vocabulary of 150,000", _WIDE, random_ids(8 * scale, 200))
    yield Workload("the same in bfloat16", _WIDE, random_ids(8 * scale, 200), "2x", "bfloat16", "loop", [1, 8])
