"""A block's games as UCI moves. Each word of a main line is a legal move or a known mark, or the game is damaged."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import chess

from artifactstore.slices.pgn.syntax import FILLER, Block, Written, written_games
from artifactstore.slices.where import UNMATCHED, Where, find_column
from manifests.errors import BadInputError

_STANDARD = {"", "?", "standard", "chess", "classical", "normal", "from position"}
_START = chess.STARTING_FEN.split()[:3]  # the pieces, the side to move and the castling rights

_MARK = r"\$\d+|[!?.…]+|e\.p\.|(?!--)[-+=/±∓∞⩲⩱]+(?![^\s)])"
# A move's number, or else a word. The last branch takes the end, so that a match never fails and backtracks.
_WORDS = re.compile(rf"(?:{FILLER}|{_MARK})*(?:([1-9]\d{{0,4}})(?![^\s.…])|([^\s(){{}};$!?]+|.)|\Z)", re.MULTILINE)


class Game(NamedTuple):
    line: int
    tags: dict[str, str]
    moves: list[str]
    has_result: bool


class Problem(NamedTuple):
    line: int
    message: str
    hint: str = ""  # only a problem that is not damage has one


Outcome = Game | Problem | str  # or the reason why it is left out


class _DamageError(Exception):
    def __init__(self, position: int, message: str) -> None:
        self.position = position
        self.message = message


def parse_block(block: Block, where: Where) -> list[Outcome]:
    outcomes: list[Outcome] = []
    line, counted = block.line, 0
    for game in written_games(block.text):
        line += block.text.count("\n", counted, game.start)
        counted = game.start
        try:
            outcomes.append(_outcome(block.text, game, line, where))
        except _DamageError as damage:
            outcomes.append(Problem(line + block.text.count("\n", counted, damage.position), damage.message))
        except BadInputError as error:
            outcomes.append(Problem(line, error.message, error.hint))
    return outcomes


def _outcome(text: str, game: Written, line: int, where: Where) -> Game | str:
    if game.broken_tag is not None:
        raise _DamageError(game.broken_tag, 'a tag is cut short, or is not written as [Name "value"]')
    if not where(game.tags):
        # Naming the tag shows up a misspelt filter.
        lacking = [name for name in where.tests if name not in game.tags and not find_column(name, game.tags)]
        return f"with no tag {lacking[0]}" if lacking else UNMATCHED
    tags = {name.lower(): value for name, value in game.tags.items()}
    if tags.get("variant", "").strip().lower() not in _STANDARD:
        return "of a variant"
    if tags.get("fen", "").split()[:3] not in ([], _START):
        return "from a set position"
    moves = _play(text, game)
    if moves is None:
        return "with a null move"
    if not game.has_result and ("result" in tags or not moves):
        last = game.start + len(text[game.start : game.moves_end].rstrip())
        raise _DamageError(last, "the game stops without its result, so it may be cut short")
    return Game(line, game.tags, moves, game.has_result) if moves else "with no moves"


def _play(text: str, game: Written) -> list[str] | None:
    """None if a move is a null move."""
    board = chess.Board()
    moves = []
    for word in _main_line(text, game):
        if word[1]:
            if int(word[1]) != board.fullmove_number:
                raise _DamageError(word.start(1), f"move {board.fullmove_number} is numbered {word[1]}")
            continue
        try:
            move = board.parse_san(word[2].rstrip("+#"))
        except ValueError as error:
            raise _DamageError(word.start(2), _describe(word[2], error, board)) from None
        if not move:
            return None
        board.push(move)
        moves.append(move.uci())
    return moves


def _main_line(text: str, game: Written) -> Iterator[re.Match[str]]:
    """The moves and their numbers, without the variations."""
    opened: list[int] = []
    last = None
    for word in _WORDS.finditer(text, game.moves_start, game.moves_end):
        if word[2] == "(":
            opened.append(word.start(2))
        elif word[2] == ")" and opened:
            opened.pop()
        elif word.lastindex and not opened:
            yield (last := word)
    if opened:
        raise _DamageError(opened[0], "a variation is never closed")
    if last and last[1] and not game.has_result:
        raise _DamageError(last.start(1), "the game stops after a move's number, so it is cut short")


def _describe(word: str, error: ValueError, board: chess.Board) -> str:
    if word == "{":
        return "a comment is never closed"
    if isinstance(error, chess.InvalidMoveError):
        return f"{word!r:.40} is not a move in English algebraic notation"
    fault = "ambiguous" if isinstance(error, chess.AmbiguousMoveError) else "not legal"
    return f"{board.fullmove_number}{'.' if board.turn else '...'} {word} is {fault}"
