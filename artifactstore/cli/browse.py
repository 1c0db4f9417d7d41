"""The commands that list and describe what a store holds."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

import click
import msgspec

from artifactstore import Store
from artifactstore.api import Artifact, SpecSummary, Tag
from artifactstore.cli.app import POSITIVE, App, complete_ref, pass_app
from artifactstore.cli.summary import gate_words, gist, summary_of, training
from artifactstore.terminal import table
from artifactstore.text import count, day, size
from manifests.artifact import Entry, Kind
from manifests.digest import short, to_hex
from manifests.errors import ArtstoreError
from manifests.slice_source import SOURCE, SliceSource

if TYPE_CHECKING:
    from artifactstore.api import Changes, Difference, Lineage, Relative

FILES_SHOWN = 40
_SUM_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})

Field = tuple[str, Any]


@click.command("ls")
@click.option("--kind", type=click.Choice([*get_args(Kind), "spec"]), help="List only this kind.")
@click.option("--name", metavar="PATTERN", help="List only the versions of names that match, such as 'run-*'.")
@pass_app
def ls_command(app: App, kind: Any, name: str | None) -> None:
    """List artifacts and specs, with what deduplication saves.

    \b
    Example:
      artstore ls --kind checkpoint --name 'run-*'
    """
    store = app.store
    artifacts = [] if kind == "spec" else store.ls(kind, name=name)
    names = store.names()
    summaries = [summary_of(artifact, names.get(artifact.digest, [])) for artifact in artifacts]
    entries = [entry for artifact in artifacts if not artifact.only_named for entry in artifact.manifest.files]
    sizes, packed = {entry.digest: entry.size for entry in entries}, store.packed()
    total, stored = sum(entry.size for entry in entries), sum(packed.get(blob, sizes[blob]) for blob in sizes)
    listing = {
        "artifacts": sorted(summaries, key=_place),
        "specs": store.ls("spec", name=name) if kind in (None, "spec") else [],
        "size": total,
        "stored": stored,
        "saved": total - stored,
    }
    app.report(listing, lambda: _ls_lines(listing))
    if not app.json and kind != "spec":
        means = "deduplication saves" if packed.keys().isdisjoint(sizes) else "packing and deduplication save"
        app.say(f"{count(len(artifacts), 'artifact')} in {size(stored)}; {means} {size(total - stored)}")


def _ls_lines(listing: dict[str, Any]) -> Iterator[str]:
    if listing["artifacts"]:
        rows = map(_artifact_row, listing["artifacts"])
        yield from table(("DIGEST", "NAMES", "KIND", "FILES", "SIZE", "ADDED", "ABOUT"), rows, right=("FILES", "SIZE"))
    if listing["artifacts"] and listing["specs"]:
        yield ""
    if listing["specs"]:
        rows = map(_spec_row, listing["specs"])
        header = ("SPEC", "EVALUATOR", "MODELS", "SLICES", "RESULT", "GATE", "DATE", "TITLE")
        yield from table(header, rows, right=("MODELS", "SLICES"))


def _place(artifact: dict[str, Any]) -> tuple[object, ...]:
    """A name's versions stand together and in order, and after them all what has no name, by date."""
    labels = (label.partition("@v") for label in artifact["names"])
    places = [(name, int(version) if version else math.inf) for name, _, version in labels]
    return not places, min(places, key=lambda place: place[1], default=()), artifact["kind"], artifact["added"] or ""


def _artifact_row(artifact: dict[str, Any]) -> tuple[object, ...]:
    figures = f"{artifact['file_count']:,}", size(artifact["size"]), day(artifact["added"])
    return short(artifact["digest"]), ", ".join(artifact["names"]), artifact["kind"], *figures, gist(artifact)


def _spec_row(spec: SpecSummary) -> tuple[object, ...]:
    result = short(spec.result) if spec.result else "none yet"
    work = spec.evaluator, len(spec.models), len(spec.slices)
    return short(spec.digest), *work, result, gate_words(spec.gate), day(spec.date), spec.title


@click.command("show")
@click.argument("ref", shell_complete=complete_ref)
@click.option("--sha256sums", is_flag=True, help="Print only what `sha256sum -c` reads.")
@click.option("--tokenizer", metavar="SOURCE", help="For a slice: count its tokens with this folder, ref or hf://.")
@click.option("--rows", **POSITIVE, help="For a slice: print its first rows as a model reads them, targets marked.")
@click.option("--seq-len", **POSITIVE, help="For a slice: the tokens in a training sequence.")
@click.option("--batch", **POSITIVE, help="For a slice: the sequences in a batch, over all devices.")
@click.option("--accumulate", **POSITIVE, help="For a slice: the batches in an optimizer step.")
@pass_app
def show_command(app: App, /, ref: str, sha256sums: bool, rows: int | None, **measuring: Any) -> None:
    """Describe an artifact or a spec.

    \b
    Example:
      artstore show best@v2
    """
    if sha256sums:
        _print_sums(app, app.store.files(ref).artifact)
    elif rows:
        _show_rows(app, ref, rows, **measuring)
    elif isinstance(found := app.store.show(ref), Artifact):
        _show_artifact(app, app.store, found, ref, measuring)
    else:
        fields = msgspec.structs.asdict(found) | {"gate": found.gate and gate_words(found.gate)}
        app.report(found, lambda: _aligned(fields.items()))


