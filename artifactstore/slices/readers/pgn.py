"""The reader of PGN: a row for each game of standard chess, with its tags as columns and its main line as `moves`.

python-chess is optional, so all that needs it lies in `pgn_parser`, which is imported only once it is found.
"""

from collections.abc import Iterator
from contextlib import closing

from artifactstore.extras import require_extra
from artifactstore.slices.columns import CONTENT, LAYOUTS
from artifactstore.slices.readers.reader import RawRow, Reading, SourceFile

_SKIP = 'Correct or remove the game, or leave such games out with `damaged = "skip"` (`--damaged skip`).'
_NO_RESULT = "this game has no result, though earlier ones do, so it may be cut short"


def require_python_chess() -> None:
    """Call this before importing a module that imports `chess`."""
    require_extra("chess", "chess", "Chess, which is read with the GPL-licensed python-chess,")


def read_pgn(file: SourceFile, reading: Reading) -> Iterator[RawRow]:
    require_python_chess()
    from artifactstore.slices.readers.pgn_parser import Game, Problem, blocks, parse_blocks

    has_results, reserved = False, {*CONTENT, *LAYOUTS}
    text = blocks(file.lines(reading.recipe.encoding), file.error)
    with closing(parse_blocks(text, reading.where)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, Game) and has_results and not outcome.has_result:
                outcome = Problem(outcome.line, _NO_RESULT)
            match outcome:
                case Game(line, tags, moves, has_result):
                    has_results = has_result
                    # A tag named Text must not become the row's content.
                    columns = {name: value for name, value in tags.items() if name.lower() not in reserved}
                    yield line, columns | {"moves": moves}
                case Problem(line, message, hint) if hint or reading.recipe.damaged == "error":
                    raise file.error(line, message, hint or _SKIP)
                case Problem():
                    reading.left_out["damaged or cut short"] += 1
                case str(reason):
                    reading.left_out[reason] += 1
