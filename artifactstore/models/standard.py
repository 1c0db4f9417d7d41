"""From a source to the standard form that a spec binds: a folder of safetensors or GGUF that the engine can load.

Only the files that loading needs are read, stored or downloaded. The standard form depends on their bytes alone, so a
folder, a stored name and the Hub give the same digest.
"""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from artifactstore import sources
from artifactstore.checkpoints.architecture import WRAPPERS, require_built_in
from artifactstore.checkpoints.describe import describe, read_tensors, recorded_hashes, whole_set
from artifactstore.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    GGUF,
    GGUF_WEIGHTS,
    SAFETENSORS,
    TORCH_SUFFIXES,
    WEIGHTS,
    WEIGHTS_INDEX,
    Files,
    adapter_weights,
    read_bytes,
    read_json,
    select_adapter,
    select_checkpoint,
    select_config,
    select_tokenizer,
    stored_files,
    to_json,
    tokenizer_files,
    weight_candidates,
)
from artifactstore.checkpoints.gguf import read_gguf
from artifactstore.checkpoints.gguf_models import config_of, renamed_tensors
from artifactstore.checkpoints.quantised import dense_tensors, gguf_scheme_of
from artifactstore.checkpoints.safetensors import Tensor
from artifactstore.models.quantisation import Quantiser, quantiser_of
from artifactstore.sources import compose
from artifactstore.store.artifacts import CONVERTED, TO_CONVERT, Artifact
from artifactstore.store.blobs import absorb, put_blob, require_sound_cached
from artifactstore.store.cache import Cache
from artifactstore.store.links import link_artifact
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Kind
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError, IntegrityError

_CONVERTER = 1  # goes up when the same input would convert to other bytes
_GATHER = (
    "Under DeepSpeed, set `stage3_gather_16bit_weights_on_model_save` or run its zero_to_fp32.py. "
    "Under FSDP, save the full state dict."
)


def find_checkpoint(store: Volume, source: str, folder: Path, *, as_base: bool = False) -> Artifact:
    """A file from a training loop may hold optimizer state, so gc frees its bytes unless somebody also adds it."""

    def select(paths: Sequence[str]) -> Sequence[str]:
        chosen = select_checkpoint(source, as_base, paths)
        if any(path.endswith(TORCH_SUFFIXES) and not path.startswith("pytorch_model") for path in chosen):
            facts[TO_CONVERT] = True
        return chosen

    facts: dict[str, Any] = {}
    return sources.bind(store, source, folder, select, facts)


def find_adapter(store: Volume, source: str, folder: Path) -> Artifact:
    return sources.bind(store, source, folder, partial(select_adapter, source))


def find_config(store: Volume, source: str, folder: Path) -> dict[str, Any]:
    files = checked_files(store, sources.bind(store, source, folder, partial(select_config, source)))
    return read_json(files, next(iter(files)))


