"""PGN: a record for each game of standard chess, with its tags as columns and its main line as `moves`."""

from collections.abc import Iterator
from contextlib import closing

from artifactstore.slices.columns import CONTENT
from artifactstore.slices.pgn import require_python_chess
from artifactstore.slices.pgn.syntax import blocks
from artifactstore.slices.readers.base import Reading, Record, SourceFile

_SKIP = 'Correct or remove the game, or leave such games out with `damaged = "skip"` (`--damaged skip`).'
_NO_RESULT = "this game has no result, though earlier ones do, so it may be cut short"


def read_pgn(file: SourceFile, reading: Reading) -> Iterator[Record]:
    require_python_chess()
    from artifactstore.slices.pgn.games import Game, Problem
    from artifactstore.slices.pgn.workers import parse_blocks

    has_results = False
    text = blocks(file.lines(reading.recipe.encoding), file.error)
    with closing(parse_blocks(text, reading.where)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Game) and has_results and not outcome.has_result:
                outcome = Problem(outcome.line, _NO_RESULT)
            match outcome:
                case Game(line, tags, moves, has_result):
                    has_results = has_result
                    # A tag named Text must not become the row's content.
                    columns = {name: value for name, value in tags.items() if name.lower() not in CONTENT}
                    yield line, columns | {"moves": moves}
                case Problem(line, message, hint) if hint or reading.recipe.damaged == "error":
                    raise file.error(line, message, hint or _SKIP)
                case Problem():
                    reading.left_out["damaged or cut short"] += 1
                case str(reason):
                    reading.left_out[reason] += 1
