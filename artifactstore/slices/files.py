"""A source into the files to read, in an order that is the same on every machine, and the reader for each.

Stored files are checked before they are read and again afterwards, so no row comes from bytes that changed meanwhile.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from artifactstore.globs import matching_visible, natural_order
from artifactstore.slices.readers.binary_formats import read_arrow, read_bin, read_npy, read_parquet
from artifactstore.slices.readers.pgn import read_pgn
from artifactstore.slices.readers.reader import Reader, Reading, SourceFile
from artifactstore.slices.readers.text_formats import read_delimited, read_json, read_jsonl, read_text
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.where import Where
from artifactstore.sources import Source, bind
from artifactstore.store.artifacts import Artifact
from artifactstore.store.links import link_artifact
from artifactstore.store.volume import Volume
from artifactstore.text import count, listed
from manifests.errors import BadInputError, suggest

READERS = {
    "jsonl": Reader(read_jsonl, (".jsonl", ".ndjson"), ("encoding",)),
    "json": Reader(read_json, (".json",), ("encoding",)),
    "csv": Reader(read_delimited, (".csv",), ("encoding", "quoting"), typed=False),
    "tsv": Reader(read_delimited, (".tsv", ".tab"), ("encoding", "quoting"), typed=False),
    "parquet": Reader(read_parquet, (".parquet", ".pq"), unit="row"),
    "arrow": Reader(read_arrow, (".arrow", ".feather"), unit="row"),
    "text": Reader(read_text, (".txt", ".text", ".md", ".raw"), ("encoding", "unit")),
    "pgn": Reader(read_pgn, (".pgn",), ("encoding", "damaged"), typed=False, filters=True),
    "npy": Reader(read_npy, (".npy",), ("offsets", "block"), unit="row"),
    "bin": Reader(read_bin, (".bin",), ("dtype", "offsets", "block"), unit="row"),
}

# What dataset folders hold beside their rows.
_NOT_ROWS = re.compile(
    r"(readme|licen[cs]e|citation|sha\d+sums)(\..*)?|dataset_(infos?|dict)\.json|[._].*|.*\.(py|ipynb|sh|ya?ml|toml)",
    re.IGNORECASE,
)
_SAVED_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")  # of `datasets.save_to_disk`
_BESIDE_SHARDS = re.compile(r"state\.json|cache-.*\.arrow")
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ")
_FORMAT_OF = {suffix: name for name, reader in READERS.items() for suffix in reader.suffixes}


@dataclass
class Finder:
    """Finds sources, and keeps the stored ones readable until it is closed."""

    store: Volume
    folder: Path
    links: ExitStack
    used: list[Artifact] = field(default_factory=list)  # which become the slice's parents
    found: dict[str, Artifact | list[SourceFile]] = field(default_factory=dict)  # what each source came to
    answered: set[str] = field(default_factory=set)  # files with completions, whose first row has none
    needs_format_2: bool = False  # a row has a field that an older artstore would pass over

    def reading(self, recipe: RowsRecipe, left_out: Counter[str]) -> Reading:
        return Reading(recipe, Where(recipe.where), lambda name: self.files(name, recipe)[0], left_out)

    def files(self, text: str, recipe: RowsRecipe, left_out: Counter[str] | None = None) -> list[SourceFile]:
        source, left_out = Source.parse(text, self.folder), Counter() if left_out is None else left_out
        if source.scheme == "path":
            self.found[text] = files = _labelled(_on_disk(source, recipe, left_out))
            return files
        return self._in_store(source, recipe, left_out)

    def _in_store(self, source: Source, recipe: RowsRecipe, left_out: Counter[str]) -> list[SourceFile]:
        address, pattern = source.split_pattern()

        def select(paths: Sequence[str]) -> Sequence[str]:
            if pattern and not (paths := matching_visible(pattern, paths)):
                raise BadInputError(f"No file matches {source.text}", hint="`artstore show` lists an artifact's files.")
            return paths if len(paths) == 1 or source.is_glob else _data_files(source.text, paths, recipe, left_out)

        artifact = bind(self.store, address, self.folder, select)
        self.used.append(artifact)
        self.found[source.text] = artifact
        linked = self.links.enter_context(link_artifact(self.store, artifact.digest))
        linked.verify()
        self.links.callback(linked.require_unchanged)
        paths = sorted((entry.path for entry in artifact.manifest.files), key=natural_order)
        return [SourceFile(path, linked.folder / path) for path in paths]


@contextmanager
def finding(store: Volume, folder: Path) -> Iterator[Finder]:
    with ExitStack() as links:
        yield Finder(store, folder, links)


def reader_for(file: SourceFile, recipe: RowsRecipe) -> Reader:
    _refuse_pointer(file)
    name = recipe.format or _FORMAT_OF.get(file.suffix)
    if name is None:
        raise BadInputError(
            f"The name of {file.name} does not say what format it is in",
            hint=f"Set `format` to one of: {', '.join(READERS)}. Export a spreadsheet as CSV first.",
        )
    if name not in READERS:
        raise BadInputError(f'There is no format "{name}"', hint=suggest(name, READERS))
    refuse_options(recipe, READERS[name].options, f"{file.name}, which is read as {name}")
    return READERS[name]


def _refuse_pointer(file: SourceFile) -> None:
    if file.path.is_file():  # a pipe can be read only once
        with file.path.open("rb") as stream:
            if _LFS_POINTER.match(stream.read(64)):
                raise BadInputError(
                    f"{file.name} is a Git LFS pointer, and not the file itself", hint="Run `git lfs pull`."
                )


def refuse_options(recipe: RowsRecipe, allowed: Sequence[str], what: str) -> None:
    """Refuse a reader's key that would have no effect."""
    default = RowsRecipe(recipe.source)
    for option in sorted({option for reader in READERS.values() for option in reader.options} - set(allowed)):
        if getattr(recipe, option) != getattr(default, option):
            raise BadInputError(f"`{option}` does not apply to {what}", hint=f"Remove `{option}`.")


