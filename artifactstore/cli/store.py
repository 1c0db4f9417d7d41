"""The commands that put artifacts into a store and copy them out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from artifactstore.cli.app import POSITIVE, App, complete_ref, complete_spec, pass_app
from artifactstore.cli.summary import gist, summary_of
from artifactstore.text import count, reasons, size
from manifests.digest import short

_COLUMNS = {
    "text": "plain text",
    "prompt": "prompts",
    "completion": "completions",
    "system": "system prompts, which makes chat rows",
    "messages": "chat messages",
    "tools": "the tools that chat rows may call",
    "tokens": "token ids",
    "answer-start": "the first target among the token ids",
    "moves": "chess moves in UCI",
    "gold": "right answers: an index from 0, a letter or the text",
    "chosen": "the better answers of pairs",
    "rejected": "the worse answers of pairs",
    "id": "row ids",
    "group": "groups, by which error bars are clustered",
}


@click.command("add")
@click.argument("source", type=click.Path(readable=False))
@click.option("--name", metavar="NAME", help="Make it this name's newest version.")
@click.option(
    "--parent", "parents", metavar="REF", multiple=True, shell_complete=complete_ref, help="What it was made from."
)
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave out such files and folders, as with .git.")
@pass_app
def add_command(app: App, source: str, name: str | None, parents: tuple[str, ...], exclude: tuple[str, ...]) -> None:
    """Store a file, a folder, hf://… or s3://…, and print its digest.

    \b
    Example:
      artstore add runs/step-9000 --name best --parent base
    """
    store = app.store
    artifact = store.add(source, name=name, parents=parents, exclude=exclude)
    summary = summary_of(artifact, [name] if name else [])
    details = [artifact.kind, gist(summary), count(summary["file_count"], "file"), size(summary["size"])]
    version = f" as {name}@v{len(store.history(name))}" if name else ""
    app.say(f"Stored{version}: {', '.join(filter(None, details))}{reasons(artifact.left_out)}")
    app.report(summary | {"left_out": artifact.left_out}, lambda: [artifact.digest])


def _column_options(function: Callable[..., None]) -> Callable[..., None]:
    for role, holds in reversed(_COLUMNS.items()):
        function = click.option(f"--{role}", metavar="COLUMN", help=f"The column of {holds}.")(function)
    return function


@click.command("slice")
@click.argument("source")
@click.option("--name", help="A name for the slice.")
@click.option("--parent", "parents", multiple=True, metavar="REF", help="An artifact that it was made from.")
@_column_options
@click.option("--choices", metavar="COLUMN,…", help="The column or field with a list of choices, or several columns.")
@click.option("--choice-labels", metavar="A,B,…", help="Score these in place of the choices' own words.")
@click.option("--gold-as", type=click.Choice(["index", "from-1", "letter", "text"]), help="How to read --gold.")
@click.option("--no-id", is_flag=True, help="Number the rows, even if a column is named id.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="A further column to keep.")
@click.option("--template", metavar="JINJA", help="A template for the prompts, or its file.")
@click.option("--chat", is_flag=True, help="Make each prompt a user's turn.")
@click.option("--shots", type=click.IntRange(0), metavar="N", help="Put N answered examples before each row.")
@click.option("--shots-from", metavar="SOURCE", help="Where the examples are, unless it is a task.")
@click.option("--slice", metavar="NAME", help="Samples: which of the result's slices.")
@click.option("--answers", metavar="WHOSE", help="Samples: own, baseline or a model's name.")
@click.option("--verdicts", metavar="FILE", help="Samples: a checker's verdicts.")
@click.option("--no-feedback", type=click.Choice(["skip", "fresh"]), help="Corrections: for a failure without any.")
@click.option("--history", is_flag=True, help="Corrections: go on with the conversation.")
@click.option("--where", multiple=True, metavar="TEST", help="COLUMN=VALUE, COLUMN>=MIN or COLUMN<=MAX.")
@click.option("--split", type=click.Choice(["train", "validation", "test"]), help="The part of a split to take.")
@click.option("--validation", type=float, metavar="FRACTION", help="The split's share for validation.")
@click.option("--test", type=float, metavar="FRACTION", help="The split's share for testing.")
@click.option("--split-seed", type=int, metavar="N", help="The seed of the split.  [default: 0]")
@click.option("--split-version", type=click.IntRange(1, 2), metavar="N", help="1 gives the parts that 0.1.0 gave.")
@click.option("--sample", **POSITIVE, help="Take N rows at random.")
@click.option("--seed", type=int, metavar="N", help="The seed of the sample.  [default: 0]")
@click.option("--first", **POSITIVE, help="Take the first N rows.")
@click.option("--cross", metavar="SOURCE", help="Probes to put after every row.")
@click.option("--expect-rows", **POSITIVE, help="Refuse any other number of rows.")
@click.option("--role", type=click.Choice(["test"]), help="Show approvers how often it has been evaluated.")
@click.option("--format", metavar="NAME", help="The files' format, if their names do not say.")
@click.option("--encoding", metavar="NAME", help="The files' encoding.  [default: utf-8]")
@click.option("--no-quoting", is_flag=True, help="CSV and TSV: quotes are plain text.")
@click.option("--unit", type=click.Choice(["line", "paragraph", "file"]), help="Plain text: a row.  [default: line]")
@click.option("--damaged", type=click.Choice(["error", "skip"]), help="PGN: a damaged or cut game.  [default: error]")
@click.option("--dtype", metavar="NAME", help=".bin: the type of a token id, such as uint16.")
@click.option("--offsets", metavar="FILE", help="Token arrays: each row's start.")
@click.option("--block", **POSITIVE, help="Token arrays: the length of a row.")
@click.option("--pad", type=int, metavar="ID", help="Token rows: padding to take off their ends.")
@pass_app
def slice_command(app: App, /, name: str | None, parents: Sequence[str], **options: Any) -> None:
    """Store the rows of a file as a slice, and print its digest.

    SOURCE is a file, a folder, a quoted pattern, store:NAME, hf://datasets/ORG/REPO/PATH or s3://BUCKET/PATH.

    \b
    Example:
      artstore slice corpus.jsonl --name train --split train --validation 0.1
    """
    stored = app.store.slice(name=name, parents=parents, **recipe_keys(options))
    rows = stored.facts["rows"]
    app.say(f"Stored {count(rows, 'row')}{f' as {name}' if name else ''}{reasons(stored.left_out)}")
    app.report(
        {"digest": stored.digest, "name": name, "rows": rows, "left_out": stored.left_out}, lambda: [stored.digest]
    )


def recipe_keys(options: dict[str, Any]) -> dict[str, Any]:
    names = {
        "part": "split",
        "validation": "validation",
        "test": "test",
        "seed": "split_seed",
        "version": "split_version",
    }
    split = _given({key: options.pop(option) for key, option in names.items()})
    if split and "part" not in split:
        raise click.UsageError("Say which part to take, with --split.")
    options["split"] = split or None
    options["expect"] = {"rows": options.pop("expect_rows")}
    options["quoting"] = not options.pop("no_quoting")
    options["where"] = _conditions(options["where"])
    for key in ("choices", "choice_labels"):
        if "," in (options[key] or ""):
            options[key] = [name.strip() for name in options[key].split(",")]
    if source := options.pop("shots_from"):
        if not options["shots"]:
            raise click.UsageError("Say how many examples to take, with --shots.")
        options["shots"] = {"source": source, "n": options["shots"]}
    if options.pop("no_id"):
        options["id"] = False
    return _given(options)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def _conditions(tests: Sequence[str]) -> dict[str, Any]:
    """Several values of one column are alternatives, and `>=` and `<=` are its `min` and `max`."""
    conditions: dict[str, Any] = {}
    for test in tests:
        left, equals, value = (part.strip() for part in test.partition("="))
        bound = {">": "min", "<": "max"}.get(left[-1:])
        column = left[:-1].strip() if bound else left
        condition = conditions.setdefault(column, {} if bound else [])
        if not equals or left.endswith("!") or isinstance(condition, dict) != bool(bound):
            raise click.UsageError(f"--where {test}: write a column's values as lang=en, or its range as 'year>=2020'.")
        if bound:
            condition[bound] = value
        else:
            condition.append(value)
    return conditions


@click.command("get")
@click.argument("ref", shell_complete=complete_ref)
@click.argument("dest", type=click.Path(path_type=Path))
@pass_app
def get_command(app: App, ref: str, dest: Path) -> None:
    """Copy an artifact, or a spec's result, into a new folder.

    Every file is checked as it is copied, and nothing is overwritten.

    \b
    Example:
      artstore get best restored
    """
    artifact, pulled = app.store.files(ref)
    artifact.get(dest)
    files, total = len(artifact.manifest.files), artifact.manifest.size
    app.say(f"Wrote {count(files, 'file')} ({size(total)}) to {dest}")
    if pulled:
        check = f"artstore audit {short(artifact.digest)} --trust KEY.pub"
        app.say(f"This result was pulled and is not this store's own; check it with: {check}")
    written = {"digest": artifact.digest, "folder": str(dest), "file_count": files, "size": total, "pulled": pulled}
    app.report(written, list)


@click.command("tag")
@click.argument("ref", shell_complete=complete_ref)
@click.argument("name")
@click.option("--because", metavar="SPEC", shell_complete=complete_spec, help="A result whose gate REF has met.")
@pass_app
def tag_command(app: App, ref: str, name: str, because: str | None) -> None:
    """Give an artifact a name, without copying it.

    It becomes the name's next version. With --because, the reason is recorded, and it exits 5 if the gate is not met.

    \b
    Example:
      artstore tag run@v7 best --because spec.json
    """
    tag = app.store.tag(ref, name, because=because)
    reason = f", which met the gate of spec {short(tag.because)}" if tag.because else ""
    app.report(tag, lambda: [f"{tag.ref} is {short(tag.digest)}{reason}"])


@click.command("untag")
@click.argument("name", shell_complete=complete_ref)
@pass_app
def untag_command(app: App, name: str) -> None:
    """Withdraw a name, without freeing anything.

    NAME@vN keeps its meaning, and a later `tag` goes on from the next number.

    \b
    Example:
      artstore untag best
    """
    tag = app.store.untag(name)
    app.report(tag, lambda: [f"Withdrew the name {name}. It last meant {tag.ref}, which is {short(tag.digest)}"])


@click.command("withdraw")
@click.argument("ref", shell_complete=complete_ref)
@click.option("--parent", required=True, metavar="REF", shell_complete=complete_ref, help="What it was not made from.")
@pass_app
def withdraw_command(app: App, ref: str, parent: str) -> None:
    """Take back a parent that was recorded by mistake.

    Lineage and approvers still see that it was withdrawn. Adding REF again with that parent restores it.

    \b
    Example:
      artstore withdraw tuned --parent other-base
    """
    artifact = app.store.withdraw_parent(ref, parent)
    app.report(
        summary_of(artifact, app.store.names().get(artifact.digest, [])),
        lambda: [f"Withdrew {parent} as a parent of {ref}"],
    )


@click.command("average")
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--ema", type=float, metavar="ALPHA", help="Weight each by ALPHA and the average before it by 1 - ALPHA.")
@click.option("--name", help="A name for the average.")
@pass_app
def average_command(app: App, refs: tuple[str, ...], ema: float | None, name: str | None) -> None:
    """Store the mean or exponential average of checkpoints.

    The average is float32 and has the checkpoints as its parents. With --ema, give them oldest first.

    \b
    Example:
      artstore average run@v8 run@v9 run@v10 --name run-mean
    """
    artifact = app.store.average(refs, ema=ema, name=name)
    app.report(
        {"digest": artifact.digest, "parents": artifact.parents, "facts": artifact.facts}, lambda: [artifact.digest]
    )
