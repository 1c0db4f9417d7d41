"""Requests for the likelihood of a continuation after a context, tokenised as lm-eval does.

White space that ends a context moves to its continuation. The context is tokenised alone and again with the
continuation, whose tokens are those beyond the context's count. All the requests of one row make one line of a token
table, which `likelihoods` scores, so no chunk parts them and what they share is stored once.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from artifactstore.slices.tokenizer import Ids, Tokenizer, as_ids
from artifactstore.token_table import TokenRow
from evaluators.engine.pieces import common_length
from evaluators.likelihoods import SHARED
from manifests.errors import BadInputError
from manifests.rows import Row


class Request(NamedTuple):
    context: Ids  # never empty
    continuation: Ids


def encode_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Ids]:
    """With what the tokenizer puts before a text, unless the text brings its start token, as a chat template's may."""
    prefix, start = as_ids(tokenizer.prefix), as_ids([] if tokenizer.start is None else [tokenizer.start])
    return [ids if ids[:1] == start else prefix + ids for ids in _bare(tokenizer, texts)]


def encode_requests(tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]]) -> list[Request]:
    """Each pair is a context and its continuation. Give many at once, since equal contexts are tokenised once."""
    contexts = list(dict.fromkeys(context.rstrip() for context, _ in pairs if context))
    alone = dict(zip(contexts, encode_texts(tokenizer, contexts), strict=True))
    joined = iter(encode_texts(tokenizer, [context + continuation for context, continuation in pairs if context]))
    bare = iter(_bare(tokenizer, [continuation for context, continuation in pairs if not context]))
    requests = []
    for context, _ in pairs:
        before = alone[context.rstrip()] if context else as_ids([])
        after = next(joined)[len(before) :] if context else next(bare)
        if not before:
            before = as_ids([start_token(tokenizer)])
            after = after[1:] if after[:1] == before else after
        requests.append(Request(before, after))
    return requests


def start_token(tokenizer: Tokenizer) -> int:
    if tokenizer.start is None:
        raise BadInputError(
            "a text with no context is scored after a start or end token, and the tokenizer has neither",
            hint="Name another with the model's `tokenizer` key.",
        )
    return tokenizer.start


def _bare(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Ids]:
    return [ids for ids, _ in tokenizer.encode(texts, [[]] * len(texts))] if texts else []


def requests_line(number: int, row: Row, requests: Sequence[Request], columns: Mapping[str, Any] = {}) -> TokenRow:
    """The start that all the contexts share, and then the rest of each request, which ends with its span."""
    if not all(each.continuation for each in requests):
        raise BadInputError(
            f"row {row.id} has a continuation with no token of its own",
            hint="Check that it is not empty, and that white space parts it from its context.",
        )
    first = np.frombuffer(requests[0].context, np.int32)
    shared = min(common_length(first, np.frombuffer(each.context, np.int32)) for each in requests)
    ids, spans = requests[0].context[:shared], []
    for each in requests:
        ids += each.context[shared:] + each.continuation
        spans.append((len(ids) - len(each.continuation), len(ids)))
    tokens = np.frombuffer(ids, np.int32)
    return TokenRow(number, row.id, row.group, tokens, tuple(spans), None, {**columns, SHARED: shared})
