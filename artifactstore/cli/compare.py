"""The command that prepares, approves and runs a comparison in one, and words its errors as options."""

import re
import shlex
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from artifactstore.cli.app import App, complete_ref, pass_app
from artifactstore.cli.run import gpu_numbers, review_and_ask
from artifactstore.cli.show_result import show_result
from artifactstore.cli.store import recipe_keys, slice_command
from manifests.errors import ArtstoreError, RecipeError

if TYPE_CHECKING:
    from artifactstore.api import Review

_ROW_OPTIONS = [
    option
    for option in slice_command.params
    if isinstance(option, click.Option) and option.expose_value and option.name not in ("name", "parents")
]
_ROW_FLAGS = {str(option.name): option.opts[0] for option in _ROW_OPTIONS}
# Advice for a recipe or for Python, as it reads on this command line.
_REWORDED = {
    r"`data` or `task`": "--data or --task",
    r"with only `(data|task)`": r"with only --\1",
    r"which `evaluator`": "which --evaluator",
    r'`(baseline\.base) = "(.*?)"`': r"`--set \1=\2`",
    r"`(\w+)` under \[params\]": r"`--param \1=…`",
    r'in a recipe with `evaluator = "(.*?)"`': r"with --evaluator \1",
    r'`overlap = "(\w+)"`( on the slice)?': r"--overlap \1",
    r"`chat = true`( on a slice)?": "--chat",
    r"`(id|quoting) = false`": r"--no-\1",
    r"Raise limits\.budget and prepare again": "Raise --budget",
    r"`artstore init` writes a recipe that shows each form": "See `artstore compare --help`",
    r"Paths are relative to the recipe": "Paths start from the working folder",
    r"that the recipe names": "that the options name",
}


