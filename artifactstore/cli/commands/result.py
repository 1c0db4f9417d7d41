"""`artstore result`"""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_spec


@click.command("result")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def command(app: App, spec: str) -> None:
    """Print a spec's sealed result.

    Exits 5 if its gate is not met.

    \b
    Example:
      artstore result spec.json --json
    """
    from artifactstore.cli.results import show_result

    sealed = app.store().result(spec)
    show_result(app, sealed)
    sealed.require_gate_met()
