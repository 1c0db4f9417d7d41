"""The figures that chess adds to matched NLL, and how they break down by ply and by the mover's rating."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from artifactstore.plugin import Chunk
from artifactstore.progress import Advance
from artifactstore.token_table import TokenRow
from evaluators.chess.games import Ids, Speller, replay
from evaluators.chess.tokenizer import Tokenizer
from evaluators.engine.forward import Batch, measure
from evaluators.engine.loading import load_models
from evaluators.engine.model import Model
from evaluators.engine.params import Dtype
from evaluators.engine.pieces import Ints, Piece

_SCHEMA = pa.schema(
    {
        "plies": pa.int64(),
        "white_elo": pa.int64(),
        "black_elo": pa.int64(),
        "checked_plies": pa.int64(),
        "legal": pa.int64(),
        "legal_mass": pa.float64(),
        "matched": pa.int64(),
        "legal_by_ply": pa.list_(pa.bool_()),
        "legal_mass_by_ply": pa.list_(pa.float64()),
        "matched_by_ply": pa.list_(pa.bool_()),
    }
)

PLIES_AT_ONCE = 256  # each candidate holds a copy of the game so far, so this bounds memory


class _PlyFigures(NamedTuple):
    legal: bool  # the greedy move is legal
    legal_mass: float  # the probability on legal moves
    matched: bool  # the greedy move is the one that was played


@dataclass(frozen=True, slots=True, kw_only=True)
class _Candidates(Piece):
    """A game so far and the start of some moves that differ only in their last token."""

    moves: list[Ids]

    @property
    def targets(self) -> Ints:
        return np.concatenate(self.moves)


@dataclass(frozen=True)
class _Ply:
    pieces: list[_Candidates]
    played: list[Ids]

    @property
    def moves(self) -> list[Ids]:
        return [move for piece in self.pieces for move in piece.moves]


def chess_columns(chunk: Chunk, tokenizer: Tokenizer, dtype: Dtype, context: int) -> pa.Table:
    """A line of `_SCHEMA` for each game of the chunk."""
    (model,) = load_models(chunk.models, dtype, chunk.device)
    speller = Speller(tokenizer)
    lines = []
    for row in chunk.rows:
        plies = _plies(row, speller, context)
        figures: list[_PlyFigures] = []
        while some := list(islice(plies, PLIES_AT_ONCE)):
            figures += _judge(model, some, chunk.advance)
        lines.append(_line(row, figures))
    return pa.Table.from_pylist(lines, _SCHEMA)


def _plies(row: TokenRow, speller: Speller, context: int) -> Iterator[_Ply]:
    end = 1
    for board, played in replay(row.columns.get("moves", ())):
        end += len(speller.lead_in(board))
        # Past the context, the model reads as much of the game as leaves room for any move.
        history = row.tokens[max(0, end + speller.longest_move - 1 - context) : end]
        by_stem = defaultdict(list)
        for move in list(board.legal_moves):
            for ids in speller.ways_to_play(board, move):
                by_stem[ids[:-1]].append(ids)
        pieces = []
        for stem, moves in by_stem.items():
            positions = np.tile(np.arange(len(history) - 1, len(history) + len(stem)), len(moves))
            pieces.append(_Candidates(row, np.append(history, np.array(stem, np.int32)), positions, moves=moves))
        yield _Ply(pieces, speller.ways_to_play(board, played))
        end += len(speller.move(board, played))


def _judge(model: Model, plies: Sequence[_Ply], advance: Advance) -> Iterator[_PlyFigures]:
    def read(batch: Batch) -> tuple[Any, ...]:
        scores = batch.scores(model)
        return (-scores.loss).exp(), scores.is_argmax  # a token that is ruled out has no finite loss

    # The chunk's tokens were counted as they were scored, so this only shows that the work goes on.
    measured = measure([model], [piece for ply in plies for piece in ply.pieces], read, lambda _: advance(0))
    lengths = np.array([len(move) for ply in plies for move in ply.moves])
    firsts = np.cumsum(lengths) - lengths
    of_tokens, is_argmax = measured.outputs
    results = zip(np.multiply.reduceat(of_tokens, firsts), np.logical_and.reduceat(is_argmax, firsts), strict=True)
    for ply in plies:
        scored = {move: next(results) for move in ply.moves}
        greedy = [move for move, (_, is_greedy) in scored.items() if is_greedy]
        probability = float(sum(probability for probability, _ in scored.values()))
        yield _PlyFigures(bool(greedy), probability, any(move in ply.played for move in greedy))


def _line(row: TokenRow, figures: Sequence[_PlyFigures]) -> dict[str, Any]:
    white, black = row.columns["ratings"]
    line = {"plies": row.columns["plies"], "white_elo": white, "black_elo": black, "checked_plies": len(figures)}
    for name in _PlyFigures._fields:
        by_ply = [getattr(ply, name) for ply in figures]
        line |= {name: sum(by_ply), f"{name}_by_ply": by_ply}
    return line
