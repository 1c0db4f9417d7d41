"""Finds and runs a command, and turns every failure into a message, a next step and an exit code."""

import errno
import functools
import importlib
import logging
import os
import signal
import sys
from pathlib import Path

import click

from artifactstore.cli.app import App, common_options
from artifactstore.cli.progress import display_for
from artifactstore.progress import shown_on
from manifests.errors import DISK_FULL, ArtstoreError

SECTIONS = {
    "Compare": ("compare",),
    "Start": ("demo", "init"),
    "Store": ("add", "slice", "get", "tag", "untag", "average", "withdraw"),
    "Browse": ("ls", "show", "diff", "lineage"),
    "Run": ("prepare", "approve", "revoke", "eval", "status", "logs", "cancel"),
    "Read": ("result", "results", "report", "audit"),
    "Check": ("reproduce",),
    "Share": ("push", "pull", "keys"),
    "Upkeep": ("verify", "repair", "pack", "unpack", "prune", "rm", "gc"),
}

_GO_ON = "Finished work is kept; run the command again to go on."


class Commands(click.Group):
    """Imports only the section of the command that is asked for, from the module of the section's name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a name that is unknown every section is imported, so that click can suggest the nearest.
        sections = [section for section, names in SECTIONS.items() if cmd_name in names] or SECTIONS
        for section in sections:
            module = importlib.import_module(f"artifactstore.cli.{section.lower()}")
            for name in set(SECTIONS[section]) - self.commands.keys():
                self.add_command(command := getattr(module, f"{name}_command"))
                for each in (command, *getattr(command, "commands", {}).values()):
                    each.params.extend(common_options())
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, names in SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(section):
                formatter.write_dl(
                    [(name.ljust(8), each.get_short_help_str(66)) for name, each in commands.items() if each]
                )


@click.group(cls=Commands, params=common_options(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="artstore")
def cli() -> None:
    """Store checkpoints by content, and compare them under an approved spec.

    \b
    Example:
      artstore compare distilbert/distilgpt2 runs/best --data val.jsonl
    """


class _Terminated(BaseException):
    """Like KeyboardInterrupt, it passes through every handler of ordinary errors."""


class _Warnings(logging.Handler):
    """Shows each of the library's warnings and notices once."""

    def __init__(self, app: App) -> None:
        super().__init__(logging.INFO)
        self._say = functools.cache(app.say)

    def emit(self, record: logging.LogRecord) -> None:
        self._say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def run(held_signals: set[signal.Signals]) -> int:
    """The exit code. The held signals are let through once they can be reported."""
    app = App(json="--json" in sys.argv)  # also when click gives up before it reaches the option
    signal.signal(signal.SIGTERM, _terminate)
    logging.getLogger("artifactstore").addHandler(_Warnings(app))
    logging.getLogger("artifactstore").setLevel(logging.INFO)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, held_signals)
        with shown_on(display_for(app)):
            return int(cli.main(prog_name="artstore", obj=app, standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except BaseException as error:
        if not (failure := _explain(error, app)):
            raise
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # from here on, Ctrl-C ends us without a traceback
    app.complain(*failure)
    return failure[2]


def _terminate(signum: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers repeat it, which must not cut the saving short
    raise _Terminated


def _explain(error: BaseException, app: App) -> tuple[str, str, int] | None:
    match error:
        case click.Abort() | KeyboardInterrupt():
            return "Interrupted", _GO_ON, 128 + signal.SIGINT
        case _Terminated():
            return "Stopped by SIGTERM", _GO_ON, 128 + signal.SIGTERM
        case ArtstoreError():
            return error.message, error.hint, error.exit_code
        case click.UsageError():
            command = error.ctx.command_path if error.ctx else "artstore"
            return error.format_message(), f"See `{command} --help`.", error.exit_code
        case OSError():
            return *_explain_refusal(error, app.store.root), 1
    # A library that is interrupted while it is imported often raises an error of its own instead.
    earlier = error.__context__
    while earlier and not isinstance(earlier, KeyboardInterrupt | _Terminated):
        earlier = earlier.__context__
    return _explain(earlier, app) if earlier else None


def _explain_refusal(error: OSError, store: Path) -> tuple[str, str]:
    file = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes) else None
    cause = f"{file}: {error.strerror}" if file else error.strerror or str(error)
    if error.errno in DISK_FULL:
        return cause, "Make room, with `artstore rm` and `artstore gc` if you like, then run the command again."
    in_store = file and file.is_relative_to(store)
    if in_store and error.errno in (errno.EACCES, errno.EROFS) and not os.access(store, os.W_OK):
        return (
            f"The store at {store} is read-only for you: {error.strerror}",
            "Ask its owner for write access, or name a store of your own with --store.",
        )
    if in_store and error.errno in (errno.EISDIR, errno.ENOTDIR):
        return cause, "`artstore verify` says how to repair it."
    return cause, "Check the path and its permissions, then run the command again."
