"""`artstore prepare`"""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from artifactstore.api import DEFAULT_RECIPE
from artifactstore.cli.app import App, pass_app
from artifactstore.text import count
from manifests.digest import short

if TYPE_CHECKING:
    from artifactstore.runs.prepare import PreparedSpec


@click.command("prepare")
@click.argument("recipes", metavar="[RECIPE]...", nargs=-1, type=click.Path(path_type=Path))
@pass_app
def command(app: App, recipes: tuple[Path, ...]) -> None:
    """Store and check a recipe's inputs, and write its spec.

    RECIPE is artstore.toml unless given, and gives spec.json; x.toml gives x.spec.json.

    \b
    Example:
      artstore prepare sweep.toml
    """
    from artifactstore.runs.recipe import read_recipe

    recipes = recipes or (Path(DEFAULT_RECIPE),)
    for recipe in recipes:
        read_recipe(recipe)  # a mistake in any of them stops us before a store is made or filled
    store = app.store(create=True)
    written = app.report_each(_described(store.prepare(recipe)) for recipe in recipes)
    app.say(f"Next: artstore approve {shlex.join(each['file'] for each in written)}")


def _described(prepared: "PreparedSpec") -> tuple[dict[str, Any], Iterator[str]]:
    return {"spec": prepared.document.digest, "file": str(prepared.file), "changes": prepared.changes}, _lines(prepared)


def _lines(prepared: "PreparedSpec") -> Iterator[str]:
    spec = prepared.document.spec
    shape = f"{count(len(spec.models), 'model')} on " if spec.models else ""
    shape += count(len(spec.slices), "slice")
    unchanged = ", unchanged" if prepared.changes == [] else ""
    yield f"Wrote {prepared.file}: spec {short(prepared.document.digest)}, {spec.evaluator.name} of {shape}{unchanged}"
    if prepared.changes:
        yield "Changed since this recipe's last spec:"
        yield from (f"  {change}" for change in prepared.changes)
