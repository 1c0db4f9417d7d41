"""A sample's text, and the strings that end it. A stop string may lie across tokens, or within one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any


def text_after(tokenizer: Any, tokens: Sequence[int], start: int) -> str:
    """Of the tokens from `start` on. The one before is decoded too, since SentencePiece drops a text's first space."""
    before, joined, alone = tokenizer.batch_decode(
        [tokens[start - 1 : start], tokens[start - 1 :], tokens[start:]], clean_up_tokenization_spaces=False
    )
    return str(joined.removeprefix(before) if joined.startswith(before) else alone)


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]  # at least one, and none empty
    tokenizer: Any  # transformers' own

    @cached_property
    def _reach(self) -> int:
        """Tokens that are sure to hold the longest: one for each byte, and one before them."""
        return max(len(each.encode()) for each in self.strings) + 1

    def end(self, tokens: Sequence[int], start: int) -> bool:
        """Whether the last token completes one. What stands before `start` is the prompt, and is no part of any."""
        last = self.tokenizer.decode(tokens[-self._reach :], clean_up_tokenization_spaces=False)
        return self._stand_in(last) and self._stand_in(text_after(self.tokenizer, tokens, start))

    def _stand_in(self, text: str) -> bool:
        return any(each in text for each in self.strings)

    def cut(self, text: str) -> str:
        """What stands before the first of them."""
        return text[: min((text.index(each) for each in self.strings if each in text), default=None)]
