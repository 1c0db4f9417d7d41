"""The recipe that the arguments of `compare` stand for, as a dict.

This only finds and names things. The recipe's own reader judges every key, so `compare` knows all that a recipe knows.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from artifactstore.checkpoints.files import adapter_weights
from artifactstore.globs import has_wildcard
from artifactstore.in_memory import InMemory, each_source, in_memory, is_written, plain
from artifactstore.models.lineage import Ancestry, has_weights_of
from artifactstore.models.recipe import ModelRecipe
from artifactstore.models.standard import Standardiser, find_adapter, find_checkpoint
from artifactstore.recipes.prepare import BASELINE, BoundInputs, PreparedSpec, prepare
from artifactstore.recipes.recipe import read_recipe
from artifactstore.recipes.repeats import Repeat
from artifactstore.recipes.saving import require_savable, save_recipe
from artifactstore.slices.peek import first_columns
from artifactstore.slices.texts import PREFERENCES
from artifactstore.slices.where import find_column
from artifactstore.sources import Source
from artifactstore.store import names
from artifactstore.store.artifacts import Artifact
from artifactstore.store.refs import digest_start, is_every_version, resolve
from artifactstore.store.volume import Volume
from manifests.digest import PREFIX, Digest, short
from manifests.errors import BadInputError, about
from manifests.spec import SpecDocument

_HUB_ID = re.compile(r"\w[\w.-]*/\w.*", re.ASCII)
_SOURCE_KEYS = ("source", "adapter", "base", "tokenizer", "config")
_LONGEST_NAME = 60

Table = dict[str, Any]


@dataclass(frozen=True)
class Arguments:
    models: Sequence[Any]
    data: Any = ()
    task: str | Sequence[str] = ()
    evaluator: str | None = None
    tokenizer: Any = None
    params: Mapping[str, Any] | None = None
    settings: Mapping[str, Any] | None = None
    gate: Mapping[str, Any] | None = None
    budget: str | None = None
    title: str | None = None
    slice_keys: Mapping[str, Any] = field(default_factory=dict)


def require_present(store: Volume | None, asked: Arguments, save: Path | None) -> None:
    """All that can be checked before a store is made or a model is downloaded."""
    if save:
        require_savable(save)
    if not (slices := _slices(store, asked)):
        raise BadInputError("There is nothing to compare the models on", hint="Give `data` or `task`.")
    if len({"task" in table for table in slices.values()}) > 1:
        hint = (
            "Compare twice, once with only `data` and once with only `task`. The models are stored once. "
            "If the data is a copy of the task's dataset, name it in the task, as in arc_easy=FOLDER."
        )
        raise BadInputError("A comparison has one evaluator, and tasks and your own rows need different ones", hint)
    _models(store, asked)


def prepare_comparison(
    store: Volume, asked: Arguments, save: Path | None, head_start: Callable[[], None]
) -> PreparedSpec:
    """`head_start` is called once it is likely that a process with torch will be needed."""

    def before_plan(inputs: BoundInputs) -> SpecDocument | None:
        finished = repeat.finished_spec(inputs)
        if not finished and "torch" in inputs.evaluator.libraries:
            head_start()
        return finished

    with in_memory(store) as memory:
        repeat = Repeat(store, recipe := _recipe(store, memory, asked))
        prepared = prepare(store, read_recipe(recipe), before_plan)
        if save:
            save_recipe(save, memory.with_rows_stored(recipe))
    repeat.remember(prepared.document.digest)
    return prepared


def _recipe(store: Volume, memory: InMemory, asked: Arguments) -> Table:
    slices = memory.slices(_slices(store, asked))
    models = memory.models(_models(store, asked), asked.tokenizer)
    for name, table in models.items():
        with about(f"Model `{name}`"):
            models[name] = _with_adapter_and_base(store, table, None if name == BASELINE else models[BASELINE])
    recipe = {
        "title": asked.title,
        "evaluator": asked.evaluator or _evaluator(store, slices, asked.params or {}),
        "models": {name: table["source"] if list(table) == ["source"] else table for name, table in models.items()},
        "slices": slices,
        "params": plain(asked.params),
        "limits": asked.budget is not None and {"budget": asked.budget},
        "gate": _gate(asked.gate or {}),
    }
    return {key: value for key, value in recipe.items() if value}


# Sources and names


def _source(store: Volume | None, given: Any, *, of_model: bool) -> Any:
    """As a recipe would write it. A name in the store may stand bare, and so may a model's Hub id."""
    if not is_written(given):
        return given
    text = plain(given)
    source = Source.parse(text)
    if source.scheme != "path" or (text and os.path.exists(source.path)):
        return text
    if source.is_glob and source.local_matches():
        return text
    if isinstance(given, str):
        # Before the store's names, which a pull may have brought from somebody else.
        may_be_on_hub = of_model and _HUB_ID.fullmatch(text) and not is_every_version(text)
        if may_be_on_hub and not os.path.isdir(text.partition("/")[0]):
            return f"hf://{text}"
        if store and (names.history(store, text.partition("@")[0]) or digest_start(text)):
            return f"store:{text}"
    elsewhere = "ORG/REPO" if of_model else "hf://datasets/ORG/REPO/PATH"
    raise BadInputError(
        f"There is no file, folder or stored name {text or repr(text)}",
        hint=f"Paths start from {Path.cwd()}. For the Hub, write {elsewhere}.",
    )


