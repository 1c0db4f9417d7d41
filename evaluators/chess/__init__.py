"""Compare chess models by their loss on the same games, and by how legal and human their moves are."""

from typing import Annotated

import msgspec
import pyarrow as pa

from artifactstore.plugin import BaseParams, Chunk, Finished, Inputs, Plan, Summary
from artifactstore.slices.readers.pgn import require_python_chess
from artifactstore.text import count
from evaluators.chess.chess_summary import LEGALITY, LOSSES, summarise_games
from evaluators.chess.tokenizer import Tokenizer
from evaluators.engine.params import Context, Dtype, Stride
from evaluators.nll.loss_plan import plan_scoring
from evaluators.nll.scoring import score_chunk
from evaluators.reproducible import Reproduction
from manifests.errors import BadInputError
from manifests.spec import Tokens

EXAMPLE = """\
[models]  # the others are compared with the one named baseline
baseline = { source = "runs/two-hour/best.pt", trained_on = ["store:train"] }
candidate = { source = "runs/four-hour/best.pt", trained_on = ["store:train"] }

[slices.validation]  # every model runs on every slice
source = "validation.pgn"  # also .pgn.zst or .pgn.gz
# where = { WhiteElo = { min = 1800 }, BlackElo = { min = 1800 } }
# first = 7000
# damaged = "skip"  # otherwise a damaged or cut game is an error
"""

_TOKENIZER = 'How all the models spell a game: "squares" (128 classes), "chessgpt" (32 characters) or a JSON file'
_LEGALITY_GAMES = "How many games, spread evenly over each slice, have every legal move scored; 0 for none"


class Params(BaseParams, frozen=True, kw_only=True):
    tokenizer: Annotated[str | Tokenizer, msgspec.Meta(description=_TOKENIZER)] = "squares"
    legality_games: Annotated[int, msgspec.Meta(ge=0, description=_LEGALITY_GAMES)] = 128
    dtype: Dtype = "float32"
    context: Context = None
    stride: Stride = None


def plan(inputs: Inputs, params: Params) -> Plan:
    require_python_chess()
    from evaluators.chess.encoding import GameEncoder, find_tokenizer, require_room, spread
    from evaluators.chess.games import Speller

    tokenizer = find_tokenizer(params.tokenizer, inputs.folder)
    require_room(inputs, tokenizer)
    spelling = " ".join(tokenizer.move)
    tokens: dict[tuple[str, str], Tokens] = {}
    notes = [f"Tokenizer: {count(len(tokenizer.ids), 'token')}, in which a move is {spelling}."]
    for name in inputs.slices:
        checked = spread([number for number, row in enumerate(inputs.rows(name)) if row.moves], params.legality_games)
        table = inputs.tokenise(name, GameEncoder(tokenizer, checked))
        tokens |= {(model.name, name): table for model in inputs.models}
        notes.append(f"Legality is checked on {len(checked):,} of {count(table.rows, 'game')} in {name}.")
    measures = (*LOSSES, *LEGALITY) if params.legality_games else LOSSES
    planned = plan_scoring(inputs, tokens, msgspec.structs.replace(params, tokenizer=tokenizer), notes, measures)
    assert isinstance(planned.params, Params) and planned.params.context
    if planned.params.context < (longest := Speller(tokenizer).longest_move):
        raise BadInputError(f"`context` must hold a whole move, which is up to {longest} tokens", hint="Raise it.")
    return planned


def compute(chunk: Chunk, params: Params) -> pa.Table:
    require_python_chess()
    from evaluators.chess.legality import chess_columns

    assert isinstance(params.tokenizer, Tokenizer) and params.context
    table = score_chunk(chunk, params)
    columns = chess_columns(chunk, params.tokenizer, params.dtype, params.context)
    for field, column in zip(columns.schema, columns.columns, strict=True):
        table = table.append_column(field, column)
    return table


def summarise(finished: Finished, params: Params) -> Summary:
    assert isinstance(params.tokenizer, Tokenizer)
    return summarise_games(finished, len(params.tokenizer.ids))


def reproduction(params: Params) -> Reproduction:
    from evaluators.chess.stored_games import StoredGames

    return StoredGames(exact=("plies", "white_elo", "black_elo", "checked_plies"))
