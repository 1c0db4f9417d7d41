"""Where games begin and end in PGN text. Every character is accounted for, so nothing is passed over unseen.

Blank lines mean nothing. A game ends at its result, at the next tags, or at a line that starts again from move 1.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

BLOCK = 2**17  # characters: some sixty Lichess games
LONGEST_GAME = 2**23  # characters

# The second form of a value is for writers that escape neither quotes nor backslashes.
_TAG = r'\[[^\S\n]*(\w[\w+#=:-]*)[^\S\n]*"([^"\\\n]*(?:\\.[^"\\\n]*)*|.{0,255}?)"[^\S\n]*\]'
_TAG_START = r'\[\w+ "'
# Braces do not nest. A comment that holds both a second brace and a tag is one that was never closed.
_COMMENT = rf"\{{[^{{}}]*\}}|\{{(?:(?!{_TAG_START})[^}}])*\}}|;.*|^%.*"
FILLER = rf"[\s\ufeff\x1a]+|{_COMMENT}"
_RESULT = r"(?:1[-–]0|0[-–]1|1/2(?:[-–]1/2)?|½[-–]½|\*)(?![^\s\x1a\ufeff\[{;])(?!\s*\))"
_FIRST_MOVE = r"[^\S\n]*1\.(?![^\S\n]*\.)"

_skip_filler = re.compile(f"(?:{FILLER})*", re.MULTILINE).match
_match_tag = re.compile(rf"{_TAG}\s*").match
_match_line = re.compile(".*").match
_match_moves = re.compile(
    rf"(?:[^\S\n]+|{_COMMENT}|(?!{_RESULT})[^\s\[{{;]+|\n(?!{_FIRST_MOVE})|\{{|\[(?![^\S\n]*\w+[^\S\n]*\"))*({_RESULT})?",
    re.MULTILINE,
).match
_starts_moves = re.compile(_FIRST_MOVE).match
_without_comments = re.compile(_COMMENT, re.MULTILINE).sub


class Block(NamedTuple):
    line: int  # of its first character, from 1
    text: str


@dataclass
class Written:
    """One game as it stands in a block. Its places are offsets into the block's text."""

    start: int
    tags: dict[str, str] = field(default_factory=dict)
    broken_tag: int | None = None
    moves_start: int = 0
    moves_end: int = 0
    has_result: bool = False


def blocks(lines: Iterable[str], error: Callable[[int, str, str], Exception]) -> Iterator[Block]:
    """Runs of whole games. The text alone decides the cuts, so a file reads the same on any number of cores."""
    held: list[str] = []
    first, size = 1, 0
    for line in lines:
        if size >= BLOCK and _may_cut(held, line, overdue=size >= 4 * BLOCK):
            yield Block(first, "".join(held))
            first, held, size = first + len(held), [], 0
        held.append(line)
        size += len(line)
        if size > LONGEST_GAME:
            problem = f"no line starts a new game within {LONGEST_GAME:,} characters"
            raise error(first, problem, "Check that this is PGN, and start each game on a line of its own.")
    yield Block(first, "".join(held))


def _may_cut(before: list[str], line: str, overdue: bool) -> bool:
    """A block is `overdue` when its games have no tags, or when a comment in it is never closed."""
    if not (_match_tag(line.lstrip()) or (overdue and _starts_moves(line))):
        return False
    previous = next((each.strip() for each in reversed(before) if each.strip() and each[0] not in "%;"), "")
    if previous.startswith("[") and previous.endswith("]"):
        return False
    braced = next((each for each in reversed(before) if "{" in each or "}" in each), "")
    return overdue or braced.rfind("{") <= braced.rfind("}")


def written_games(text: str) -> Iterator[Written]:
    position = 0
    while (position := _end(_skip_filler(text, position))) < len(text):
        game = Written(position)
        game.moves_start = _read_tags(text, game)
        position = _find_end(text, game)
        yield game


def _read_tags(text: str, game: Written) -> int:
    """Returns where the moves start."""
    position = game.start
    while text.startswith("[", position):
        if tag := _match_tag(text, position):
            name, value = tag.groups()
            if name in game.tags and name == next(iter(game.tags)):  # the next game's tags, with no moves between
                break
            game.tags[name] = re.sub(r'\\([\\"])', r"\1", value) if "\\" in value else value
            position = tag.end()
        else:
            game.broken_tag = position if game.broken_tag is None else game.broken_tag
            position = _end(_match_line(text, position))
        if not text.startswith("[", position):
            position = _end(_skip_filler(text, position))
    return position


def _find_end(text: str, game: Written) -> int:
    """Returns where the next game may start."""
    position, depth = game.moves_start, 0
    while True:
        found = _match_moves(text, position)
        assert found
        game.has_result = found[1] is not None
        game.moves_end = found.start(1) if game.has_result else found.end()
        if game.has_result or not text.startswith("\n", found.end()):
            return found.end()
        # The next line starts with move 1, as a variation's may.
        bare = _without_comments("", found[0])
        depth += bare.count("(") - bare.count(")")
        if depth <= 0:
            return found.end()
        position = found.end() + 1


def _end(found: re.Match[str] | None) -> int:
    """For the patterns that also match nothing at all, and so never fail."""
    assert found
    return found.end()
