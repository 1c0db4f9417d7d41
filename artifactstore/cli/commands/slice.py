"""`artstore slice`: the options are a recipe's keys, so a slice made here equals the one that `prepare` makes."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.text import count

_COLUMNS = {
    "text": "plain text",
    "prompt": "prompts",
    "completion": "completions",
    "system": "system prompts, which makes chat rows",
    "messages": "chat messages",
    "tokens": "token ids",
    "answer-start": "the first target among the token ids",
    "moves": "chess moves in UCI",
    "id": "row ids",
    "group": "groups, by which error bars are clustered",
}
_POSITIVE: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}


def _column_options(function: Callable[..., None]) -> Callable[..., None]:
    for role, holds in reversed(_COLUMNS.items()):
        function = click.option(f"--{role}", metavar="COLUMN", help=f"The column of {holds}.")(function)
    return function


@click.command("slice")
@click.argument("source")
@click.option("--name", help="A name for the slice.")
@click.option("--parent", "parents", multiple=True, metavar="REF", help="An artifact that it was made from.")
@_column_options
@click.option("--no-id", is_flag=True, help="Number the rows, even if a column is named id.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="A further column to keep.")
@click.option("--template", metavar="JINJA", help="A template for the prompts, or its file.")
@click.option("--chat", is_flag=True, help="Make each prompt a user's turn.")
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
@click.option("--sample", **_POSITIVE, help="Take N rows at random.")
@click.option("--seed", type=int, metavar="N", help="The seed of the sample.  [default: 0]")
@click.option("--first", **_POSITIVE, help="Take the first N rows.")
@click.option("--cross", metavar="SOURCE", help="Probes to put after every row.")
@click.option("--expect-rows", **_POSITIVE, help="Refuse any other number of rows.")
@click.option("--role", type=click.Choice(["test"]), help="Show approvers how often it has been evaluated.")
@click.option("--format", metavar="NAME", help="The files' format, if their names do not say.")
@click.option("--encoding", metavar="NAME", help="The files' encoding.  [default: utf-8]")
@click.option("--no-quoting", is_flag=True, help="CSV and TSV: quotes are plain text.")
@click.option("--unit", type=click.Choice(["line", "paragraph", "file"]), help="Plain text: a row.  [default: line]")
@click.option("--damaged", type=click.Choice(["error", "skip"]), help="PGN: a damaged or cut game.  [default: error]")
@click.option("--dtype", metavar="NAME", help=".bin: the type of a token id, such as uint16.")
@click.option("--offsets", metavar="FILE", help="Token arrays: each row's start.")
@click.option("--block", **_POSITIVE, help="Token arrays: the length of a row.")
@click.option("--pad", type=int, metavar="ID", help="Token rows: padding to take off their ends.")
@pass_app
def command(app: App, /, name: str | None, parents: Sequence[str], **options: Any) -> None:
    """Store the rows of a file as a slice, and print its digest.

    SOURCE is a file, a folder, a quoted pattern, store:NAME or hf://datasets/ORG/REPO/PATH.

    \b
    Example:
      artstore slice corpus.jsonl --name train --split train --validation 0.1
    """
    from artifactstore.slices.bind import store_slice
    from artifactstore.slices.selection import reasons

    keys = _recipe_keys(options)
    piece = store_slice(app.store(create=True), keys, name, parents)
    app.say(f"Stored {count(piece.rows, 'row')}{f' as {name}' if name else ''}{reasons(piece.left_out)}")
    data = {"digest": piece.artifact, "name": name, "rows": piece.rows, "left_out": piece.left_out}
    app.report(data, lambda: [piece.artifact])


def _recipe_keys(options: dict[str, Any]) -> dict[str, Any]:
    names = {"part": "split", "validation": "validation", "test": "test", "seed": "split_seed"}
    split = _given({key: options.pop(option) for key, option in names.items()})
    if split and "part" not in split:
        raise click.UsageError("Say which part to take, with --split.")
    options["split"] = split or None
    options["expect"] = {"rows": options.pop("expect_rows")}
    options["quoting"] = not options.pop("no_quoting")
    options["where"] = _conditions(options["where"])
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
