"""The tokenizer that a model of a recipe gets in place of its own.

A GGUF file lists its tokens, but only names the rules that split text into them, and transformers guesses those that it
does not know. So a GGUF model reads by a saved tokenizer, whose ids must mean what the file's do.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from artifactstore.checkpoints.files import (
    GENERATION_CONFIG,
    GGUF,
    Files,
    has_vocabulary,
    read_bytes,
    read_json,
    stored_files,
    weight_candidates,
)
from artifactstore.checkpoints.gguf import Header, read_gguf
from artifactstore.models.recipe import ModelRecipe
from artifactstore.models.standard import checked_files, find_tokenizer
from artifactstore.store.artifacts import Artifact
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.errors import BadInputError

_NORMAL = 1  # llama.cpp's converter respells some tokens of the other kinds, and invents them for padding
_NAME_IT = "Set its `tokenizer` to the model, folder or hf:// address that the file was converted from."


class TokenizerFinder:
    def __init__(self, store: Volume, recipes: Mapping[str, ModelRecipe], folder: Path) -> None:
        self._store, self._recipes, self._folder = store, recipes, folder
        self._offers: dict[str, tuple[Entry, ...]] = {}  # by source

    def of(self, recipe: ModelRecipe, checkpoint: Artifact) -> Sequence[Entry]:
        """Nothing, if it keeps its own."""
        source = recipe.tokenizer and self._source_of(recipe.tokenizer)
        paths = [entry.path for entry in checkpoint.manifest.files]
        if not (weights := weight_candidates(paths)[0]).endswith(GGUF):
            return find_tokenizer(self._store, source, self._folder) if source else ()
        header = read_gguf(checked_files(self._store, checkpoint)[weights], weights)
        # llama.cpp knows some end tokens by their names alone, so they come with the tokenizer.
        also = () if GENERATION_CONFIG in paths else (GENERATION_CONFIG,)
        if source:
            return self._first_fit(header, iter([find_tokenizer(self._store, source, self._folder, also)]))
        if has_vocabulary(paths):
            self._first_fit(header, iter([checkpoint.manifest.files]))
            return ()
        return [entry for entry in self._first_fit(header, self._of_the_models()) if entry.path not in paths]

    def _source_of(self, name: str, followed: tuple[str, ...] = ()) -> str:
        """Where the model of this name has its tokenizer from. An adapter stands for its base."""
        if (model := self._recipes.get(name)) is None:
            return name
        if (further := model.tokenizer or model.base) and name not in followed:
            return self._source_of(further, (*followed, name))
        return model.source or name

    def _of_the_models(self) -> Iterator[Sequence[Entry]]:
        """Each once, and the baseline's first."""
        seen: set[tuple[Entry, ...]] = {()}
        for name in sorted(self._recipes, key=lambda name: name.lower() != "baseline"):
            if (source := self._source_of(name)) not in self._offers:
                self._offers[source] = ()
                with suppress(BadInputError):  # it has none, or a fault that is reported under its own name
                    found = find_tokenizer(self._store, source, self._folder, also=(GENERATION_CONFIG,))
                    self._offers[source] = tuple(found)
            if self._offers[source] not in seen:
                seen.add(self._offers[source])
                yield self._offers[source]

    def _first_fit(self, header: Header, tokenizers: Iterator[Sequence[Entry]]) -> Sequence[Entry]:
        differences = []
        for entries in tokenizers:
            if not (difference := _first_difference(header, stored_files(self._store, entries))):
                return entries
            differences.append(difference)
        if differences:
            raise BadInputError(f"The GGUF file was made with another tokenizer: {differences[0]}", _NAME_IT)
        return ()


def _first_difference(header: Header, tokenizer: Files) -> str | None:
    """In words. A file with no list of tokens, or a tokenizer in a form that is not read here, shows none."""
    tokens, kinds = (header.metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if not isinstance(tokens, list) or (theirs := _tokens(tokenizer)) is None:
        return None
    kinds = kinds if isinstance(kinds, list) else [_NORMAL] * len(tokens)
    for number, (token, kind) in enumerate(zip(tokens, kinds, strict=False)):
        if kind == _NORMAL and theirs.get(number) != token:
            return f"id {number} is {token!r:.40} in the GGUF file, and {theirs.get(number)!r:.40} in the tokenizer"
    return None


def _tokens(files: Files) -> dict[int, Any] | None:
    saved = read_json(files, "tokenizer.json")
    model = saved.get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else read_json(files, "vocab.json")
    if isinstance(vocabulary, dict) and vocabulary:
        added = {each["id"]: each["content"] for each in saved.get("added_tokens") or ()}
        return added | {number: token for token, number in vocabulary.items()}
    if "tokenizer.model" not in files:
        return None
    from sentencepiece import SentencePieceProcessor

    try:
        pieces = SentencePieceProcessor(model_proto=read_bytes(files["tokenizer.model"]))
    except RuntimeError:  # tiktoken's files have that name too
        return None
    return {number: pieces.id_to_piece(number) for number in range(pieces.get_piece_size())}
