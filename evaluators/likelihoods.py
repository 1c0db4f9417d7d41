"""Scores the lines that `requests` makes: each continuation's log-probability, and whether greedy decoding writes it.

As in lm-eval, a request that is longer than the model's context loses its start, and a continuation that is longer by
itself is read in windows that do not overlap.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from artifactstore.progress import Advance
from artifactstore.token_table import Span, TokenRow
from evaluators.engine.pieces import Piece, windows

if TYPE_CHECKING:
    from evaluators.engine.model import Model

SHARED = "shared"  # among a line's columns: how many of its first tokens start every request


class Likelihoods(NamedTuple):
    """For each line, an array with a value for each of its requests."""

    logprobs: list[npt.NDArray[np.float64]]
    is_greedy: list[npt.NDArray[np.bool_]]
    path: str  # which of the fast paths ran


def score_requests(model: "Model", lines: Sequence[TokenRow], context: int, advance: Advance) -> Likelihoods:
    from evaluators.engine.forward import measure_losses

    pieces = [piece for line in lines for request in requests_in(line) for piece in _pieces(line, *request, context)]
    measured = measure_losses(model, pieces, advance)
    losses, is_argmax = measured.outputs
    targets = np.array([end - start for line in lines for start, end in line.spans])
    firsts, cuts = np.cumsum(targets) - targets, np.cumsum([len(line.spans) for line in lines])[:-1]
    logprobs, is_greedy = -np.add.reduceat(losses, firsts), np.logical_and.reduceat(is_argmax, firsts)
    return Likelihoods(np.split(logprobs, cuts), np.split(is_greedy, cuts), measured.path)


def requests_in(line: TokenRow) -> Iterator[tuple[npt.NDArray[np.int32], Span]]:
    """Each request's whole sequence, and where in the line its continuation stands."""
    shared = rest = line.columns[SHARED]
    for start, end in line.spans:
        yield np.concatenate([line.tokens[:shared], line.tokens[rest:end]]), (start, end)
        rest = end


def _pieces(line: TokenRow, tokens: npt.NDArray[np.int32], span: Span, context: int) -> list[Piece]:
    """A piece's `start` is set so that it finds its targets in the line."""
    start, end = span
    if end - start <= context:
        read = tokens[-context - 1 : -1]
        return [Piece(line, read, np.arange(len(read) - (end - start), len(read)), end - 1 - len(read))]
    offset = end - len(tokens)
    alone = replace(line, tokens=tokens, spans=((start - offset, len(tokens)),))
    return [replace(piece, row=line, start=piece.start + offset) for piece in windows(alone, context, context)]
