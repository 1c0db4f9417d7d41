"""Tokenising a word at a time, so that each distinct word is encoded once.

A byte-level BPE first cuts text by a pattern, and never merges across a cut. The patterns known here always cut
before a space that follows anything but white space, so the ids of the pieces, end to end, are the ids of the text.
"""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec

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


class WordEncoder:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._ids: dict[str, list[int]] = {}
        self._characters = 0

    def encode(self, texts: Sequence[str]) -> list[tuple[list[str], list[list[int]]]]:
        """Each text's words, with the ids of each."""
        if len(self._ids) > _CACHED_WORDS or self._characters > _CACHED_CHARACTERS:
            self._ids, self._characters = {}, 0
        split = list(map(_WORD.findall, texts))
        new = list(set(chain.from_iterable(split)).difference(self._ids))
        encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
        self._ids.update(zip(new, (encoding.ids for encoding in encodings), strict=True))
        self._characters += sum(map(len, new))
        ids_of = self._ids.__getitem__
        return [(words, list(map(ids_of, words))) for words in split]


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
