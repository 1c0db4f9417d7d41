"""`artstore rm`."""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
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
    removed = app.store().rm(*refs, dry_run=dry_run)
    verb = "Would remove" if dry_run else "Removed"
    app.report({"removed": removed, "dry_run": dry_run}, lambda: (f"{verb} {short(digest)}" for digest in removed))
    if not dry_run:
        app.say("`artstore gc` frees the space.")
