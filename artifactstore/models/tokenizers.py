"""The tokenizer that a model of a recipe gets in place of its own.

A GGUF file lists its tokens, but only names the rules that split text into them, and transformers guesses those that it
does not know. So a GGUF model reads by a saved tokenizer, whose ids must mean what the file's do.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from artifactstore.models.standard import checked_files, find_adapter, find_tokenizer
from artifactstore.store.artifacts import Artifact
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.errors import BadInputError

_NORMAL = 1  # llama.cpp's converter respells some tokens of the other kinds, and invents them for padding
_NAME_IT = "Set its `tokenizer` to the model, folder or hf:// address that the file was converted from."


class TokenizerFinder:
    def __init__(self, store: Volume, recipes: Mapping[str, ModelRecipe], folder: Path) -> None:
        self._store, self._recipes, self._folder = store, recipes, folder
        self._by_model: dict[str, tuple[Entry, ...]] = {}

    def of(self, recipe: ModelRecipe, checkpoint: Artifact) -> Sequence[Entry]:
        """Nothing, if it keeps its own."""
        source = recipe.tokenizer and self._source_of(recipe.tokenizer)
        paths = _paths(checkpoint)
        if not (weights := weight_candidates(paths)[0]).endswith(GGUF):
            return find_tokenizer(self._store, source, self._folder) if source else ()
        header = read_gguf(checked_files(self._store, checkpoint)[weights], weights)
        # llama.cpp knows some end tokens by their names alone, so they come with the tokenizer.
        also = () if GENERATION_CONFIG in paths else (GENERATION_CONFIG,)
        if source:
            return self._first_fit(header, [find_tokenizer(self._store, source, self._folder, also)])
        if has_vocabulary(paths):
            self._first_fit(header, [checkpoint.manifest.files])
            return ()
        return [entry for entry in self._first_fit(header, self._of_the_models()) if entry.path not in paths]

    def _source_of(self, name: str, followed: tuple[str, ...] = ()) -> str:
        """Where the model of this name has its tokenizer from."""
        if (model := self._recipes.get(name)) is None:
            return name
        if model.adapter and has_vocabulary(_paths(find_adapter(self._store, model.adapter, self._folder))):
            return model.adapter
        if (further := model.tokenizer or model.base) and name not in followed:
            return self._source_of(further, (*followed, name))
        return model.source or name

    def _of_the_models(self) -> Iterator[Sequence[Entry]]:
        """Each once, and the baseline's first."""
        seen: set[tuple[Entry, ...]] = {()}
        for name in sorted(self._recipes, key=lambda name: name.lower() != "baseline"):
            if name not in self._by_model:
                self._by_model[name] = ()
                with suppress(BadInputError):  # it has none, or a fault that is reported under its own name
                    source = self._source_of(name)
                    self._by_model[name] = tuple(find_tokenizer(self._store, source, self._folder, [GENERATION_CONFIG]))
            if self._by_model[name] not in seen:
                seen.add(self._by_model[name])
                yield self._by_model[name]

    def _first_fit(self, header: Header, tokenizers: Iterable[Sequence[Entry]]) -> Sequence[Entry]:
        differences = []
        for entries in tokenizers:
            if not (difference := _first_difference(header, stored_files(self._store, entries))):
                return entries
            differences.append(difference)
        if differences:
            raise BadInputError(f"The GGUF file was made with another tokenizer: {differences[0]}", _NAME_IT)
        return ()


def _paths(artifact: Artifact) -> list[str]:
    return [entry.path for entry in artifact.manifest.files]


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
    """Those of its vocabulary. The converter marks none of the added ones as normal."""
    model = read_json(files, "tokenizer.json").get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else read_json(files, "vocab.json")
    if isinstance(vocabulary, dict) and vocabulary:
        return {number: token for token, number in vocabulary.items() if isinstance(number, int)}
    if "tokenizer.model" not in files:
        return None
    from sentencepiece import SentencePieceProcessor

    try:
        pieces = SentencePieceProcessor(model_proto=read_bytes(files["tokenizer.model"]))
    except RuntimeError:  # tiktoken's files have that name too
        return None
    return {number: pieces.id_to_piece(number) for number in range(pieces.get_piece_size())}
