"""Tokenising a word at a time, so that each distinct word is encoded once.

A byte-level BPE first cuts text by a pattern, and never merges across a cut. The patterns known here always cut
before a space that follows anything but white space, so the ids of the pieces, end to end, are the ids of the text.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec

from artifactstore.slices.spans import Encoded, Spans, as_ids, is_whole, overlapping

_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s+")
_CACHED_WORDS = 2**18
_CACHED_CHARACTERS = 2**22

# Llama 3's pattern and Qwen 2's. GPT-2's is built into the library's ByteLevel step.
PATTERNS = tuple(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)


class _Cache(dict[str, bytearray]):
    """Each word's ids, packed. A new word gets an empty buffer, so that a batch's new words are encoded together."""

    def __init__(self) -> None:
        self.unfilled: list[str] = []
        self.characters = 0

    def __missing__(self, word: str) -> bytearray:
        self.unfilled.append(word)
        self.characters += len(word)
        return self.setdefault(word, bytearray())


class WordEncoder:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._cache = _Cache()

    def encode(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[Encoded]:
        if len(self._cache) > _CACHED_WORDS or self._cache.characters > _CACHED_CHARACTERS:
            self._cache = _Cache()
        cache = self._cache
        split = list(map(_WORD.findall, texts))
        pieces = [list(map(cache.__getitem__, words)) for words in split]
        encodings = self._backend.encode_batch_fast(cache.unfilled, add_special_tokens=False)
        for word, encoding in zip(cache.unfilled, encodings, strict=True):
            cache[word].extend(as_ids(encoding.ids).tobytes())
        cache.unfilled.clear()
        return list(map(self._join, texts, split, pieces, spans))

    def _join(self, text: str, words: list[str], pieces: list[bytearray], spans: Spans) -> Encoded:
        ids = as_ids(b"".join(pieces))
        if is_whole(text, spans):
            return ids, [(0, len(ids))] * len(spans)
        characters = list(accumulate(map(len, words), initial=0))

        def position(character: int, is_end: bool) -> int:
            word = bisect_right(characters, character) - 1
            before = sum(map(len, pieces[:word])) // ids.itemsize
            if (inside := character - characters[word]) == 0:
                return before
            offsets = self._backend.encode(words[word], add_special_tokens=False).offsets
            return before + overlapping(offsets, [(inside, inside)])[0][is_end]

        return ids, [(position(start, False), position(end, True)) for start, end in spans]


class _Settings(msgspec.Struct):
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any] | None
    added_tokens: list[dict[str, Any]]


def cuts_between_words(serialised: str) -> bool:
    """Whether a tokenizer, given as its JSON, is of a kind that is known to. Any other reads whole texts."""
    settings = msgspec.json.decode(serialised, type=_Settings)
    first = settings.pre_tokenizer or {"type": None}
    steps = first.get("pretokenizers", [first])
    patterned = [step for step in steps if _is_known_pattern(step)]
    return (
        bool(patterned)
        and all(step in patterned or step["type"] in ("Digits", "ByteLevel") for step in steps)
        and all(step["type"] != "ByteLevel" for step in steps[:-1])  # it turns a space into a letter
        and not any(step.get("add_prefix_space") for step in steps)
        and settings.normalizer in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
        and not any(_reaches_across_a_cut(token) for token in settings.added_tokens)
    )


def _is_known_pattern(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        return step["pattern"].get("Regex") in PATTERNS and step["behavior"] == "Isolated" and not step["invert"]
    return bool(step["type"] == "ByteLevel" and step["use_regex"])


def _reaches_across_a_cut(token: dict[str, Any]) -> bool:
    return bool(token["rstrip"] or token["single_word"] or re.search(r"\S ", token["content"]))
