"""`artstore ls`."""

from collections.abc import Iterator
from typing import Any, get_args

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.layout import table
from artifactstore.cli.summaries import artifact_summary, gist, spec_summary
from artifactstore.store.names import labels
from artifactstore.store.specs import load_spec, stored_specs
from artifactstore.text import count, size
from manifests.artifact import Kind
from manifests.digest import short


@click.command("ls")
@click.option("--kind", type=click.Choice([*get_args(Kind), "spec"]), help="List only this kind.")
@click.option("--name", metavar="PATTERN", help="List only the versions of names that match, such as 'run-*'.")
@pass_app
def command(app: App, kind: Any, name: str | None) -> None:
    """List artifacts and specs, with what deduplication saves.

    \b
    Example:
      artstore ls --kind checkpoint --name 'run-*'
    """
    store = app.store()
    artifacts = [] if kind == "spec" else store.ls(kind, name=name)
    specs = stored_specs(store) if kind in (None, "spec") and name is None else []
    names = labels(store)
    summaries = [artifact_summary(artifact, names.get(artifact.digest, [])) for artifact in artifacts]
    entries = [entry for artifact in artifacts if not artifact.only_named for entry in artifact.manifest.files]
    total, stored = sum(entry.size for entry in entries), sum({entry.digest: entry.size for entry in entries}.values())
    listing = {
        "artifacts": sorted(summaries, key=lambda each: (not each["names"], each["names"], each["kind"])),
        "specs": [spec_summary(store, load_spec(store, digest)) for digest in specs],
        "size": total,
        "stored": stored,
        "saved": total - stored,
    }
    app.report(listing, lambda: _lines(listing))
    if not app.json:
        app.say(f"{count(len(artifacts), 'artifact')} in {size(stored)}; deduplication saves {size(total - stored)}")


def _lines(listing: dict[str, Any]) -> Iterator[str]:
    if listing["artifacts"]:
        rows = map(_artifact_row, listing["artifacts"])
        yield from table(("DIGEST", "NAMES", "KIND", "FILES", "SIZE", "ABOUT"), rows, right=("FILES", "SIZE"))
    if listing["artifacts"] and listing["specs"]:
        yield ""
    if listing["specs"]:
        rows = map(_spec_row, listing["specs"])
        yield from table(("SPEC", "EVALUATOR", "MODELS", "SLICES", "RESULT"), rows, right=("MODELS", "SLICES"))


def _artifact_row(artifact: dict[str, Any]) -> tuple[object, ...]:
    figures = f"{artifact['file_count']:,}", size(artifact["size"])
    return short(artifact["digest"]), ", ".join(artifact["names"]), artifact["kind"], *figures, gist(artifact)


def _spec_row(spec: dict[str, Any]) -> tuple[object, ...]:
    result = short(spec["result"]) if spec["result"] else "none yet"
    return short(spec["digest"]), spec["evaluator"], len(spec["models"]), len(spec["slices"]), result
