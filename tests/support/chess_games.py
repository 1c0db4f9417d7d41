"""Made-up chess games, and PGN files of them."""

import random
from pathlib import Path

import chess

# Both ways to castle, en passant, a capture that under-promotes, checks, and a knight that must be told apart.
SPECIAL = "e4 Nc6 e5 d5 exd6 Be6 dxc7 Qd7 Nf3 h6 Be2 Nf6 O-O Rb8 cxb8=N Nxb8 d3 Qxd3 Nbd2 Qxe2 Qxe2 g6 Qb5+"
LONG_CASTLING = "d4 d5 Nc3 Nc6 Bf4 Bf5 Qd2 Qd7 O-O-O O-O-O"


def uci(sans):
    board = chess.Board()
    return tuple(board.push_san(san).uci() for san in sans.split())


def random_games(number, plies=30, seed=0):
    draw, games = random.Random(seed), []
    for _ in range(number):
        board = chess.Board()
        while board.ply() < plies and (legal := list(board.legal_moves)):
            board.push(draw.choice(legal))
        games.append(tuple(move.uci() for move in board.move_stack))
    return games


def as_pgn(moves, **tags):
    header = "".join(f'[{name} "{value}"]\n' for name, value in ({"Event": "?", "Result": "*"} | tags).items())
    return f"{header}\n{chess.Board().variation_san(map(chess.Move.from_uci, moves))} *\n\n"


def write_pgn(name, games, **tags):
    Path(name).write_text("".join(as_pgn(moves, **tags) for moves in games))
    return name
