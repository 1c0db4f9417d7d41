"""The commands for a first run: `demo` and `init`."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from artifactstore import Store
from artifactstore.cli.app import App, pass_app
from manifests.errors import ArtstoreError, BadInputError

_KEY = "throwaway.key"


@click.command("demo")
@click.argument("folder", required=False, type=click.Path(path_type=Path))
@click.option("--no-run", is_flag=True, help="Only make the models, the text, a recipe and an empty store.")
@pass_app
def demo_command(app: App, folder: Path | None, no_run: bool) -> None:
    """Train two tiny models and compare them, offline.

    It works in FOLDER, or in a new temporary folder, and touches neither your store nor your key.

    \b
    Example:
      artstore demo my-first-run
    """
    folder = _fresh(folder)
    app.say(f"Training two tiny models on Python's reference manual, in {folder}")
    from artifactstore.cli.demo_inputs import RECIPE, make_inputs

    make_inputs(folder)
    # A store of its own, so that commands run here do not find one in a folder above.
    store = Store(folder / ".artstore")
    if no_run:
        made = f"Wrote the models short and long, held-out.jsonl and artstore.toml in {folder}"
        app.report({"folder": str(folder)}, lambda: [made])
        return
    store.keys.new(folder / _KEY)
    for line in ("", "$ cat artstore.toml", *RECIPE.splitlines()):
        app.say(line)
    _run(app, folder, "prepare")
    _run(app, folder, "approve", "spec.json", "--yes")
    _run(app, folder, "eval", "--worker", is_result=not app.json)
    if app.json:
        _run(app, folder, "result", "spec.json", "--json", is_result=True)
    app.say("")
    app.say(f"To go on from here: cd {shlex.quote(str(folder))} && export ARTSTORE_DIR=.artstore ARTSTORE_KEY={_KEY}")


def _fresh(folder: Path | None) -> Path:
    if folder is None:
        return Path(tempfile.mkdtemp(prefix="artstore-demo-"))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInputError(f"{folder} is already in use", hint="Name a new or empty folder, or none.")
    return folder.absolute()


def _run(app: App, folder: Path, *arguments: str, is_result: bool = False) -> None:
    shown = shlex.join(["artstore", *arguments])
    app.say("")
    app.say(f"$ {shown}")
    own = {"ARTSTORE_DIR": str(folder / ".artstore"), "ARTSTORE_KEY": str(folder / _KEY), "HF_HUB_OFFLINE": "1"}
    narration = subprocess.DEVNULL if app.quiet else sys.stderr
    done = subprocess.run(
        [sys.executable, "-P", "-m", "artifactstore", *arguments, *(["--quiet"] if app.quiet else [])],
        cwd=folder,
        env=os.environ | own,
        stdout=None if is_result else narration,
    )
    if done.returncode:
        raise ArtstoreError(f"`{shown}` ended with exit code {done.returncode}", hint=f"Its files are in {folder}.")


@click.command("init")
@click.argument("evaluator", default="matched-nll")
@pass_app
def init_command(app: App, evaluator: str) -> None:
    """Write a commented recipe, artstore.toml, to start from.

    EVALUATOR is matched-nll unless given.

    \b
    Example:
      artstore init activations
    """
    recipe = app.store.init(evaluator)
    app.report({"recipe": str(recipe), "evaluator": evaluator}, lambda: [f"Wrote {recipe}"])
    app.say("Next: name your models and data in it, then run `artstore prepare`.")
