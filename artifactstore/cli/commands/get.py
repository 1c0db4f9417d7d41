"""`artstore get`."""

from pathlib import Path

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.store.specs import artifact_or_result
from artifactstore.text import count, size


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
    artifact = artifact_or_result(app.store(), ref)
    artifact.get(dest)
    files, total = len(artifact.manifest.files), artifact.manifest.size
    app.say(f"Wrote {count(files, 'file')} ({size(total)}) to {dest}")
    app.report({"digest": artifact.digest, "folder": str(dest), "file_count": files, "size": total}, list)
