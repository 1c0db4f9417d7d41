"""`artstore show`."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import click
import msgspec

from artifactstore import Store
from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.cli.layout import table
from artifactstore.cli.summaries import artifact_summary, spec_summary
from artifactstore.store import names, specs
from artifactstore.store.artifact import Artifact
from artifactstore.store.catalogue import has_artifact
from artifactstore.text import count, size
from manifests.artifact import Entry
from manifests.digest import short, to_hex

FILES_SHOWN = 40
_POSITIVE = click.IntRange(min=1)
_SUM_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})

Field = tuple[str, Any]


@click.command("show")
@click.argument("ref", shell_complete=complete_ref)
@click.option("--sha256sums", is_flag=True, help="Print only what `sha256sum -c` reads.")
@click.option("--tokenizer", metavar="SOURCE", help="For a slice: count its tokens with this folder, ref or hf://.")
@click.option("--seq-len", type=_POSITIVE, metavar="N", help="For a slice: the tokens in a training sequence.")
@click.option("--batch", type=_POSITIVE, metavar="N", help="For a slice: the sequences in a batch, over all devices.")
@click.option("--accumulate", type=_POSITIVE, metavar="N", help="For a slice: the batches in an optimizer step.")
@pass_app
def command(app: App, /, ref: str, sha256sums: bool, **measuring: Any) -> None:
    """Describe an artifact or a spec.

    \b
    Example:
      artstore show best@v2
    """
    store = app.store()
    if sha256sums:
        _print_sums(app, specs.artifact_or_result(store, ref))
    elif has_artifact(store, digest := specs.identify(store, ref)):
        _show_artifact(app, store, store.resolve(digest), ref, measuring)
    else:
        summary = spec_summary(store, specs.find_spec(store, ref))
        app.report(summary, lambda: _aligned(summary.items()))


def _show_artifact(app: App, store: Store, artifact: Artifact, ref: str, measuring: dict[str, Any]) -> None:
    labels, history = names.labels(store), store.history(ref)
    summary = artifact_summary(artifact, labels.get(artifact.digest, []))
    details = summary | {"history": history, "files": artifact.manifest.files}
    fields = {field: summary[field] for field in ("digest", "kind", "names")} | artifact.facts
    fields["made from"] = [" ".join([short(parent), *labels.get(parent, [])[:1]]) for parent in artifact.parents]
    fields["origin"] = artifact.origins
    fields["history"] = [f"v{number} {short(digest)}" for number, digest in enumerate(history, start=1)]
    if any(measuring.values()):
        from artifactstore.slices.measure import measure

        measured = measure(store, artifact, **measuring)
        details |= msgspec.to_builtins(measured)
        fields.update(measured.lines())
    absent = ", only named here" if artifact.only_named else ""
    fields["size"] = f"{size(summary['size'])} in {count(summary['file_count'], 'file')}{absent}"
    app.report(details, lambda: [*_aligned(fields.items()), "", *_file_lines(artifact.manifest.files)])


def _aligned(fields: Iterable[Field]) -> list[str]:
    shown = [(label.replace("_", " "), text) for label, value in fields if (text := _text(value))]
    width = max(len(label) for label, _ in shown)
    return [f"{label.ljust(width)}  {text}" for label, text in shown]


def _text(value: Any) -> str:
    match value:
        case None:
            return ""
        case list() | tuple():
            return ", ".join(map(_text, value))
        case dict():
            return json.dumps(value, ensure_ascii=False) if value else ""
        case int() if not isinstance(value, bool):
            return f"{value:,}"
    return str(value)


def _file_lines(files: tuple[Entry, ...]) -> Iterator[str]:
    rows = ((short(entry.digest), size(entry.size), entry.path) for entry in files[:FILES_SHOWN])
    yield from table(("BLOB", "SIZE", "PATH"), rows, right=["SIZE"])
    if len(files) > FILES_SHOWN:
        yield f"and {len(files) - FILES_SHOWN:,} more, which --json and --sha256sums list"


def _print_sums(app: App, artifact: Artifact) -> None:
    lines = []
    for entry in artifact.manifest.files:
        escaped = entry.path.translate(_SUM_ESCAPES)
        flag = "\\" if escaped != entry.path else ""
        lines.append(f"{flag}{to_hex(entry.digest)}  {'./-' if escaped == '-' else escaped}")
    if app.json or os.isatty(1):
        app.report(
            {entry.path: to_hex(entry.digest) for entry in artifact.manifest.files}, lambda: lines, verbatim=True
        )
    else:  # a program needs the exact names, even those that would steer a terminal
        click.echo("".join(line + "\n" for line in lines).encode(), nl=False)
