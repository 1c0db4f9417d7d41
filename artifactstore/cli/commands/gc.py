"""`artstore gc`."""

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.text import count, size


@click.command("gc")
@click.option("--dry-run", "-n", is_flag=True, help="Say what would be freed, and write nothing.")
@pass_app
def command(app: App, dry_run: bool) -> None:
    """Free what was removed, and what crashes left behind.

    It is safe to start beside writers and runs.

    \b
    Example:
      artstore gc --dry-run
    """
    freed = app.store().gc(dry_run=dry_run)
    amounts = {
        "blob": freed.blobs,
        "unneeded artifact": len(freed.artifacts),
        "chunk folder": freed.cells,
        "leftover": freed.leftovers,
    }
    what = ", ".join(count(amount, noun) for noun, amount in amounts.items() if amount)
    line = f"{'Would free' if dry_run else 'Freed'} {size(freed.bytes)}: {what}" if what else "Nothing to free"
    app.report(freed, lambda: [line])
