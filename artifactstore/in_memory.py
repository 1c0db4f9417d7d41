"""Models and rows that a program holds in memory, turned into sources, after which they are like any other.

A model is stored, and its digest is its source. Rows go into a file that lasts for one call, so only the rows and
columns that a slice takes are stored, unless a saved recipe must name them. Objects are known by what they can do, so
no library is imported for that.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from artifactstore import sources
from artifactstore.checkpoints import live
from artifactstore.checkpoints.files import select_model
from artifactstore.store.artifacts import Artifact
from artifactstore.store.volume import Volume
from manifests.errors import ArtstoreError, BadInputError, about

_BATCH_ROWS = 1024
_KINDS_OF_ROWS = "a list of dicts, a DataFrame, a Dataset or an Arrow table"


def is_written(value: object) -> bool:
    """Whether it is a source already."""
    return isinstance(value, str | os.PathLike | Artifact)


def is_model(value: object) -> bool:
    """Alone, or in a pair with its tokenizer."""
    return hasattr(_with_tokenizer(value)[0], "named_parameters")


def each_source(value: Any) -> list[Any]:
    """A list is rows if it holds dicts, and otherwise lists several sources."""
    is_several = isinstance(value, list | tuple) and not any(isinstance(each, Mapping) for each in value)
    return list(value) if is_several else [value]


def plain(value: Any) -> Any:
    """As TOML would give it: with paths and artifacts as text, and lists for tuples."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.digest if isinstance(value, Artifact) else value


