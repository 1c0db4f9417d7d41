"""Finds a task, group or tag among lm-eval's own YAML files, and refuses what must not run. Nothing of it is imported.

lm-eval parses all its 14,000 files to find one name. Here only those are parsed that hold the name, or that include a
file which does. They are read in lm-eval's order, so that a name which stands twice means the same in both.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from artifactstore.extras import require_extra
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError, suggest

Config = dict[str, Any]

_INCLUDE = re.compile(rb"""^["']?include["']?:[\s-]*["']?([^\s"']+)""", re.MULTILINE)
_NAME = re.compile(r"[\w.+()-]+")
_NOT_YAML = (".py", ".pyc", ".md", ".sh", ".json")
_LOCAL_FORMATS = ("csv", "json", "parquet", "text")
_ANOTHER = "Choose another task. `lm_eval ls tasks` lists them."


class _Function(str):
    """What `!function` names, as the path of its module."""


@dataclass
class _Entry:
    file: str | None  # a tag has none
    members: set[str] = field(default_factory=set)  # of a tag


@dataclass(frozen=True)
class Selection:
    """All that one name stands for."""

    tasks: dict[str, Config]
    files: dict[str, Digest]  # its YAML and the Python beside it, by path within lm-eval's folder of tasks


def tasks_folder() -> Path:
    require_extra("lm-eval", "lm_eval", "The evaluator `lm-eval`")
    found = find_spec("lm_eval")
    assert found and found.origin
    return Path(found.origin).with_name("tasks")


class Catalogue:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parsed: dict[str, Config] = {}
        self._entries: dict[str, _Entry | None] = {}

    def select(self, name: str) -> Selection:
        self._look_up([name])
        if self._entries[name] is None:
            known = self._index(self._texts)
            hint = suggest(name, known) if _NAME.fullmatch(name) else ""
            raise BadInputError(
                f"The installed lm-eval has no task, group or tag `{name}`",
                hint if hint.startswith("Did") else "Name one for each slice. `lm_eval ls tasks` lists them.",
            )
        tasks: dict[str, Config] = {}
        files: set[str] = set()
        self._add(name, {}, tasks, files)
        for task, config in tasks.items():
            if reason := _why_refused(config):
                within = "" if task == name else f", in `{name}`,"
                raise BadInputError(f"The task `{task}`{within} is not run: it {reason}", _ANOTHER)
        return Selection(tasks, self._hashed(files))

    def _add(self, name: str, overrides: Config, tasks: dict[str, Config], files: set[str]) -> None:
        entry = self._entries[name]
        if entry is None:  # a group may define a task in its own file
            tasks[name or "(unnamed)"] = overrides
        elif entry.file is None:
            self._add_members(sorted(entry.members), overrides, tasks, files)
        else:
            files.update(self._with_includes(entry.file))
            config = self._config(entry.file)
            if _kind(config) == "group":
                self._add_members(config["task"], _for_members(config) | overrides, tasks, files)
            else:
                tasks[name] = config | overrides

    def _add_members(self, members: list[Any], overrides: Config, tasks: dict[str, Config], files: set[str]) -> None:
        items: list[Config] = [{"task": ""} | each if isinstance(each, dict) else {"task": each} for each in members]
        self._look_up([each.get("group") or each["task"] for each in items])
        for item in items:
            name, own = item.get("group") or item["task"], _for_members(item)
            if "group" in item and self._entries[name] is None:
                self._add_members(item["task"], own | overrides, tasks, files)
            else:
                self._add(name, overrides | own, tasks, files)

    def _look_up(self, names: Collection[str]) -> None:
        if wanted := [name for name in names if name not in self._entries]:
            words = b"|".join(re.escape(name.encode()) for name in wanted)
            pattern = re.compile(rb"""[\s"'\[,](?:%s)(?![\w-])""" % words)
            starts = {name[:4].encode() for name in wanted}  # far quicker to rule out than the pattern
            likely = {file: text for start in starts for file, text in self._texts.items() if start in text}
            holding = [file for file, text in likely.items() if pattern.search(text)]
            for file in holding:
                holding += self._included_by.get(file, ())
            index = self._index(holding)
            self._entries |= {name: index.get(name) for name in wanted}

    def _index(self, files: Iterable[str]) -> dict[str, _Entry]:
        index: dict[str, _Entry] = {}
        for file in sorted({each for each in files if each.endswith(".yaml")}):
            try:
                config = self._config(file)
                kind = _kind(config)
                is_new = index.setdefault(config[kind], _Entry(file)).file == file
            except (yaml.YAMLError, KeyError, TypeError):  # lm-eval passes over these too
                continue
            for tag in _listed(config.get("tag")) if is_new and kind == "task" else ():
                index.setdefault(tag, _Entry(None)).members.add(config["task"])
        return index

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        """Included files have any name at all."""
        texts, start = {}, len(str(self._folder)) + 1
        for folder, _, names in os.walk(self._folder):
            for path in (f"{folder}/{name}" for name in names if not name.endswith(_NOT_YAML)):
                with open(path, "rb", buffering=0) as file:
                    texts[path[start:]] = file.readall()
        return texts

    @cached_property
    def _included_by(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for file, text in self._texts.items():
            if included := b"include" in text and _INCLUDE.search(text):
                found[_beside(file, included[1].decode())].append(file)
        return found

    def _own(self, file: str) -> Config:
        if file not in self._parsed:
            loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
            loader.add_constructor("!function", lambda _, node: _Function(_beside(file, _module_of(node.value))))
            self._parsed[file] = {**yaml.load(self._texts[file], loader)}
        return self._parsed[file]

    def _with_includes(self, file: str) -> list[str]:
        """In the order in which they apply."""
        included = (_beside(file, each) for each in _listed(self._own(file).get("include")))
        return [*(each for other in included for each in self._with_includes(other)), file]

    def _config(self, file: str) -> Config:
        return {key: value for each in self._with_includes(file) for key, value in self._own(each).items()}

    def _hashed(self, files: set[str]) -> dict[str, Digest]:
        """A function may import its neighbours, so they count too."""
        folders = {os.path.dirname(each) for file in files for each in _functions_in(self._own(file))}
        code = {f"{folder}/{each.name}" for folder in folders for each in (self._folder / folder).glob("*.py")}
        return {file: digest_of((self._folder / file).read_bytes()) for file in sorted(files | code)}


def _kind(config: Config) -> str:
    return "group" if "group" in config and "class" not in config else "task"


def _for_members(group: Config) -> Config:
    own = ("group", "group_alias", "task", "aggregate_metric_list", "metadata")
    return {key: value for key, value in group.items() if key not in own}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _beside(file: str, name: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(file), name))


def _module_of(function: str) -> str:
    return function.rpartition(".")[0].replace(".", "/") + ".py"


def _functions_in(value: Any) -> Iterator[str]:
    if isinstance(value, _Function):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _functions_in(each)


def _why_refused(config: Config) -> str | None:
    if config.get("unsafe_code", False) is not False:
        return "runs the code that a model writes"
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        return "needs images or audio"
    if config.get("use_prompt"):
        return "takes its prompts from another package, which is not pinned"
    if "class" in config or config.get("custom_dataset"):
        return "loads its data with code of its own, which cannot be pinned"
    if config.get("dataset_path") in (None, "", *_LOCAL_FORMATS):
        return "reads files that are not in a dataset repo, which cannot be pinned"
    if any(metric.get("hf_evaluate") for metric in config.get("metric_list") or ()):
        return "has a metric whose code would be downloaded"
    if (config.get("generation_kwargs") or {}).get("num_beams", 1) > 1:
        return "needs beam search"
    return None