def find_tokenizer(store: Volume, source: str, folder: Path, also: Container[str] = ()) -> list[Entry]:
    """`also` names further files, which are taken if they are there."""

    def select(paths: Sequence[str]) -> Sequence[str]:
        return sorted({*select_tokenizer(source, paths), *(path for path in paths if path in also)})

    artifact = sources.bind(store, source, folder, select)
    entries = list(artifact.manifest.files)
    if len(entries) > 1 or not entries[0].path.endswith(".json"):
        return entries
    if not isinstance(read_json(checked_files(store, artifact), entries[0].path).get("model"), dict):
        raise BadInputError(
            f"{source} is not a tokenizer.json", hint="Name the folder that the tokenizer's `save_pretrained` wrote."
        )
    # Without this, transformers would take the model's own tokenizer class, which can split the text another way.
    settings = json_entry(store, "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return [replace(entries[0], path="tokenizer.json"), settings]


def checked_files(store: Volume, artifact: Artifact) -> Files:
    """An artifact's files, once they are known to be sound, so that damage is reported as damage."""
    artifact.require_bytes(artifact.manifest.files)
    require_sound_cached(store, artifact.digest, artifact.manifest.files)
    return stored_files(store, artifact.manifest.files)


def json_entry(store: Volume, path: str, value: Mapping[str, Any]) -> Entry:
    data = to_json(value)
    return Entry(path, len(data), put_blob(store, data))


@dataclass(frozen=True)
class Standard:
    artifact: Artifact
    original: Artifact  # the selected files as they came
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # quantised ones by the names and shapes that they stand for
    facts: dict[str, Any]
    recorded: dict[str, str]  # hashes of what it was trained with
    quantiser: Quantiser | None = None

    @property
    def parameters(self) -> int:
        """Of a scheme that only a loader understands, the numbers that are stored."""
        return int(self.facts.get("parameters") or sum(tensor.elements for tensor in self.tensors.values()))


@dataclass(frozen=True)
class Overrides:
    """What a recipe puts in place of a checkpoint's own files."""

    config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Sequence[Entry] = ()
    as_saved: bool = False  # keep the tensors' own names and shapes, for a loader or for averaging


class _Conversion(msgspec.Struct, frozen=True):
    """A converted artifact, with what its original showed and it does not."""

    artifact: Digest
    parameters: int
    recorded: dict[str, str]


# In the cache, and not in a note, since a pulled note could name anyone's weights.
_CONVERSIONS = Cache("conversions", _Conversion)


class Standardiser:
    def __init__(self, store: Volume) -> None:
        self._store = store

    def checkpoint(self, original: Artifact, overrides: Overrides) -> Standard:
        files = checked_files(self._store, original)
        entries = {entry.path: entry for entry in original.manifest.files}
        weights = whole_set(files, weight_candidates(files))
        beside = list(overrides.tokenizer or [entries[name] for name in tokenizer_files(entries)])
        beside += [entry for name, entry in entries.items() if name == GENERATION_CONFIG]
        if weights[0].endswith(GGUF):
            return self._gguf(original, files, weights[0], overrides, beside)

        config, tensors = read_json(files, CONFIG) | dict(overrides.config), read_tensors(files, weights)
        quantiser = None if overrides.as_saved else quantiser_of(config, tensors)
        if not quantiser and _needs_conversion(tensors, config, overrides.as_saved):
            conversion = self._converted(original, "checkpoint", weights, config, overrides.as_saved)
            return self._stored(original, [*self._entries(conversion), *beside], conversion)
        if not overrides.as_saved:
            require_built_in(config)
        # transformers cannot read the byte order mark that some editors add, so such a file is written anew.
        unchanged = CONFIG in files and not overrides.config and read_bytes(files[CONFIG], 1) == b"{"
        named = _under_standard_names([entries[name] for name in weights])
        with self._store.writing():
            settings = entries[CONFIG] if unchanged else json_entry(self._store, CONFIG, config)
            return self._stored(original, [*named, settings, *beside], quantiser=quantiser)

    def _gguf(
        self, original: Artifact, files: Files, name: str, overrides: Overrides, beside: Sequence[Entry]
    ) -> Standard:
        """The file as it is, with the configuration that it states. llama.cpp would read no config.json beside it."""
        if overrides.as_saved:
            raise BadInputError("A GGUF file can neither have a `loader` nor be averaged", "Use what it was made from.")
        header = read_gguf(files[name], name)
        config = config_of(header) | dict(overrides.config)
        with self._store.writing():
            entries = [replace(original.entry(name), path=GGUF_WEIGHTS), json_entry(self._store, CONFIG, config)]
            kind, facts = describe({name: files[name]})
            artifact = compose(self._store, [*entries, *beside], parents=[original], kind=kind, facts=facts)
        quantiser = Quantiser("gguf", gguf_scheme_of(header.weights))
        return Standard(artifact, original, config, renamed_tensors(header), facts, {}, quantiser)

    def adapter(self, original: Artifact) -> Standard:
        entries = list(original.manifest.files)
        weights = adapter_weights([entry.path for entry in entries])
        if weights != [ADAPTER_WEIGHTS]:
            conversion = self._converted(original, "adapter", weights, {}, as_saved=True)
            entries = [*self._entries(conversion), *(entry for entry in entries if entry.path not in weights)]
        return self._stored(original, entries)

    def _stored(
        self,
        original: Artifact,
        entries: Sequence[Entry],
        conversion: _Conversion | None = None,
        quantiser: Quantiser | None = None,
    ) -> Standard:
        files = stored_files(self._store, entries)
        kind, facts = describe(files)
        if not facts.keys() & {"parameters", "quantisation"}:
            raise BadInputError("The weights file holds no parameters", hint=f"Save the model again. {_GATHER}")
        if conversion and "parameters" in facts:
            facts["parameters"] = min(facts["parameters"], conversion.parameters)
        artifact = original
        if set(entries) != set(original.manifest.files):
            artifact = compose(self._store, entries, parents=[original], kind=kind, facts=facts)
        config = read_json(files, ADAPTER_CONFIG if kind == "adapter" else CONFIG)
        tensors = read_tensors(files, [name for name in files if name.endswith(SAFETENSORS)])
        if hollow := [name for name, tensor in tensors.items() if tensor.shape == (0,) and name.endswith("weight")]:
            raise BadInputError(
                f"{hollow[0]} is empty: the weights were saved while ZeRO-3 or FSDP held them in pieces", hint=_GATHER
            )
        recorded = recorded_hashes(config) | (conversion.recorded if conversion else {})
        return Standard(artifact, original, config, dense_tensors(config, tensors), facts, recorded, quantiser)

    def _converted(
        self, original: Artifact, kind: Kind, weights: Sequence[str], config: Mapping[str, Any], as_saved: bool
    ) -> _Conversion:
        key = digest_of(to_json([_CONVERTER, original.digest, config, as_saved]))
        if earlier := _CONVERSIONS.recall(self._store, key):
            with suppress(BadInputError, IntegrityError):  # converting again gives the same bytes, and so mends them
                checked_files(self._store, converted := resolve(self._store, earlier.artifact))
                if CONVERTED in converted.facts:
                    return earlier
        conversion = self._convert(original, kind, weights, config, as_saved)
        _CONVERSIONS.remember(self._store, {key: conversion})
        return conversion

    def _convert(
        self, original: Artifact, kind: Kind, weights: Sequence[str], config: Mapping[str, Any], as_saved: bool
    ) -> _Conversion:
        from artifactstore.checkpoints.convert import convert

        with link_artifact(self._store, original.digest) as linked, self._store.scratch() as work:
            linked.verify()
            files = {name: linked.folder / name for name in weights}
            target = work / (ADAPTER_WEIGHTS if kind == "adapter" else WEIGHTS)
            done = convert(files, config, target, as_saved=as_saved)
            linked.require_unchanged()
            with self._store.writing():
                entries = absorb(self._store, {target.name: target})
                if kind == "checkpoint":
                    entries.append(json_entry(self._store, CONFIG, done.config))
                facts = {"parameters": done.parameters, CONVERTED: True}
                stored = compose(self._store, entries, parents=[original], kind=kind, facts=facts)
        return _Conversion(stored.digest, done.parameters, done.recorded)

    def _entries(self, conversion: _Conversion) -> Sequence[Entry]:
        return resolve(self._store, conversion.artifact).manifest.files


def _needs_conversion(tensors: Mapping[str, Tensor], config: Mapping[str, Any], as_saved: bool) -> bool:
    """Pickles do, which show no tensors here, and so do safetensors that transformers would misread."""
    if all(map(WRAPPERS.match, tensors)) or any("_orig_mod." in name for name in tensors):
        return True
    attention = [tensor.shape for name, tensor in tensors.items() if name.endswith("h.0.attn.c_attn.weight")]
    if as_saved or not attention:
        return False
    is_nanogpt = attention[0][0] == 3 * attention[0][-1]
    return "model_type" not in config or (config["model_type"] == "gpt2" and is_nanogpt)


def _under_standard_names(weights: Sequence[Entry]) -> Sequence[Entry]:
    if any(entry.path == WEIGHTS_INDEX for entry in weights):
        return weights
    if len(weights) > 1:
        raise BadInputError(
            f"The shards have no {WEIGHTS_INDEX}", hint="Copy or download it from where they came from."
        )
    return [replace(weights[0], path=WEIGHTS)]
