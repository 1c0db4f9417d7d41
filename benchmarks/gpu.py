"""Scoring on a GPU beside a plain transformers loop, from generated models and rows, so it needs no network or data.

Without a GPU it runs at a small size, which shows only that it works.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from chess import Board
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.chess import DTYPE, chess_model, chess_recipe
from benchmarks.harness import Line
from benchmarks.in_process import DEVICE, beside_plain_loop
from benchmarks.scoring_inputs import CONTEXT, LLAMA, write_recipe
from evaluators import chess, matched_nll

ON_GPU = DEVICE == "cuda"
VOCABULARY = 128_000
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SMALL_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
ROWS, CHESS_TOKENS = (256, 1_600_000) if ON_GPU else (2, 1_000)
SHOTS, QUESTION, ANSWER = 800, 60, 4  # tokens


def run(work: Path, scale: int) -> Iterator[Line]:
    torch.manual_seed(0)
    draw, rows = random.Random(0), ROWS * scale
    config = AutoConfig.for_model(**LLAMA, vocab_size=VOCABULARY, **(SHAPE if ON_GPU else SMALL_SHAPE))
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(work / "llama")
    name = f"{model.num_parameters() / 1e9:.2f}B shape in bfloat16 on {DEVICE}"

    def ids(length: int) -> list[int]:
        return draw.choices(range(VOCABULARY), k=length)

    shots = ids(SHOTS)
    long = [{"tokens": ids(CONTEXT)} for _ in range(rows)]
    few_shot = [{"tokens": shots + ids(QUESTION + ANSWER), "answer_start": SHOTS + QUESTION} for _ in range(rows)]
    for label, each, target in (("long rows", long, "2x"), ("a shared prefix", few_shot, "8x")):
        recipe = write_recipe(work / label, [work / "llama"], each, "bfloat16")
        yield beside_plain_loop(f"{name}, {label}", recipe, matched_nll, model, f"{target} on an H100")

    games = _write_random_games(work / "random.jsonl", draw, CHESS_TOKENS * scale)
    model, recipe = chess_model(work), chess_recipe(work / "chess", games, 0, "random.jsonl")
    yield beside_plain_loop(f"86M shape in {DTYPE} on {DEVICE}, games", recipe, chess, model, "3x on an H100")


def _write_random_games(file: Path, draw: random.Random, tokens: int) -> int:
    """Legal games of the usual lengths, until they hold `tokens`. Sharing no openings, they favour the peer."""
    games = []
    while tokens > 0:
        board, plies = Board(), draw.randint(20, 120)
        while board.ply() < plies and (moves := list(board.legal_moves)):
            board.push(draw.choice(moves))
        games.append(json.dumps({"moves": [move.uci() for move in board.move_stack]}) + "\n")
        tokens -= 2 * board.ply() + 1
    file.write_text("".join(games))
    return len(games)
