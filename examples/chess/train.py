"""Train a small chess model on a stored slice: train.py SLICE STEPS FILE.pt"""

import random
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from artifactstore import Store
from artifactstore.slices.stored import read_rows
from evaluators.chess.games import Speller
from evaluators.chess.tokenizer import BUILT_IN

SHAPE = {"vocab_size": 128, "n_positions": 512, "n_embd": 64, "n_layer": 2, "n_head": 2}
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
BATCH = 16
PAD, START, END = 0, 1, 2


def train(games: list[torch.Tensor], steps: int) -> GPT2LMHeadModel:
    random.seed(0)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**SHAPE, **NO_DROPOUT, bos_token_id=START, eos_token_id=END))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    games = sorted(games, key=len)  # neighbours then need little padding
    for _ in range(steps):
        first = random.randrange(1 - BATCH, len(games))
        ids = torch.nn.utils.rnn.pad_sequence(games[max(0, first) : first + BATCH], True, PAD)
        logits = model(ids[:, :-1], attention_mask=ids[:, :-1] != PAD).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    name, steps, file = sys.argv[1:]
    speller = Speller(BUILT_IN["squares"])
    rows = read_rows(Store().resolve(name))
    games = [torch.tensor(speller.game(row.moves)[: SHAPE["n_positions"]]) for row in rows]
    model = train(games, int(steps))
    torch.save({"model_state_dict": model.state_dict(), "model_config": SHAPE}, file)
