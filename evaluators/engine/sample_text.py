"""A sample's text, and the tokens and strings that end it. A stop string may lie across tokens, or within one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from artifactstore.checkpoints.files import json_in
from artifactstore.plugin import ModelFiles

_GENERATION_CONFIG = "generation_config.json"
# Its settings that would change `model.generate`'s output, with the value that does not.
_NOT_APPLIED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "top_k": 0, "min_p": 0}


def end_tokens(model: ModelFiles, tokenizer: Any, further: Sequence[int | str] = ()) -> set[int]:
    """With the ids among `further`. A checkpoint that names no end token gets its tokenizer's."""
    config = json_in(model.checkpoint)
    settings = (json_in(model.checkpoint, _GENERATION_CONFIG), config, config.get("text_config") or {})
    named = [*(each.get("eos_token_id") for each in settings), getattr(tokenizer, "eos_token_id", None)]
    own: int | list[int] = next((ids for ids in named if ids is not None), [])
    return {*(own if isinstance(own, list) else [own]), *(each for each in further if isinstance(each, int))}


def unapplied_settings(model: ModelFiles) -> list[str]:
    config = json_in(model.checkpoint, _GENERATION_CONFIG)
    return [key for key, neutral in _NOT_APPLIED.items() if config.get(key) not in (None, neutral)]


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
