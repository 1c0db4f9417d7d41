"""Reading and tokenising many rows, beside the `datasets` library with the same filter and tokenizer."""

import json
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from artifactstore import Store
from artifactstore.slices.stored import read_rows
from benchmarks.harness import ARTSTORE, Line, Timing, data_file, timed
from benchmarks.scoring_inputs import DISTILGPT2, downloaded

FILTERED_ROWS, TOKENISED_ROWS = 1_000_000, 100_000

RECIPE = """
evaluator = "matched-nll"
[models]
baseline = "store:model"
[slices.all]
source = "rows.jsonl"
"""
PEER_FILTER = """
import datasets
rows = datasets.Dataset.from_json("rows.jsonl", cache_dir="filter-cache")
rows = rows.filter(lambda years: [year >= 2020 for year in years], input_columns="year", batched=True)
rows.save_to_disk("filtered")
print(len(rows), rows[-1]["id"])
"""
PEER_TOKENISE = """
import sys, datasets, pyarrow.compute as pc, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = datasets.Dataset.from_json("rows.jsonl", cache_dir=f"token-cache-{sys.argv[2]}")
rows = rows.map(
    lambda texts: tokenizer(texts, return_attention_mask=False),
    input_columns="text", remove_columns=["text", "year"], batched=True, num_proc=int(sys.argv[2]) or None,
)
print(pc.sum(pc.list_value_length(rows.data["input_ids"])))
"""


def run(work: Path, scale: int) -> Iterator[Line]:
    offline = {"HF_HUB_OFFLINE": "1", "ARTSTORE_DIR": str(work / "store")}
    yield _filtering(work, FILTERED_ROWS * scale, offline)
    yield _tokenising(work, TOKENISED_ROWS * scale, offline)


def _filtering(work: Path, rows: int, env: dict[str, str]) -> Line:
    _write_rows(work / "rows.jsonl", rows)
    ours = timed(ARTSTORE, "slice", "rows.jsonl", "--where", "year>=2020", cwd=work, env=env)
    theirs = timed(sys.executable, "-c", PEER_FILTER, cwd=work, env=env)
    ids = [row.id for row in read_rows(Store(work / "store").resolve(ours.stdout.strip()))]
    _require_equal(f"{len(ids)} {ids[-1]}", theirs)
    return Line(f"`slice --where`, {rows:,} JSONL rows", ours, "datasets", theirs, "1x")


def _tokenising(work: Path, rows: int, env: dict[str, str]) -> Line:
    _write_rows(work / "rows.jsonl", rows)
    model = downloaded(DISTILGPT2)
    Store(work / "store").add(model, name="model", select=lambda paths: [path for path in paths if "/" not in path])
    (work / "artstore.toml").write_text(RECIPE)
    ours = timed(ARTSTORE, "prepare", cwd=work, env=env)
    attempts = [timed(sys.executable, "-c", PEER_TOKENISE, model, n, cwd=work, env=env) for n in (0, os.cpu_count())]
    theirs = min(attempts, key=lambda timing: timing.seconds)
    _require_equal(json.loads((work / "spec.json").read_text())["cells"][0]["tokens"]["targets"], theirs)
    return Line(f"`prepare`, {rows:,} JSONL rows", ours, "datasets `map`", theirs, "2x, under 1 GB")


def _write_rows(file: Path, rows: int) -> None:
    """Runs of 8 to 39 words of WikiText-2, in which each word that it has only once is replaced by a new one.

    So unseen words keep coming at the rate at which that small text ends. In a real corpus the rate goes on falling,
    and a cache of words gains more.
    """
    words = data_file("text/wikitext2_raw_test_hfjoin.txt").read_text("utf-8").split()
    rare = [word for word, times in Counter(words).items() if times == 1]
    once = set(rare)
    common = ["" if word in once else word for word in words]
    draw = random.Random(0)
    with file.open("w") as out:
        for number in range(rows):
            start = draw.randrange(len(words) - 40)
            run = common[start : start + draw.randrange(8, 40)]
            text = " ".join([word or draw.choice(rare)[:4] + draw.choice(rare)[-4:] for word in run])
            out.write(json.dumps({"id": f"doc-{number}", "text": text, "year": 2000 + number % 25}) + "\n")
    os.sync()  # or the first to be timed would wait for this file to reach the disk


def _require_equal(ours: object, theirs: Timing) -> None:
    if str(ours) != theirs.stdout.strip():
        raise RuntimeError(f"The results differ: ours is {ours}, and the peer's is {theirs.stdout}")