class InMemory:
    """The inputs of one call. Each object is written once, however often it is named."""

    def __init__(self, store: Volume, folders: ExitStack) -> None:
        self._store, self._folders = store, folders
        self._files: dict[int, str] = {}  # by the id of the rows
        self._checkpoints: dict[tuple[int, int], Artifact] = {}  # by the ids of the model and its tokenizer
        self.labels: dict[str, str] = {}  # what to call each file of rows in an error

    def recipe(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        readers: dict[str, Callable[[Any], Any]] = {"slices": self.slices, "models": self.models}
        return {
            key: readers[key](value) if key in readers and isinstance(value, Mapping) else plain(value)
            for key, value in recipe.items()
        }

    def slices(self, slices: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.slice(keys, f"`{name}`") for name, keys in slices.items()}

    def slice(self, keys: Any, label: str) -> Any:
        """A slice's keys, or just its source. Those that name further rows have a `source` too."""
        if not isinstance(keys, Mapping):
            return self.rows(keys, label)
        found = {}
        for key, value in keys.items():
            if key == "source":
                found[key] = self.rows(value, label)
            elif key in ("cross", "shots") and not isinstance(value, int | None):
                found[key] = self.slice(value, f"`{key}` of {label}")
            else:
                found[key] = plain(value)
        return found

    def rows(self, rows: Any, label: str) -> Any:
        if is_written(rows):
            return plain(rows)
        if id(rows) not in self._files:
            with about(f"The rows of {label}"):
                file = str(_write_rows(rows, self._folders.enter_context(self._store.scratch())))
            self._files[id(rows)], self.labels[file] = file, f"the rows of {label}"
        return self._files[id(rows)]

    def with_rows_stored(self, value: Any) -> Any:
        """A recipe that outlasts the call. Its rows are stored whole, so that its keys choose among them as before."""
        if isinstance(value, dict):
            return {key: self.with_rows_stored(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.with_rows_stored, value))
        return sources.add(self._store, Path(value)).digest if value in self._files.values() else value

    def models(self, models: Mapping[str, Any], tokenizer: Any = None) -> dict[str, Any]:
        """`tokenizer` is for those in memory that bring none."""
        tables = {name: dict(each) if isinstance(each, Mapping) else {"source": each} for name, each in models.items()}
        held = [_held(table, key) for table in tables.values() for key in ("source", "adapter", "base")]
        held = [pair for pair in held if pair[0] is not None]
        if tokenizer is not None and not held:
            raise BadInputError("`tokenizer` is for models in memory, and there is none", hint="Remove it.")
        # peft changes the model that it wraps, so a base and its adapter are one object, with one tokenizer.
        tokenizers = {id(live.base_of(model)): own for model, own in held if own is not None}
        wrapped = {id(live.base_of(model)) for model, _ in held if live.has_adapter(model)}
        for name, table in tables.items():
            with about(f"Model `{name}`"):
                self._store_models(table, tokenizers, tokenizer, wrapped)
                if "trained_on" in table:
                    data = each_source(table["trained_on"])
                    table["trained_on"] = [self.rows(each, f"`trained_on` of `{name}`") for each in data]
        return dict(plain(tables))

    def _store_models(
        self, table: dict[str, Any], tokenizers: Mapping[int, Any], otherwise: Any, wrapped: Collection[int]
    ) -> None:
        given = dict(table)
        for key in ("base", "source", "adapter"):
            model, own = _held(given, key)
            if model is None:
                continue
            if own is given.get("tokenizer"):
                table.pop("tokenizer", None)
            base = id(live.base_of(model))
            tokenizer = tokenizers.get(base, otherwise) if own is None else own
            del table[key]
            if live.has_adapter(model) and key != "base":
                table.setdefault("base", self.checkpoint(model, tokenizer))
                table["adapter"] = self.adapter(model, tokenizer)
            else:
                if key != "base":
                    live.require_own_weights(model, is_wrapped=base in wrapped)
                table[key] = self.checkpoint(model, tokenizer)
        if not is_written(table.get("tokenizer") or ""):
            with self._store.scratch() as folder:
                live.save_tokenizer(table["tokenizer"], folder)
                table["tokenizer"] = sources.add(self._store, folder)

    def add(self, value: Any, tokenizer: Any, **options: Any) -> Artifact:
        """Store a model, or rows as one file. The options are those of `sources.add`."""
        if not is_model(value):
            return sources.add(self._store, Path(self.rows(value, "the source")), **options)
        model, own = _with_tokenizer(value)
        tokenizer = tokenizer if own is None else own
        if live.has_adapter(model):
            return self.adapter(model, tokenizer, **options)
        live.require_own_weights(model, is_wrapped=False)
        return self.checkpoint(model, tokenizer, **options)

    def checkpoint(self, model: Any, tokenizer: Any, **options: Any) -> Artifact:
        """The model without any adapter."""
        if (key := (id(live.base_of(model)), id(tokenizer))) not in self._checkpoints:
            with self._store.scratch() as folder:
                live.save_checkpoint(model, folder)
                if tokenizer is not None:
                    live.save_tokenizer(tokenizer, folder)
                self._checkpoints[key] = self._add_model(folder, options)
        return self._checkpoints[key]

    def adapter(self, model: Any, tokenizer: Any, parents: Iterable[Any] = (), **options: Any) -> Artifact:
        """The model's adapter, as a child of its base."""
        with self._store.scratch() as folder:
            live.save_adapter(model, folder)
            return self._add_model(folder, {"parents": [self.checkpoint(model, tokenizer), *parents], **options})

    def _add_model(self, folder: Path, options: Mapping[str, Any]) -> Artifact:
        return sources.add(self._store, folder, **{**options, "select": options.get("select") or select_model})


@contextmanager
def in_memory(store: Volume) -> Iterator[InMemory]:
    """An error about a file of rows comes out as one about the rows that the caller gave."""
    with ExitStack() as folders:
        memory = InMemory(store, folders)
        try:
            yield memory
        except ArtstoreError as error:
            message = error.message
            for file, label in memory.labels.items():
                message = message.replace(f"{file}, line", f"{label}, row").replace(file, label)
            if message == error.message:
                raise
            raise type(error)(message[0].upper() + message[1:], error.hint) from None


def _with_tokenizer(value: Any) -> tuple[Any, Any]:
    return (value[0], value[1]) if isinstance(value, tuple | list) and len(value) == 2 else (value, None)


def _held(table: Mapping[str, Any], key: str) -> tuple[Any, Any]:
    """The model in memory under a key, if any, and the tokenizer in memory that is given with it."""
    if table.get(key) is None or is_written(table[key]):
        return None, None
    if not is_model(table[key]):
        raise BadInputError(
            f"A {type(table[key]).__name__} is not a model",
            hint="Give a source, or a model of transformers or peft with its tokenizer, as (model, tokenizer).",
        )
    model, own = _with_tokenizer(table[key])
    return model, table.get("tokenizer") if own is None and not is_written(table.get("tokenizer")) else own


def _write_rows(rows: Any, folder: Path) -> Path:
    if isinstance(rows, Mapping) or not hasattr(rows, "__len__"):
        hint = f"Give {_KINDS_OF_ROWS}. Of several splits, name one; of a stream, take a list of its first rows."
        raise BadInputError(f"A {type(rows).__name__} cannot be read as rows", hint)
    if hasattr(rows, "itertuples"):  # not through Arrow, which refuses mixed columns and reorders objects' keys
        return _write_lines(_records(rows), folder)
    if hasattr(rows, "with_format") and rows.format["type"] != "custom":  # a transform is applied only row by row
        return _write_tables(rows.with_format("arrow").iter(_BATCH_ROWS), folder)
    if hasattr(rows, "__arrow_c_stream__"):
        import pyarrow as pa

        return _write_tables([pa.table(rows)], folder)
    return _write_lines(rows, folder)


def _records(frame: Any) -> Iterator[dict[str, Any]]:
    if twice := [name for name, times in Counter(frame.columns).items() if times > 1]:
        raise BadInputError(f"Two columns are named `{twice[0]}`", hint="Rename one.")
    for values in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(frame.columns, values, strict=True))


def _write_lines(rows: Iterable[Any], folder: Path) -> Path:
    encode = json.JSONEncoder(default=_as_json).encode
    with (file := folder / "rows.jsonl").open("w", encoding="ascii") as out:
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                hint = 'Make each row a dict, such as {"text": …}.'
                raise BadInputError(f"Row {number:,} is a {type(row).__name__}", hint)
            try:
                out.write(encode(row) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                raise BadInputError(
                    f"Row {number:,} has no JSON form: {error}", "Convert or drop that column."
                ) from None
    return file


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "isoformat"):  # arrays, tensors and their scalars; dates
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")


def _write_tables(tables: Iterable[Any], folder: Path) -> Path:
    import pyarrow as pa

    rest = iter(tables)
    if (first := next(rest, None)) is None:
        return _write_lines([], folder)
    with pa.ipc.new_stream(str(file := folder / "rows.arrow"), first.schema) as out:
        out.write_table(first)
        for table in rest:
            out.write_table(table)
    return file
