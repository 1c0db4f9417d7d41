"""`artstore add`."""

import os

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.cli.summaries import artifact_summary, gist
from artifactstore.text import count, size
from manifests.errors import BadInputError


@click.command("add")
@click.argument("source", type=click.Path(readable=False))
@click.option("--name", metavar="NAME", help="Make it this name's newest version.")
@click.option(
    "--parent", "parents", metavar="REF", multiple=True, shell_complete=complete_ref, help="What it was made from."
)
@pass_app
def command(app: App, source: str, name: str | None, parents: tuple[str, ...]) -> None:
    """Store a file, a folder or an hf:// address, and print its digest.

    \b
    Example:
      artstore add runs/step-9000 --name best --parent base
    """
    if not source.startswith("hf://") and not os.path.exists(source):  # before a store is made
        hint = "Check the path. For the Hub, write hf://[datasets/]ORG/REPO."
        raise BadInputError(f"{source} does not exist", hint=hint)
    store = app.store(create=True)
    artifact = store.add(source, name=name, parents=parents)
    summary = artifact_summary(artifact, [name] if name else [])
    details = [artifact.kind, gist(summary), count(summary["file_count"], "file"), size(summary["size"])]
    version = f" as {name}@v{len(store.history(name))}" if name else ""
    app.say(f"Stored{version}: {', '.join(filter(None, details))}")
    app.report(summary, lambda: [artifact.digest])
