"""PGN intake beside `chess.pgn.read_game`, and the 86M chess shape beside a loop over batches of 8 in file order."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from artifactstore import Store
from artifactstore.slices.stored import read_rows
from benchmarks.harness import ARTSTORE, Line, data_file, timed
from benchmarks.in_process import HAS_BFLOAT16, beside_plain_loop
from benchmarks.scoring import evaluate
from evaluators import chess

DUMPS = ("dump_2021-10.pgn", "dump_2026-06_evals.pgn", "dump_2020-10.pgn")
DISTINCT_GAMES = 1743  # a repeated game would cost us nothing, since shared prefixes are computed once
DTYPE = "bf16-mixed" if HAS_BFLOAT16 else "float32"  # nobody would run the loop in a precision that is emulated

RECIPE = """
evaluator = "chess"
[models]
baseline = {{ source = "../model.pt", expect = {{ parameters = 85940736 }} }}
[slices.games]
source = "../{source}"
first = {games}
[params]
dtype = "{dtype}"
legality_games = {legality_games}
[limits]
budget = "3h"
"""
READ_GAME = """
import hashlib, chess.pgn
digest = hashlib.sha256()
with open("games.pgn", encoding="utf-8") as file:
    while game := chess.pgn.read_game(file):
        if moves := [move.uci() for move in game.mainline_moves()]:
            digest.update(" ".join(moves).encode() + b";")
print(digest.hexdigest())
"""


def run(work: Path, scale: int) -> Iterator[Line]:
    dumps = b"\n".join(data_file(f"chess/lichess/{name}").read_bytes() for name in DUMPS)
    (work / "games.pgn").write_bytes(b"\n".join([dumps] * 10 * scale))
    yield _intake(work)

    model, games = chess_model(work), min(256 * scale, DISTINCT_GAMES)
    yield beside_plain_loop(f"86M shape, {DTYPE}, games", chess_recipe(work / "scoring", games, 0), chess, model, "2x")

    checked = min(16 * scale, 128)
    label = f"`prepare` to `result`, 86M shape from `.pt`, {games:,} games, legality on {checked}"
    yield Line(label, evaluate(chess_recipe(work / "whole", games, checked).parent))


def _intake(work: Path) -> Line:
    ours = timed(ARTSTORE, "--store", "store", "slice", "games.pgn", cwd=work)
    theirs = timed(sys.executable, "-c", READ_GAME, cwd=work)
    games = [" ".join(row.moves or ()) + ";" for row in read_rows(Store(work / "store").resolve(ours.stdout.strip()))]
    if hashlib.sha256("".join(games).encode()).hexdigest() != theirs.stdout.strip():
        raise RuntimeError("The two readers give different moves")
    label = f"`slice`, {len(games):,} Lichess games"
    return Line(label, ours, "`chess.pgn.read_game`", theirs, "2x")


def chess_model(work: Path) -> GPT2LMHeadModel:
    """It is also saved where the recipes look for it."""
    torch.manual_seed(0)
    shape = {"vocab_size": 128, "n_head": 12, "bos_token_id": 1, "eos_token_id": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape)).eval()
    torch.save({"model_state_dict": model.state_dict(), "model_config": shape}, work / "model.pt")
    return model


def chess_recipe(folder: Path, games: int, legality_games: int, source: str = "games.pgn") -> Path:
    folder.mkdir()
    recipe = RECIPE.format(source=source, games=games, legality_games=legality_games, dtype=DTYPE)
    (folder / "artstore.toml").write_text(recipe)
    return folder / "artstore.toml"
