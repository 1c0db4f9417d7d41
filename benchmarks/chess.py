"""PGN intake beside `chess.pgn.read_game`, and the 86M chess shape beside a loop over batches of 8 in file order."""

import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from artifactstore import Store
from artifactstore.plugin import Chunk
from artifactstore.runs.inputs import InputViews
from artifactstore.slices.stored import read_rows
from artifactstore.slices.table import TABLE_FILE, TokenRow, from_table, map_table
from benchmarks.harness import ARTSTORE, Line, Timing, data_file, timed
from benchmarks.scoring import evaluate
from evaluators import chess
from evaluators.engine.loading import load_models

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DUMPS = ("dump_2021-10.pgn", "dump_2026-06_evals.pgn", "dump_2020-10.pgn")
DISTINCT_GAMES = 1743  # a repeated game would cost us nothing, since shared prefixes are computed once
BATCH = 8
PADDING = -100

RECIPE = """
evaluator = "chess"
[models]
baseline = {{ source = "../model.pt", expect = {{ parameters = 85940736 }} }}
[slices.games]
source = "../games.pgn"
first = {games}
[params]
dtype = "bf16-mixed"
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

    torch.manual_seed(0)
    shape = {"vocab_size": 128, "n_head": 12, "bos_token_id": 1, "eos_token_id": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape)).eval()
    torch.save({"model_state_dict": model.state_dict(), "model_config": shape}, work / "model.pt")
    games = min(256 * scale, DISTINCT_GAMES)
    yield _scoring(_recipe(work / "scoring", games, 0), model)

    checked = min(16 * scale, 128)
    label = f"`prepare` to `result`, 86M shape from `.pt`, {games:,} games, legality on {checked}"
    yield Line(label, evaluate(_recipe(work / "whole", games, checked).parent))


def _intake(work: Path) -> Line:
    ours = timed(ARTSTORE, "--store", "store", "slice", "games.pgn", cwd=work)
    theirs = timed(sys.executable, "-c", READ_GAME, cwd=work)
    games = [" ".join(row.moves or ()) + ";" for row in read_rows(Store(work / "store").resolve(ours.stdout.strip()))]
    if hashlib.sha256("".join(games).encode()).hexdigest() != theirs.stdout.strip():
        raise RuntimeError("The two readers give different moves")
    label = f"`slice`, {len(games):,} Lichess games"
    return Line(label, ours, "`chess.pgn.read_game`", theirs, "2x")


def _recipe(folder: Path, games: int, legality_games: int) -> Path:
    folder.mkdir()
    (folder / "artstore.toml").write_text(RECIPE.format(games=games, legality_games=legality_games))
    return folder / "artstore.toml"


def _scoring(recipe: Path, model: GPT2LMHeadModel) -> Line:
    """Neither side's time includes loading the model."""
    store = Store(recipe.with_name("store"))
    spec = store.prepare(recipe).document.spec
    params, (cell,) = msgspec.convert(spec.params, chess.Params), spec.cells
    with InputViews(store, quick=True) as views, store.view(cell.tokens.artifact) as tokens:
        files, table = views.model_files(spec.models), map_table(tokens.folder / TABLE_FILE)
        load_models(files, params.dtype, DEVICE)
        began, losses = time.perf_counter(), []
        for start in range(0, len(table), cell.chunk_rows):
            chunk = Chunk(table.slice(start, cell.chunk_rows), DEVICE, lambda _: None, lambda: files)
            losses += chess.compute(chunk, params)["loss"].to_pylist()
        ours = Timing(time.perf_counter() - began)

    rows, model = from_table(table), model.to(DEVICE)
    began = time.perf_counter()
    expected = _plain_loop(model, rows)
    theirs = Timing(time.perf_counter() - began)
    np.testing.assert_allclose(losses, expected, rtol=5e-3)
    return Line(f"Scoring: 86M shape, bf16-mixed, {len(rows):,} games", ours, "loop, batches of 8", theirs, "2x")


def _plain_loop(model: GPT2LMHeadModel, rows: Sequence[TokenRow]) -> list[float]:
    losses = []
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        for start in range(0, len(rows), BATCH):
            games = [torch.tensor(row.tokens, dtype=torch.long) for row in rows[start : start + BATCH]]
            ids = torch.nn.utils.rnn.pad_sequence(games, batch_first=True, padding_value=PADDING).to(DEVICE)
            logits = model(ids[:, :-1].clamp(min=0), use_cache=False).logits.float()
            by_token = torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:], ignore_index=PADDING, reduction="none")
            losses += by_token.sum(1).tolist()
    return losses