class _Compare(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        for title, of_rows in (("Options", False), ("Options for each slice, as for `artstore slice`", True)):
            records = (each.get_help_record(ctx) for each in options if (each in _ROW_OPTIONS) == of_rows)
            with formatter.section(title):
                formatter.write_dl(list(filter(None, records)))


def _pairs(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for each in given:
        key, equals, value = each.partition("=")
        if not (equals and (key := key.strip())):
            raise click.BadParameter(f"write {option.metavar}, not {shlex.quote(each)}")
        if key in pairs:
            raise click.BadParameter(f"{key} is given twice")
        pairs[key] = _value(value)
    return pairs


def _value(text: str) -> Any:
    """A number, a truth value, a list, a table or quoted text as in TOML. Anything else is text as it stands."""
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", text):  # also .5, which TOML refuses
        return float(text)
    if re.fullmatch(r'true|false|[-+]?\d[\d_]*([eE][-+]?\d+)?|\[.*]|{.*}|".*"', text):
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    return text


_PAIRS: dict[str, Any] = {"multiple": True, "callback": _pairs}
_FILE = click.Path(path_type=Path)


@click.command("compare", cls=_Compare)
@click.argument("baseline", shell_complete=complete_ref)
@click.argument("candidates", metavar="[CANDIDATE]...", nargs=-1, shell_complete=complete_ref)
@click.option("--data", multiple=True, metavar="FILE", help="Rows to compare on. Each is one slice.")
@click.option("--task", multiple=True, metavar="NAME", help="A task of lm-eval. Each is one slice.")
@click.option("--evaluator", metavar="NAME", help="[default: choice if the columns are its own, else matched-nll]")
@click.option("--by", multiple=True, metavar="COLUMN", help="Also give the figures for each of its values.")
@click.option("--overlap", type=click.Choice(["drop", "allow"]), help="Go on though rows are in the training data.")
@click.option("--param", "params", metavar="KEY=VALUE", help="A parameter of the evaluator.", **_PAIRS)
@click.option("--set", "settings", metavar="MODEL.KEY=VALUE", help="A new MODEL is the baseline with it.", **_PAIRS)
@click.option("--gate", metavar="[SLICE.]RULE=LIMIT", help="Exit 5 unless it is met, as max_delta_nll=0.", **_PAIRS)
@click.option("--budget", metavar="TIME", help="Device time, such as 10m.  [default: 1h]")
@click.option("--title", metavar="TEXT", help="The question in your own words.")
@click.option("--report", type=_FILE, metavar="FILE.html", help="Also write the report.")
@click.option("--save", type=_FILE, metavar="RECIPE.toml", help="Also write a recipe that gives the same spec.")
@click.option("--yes", "-y", is_flag=True, help="Sign without asking.")
@click.option("--devices", callback=gpu_numbers, metavar="0,1,…", help="GPUs to use [default: every visible one].")
@click.option("--jobs", type=click.IntRange(1, 1024), metavar="N", help="Run N evaluators on the CPU.")
@pass_app
def compare_command(
    app: App, /, baseline: str, candidates: tuple[str, ...], settings: dict[str, Any], yes: bool, **options: Any
) -> None:
    """Compare models on your data: prepare, approve and eval in one.

    A model is a folder, a file, a name in the store or a Hub id. Run again, it prints the same result.

    \b
    Example:
      artstore compare distilbert/distilgpt2 runs/best --data val.jsonl
    """

    def confirm(review: "Review") -> None:
        for line in review.first_row:
            app.say(line, verbatim=True)
        review_and_ask(review, yes, to_stderr=True, otherwise="Nothing was run.")

    if options["devices"] and options["jobs"]:
        raise click.UsageError("--devices is for GPUs and --jobs for the CPU; give one of them")
    keys = _row_keys({name: options.pop(name) for name in _ROW_FLAGS})
    keys |= {name: value for name in ("by", "overlap") if (value := options.pop(name))}
    try:
        sealed = app.store.compare(
            baseline, *candidates, set=settings, key=app.key_path, confirm=confirm, **options, **keys
        )
    except ArtstoreError as error:
        is_prompt = f"no column `{keys.get('system')}`" in error.message
        hint = "For a system prompt, write --set baseline.system=TEXT." if is_prompt else ""
        raise type(error)(_message(error), f"{_reworded(error.hint)} {hint}".strip()) from None
    for written in filter(None, (options["save"], options["report"])):
        app.say(f"Wrote {written}")
    show_result(app, sealed)


compare_command.params.extend(_ROW_OPTIONS)


def _row_keys(options: dict[str, Any]) -> dict[str, Any]:
    """Only those that were given, since a saved recipe is for reading."""
    if (dtype := options["dtype"] or "").startswith(("float", "bfloat")):
        raise click.UsageError(f"--dtype is for token ids. Write --param dtype={dtype}, or --set half.dtype={dtype}")
    context = click.Context(slice_command)
    slice_command.parse_args(context, ["source"])
    unset = recipe_keys(context.params)
    return {key: value for key, value in recipe_keys(options).items() if key not in unset or unset[key] != value}


def _message(error: ArtstoreError) -> str:
    if not isinstance(error, RecipeError) or not error.keys:
        return error.message
    match error.keys:
        case ["params", *keys]:
            option = f"--param {'.'.join(keys)}"
        case ["gate", *keys]:
            option = f"--gate {'.'.join(keys)}"
        case ["models", *keys]:
            option = f"--set {'.'.join(keys)}"
        case ["slices", _, key, *_]:
            option = _ROW_FLAGS.get(key, "--data" if key == "source" else f"--{key}")
        case ["slices", *keys]:
            option = f"The slice {'.'.join(keys)}"
        case keys:
            option = f"--{keys[-1]}"
    return f"{option.strip()}: {error.problem.replace('the recipe has no', 'there is no')}"


def _reworded(hint: str) -> str:
    for pattern, words in _REWORDED.items():
        hint = re.sub(pattern, words, hint)
    keys = "|".join(_ROW_FLAGS)
    hint = re.sub(rf'`({keys}) = "?(.*?)"?`', lambda found: f"`{_ROW_FLAGS[found[1]]} {shlex.quote(found[2])}`", hint)
    # Only after these words, since a column may have a key's name.
    return re.sub(rf"\b([Ss]et|Remove|or|as) `({keys})`", lambda found: f"{found[1]} {_ROW_FLAGS[found[2]]}", hint)
