"""A slice with `task`: the evaluator makes its rows, from stored copies of the dataset repos that the task reads.

Of a repo only the files of the task's configurations are stored, which its README lists. Nothing that the README says
can lead outside the repo, and no script is stored or run.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from artifactstore import sources
from artifactstore.globs import matching
from artifactstore.plugin import DatasetPart, RunsTasks
from artifactstore.privacy import strings_in
from artifactstore.slices.recipe import SliceRecipe
from artifactstore.slices.stored import write_rows
from artifactstore.specs.inputs import InputFiles
from artifactstore.store.blobs import read_blob
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from artifactstore.text import listed
from manifests.digest import Digest
from manifests.errors import BadInputError, about
from manifests.spec import Task

README = "README.md"

_HEADER = re.compile(r"\A\s*---\s*\n(.*?)\n---", re.DOTALL)
_SETTINGS = (README, ".huggingface.yaml", "dataset_infos.json")  # which `datasets` reads beside the data
_OUTSIDE = re.compile(r"^[/~]|:|(^|/)\.\.(/|$)")


def write_task_rows(
    store: Volume, recipe: SliceRecipe, folder: Path, evaluator: object, file: Path
) -> tuple[Task, int]:
    """Returns the task as it was recorded, and the number of its rows."""
    if not isinstance(evaluator, RunsTasks):
        raise BadInputError("`task` names a task of lm-eval", hint='Use it in a recipe with `evaluator = "lm-eval"`.')
    with InputFiles(store, quick=True) as inputs, store.scratch() as scratch:
        task, rows = evaluator.record_task(_TaskSource(store, recipe, folder, scratch, inputs))
        return task, write_rows(file, rows)


@dataclass(frozen=True)
class _TaskSource:
    """Implements `plugin.TaskSource`."""

    store: Volume
    recipe: SliceRecipe
    folder: Path
    scratch: Path
    inputs: InputFiles

    def datasets(self, wanted: Mapping[str, Sequence[DatasetPart]]) -> dict[str, Digest]:
        found = {}
        for repo, parts in sorted(wanted.items()):
            with about(f"The dataset {repo}"):
                found[repo] = self._stored(self._place(repo, parts, list(wanted)), repo, parts)
        return found

    def files(self, artifact: Digest) -> Path:
        return self.inputs.folder(artifact)

    def _place(self, repo: str, parts: Sequence[DatasetPart], repos: Sequence[str]) -> str:
        if not self.recipe.source:
            if "/" not in repo:
                raise BadInputError("lm-eval names it without its owner", "Set `source` to hf://datasets/OWNER/NAME.")
            revision = next(filter(None, (part.revision for part in parts)), None)
            return f"hf://datasets/{repo}" + (f"@{revision}" if revision else "")
        source = sources.Source.parse(self.recipe.source, self.folder)
        if len(repos) > 1 and not (source.scheme == "path" and (source.path / repo).is_dir()):
            hint = f"Make `source` a folder with a copy of each, as in {source.text}/{repo}, or leave it out."
            raise BadInputError(f"it is not in {source.text}, and the task reads {listed(sorted(repos))}", hint)
        if source.scheme == "path" and not source.path.is_dir():
            raise BadInputError(f"{source.text} is not a folder", "`source` is a copy of the repo, with its README.md.")
        return f"{source.text}/{repo}" if len(repos) > 1 else source.text

    def _stored(self, place: str, repo: str, parts: Sequence[DatasetPart]) -> Digest:
        pinned, settings = self._settings(place)
        select = partial(_needed, repo, _patterns(_configurations(settings), parts))
        return sources.bind(self.store, pinned, self.folder, select).digest

    def _settings(self, place: str) -> tuple[str, dict[str, bytes]]:
        """The place, pinned if it is on the Hub, and the files that say where the data is."""
        source = sources.Source.parse(place, self.folder)
        if source.scheme == "path":
            return place, {name: file.read_bytes() for name in _SETTINGS if (file := source.path / name).is_file()}
        if source.scheme == "store":
            entries = resolve(self.store, place).manifest.files
        else:
            from artifactstore.remote.hub.fetch import fetch

            fetched = fetch(self.store, place, lambda paths: [each for each in paths if each in _SETTINGS] or paths[:1])
            place, entries = fetched.origin or place, tuple(fetched.entries)
        return place, {each.path: read_blob(self.store, each.digest) for each in entries if each.path in _SETTINGS}


def _configurations(settings: Mapping[str, bytes]) -> list[dict[str, Any]]:
    import yaml

    header = _HEADER.match(settings.get(README, b"").decode("utf-8-sig", "replace").replace("\r\n", "\n"))
    found: dict[str, Any] = {}
    for text in (header[1] if header else "", settings.get(".huggingface.yaml", b"")):
        with suppress(yaml.YAMLError, TypeError, ValueError):  # `datasets` will say what is wrong with it
            found |= yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    configurations = found.get("configs")
    return [each for each in configurations if isinstance(each, dict)] if isinstance(configurations, list) else []


def _patterns(configurations: Sequence[dict[str, Any]], parts: Sequence[DatasetPart]) -> list[str] | None:
    """None where they cannot be told, and every file is needed."""
    for path in strings_in([[each.get("data_files"), each.get("data_dir")] for each in configurations]):
        if _OUTSIDE.search(path):
            raise BadInputError(f"its README names {path!r:.100}, which is outside the repo", "Use another copy.")
    patterns: list[str] = []
    for part in parts:
        named = [each for each in configurations if _is_meant(each, part.configuration, len(configurations))]
        if part.data_files:
            patterns += _paths(part.data_files)
        # `datasets` learns the format from the files of the first configuration, whichever is asked for.
        elif named and all("data_files" in each and "data_dir" not in each for each in (configurations[0], *named)):
            patterns += [path for each in (configurations[0], *named) for path in _paths(each["data_files"])]
        else:
            return None
    return patterns


def _is_meant(configuration: dict[str, Any], name: str | None, among: int) -> bool:
    own = configuration.get("config_name")
    return own == name if name else among == 1 or own == "default" or bool(configuration.get("default"))


def _paths(data_files: Any) -> Iterator[str]:
    """They are given as a path, a list, a table by split, or a list of tables with `split` and `path`."""
    if isinstance(data_files, str):
        yield posixpath.normpath(data_files)
    elif isinstance(data_files, dict) and "split" in data_files:
        yield from _paths(data_files.get("path"))
    elif isinstance(data_files, dict | list):
        for each in data_files.values() if isinstance(data_files, dict) else data_files:
            yield from _paths(each)


def _needed(repo: str, patterns: Sequence[str] | None, paths: Sequence[str]) -> list[str]:
    if (script := f"{repo.rpartition('/')[2]}.py") in paths:
        hint = "Set `source` to a copy that holds the data as files, such as Parquet."
        raise BadInputError(f"it is made by the script {script}, which is not run", hint)
    if patterns is None:
        return [path for path in paths if not path.endswith(".py")]
    return [
        *(path for path in paths if path in _SETTINGS),
        *(p for each in set(patterns) for p in matching(each, paths)),
    ]
