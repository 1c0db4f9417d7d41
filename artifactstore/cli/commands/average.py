"""`artstore average`."""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref


@click.command("average")
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--ema", type=float, metavar="ALPHA", help="Weight each by ALPHA and the average before it by 1 - ALPHA.")
@click.option("--name", help="A name for the average.")
@pass_app
def command(app: App, refs: tuple[str, ...], ema: float | None, name: str | None) -> None:
    """Store the mean or exponential average of checkpoints.

    The average is float32 and has the checkpoints as its parents. With --ema, give them oldest first.

    \b
    Example:
      artstore average run@v8 run@v9 run@v10 --name run-mean
    """
    artifact = app.store().average(refs, ema=ema, name=name)
    app.report(
        {"digest": artifact.digest, "parents": artifact.parents, "facts": artifact.facts}, lambda: [artifact.digest]
    )