def _named(given: Sequence[Any], otherwise: str, taken: Collection[str] = ()) -> Table:
    """Each under a name from its source, with a number if that is in use. A dict gives names of its own."""
    own = [str(name) for each in given if isinstance(each, Mapping) for name in each]
    if twice := [name for name, times in Counter([*taken, *own]).items() if times > 1]:
        raise BadInputError(f"The name `{twice[0]}` is given twice", hint="Choose another.")
    used = {name.casefold() for name in (*taken, *own)}
    parts = [_parts(plain(each)) if is_written(each) else [] for each in given]
    named: Table = {}
    for each, its_parts in zip(given, parts, strict=True):
        if isinstance(each, Mapping):
            named |= {str(name): value for name, value in each.items()}
            continue
        name = stem = _distinct_suffix(its_parts, parts) or otherwise
        numbers = itertools.count(2)
        while name.casefold() in used:
            name = f"{stem}-{next(numbers)}"
        used.add(name.casefold())
        named[name] = each
    return named


def _distinct_suffix(parts: list[str], all_parts: Sequence[list[str]]) -> str:
    """As many of the last parts as tell a source from the others, in characters that any name may have."""
    others = [other for other in all_parts if other != parts]
    ends = (parts[-size:] for size in range(1, len(parts)))
    end = next((end for end in ends if all(other[-len(end) :] != end for other in others)), parts)
    return re.sub(r"[^\w.+=@-]+", "-", "-".join(end))[-_LONGEST_NAME:].strip("._+=@-")


def _parts(text: str) -> list[str]:
    """What a source may be named after: its folders and its file, up to the first wildcard."""
    if text.startswith(PREFIX):
        return [short(Digest(text))]
    text = re.sub(r"^store:|^hf://", "", re.sub(r"@[0-9a-f]{40}|@\*$", "", text))
    path = PurePosixPath(text)
    if not os.path.isdir(text):
        path = PurePosixPath(re.sub(r"(\.[a-z]+)(\.(gz|zstd?|bz2|xz))?$", "", text))
    parts = [part for part in path.parts if part not in ("/", "..")]
    return parts[: next((at for at, part in enumerate(parts) if has_wildcard(part)), None)]


# Models


def _models(store: Volume | None, asked: Arguments) -> dict[str, Table]:
    baseline, *candidates = asked.models
    given = {BASELINE: baseline} | _named(candidates, "candidate", taken=[BASELINE])
    models = {name: dict(each) if isinstance(each, Mapping) else {"source": each} for name, each in given.items()}
    for name, keys in _settings(asked.settings or {}):
        is_whole = not {"source", "adapter"}.isdisjoint(keys)
        models.setdefault(name, {} if is_whole else {"like": BASELINE}).update(keys)
    for name, table in models.items():
        for key in _SOURCE_KEYS:
            if key in table and not (key != "source" and isinstance(table[key], str) and table[key] in models):
                with about(f"Model `{name}`"):
                    table[key] = _source(store, table[key], of_model=True)
    return models


def _settings(settings: Mapping[str, Any]) -> list[tuple[str, Table]]:
    """By model. Its name may have dots, so `MODEL.KEY` is cut before the first part that is a model's key."""
    tables: dict[str, Table] = {}
    for written, value in settings.items():
        parts = written.split(".")
        cut = next((at for at, part in enumerate(parts) if at and part in ModelRecipe.__struct_fields__), None)
        if cut is None and isinstance(value, Mapping):
            tables.setdefault(written, {}).update(value)
            continue
        if len(parts) == 1:
            raise BadInputError(f"`{written}` does not say which model it is for", hint=f"Write MODEL.{written}.")
        name, (*outer, key) = ".".join(parts[: cut or -1]), parts[cut or -1 :]
        table = tables.setdefault(name, {})
        for each in outer:
            table[each] = dict(table[each]) if isinstance(table.get(each), Mapping) else {}
            table = table[each]
        table[key] = value
    return list(tables.items())


def _with_adapter_and_base(store: Volume, table: Table, baseline: Table | None) -> Table:
    """With what only its files can say: that it is an adapter, and on which base."""
    table = dict(table)
    if isinstance(table.get("source"), str):
        source, files = _pinned_with_files(store, Source.parse(table.pop("source")))
        table = {"adapter" if adapter_weights(files) else "source": source} | table
    if isinstance(table.get("adapter"), str) and "base" not in table:
        table["base"] = _base_of(store, table["adapter"], baseline)
    return table


