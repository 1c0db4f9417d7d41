"""`artstore rm`."""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.store.specs import is_sealed, stored_specs
from manifests.digest import short


@click.command("rm")
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--dry-run", "-n", is_flag=True, help="Make the same checks, and remove nothing.")
@pass_app
def command(app: App, refs: tuple[str, ...], dry_run: bool) -> None:
    """Remove artifacts or specs that nothing else needs.

    A spec takes its approvals, logs and result with it.

    \b
    Example:
      artstore rm best@v1 && artstore gc
    """
    store = app.store()
    finished = {spec for spec in stored_specs(store) if is_sealed(store, spec)}
    removed = store.rm(*refs, dry_run=dry_run)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {short(digest)}{', with its result' if digest in finished else ''}" for digest in removed]
    app.report({"removed": removed, "dry_run": dry_run}, lambda: lines)
    if not dry_run:
        app.say("`artstore gc` frees the space.")
