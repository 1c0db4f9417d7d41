"""Half-open ranges of a text's characters, and of the tokens that cover them."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import TypeAlias

Spans = Sequence[tuple[int, int]]
Ids: TypeAlias = "array[int]"
Encoded = tuple[Ids, Spans]


def as_ids(ids: Iterable[int] | bytes) -> Ids:
    return array("i", ids)


def is_whole(text: str, spans: Spans) -> bool:
    """Then no token's offsets are needed, and they are slow to get."""
    return not spans or spans == [(0, len(text))]


def overlapping(offsets: Spans, spans: Spans) -> Spans:
    """A token across either end of a span belongs to the span."""
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_right(offsets, end - 1, key=itemgetter(0)))
        for start, end in spans
    ]
