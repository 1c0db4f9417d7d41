"""A row as a model reads it, decoded from its ids, with its targets between ⟦ and ⟧."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

import msgspec
from msgspec.structs import replace

from artifactstore.slices.texts import choice_text
from artifactstore.slices.tokenizer import Tokenizer
from artifactstore.text import count, shorten
from artifactstore.token_table import TokenRow
from manifests.rows import Row

_OPEN, _CLOSE = "⟦", "⟧"
_SPELT_OUT = str.maketrans({mark: ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)})
_CONTEXT = 4  # tokens, without which some tokenizers drop the space that starts a piece
_BRIEF_PIECES = 5
_BRIEF_TOKENS = 64
_BRIEF_GOLD = 90  # characters


class Piece(msgspec.Struct, frozen=True):
    text: str
    target: bool


class ShownRow(msgspec.Struct, frozen=True):
    id: str
    tokens: int
    targets: int
    pieces: list[Piece]
    left_out: str | None = None  # why, if no model reads the row
    gold: str | None = None  # the right answer

    def lines(self, of: str = "") -> Iterator[str]:
        """For people. Each line of the row starts with a bar, so that none can pass for one of ours."""
        if self.left_out:
            yield f"Row {self.id:.80}{of}: left out, as a row {self.left_out}"
            return
        targets = f"{count(self.targets, 'target')} in {_OPEN} {_CLOSE}" if self.targets else "no targets"
        yield f"Row {self.id:.80}{of}: {count(self.tokens, 'token')}, {targets}"
        texts = ((piece.text.translate(_SPELT_OUT), piece.target) for piece in self.pieces)
        marked = "".join(f"{_OPEN}{text}{_CLOSE}" if target else text for text, target in texts)
        yield from (f"  | {line}" for line in marked.split("\n"))
        if self.gold is not None:
            yield f"  The right answer: {shorten(' '.join(self.gold.split()), _BRIEF_GOLD)}"


def with_gold(shown_row: ShownRow, row: Row) -> ShownRow:
    gold = choice_text((row.choices or ())[row.gold]) if isinstance(row.gold, int) else row.gold
    return replace(shown_row, gold=gold)


def with_all_choices(each_choice: Sequence[ShownRow]) -> ShownRow:
    """The prompt once, and then each choice."""
    first, *others = each_choice
    targets = sum(each.targets for each in others)
    pieces = [*first.pieces, *(piece for each in others for piece in each.pieces if piece.target)]
    return replace(first, tokens=first.tokens + targets, targets=first.targets + targets, pieces=pieces)


def shown(row: TokenRow, tokenizer: Tokenizer | None, *, brief: bool = False) -> ShownRow:
    """If `brief`, the middle of a long piece and of a long row is left out."""
    edges = [0, *chain.from_iterable(row.spans), len(row.tokens)]
    ranges = [(start, end, bool(number % 2)) for number, (start, end) in enumerate(pairwise(edges)) if start < end]

    def decoded(start: int, end: int) -> str:
        if brief and end - start > _BRIEF_TOKENS:
            return f"{decoded(start, start + _BRIEF_TOKENS // 2)} … {decoded(end - _BRIEF_TOKENS // 2, end)}"
        if tokenizer is None:
            return "".join(f" {token}" for token in row.tokens[start:end])
        before, through = (
            tokenizer.library.decode(
                row.tokens[max(start - _CONTEXT, 0) : stop].tolist(), clean_up_tokenization_spaces=False
            )
            for stop in (start, end)
        )
        return str(through[len(before) :])

    cut = brief and len(ranges) > _BRIEF_PIECES
    pieces = [
        Piece(decoded(start, end), target) for start, end, target in (ranges[:2] + ranges[-3:] if cut else ranges)
    ]
    if cut:
        pieces.insert(2, Piece("\n…\n", False))
    return ShownRow(row.id, len(row.tokens), row.targets, pieces)
