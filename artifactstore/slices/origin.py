"""Writes down a slice's source and keys, without any folder of this machine, so that a reader can cut it again."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from artifactstore.slices.files import Finder
from artifactstore.slices.readers.reader import SourceFile
from artifactstore.slices.recipe import SliceRecipe, is_inline_template
from artifactstore.sources import Source
from artifactstore.store.artifacts import Artifact
from artifactstore.store.hashing import hash_file, spread
from artifactstore.text import printable
from manifests.artifact import Entry, Manifest
from manifests.digest import Digest, digest_of
from manifests.slice_source import SOURCE, SliceSource

MOST_FOR_FIRST = 2**28  # bytes that are hashed for a slice that read only the first rows
_LARGEST_INTEGER = 2**53 - 1  # that canonical JSON holds
_NOT_ABOUT_ROWS = ("source", "expect", "role", "overlap")
_NAMING_FILES = ("source", "cross", "offsets", "verdicts", "template")


@contextmanager
def hashing_meanwhile(recipe: SliceRecipe, folder: Path) -> Iterator[Future[Digest] | None]:
    """A source that is one file, and is read to its end, is hashed on another core while it is read."""
    source, stopped = Source.parse(recipe.source, folder), False

    def unless_stopped(amount: int) -> None:
        if stopped:
            raise CancelledError

    is_read_whole = source.scheme == "path" and os.path.isfile(source.path) and not recipe.first
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(hash_file, str(source.path), unless_stopped) if is_read_whole else None
        finally:
            stopped = True


def source_fact(
    finder: Finder, recipe: SliceRecipe, keep: Sequence[str], hashing: Future[Digest] | None, *, dropped: bool
) -> dict[str, Any]:
    """`keep` has the evaluator's columns. Rows were `dropped` if they were found in training data."""
    keys = _chosen_keys(msgspec.structs.replace(recipe, keep=tuple(dict.fromkeys([*recipe.keep, *keep]))))
    keys |= {"overlap": "drop"} if dropped else {}
    found = finder.found.get(recipe.source)
    if isinstance(found, list):
        digest, size = _hashed(found, hashing, only_first=bool(recipe.first and not recipe.sample))
        source = SliceSource(Source.parse(recipe.source).name, digest, size, len(found), keys)
    elif found is None or (found.kind == "slice" and not keys):  # the same slice again
        return {}
    else:
        source = _stored(found, recipe.source, keys)
    return {SOURCE: msgspec.to_builtins(source)}


def recipe_again(source: SliceSource, copy: str) -> SliceRecipe:
    """The recipe that cuts the same rows from a reader's own copy of the source, unless keys were withheld."""
    return msgspec.convert(source.keys | {"source": copy}, SliceRecipe, strict=False)


def names_other_files(source: SliceSource) -> bool:
    """Whether cutting it again would read anything but the source."""
    keys = {key: value for key, value in source.keys.items() if not (key == "template" and is_inline_template(value))}
    nested = (value for key, value in keys.items() if key != "where" and isinstance(value, dict))
    return any(key in (*_NAMING_FILES, "task") for table in (keys, *nested) for key in table)


def _stored(artifact: Artifact, written: str, keys: dict[str, Any]) -> SliceSource:
    files, parsed = artifact.manifest.files, Source.parse(written)
    name = artifact.origins[0] if parsed.scheme == "hub" and artifact.origins else parsed.name
    digest = files[0].digest if len(files) == 1 and artifact.kind != "slice" else artifact.digest
    return SliceSource(name, digest, artifact.manifest.size, len(files), keys)


def _hashed(
    files: Sequence[SourceFile], hashing: Future[Digest] | None, *, only_first: bool
) -> tuple[Digest | None, int | None]:
    paths = [os.path.abspath(file.path) for file in files]
    if not all(map(os.path.isfile, paths)):  # a pipe can be read only once
        return None, None
    sizes = {path: os.path.getsize(path) for path in paths}
    if only_first and sum(sizes.values()) > MOST_FOR_FIRST:
        return None, sum(sizes.values())
    digests = [hashing.result()] if hashing else spread("Hashing the source", paths, sizes.__getitem__, hash_file)
    if len(paths) == 1:
        return digests[0], sizes[paths[0]]
    top = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = (printable(os.path.relpath(path, top)) for path in paths)
    entries = map(Entry, names, map(sizes.__getitem__, paths), digests)
    manifest = Manifest(tuple(sorted(entries, key=lambda entry: entry.path)))
    return digest_of(manifest.to_bytes()), manifest.size


def _chosen_keys(recipe: SliceRecipe) -> dict[str, Any]:
    keys = _without_defaults(recipe)
    return {key: _portable(key, value) for key, value in keys.items() if key not in _NOT_ABOUT_ROWS}


def _without_defaults(table: msgspec.Struct) -> dict[str, Any]:
    values = ((field, getattr(table, field.name)) for field in msgspec.structs.fields(table))
    return {field.encode_name: value for field, value in values if value != field.default and value != {}}


def _portable(key: str, value: Any) -> Any:
    """As canonical JSON can hold it, and with files under their own names."""
    match value:
        case msgspec.Struct():
            return {name: _portable(name, each) for name, each in _without_defaults(value).items()}
        case dict():
            return {_portable("", name): _portable("", each) for name, each in value.items()}
        case list() | tuple():
            return [_portable("", each) for each in value]
        case str() if key in _NAMING_FILES and not is_inline_template(value):
            return Source.parse(value).name
        case None | bool():
            return value
        case int() | float() if abs(value) <= _LARGEST_INTEGER:
            return value
    return str(value).encode(errors="backslashreplace").decode()
