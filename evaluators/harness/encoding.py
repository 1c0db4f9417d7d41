"""Turns a document's recorded requests into one line of a token table, through the model's own chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import msgspec
import numpy as np

from artifactstore.slices.chat import UnwritableError
from artifactstore.slices.text_tokens import AroundText
from artifactstore.slices.tokenizer import as_ids
from artifactstore.token_table import TokenRow
from evaluators.harness.child import Chat, Requests
from evaluators.harness.responses import GENERATION
from evaluators.harness.tasks import REQUESTS, requests_of
from evaluators.requests import Request, encode_requests, encode_texts, requests_line, start_token
from manifests.codec import fingerprint
from manifests.digest import Digest
from manifests.errors import about
from manifests.rows import Row


@dataclass(frozen=True)
class RequestEncoder(AroundText):
    """Rows without requests are those of a training slice, and go to the usual encoder."""

    max_gen_toks: int | None

    @property
    def key(self) -> Digest:
        return fingerprint([self.text.key, REQUESTS, self.max_gen_toks])

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterator[TokenRow | str]:
        if not all(isinstance(row.columns.get(REQUESTS), dict) for _, row in rows):
            yield from self.text.encode(rows)
            return
        asked = [requests_of(row) for _, row in rows]
        texts = [[self._written(each, row) for each in own.contexts] for own, (_, row) in zip(asked, rows, strict=True)]
        pairs = [(own[at], rest) for own, each in zip(texts, asked, strict=True) for at, rest in each.continuations]
        encoded = iter(encode_requests(self.text.require_tokenizer(), pairs))
        for (number, row), requests, contexts in zip(rows, asked, texts, strict=True):
            if requests.continuations:
                yield requests_line(number, row, list(islice(encoded, len(requests.continuations))))
            else:
                yield self._without_continuations(number, row, requests, contexts[0])

    def _without_continuations(self, number: int, row: Row, requests: Requests, text: str) -> TokenRow:
        tokenizer = self.text.require_tokenizer()
        (ids,) = encode_texts(tokenizer, [text])
        if requests.generation is None:
            return requests_line(number, row, [Request(as_ids([start_token(tokenizer)]), ids)])
        generation = msgspec.to_builtins(requests.generation)
        generation["max_gen_toks"] = self.max_gen_toks or requests.generation.max_gen_toks
        prompt = np.array(ids or [start_token(tokenizer)], np.int32)
        return TokenRow(number, row.id, row.group, prompt, (), None, {GENERATION: generation})

    def _written(self, context: str | Chat, row: Row) -> str:
        """As under lm-eval, a template that refuses a system turn gets the chat without it."""
        if isinstance(context, str):
            return context
        turns = _with_system(context.turns, row)
        with about(f"row {row.id}"):
            try:
                return self.text.chat.open_ended(turns, answered=context.answered)
            except UnwritableError:
                if turns[0]["role"] != "system":
                    raise
            written = self.text.chat.open_ended(turns[1:], answered=context.answered)
        self.text.chat.unwritten["the system turn, which holds the task's description"] += 1
        return written


def _with_system(turns: list[dict[str, str]], row: Row) -> list[dict[str, str]]:
    """A model's own system prompt is the row's first turn. It goes before the task's description, as lm-eval's does."""
    if not row.messages or row.messages[0]["role"] != "system":
        return turns
    system = row.messages[0]["content"]
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    description = turns[0]["content"]
    between = "" if system[-1].isspace() or description[0].isspace() else "\n\n"
    return [{"role": "system", "content": system + between + description}, *turns[1:]]
