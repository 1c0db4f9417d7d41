"""`artstore revoke`"""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_spec
from manifests.digest import short


@click.command("revoke")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def command(app: App, spec: str) -> None:
    """Withdraw a spec's approval, and stop it if it is running.

    Finished work is kept, and a sealed result stays valid.

    \b
    Example:
      artstore revoke spec.json
    """
    store = app.store()
    document = store.spec(spec)
    store.revoke(document)
    app.report({"spec": document.digest}, lambda: [f"Revoked the approval of spec {short(document.digest)}"])
