"""`artstore logs`"""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_spec


@click.command("logs")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def command(app: App, spec: str) -> None:
    """Print the log of every attempt at a spec.

    \b
    Example:
      artstore logs spec.json
    """
    from artifactstore.runs.logs import logs

    store = app.store()
    found = logs(store, store.spec(spec))
    app.report(
        found, lambda: (line for log in found for line in [log.title, *(f"  {each}" for each in log.text.splitlines())])
    )
    if not found:
        app.say("Nothing has run yet; `artstore status` says what it waits for.")