def _show_rows(app: App, ref: str, rows: int, tokenizer: str | None, **counting: int | None) -> None:
    if any(counting.values()):
        raise click.UsageError("--rows prints rows, and counts no steps. Ask for those without it.")
    shown = app.store.preview(ref, tokenizer=tokenizer, rows=rows)
    app.report(shown, lambda: [line for row in shown for line in row.lines()], verbatim=True)


def _show_artifact(app: App, store: Store, artifact: Artifact, ref: str, measuring: dict[str, Any]) -> None:
    labels, tags = store.names(), store.tags(ref.removeprefix("store:").partition("@")[0])
    summary = summary_of(artifact, labels.get(artifact.digest, []))
    details = summary | {"history": store.history(ref), "tags": tags, "files": artifact.manifest.files}
    fields = {field: summary[field] for field in ("digest", "kind", "names", "added")} | artifact.facts
    if artifact.sources:
        fields |= _source_fields(artifact.sources[0])
    fields["made from"] = [" ".join([short(parent), *labels.get(parent, [])[:1]]) for parent in artifact.parents]
    fields["withdrawn parents"] = list(map(short, artifact.withdrawn_parents))
    fields["origin"] = artifact.origins
    if any(measuring.values()):
        measured = store.measure(artifact.digest, **measuring)
        details |= msgspec.to_builtins(measured)
        fields.update(measured.lines())
    packed = store.packed()
    stored = 0 if artifact.only_named else sum(packed.get(each.digest, each.size) for each in artifact.manifest.files)
    details["stored"] = stored
    kept = "" if stored == summary["size"] else f", packed into {size(stored)}"
    kept = ", pruned" if artifact.pruned else ", only named here" if artifact.only_named else kept
    fields["size"] = f"{size(summary['size'])} in {count(summary['file_count'], 'file')}{kept}"
    app.report(
        details,
        lambda: [*_aligned(fields.items()), "", *_history_lines(store, tags), *_file_lines(artifact.manifest.files)],
    )


def _history_lines(store: Store, tags: Sequence[Tag]) -> list[str]:
    def row(tag: Tag) -> tuple[str, ...]:
        remarks = [f"withdrawn on {day(tag.withdrawn)}"] if tag.withdrawn else []
        remarks += [f"met the gate of spec {short(tag.because)}"] if tag.because else []
        with suppress(ArtstoreError):  # a version may outlive its artifact
            artifact = store.resolve(tag.digest)
            remarks += training(artifact.facts, [tag.name]) + ["pruned"] * artifact.pruned
        return tag.ref, short(tag.digest), day(tag.date), ", ".join(remarks)

    return [*table(("VERSION", "DIGEST", "DATE", "ABOUT"), map(row, tags)), ""] if tags else []


def _source_fields(source: SliceSource) -> dict[str, Any]:
    extent = [count(source.files, "file")] * (source.files > 1) + ([size(source.size)] if source.size else [])
    return {
        SOURCE: [source.name or "its name was not pushed", *extent],
        "source hash": source.digest or "not taken",
        "sliced with": [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in source.keys.items()],
        "keys not pushed": source.withheld,
    }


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


@click.command("diff")
@click.argument("first", metavar="REF", shell_complete=complete_ref)
@click.argument("second", metavar="REF", shell_complete=complete_ref)
@pass_app
def diff_command(app: App, first: str, second: str) -> None:
    """Show which files and tensors differ between two artifacts.

    \b
    Example:
      artstore diff best@v1 best
    """
    difference = app.store.diff(first, second)
    app.report(difference, lambda: _diff_lines(difference))


def _diff_lines(difference: "Difference") -> Iterator[str]:
    yield from _section("Files", difference, {})
    for tensors in difference.tensors:
        yield ""
        yield from _section(f"Tensors of {tensors.file}", tensors, tensors.retyped)


def _section(title: str, changes: "Changes", remarks: Mapping[str, str]) -> Iterator[str]:
    groups = {"changed": changes.changed, "added": changes.added, "removed": changes.removed}
    counts = [f"{len(names):,} {verb}" for verb, names in groups.items() if names]
    yield f"{title}: {', '.join([*counts, f'{changes.unchanged:,} the same'])}"
    for verb, names in groups.items():
        for name in names:
            yield f"  {verb:8}{name}" + (f"  ({remarks[name]})" if name in remarks else "")


@click.command("lineage")
@click.argument("ref", shell_complete=complete_ref)
@pass_app
def lineage_command(app: App, ref: str) -> None:
    """Show what something was made from, and what has used it.

    \b
    Example:
      artstore lineage best
    """
    lineage = app.store.lineage(ref)
    app.report(lineage, lambda: _lineage_lines(lineage), verbatim=True)


def _lineage_lines(lineage: "Lineage") -> Iterator[str]:
    yield _title(lineage)
    for heading, tree in (("Made from", lineage.made_from), ("Used by", lineage.used_by)):
        yield ""
        yield heading if tree else f"{heading} nothing on record"
        yield from _drawn(tree)


def _title(node: "Lineage | Relative") -> str:
    return f"{short(node.digest)}  {node.kind}  {', '.join(node.names)}".rstrip()


def _drawn(tree: "list[Relative]") -> Iterator[str]:
    last_branch = {relative.of: relative for relative in tree}
    rails: list[str] = []
    for relative in tree:
        is_last = last_branch[relative.of] is relative
        del rails[relative.depth - 1 :]
        role = "" if relative.role in ("parent", "spec") else f"  ({relative.role})"
        repeat = "  (see above)" if relative.repeated else ""
        yield f"{''.join(rails)}{'└─' if is_last else '├─'} {_title(relative)}{role}{repeat}"
        rails.append("   " if is_last else "│  ")
