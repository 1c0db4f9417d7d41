"""A question as one line of a token table: its prompt once, and each choice as a span."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import groupby

from artifactstore.slices.text_tokens import AroundText
from artifactstore.slices.tokenizer import Tokenizer
from artifactstore.token_table import TokenRow
from evaluators.requests import encode_requests, requests_line
from manifests.rows import Row


class ChoiceEncoder(AroundText):
    """Rows without choices are training data in the held-out audit, and are encoded as any text."""

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterator[TokenRow | str]:
        for (has_choices, is_chat), alike in groupby(rows, _kind):
            batch = list(alike)
            yield from self._questions(batch, is_chat) if has_choices else self.text.encode(batch)

    def _questions(self, rows: Sequence[tuple[int, Row]], is_chat: bool) -> Iterator[TokenRow]:
        pairs = [pair for _, row in rows for pair in self.text.requests(row)]
        encoded = iter(encode_requests(self._starting(is_chat), pairs))
        for number, row in rows:
            requests = [next(encoded) for _ in row.choices or ()]
            for request in requests if self.text.params.eos and not is_chat else ():
                request.continuation.append(self.text.special("end"))
            yield requests_line(number, row, requests)

    def _starting(self, is_chat: bool) -> Tokenizer:
        """The tokenizer, with the start token that `bos` asks for. A chat has only what its template writes."""
        tokenizer = copy(self.text.require_tokenizer())
        if self.text.params.bos is True:
            tokenizer.prefix = [self.text.special("start")]
        elif self.text.params.bos is False or is_chat:
            tokenizer.prefix = []
        return tokenizer


def _kind(numbered: tuple[int, Row]) -> tuple[bool, bool]:
    return bool(numbered[1].choices), bool(numbered[1].messages)
