"""Tokenises a word at a time, so that each distinct word is encoded once.

A byte-level BPE first cuts text by a pattern, and never merges across a cut. The patterns known here always cut
before a space that follows anything but white space, so the ids of the words, end to end, are the ids of the text.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, filterfalse, pairwise
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

Spans = Sequence[tuple[int, int]]

# The last two bytes of each white space character beyond ASCII.
_SPACE_ENDINGS = [int.from_bytes(each.encode()[-2:]) for each in map(chr, range(0x80, 0x3001)) if each.isspace()]
_JOINABLE = re.compile(r" \S+")
_JOINED_WORDS = 128
_CACHED_WORDS = 2**18
_CACHED_CHARACTERS = 2**22

# Llama 3's pattern and Qwen 2's. GPT-2's is built into the library's ByteLevel step.
PATTERNS = tuple(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)


def overlapping(offsets: Spans, spans: Spans) -> Spans:
    """Spans of characters as spans of the tokens at these offsets. A token across either end belongs to the span."""
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_right(offsets, end - 1, key=itemgetter(0)))
        for start, end in spans
    ]


class WordEncoder:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self._cache: dict[str, bytes] = {}  # each word's ids, packed
        self._characters = 0
        added = backend.get_added_tokens_decoder()
        self._starts_word = cache(lambda token: token not in added and backend.id_to_token(token).startswith("Ġ"))

    def packed(self, words: Sequence[str]) -> list[bytes]:
        if len(self._cache) > _CACHED_WORDS or self._characters > _CACHED_CHARACTERS:
            self._cache, self._characters = {}, 0
        new = list(filterfalse(self._cache.__contains__, words))
        self._characters += sum(map(len, new))
        self._cache.update(self._joined(list(filter(_JOINABLE.fullmatch, new))))
        rest = list(filterfalse(self._cache.__contains__, new))
        self._cache.update(zip(rest, (array("i", ids).tobytes() for ids in self._encode(rest)), strict=True))
        return list(map(self._cache.__getitem__, words))

    def _joined(self, words: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Many words in one text, which takes half the time. The tokens that start with a space tell them apart."""
        texts = ["".join(words[start : start + _JOINED_WORDS]) for start in range(0, len(words), _JOINED_WORDS)]
        ids = list(chain.from_iterable(self._encode(texts)))
        starts = np.flatnonzero(np.fromiter(map(self._starts_word, ids), bool)) * 4
        if len(starts) == len(words):  # or else an added token has taken a space
            packed = array("i", ids).tobytes()
            yield from zip(words, [packed[a:b] for a, b in pairwise([*starts.tolist(), len(packed)])], strict=True)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]


class EncodedTexts:
    """Works on all the texts' bytes at once. Python sees each distinct word, and no other."""

    def __init__(self, texts: Sequence[str], encoder: WordEncoder) -> None:
        self._texts, self._backend = texts, encoder.backend
        column = pa.array(texts, pa.large_string())
        self._starts, data = _offsets(column), column.buffers()[2]
        self._cuts = _cuts(np.frombuffer(data, np.uint8, self._starts[-1]), self._starts)
        self._words = pa.LargeStringArray.from_buffers(len(self._cuts) - 1, pa.py_buffer(self._cuts), data)
        distinct = self._words.dictionary_encode()
        packed = pa.array(encoder.packed(distinct.dictionary.to_pylist()), pa.large_binary()).take(distinct.indices)
        self._firsts = _offsets(packed) // 4  # the place of each word's first id
        self.ids = np.frombuffer(packed.buffers()[2], np.int32, self._firsts[-1])  # of all the texts, end to end
        self.bounds = self._firsts[self._cuts.searchsorted(self._starts)]  # where each text's start, and the last end
        self.sizes = np.diff(self._starts)  # in bytes

    def token_spans(self, text: int, spans: Spans) -> Spans:
        return [(self._position(text, start, False), self._position(text, end, True)) for start, end in spans]

    def _position(self, text: int, character: int, is_end: bool) -> int:
        byte = self._starts[text] + len(self._texts[text][:character].encode())
        word = self._cuts.searchsorted(byte, "right") - 1
        first = int(self._firsts[word] - self.bounds[text])
        if not (inside := byte - self._cuts[word]):
            return first
        written = self._words[word].as_py()
        inside = len(written.encode()[:inside].decode())
        offsets = self._backend.encode(written, add_special_tokens=False).offsets
        return first + overlapping(offsets, [(inside, inside)])[0][is_end]


def _offsets(column: pa.Array) -> npt.NDArray[np.int64]:
    """Where each value's bytes start, and where the last one's end."""
    return np.frombuffer(column.buffers()[1], np.int64, len(column) + 1)


def _cuts(data: npt.NDArray[np.uint8], starts: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """The start of each text, and each space that follows anything but white space. One cut fewer does no harm."""
    is_cut = np.zeros(len(data) + 1, bool)
    is_cut[1:-1] = (data[1:] == ord(" ")) & (data[:-1] > ord(" "))
    wide = np.flatnonzero(is_cut[1:] & (data > 0x7F))
    is_cut[wide[np.isin(data[wide - 1].astype(np.int32) << 8 | data[wide], _SPACE_ENDINGS)] + 1] = False
    is_cut[starts] = True
    return np.flatnonzero(is_cut)


class _Pipeline(msgspec.Struct):
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any] | None
    added_tokens: list[dict[str, Any]]


def cuts_between_words(serialised: str) -> bool:
    """Whether a tokenizer, given as its JSON, is of a kind that is known to. Any other reads whole texts."""
    settings = msgspec.json.decode(serialised, type=_Pipeline)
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
