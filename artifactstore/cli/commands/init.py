"""`artstore init`"""

from pathlib import Path

import click

from artifactstore.api import DEFAULT_RECIPE
from artifactstore.cli.app import App, pass_app
from manifests.errors import BadInputError


@click.command("init")
@click.argument("evaluator", default="matched-nll")
@pass_app
def command(app: App, evaluator: str) -> None:
    """Write a commented recipe, artstore.toml, to start from.

    EVALUATOR is matched-nll unless given.

    \b
    Example:
      artstore init activations
    """
    from artifactstore.runs.starter import starter_recipe

    text = starter_recipe(evaluator)
    try:
        with Path(DEFAULT_RECIPE).open("x", encoding="utf-8") as recipe:
            recipe.write(text)
    except FileExistsError:
        raise BadInputError(f"{DEFAULT_RECIPE} exists already", hint="Edit it, then run `artstore prepare`.") from None
    app.report({"recipe": DEFAULT_RECIPE, "evaluator": evaluator}, lambda: [f"Wrote {DEFAULT_RECIPE}"])
    app.say("Next: name your models and data in it, then run `artstore prepare`.")
