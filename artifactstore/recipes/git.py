"""The commit that a recipe's folder is at. A repository may be anybody's, so nothing that its config names is run."""

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from manifests.run import GitState

_TIMEOUT = 10  # seconds for each command

_FAILURES = (OSError, subprocess.SubprocessError)
_NOTHING_RUNS = {"core.fsmonitor": "", "core.hooksPath": os.devnull}
_NO_FILTER = {"clean": "", "smudge": "", "process": "", "required": "false"}
_ENVIRONMENT = {"GIT_OPTIONAL_LOCKS": "0", "GIT_ALLOW_PROTOCOL": "none"}  # so it writes no index and fetches nothing


def git_state(folder: Path, recipe: Path | None) -> GitState | None:
    """None outside a repository, before its first commit, or where git is missing or refuses."""
    folder = folder.resolve()
    if not any(os.path.lexists(each / ".git") for each in (folder, *folder.parents)):
        return None
    try:
        commit = _git(folder, {}, "rev-parse", "--verify", "HEAD").strip()
    except _FAILURES:
        return None
    with suppress(*_FAILURES):
        return GitState(commit, _is_clean(folder, recipe))
    return GitState(commit, None)


def _is_clean(folder: Path, recipe: Path | None) -> bool:
    """Untracked files do not count, since specs, reports and checkpoints are such. An untracked recipe does."""
    if recipe and not _git(folder, {}, "--literal-pathspecs", "ls-files", "--", recipe.name):
        return False
    keys = _git(folder, {}, "config", "--list", "--name-only", "--null").split("\0")
    filters = {key.rpartition(".")[0] for key in keys if key.startswith("filter.")}
    unfiltered = {f"{name}.{key}": value for name in filters for key, value in _NO_FILTER.items()}
    # A submodule has a config of its own, so only its commit is looked at.
    options = ("--porcelain", "--untracked-files=no", "--ignore-submodules=dirty", "--no-renames")
    return not _git(folder, unfiltered, "status", *options)


def _git(folder: Path, config: Mapping[str, str], *arguments: str) -> str:
    settings = {**_NOTHING_RUNS, **config}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | _ENVIRONMENT
    environment["GIT_CONFIG_COUNT"] = str(len(settings))
    for number, (key, value) in enumerate(settings.items()):
        environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    # A git before 2.31 passes over these variables, and refuses this option of the same release.
    command = ["git", "--config-env=artstore.settings=GIT_CONFIG_COUNT", "-C", str(folder), *arguments]
    done = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_TIMEOUT, check=True)
    return os.fsdecode(done.stdout)