def _pinned_with_files(store: Volume, source: Source) -> tuple[str, Collection[str]]:
    """The source, pinned so that a saved recipe stays the same, and its files' names. A pattern has one match's."""
    if source.scheme == "hub":
        from artifactstore.remote.hub.fetch import list_pinned
        from artifactstore.remote.transfer import NotFoundError

        try:
            return list_pinned(store, source.text)
        except NotFoundError as error:
            first = source.text.removeprefix("hf://").partition("/")[0]
            as_path = "" if os.path.isdir(first) else f"If you meant a path, there is no folder {first} here. "
            raise NotFoundError(error.message, as_path + error.hint) from None
    if source.scheme == "s3":
        from artifactstore.remote.s3.fetch import list_paths

        return source.text, list_paths(source.text)
    one = Source.parse(_first_match(source))
    if one.scheme == "store":
        return source.text, [entry.path for entry in resolve(store, one.text).manifest.files]
    return source.text, os.listdir(one.path) if one.path.is_dir() else []


def _first_match(source: Source) -> str:
    if source.scheme == "store":
        return source.text.removesuffix("@*")
    is_pattern = source.scheme == "path" and source.is_glob
    return next(filter(os.path.isdir, source.local_matches()), source.text) if is_pattern else source.text


def _base_of(store: Volume, source: str, baseline: Table | None) -> str:
    """The checkpoint that an adapter's lineage names, else the baseline's."""
    adapter = Standardiser(store).adapter(find_adapter(store, _first_match(Source.parse(source)), Path()))
    parents = Ancestry(store, Path()).bases(adapter)
    if baseline is None:
        if not parents:
            hint = f'Name it with `{BASELINE}.base = "{adapter.facts.get("base", "SOURCE")}"`.'
            raise BadInputError(f"{source} is an adapter, and its lineage names no base", hint)
        return parents[0].digest
    checkpoint: str = baseline.get("source") or baseline["base"]
    if parents and not _is_among(store, checkpoint, parents):
        return parents[0].digest
    return BASELINE if "source" in baseline else checkpoint


def _is_among(store: Volume, checkpoint: str, parents: Sequence[Artifact]) -> bool:
    is_several = Source.parse(checkpoint).is_glob
    return not is_several and has_weights_of(parents, find_checkpoint(store, checkpoint, Path(), as_base=True))


# Slices


def _slices(store: Volume | None, asked: Arguments) -> dict[str, Table]:
    keys = {key: value for key, value in asked.slice_keys.items() if value is not None}
    slices: dict[str, Table] = {}
    for name, given in _named(each_source(() if asked.data is None else asked.data), "data").items():
        table = keys | (dict(given) if isinstance(given, Mapping) else {"source": given})
        slices[name] = {"source": _source(store, table.pop("source", ""), of_model=False)} | table
    for written in [asked.task] if isinstance(asked.task, str) else asked.task or ():
        task, _, copy = written.partition("=")
        (name,) = _named([task], "task", taken=slices)
        slices[name] = {"task": task} | ({"source": _source(store, copy, of_model=False)} if copy else {}) | keys
    return slices


def _evaluator(store: Volume, slices: Mapping[str, Table], params: Mapping[str, Any]) -> str:
    if any("task" in table for table in slices.values()):
        return "lm-eval"
    if "extract" in params:
        return "generate"
    asking = [name for name, table in slices.items() if _has_choices(store, table)]
    if asking and (others := [name for name in slices if name not in asking]):
        raise BadInputError(
            f"The rows of {asking[0]} have choices, and those of {others[0]} have none",
            hint="Compare on each by itself, or say which `evaluator` is to read both.",
        )
    return "choice" if asking else "matched-nll"


def _has_choices(store: Volume, table: Table) -> bool:
    """Columns that are named count before those that are merely there."""
    if table.keys() & {"choices", "choice_labels", "chosen", "rejected"}:
        return True
    if probes := table.get("cross"):
        return _has_choices(store, probes if isinstance(probes, dict) else {"source": probes})
    if table.keys() & {"text", "completion", "tokens"} and "gold" not in table:
        return False
    columns = first_columns(store, table)
    return bool(find_column("choices", columns) or all(find_column(name, columns) for name in PREFERENCES))


def _gate(rules: Mapping[str, Any]) -> Table:
    """`SLICE.RULE` goes into that slice's table."""
    gate: Table = {}
    for written, limit in plain(rules).items():
        name, _, rule = ("", "", written) if isinstance(limit, dict) else written.rpartition(".")
        table = gate.setdefault(name, {}) if name else gate
        if not isinstance(table, dict) or rule in table:
            raise BadInputError(f"The gate has `{name or rule}` twice", hint="Give each RULE, or SLICE.RULE, once.")
        table[rule] = limit
    return gate
