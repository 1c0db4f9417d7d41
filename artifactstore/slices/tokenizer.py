"""A model's tokenizer, loaded once for all the models that share its files, and never with remote code.

It turns text into ids with nothing added, and half-open spans of characters into spans of the tokens that cover them.
"""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from artifactstore.checkpoints.files import VOCABULARIES, json_in
from artifactstore.plugin import ModelFiles
from artifactstore.slices.texts import shared_length
from artifactstore.slices.words import EncodedTexts, Spans, WordEncoder, cuts_between_words, overlapping
from manifests.codec import fingerprint
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError

Ids: TypeAlias = "array[int]"
Encoded = tuple[Ids, Spans]

_TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)


_EVERY_BYTE = "".join(map(chr, [*range(0x800), 0x800, *range(0x1000, 0x110000, 0x1000)]))


def as_ids(ids: Iterable[int] | bytes) -> Ids:
    return array("i", ids)


class Tokenizer:
    def __init__(self, library: Any, key: Digest) -> None:
        self.library = library  # transformers' own object
        self.key = key
        self.end: int | None = library.eos_token_id
        self.start: int | None = self.end if library.bos_token_id is None else library.bos_token_id

    @cached_property
    def vocabulary(self) -> Digest:
        """Added tokens do not count, so a fine-tune that gained a padding token still compares token by token."""
        ids = self._backend.get_vocab(with_added_tokens=False) if self._backend else self.library.get_vocab()
        return digest_of(msgspec.json.encode(ids, order="deterministic"))

    @cached_property
    def largest_id(self) -> int:
        return int(max(self.library.get_vocab().values()))

    @cached_property
    def prefix(self) -> list[int]:
        """What the tokenizer itself puts before a text."""
        bare = self.library.encode("a", add_special_tokens=False)
        full: list[int] = self.library.encode("a")
        return next((full[:at] for at in range(len(full)) if full[at : at + len(bare)] == bare), [])

    @cached_property
    def special_tokens(self) -> list[str]:
        added = (token.content for token in self.library.added_tokens_decoder.values() if token.special)
        return sorted({*self.library.all_special_tokens, *added})

    def encode(self, texts: Sequence[str], spans: Sequence[Spans]) -> list[Encoded]:
        """Each text's ids, and the tokens that overlap each of its spans."""
        if self._backend is None:
            return [self._encode_without_offsets(*pair) for pair in zip(texts, spans, strict=True)]
        wholes = list(map(_is_whole, texts, spans))
        if self.words is not None:
            joined = EncodedTexts(texts, self.words)
            ids, bounds = as_ids(joined.ids.tobytes()), enumerate(pairwise(joined.bounds.tolist()))
            return [
                (ids[first:last], [(0, last - first)] * len(marked) if whole else joined.token_spans(text, marked))
                for (text, (first, last)), marked, whole in zip(bounds, spans, wholes, strict=True)
            ]
        encode = self._backend.encode_batch_fast if all(wholes) else self._backend.encode_batch
        return [
            (as_ids(found.ids), [(0, len(found))] * len(marked) if whole else overlapping(found.offsets, marked))
            for found, marked, whole in zip(encode(texts, add_special_tokens=False), spans, wholes, strict=True)
        ]

    def keeps(self, text: str, ids: "Ids | None" = None) -> bool:
        """Whether the text can be read back from its ids. If not, a model is never asked for some of its bytes."""
        if self.keeps_every_text:
            return True
        ids = self.encode([text], [[]])[0][0] if ids is None else ids
        if self._backend is None:
            back = self.library.decode(ids.tolist(), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        elif self._backend.decoder is None:  # it would put a space between any two tokens
            back = "".join(map(self._backend.id_to_token, ids))
        else:
            back = self._backend.decode(ids.tolist(), skip_special_tokens=False)
        return back == text or self._comparable(back) == self._comparable(text)

    def _comparable(self, text: str) -> str:
        """SentencePiece writes a space as ▁, and adds or takes one at the start and after a special token."""
        pieces = self.special_pattern.split(unicodedata.normalize("NFC", text).replace("▁", " "))
        return "\0".join(piece.lstrip(" ") for piece in pieces)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def keeps_every_text(self) -> bool:
        """A byte-level BPE of a known kind does, if it has a token for each byte that UTF-8 uses."""
        if self._backend is None or self.words is None:
            return False
        steps = self._backend.pre_tokenizer.pre_tokenize_str(_EVERY_BYTE)
        has_bytes = all(self._backend.token_to_id(letter) is not None for piece, _ in steps for letter in piece)
        return has_bytes and type(self._backend.model).__name__ == "BPE"

    @cached_property
    def _backend(self) -> Any:
        """A copy that never cuts or pads, whatever was saved with it, and does not trim spaces from offsets."""
        original = getattr(self.library, "backend_tokenizer", None)
        if original is None:
            return None
        import tokenizers  # by name, since the libraries in a chunk's key are found from imports

        backend = tokenizers.Tokenizer.from_str(original.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None
        backend.encode_special_tokens = self.library.split_special_tokens
        return backend

    @cached_property
    def words(self) -> WordEncoder | None:
        return WordEncoder(self._backend) if cuts_between_words(self._backend.to_str()) else None

    def _encode_without_offsets(self, text: str, spans: Spans) -> Encoded:
        """For tokenizers written in Python: a span starts where the ids stop being those of the text before it."""
        ids: list[int] = self.library.encode(text, add_special_tokens=False, verbose=False)

        def position(character: int) -> int:
            before = self.library.encode(text[:character], add_special_tokens=False, verbose=False)
            return shared_length(before, ids)

        return as_ids(ids), [(position(start), position(end)) for start, end in spans]


class Tokenizers:
    """Loads tokenizers, and remembers them by the content of their files."""

    def __init__(self) -> None:
        self._loaded: dict[Digest, Tokenizer] = {}
        self._digests: dict[tuple[int, int], Digest] = {}

    def of(self, model: ModelFiles) -> Tokenizer | None:
        """An adapter's own tokenizer comes before its base's."""
        if model.adapter and _files(model.adapter, VOCABULARIES):
            return self._on_its_base(self.load(model.adapter, model.checkpoint, model.name), model)
        return self.load(model.checkpoint, model.checkpoint, model.name)

    def _on_its_base(self, own: Tokenizer | None, model: ModelFiles) -> Tokenizer | None:
        """A text starts as it does for the base, unless the adapter brought a start token of its own.

        Training often renames the end token, which would otherwise change the start of a model that has no BOS.
        """
        try:
            base = self.load(model.checkpoint, model.checkpoint, model.name)
        except BadInputError:  # then there is no other start to keep
            return own
        if own is None or base is None or base.start is None or (base.start, base.prefix) == (own.start, own.prefix):
            return own
        if base.vocabulary != own.vocabulary or any(token > base.largest_id for token in own.prefix):
            return own
        if (key := fingerprint([own.key, base.key])) not in self._loaded:
            started = self._loaded[key] = Tokenizer(own.library, key)
            started.start, started.prefix = base.start, base.prefix
        return self._loaded[key]

    def load(self, folder: Path, config_folder: Path, name: str) -> Tokenizer | None:
        key = self.key(folder, config_folder)
        if key is not None and key not in self._loaded:
            self._loaded[key] = Tokenizer(_load(folder, config_folder, name), key)
        return self._loaded[key] if key else None

    def key(self, folder: Path, config_folder: Path) -> Digest | None:
        """Of all that decides which tokenizer is loaded. None if the folder has none."""
        files = _files(folder, _TOKENIZER_FILES)
        if not _files(folder, (*VOCABULARIES, "tokenizer_config.json")):
            return None
        return fingerprint([_class_settings(config_folder), {file.name: self._digest(file) for file in files}])

    def _digest(self, file: Path) -> Digest:
        # The copies in a fleet's folders are links to one blob.
        stat = file.stat()
        if (inode := (stat.st_dev, stat.st_ino)) not in self._digests:
            self._digests[inode] = digest_of(file.read_bytes())
        return self._digests[inode]


def _files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _class_settings(folder: Path) -> dict[str, Any]:
    """The part of a model's config from which transformers picks the tokenizer's class."""
    config = json_in(folder)
    return {key: config[key] for key in ("model_type", "model_name", "tokenizer_class") if key in config}


def _load(folder: Path, config_folder: Path, name: str) -> Any:
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

    local = {"trust_remote_code": False, "local_files_only": True}
    hint = "Save it with `tokenizer.save_pretrained`, or name another with the model's `tokenizer` key."
    try:
        # The config's class picks the tokenizer's, which for GPT-2 is all that names its special tokens.
        config = AutoConfig.from_pretrained(config_folder, **local)
    except Exception:  # an architecture of the user's own
        config = PreTrainedConfig(**_class_settings(config_folder))
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **local)
    except Exception as error:  # the Rust library raises nothing narrower
        raise BadInputError(f"The tokenizer of {name} does not load: {error!s:.300}", hint) from None
    # With its vocabulary file missing, transformers makes an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not _files(folder, VOCABULARIES):
        raise BadInputError(f"The tokenizer of {name} has no vocabulary file", hint)
    return tokenizer


def _is_whole(text: str, spans: Spans) -> bool:
    """Then no token's offsets are needed, and they are slow to get."""
    return not spans or spans == [(0, len(text))]
