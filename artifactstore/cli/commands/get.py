"""`artstore get`."""

from pathlib import Path

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.text import count, size
from manifests.digest import short


@click.command("get")
@click.argument("ref", shell_complete=complete_ref)
@click.argument("dest", type=click.Path(path_type=Path))
@pass_app
def command(app: App, ref: str, dest: Path) -> None:
    """Copy an artifact, or a spec's result, into a new folder.

    Every file is checked as it is copied, and nothing is overwritten.

    \b
    Example:
      artstore get best restored
    """
    artifact, pulled = app.store().to_get(ref)
    artifact.get(dest)
    files, total = len(artifact.manifest.files), artifact.manifest.size
    app.say(f"Wrote {count(files, 'file')} ({size(total)}) to {dest}")
    if pulled:
        check = f"artstore audit {short(artifact.digest)} --trust KEY.pub"
        app.say(f"This result was pulled and is not this store's own; check it with: {check}")
    written = {"digest": artifact.digest, "folder": str(dest), "file_count": files, "size": total, "pulled": pulled}
    app.report(written, list)