def _labelled(files: list[SourceFile]) -> list[SourceFile]:
    """Files outside the recipe's folder go by their paths from the folder that they share."""
    if not files[0].name.startswith(("/", "~", "../")):
        return files
    top = os.path.commonpath([os.path.abspath(file.path.parent) for file in files])
    return [replace(file, label=os.path.relpath(file.path, top)) for file in files]


def _on_disk(source: Source, recipe: RowsRecipe, left_out: Counter[str]) -> list[SourceFile]:
    text, path, folder = source.text, source.path, source.folder
    if path.is_dir():
        inside = [file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir()]
        return [SourceFile(str(Path(text, name)), path / name) for name in _data_files(text, inside, recipe, left_out)]
    if path.exists():
        return [SourceFile(text, path)]
    matches = source.local_matches() if source.is_glob else []
    if not (names := [name for name in matches if not (folder / name).is_dir()]):
        raise BadInputError(f"There is no file {text}", hint=f"Paths start from {folder.absolute()}.")
    return [SourceFile(name, folder / name) for name in names]


def _data_files(source: str, paths: Sequence[str], recipe: RowsRecipe, left_out: Counter[str]) -> list[str]:
    """The files of a folder that hold rows. They must be of one format, so that none slips in or is lost."""
    formats: dict[str, list[str]] = {}
    for path in _without_bookkeeping(source, sorted(paths, key=natural_order), recipe):
        formats.setdefault(_FORMAT_OF.get(SourceFile(path, Path()).suffix, ""), []).append(path)
    unknown = formats.pop("", [])
    hint = "Name the files to read with a pattern such as *.jsonl, and set `format` if their names do not give it."
    if unknown and (recipe.format in formats if recipe.format else formats):
        more = f" and {count(len(unknown) - 1, 'other file')}" if unknown[1:] else ""
        raise BadInputError(f"{source} also holds {unknown[0]}{more}, of no known format", hint)
    if recipe.format and (chosen := formats.pop(recipe.format, unknown)):
        left_out.update("as a whole file of another format" for others in formats.values() for _ in others)
        return chosen
    if len(formats) == 1:
        return formats.popitem()[1]
    found = f"files of several formats ({', '.join(sorted(formats))})" if formats else "no file of a known format"
    raise BadInputError(f"{source} holds {found}", hint)


def _without_bookkeeping(source: str, paths: Sequence[str], recipe: RowsRecipe) -> Iterator[str]:
    files = list(map(PurePosixPath, paths))
    saved = {file.parent for file in files if _SAVED_SHARD.fullmatch(file.name)}
    if len(saved) > 1 and any(file.name == "dataset_dict.json" for file in files):
        splits = sorted(folder.name for folder in saved)
        raise BadInputError(
            f"{source} holds the splits {listed(splits)}", hint=f"Name one, such as {source.rstrip('/')}/{splits[0]}."
        )
    for path, file in zip(paths, files, strict=True):
        is_offsets = recipe.offsets and file.name == PurePosixPath(recipe.offsets).name
        is_state = file.parent in saved and _BESIDE_SHARDS.fullmatch(file.name)
        if not (is_offsets or is_state or _NOT_ROWS.fullmatch(file.name) or "/." in f"/{path}"):
            yield path
