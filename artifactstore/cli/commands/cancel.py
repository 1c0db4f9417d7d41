"""`artstore cancel`"""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_spec
from manifests.digest import short


@click.command("cancel")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def command(app: App, spec: str) -> None:
    """Stop a spec's workers on every machine, and its Slurm jobs.

    Its approval and finished work are kept.

    \b
    Example:
      artstore cancel spec.json
    """
    store = app.store()
    document = store.spec(spec)
    store.cancel(document)
    app.report({"spec": document.digest}, lambda: [f"Cancelled spec {short(document.digest)}"])
    app.say(f"Its workers stop within seconds. To go on later: artstore eval {short(document.digest)}")
