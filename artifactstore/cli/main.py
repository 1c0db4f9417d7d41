"""The `artstore` command: finds the subcommand, and turns every error into a message and an exit code."""

import importlib
import os
import signal
import sys
from typing import NoReturn

import click

from artifactstore.cli.app import App, common_options
from artifactstore.cli.display import display_for
from artifactstore.progress import shown_on
from manifests.errors import ArtstoreError, BadInputError, suggest

SECTIONS = {
    "Start": ("demo", "init"),
    "Store": ("add", "slice", "ls", "show", "get", "diff", "lineage", "verify", "average", "rm", "gc"),
    "Run": ("prepare", "approve", "revoke", "eval", "status", "logs", "cancel"),
    "Read": ("result", "report", "audit"),
    "Share": ("push", "pull", "keys"),
}
GO_ON = "Finished work is kept; run the command again to go on."


class _Terminated(BaseException):
    """Like KeyboardInterrupt, it passes through every handler of ordinary errors."""


class Commands(click.Group):
    """Imports only the command that is asked for, from the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in self.list_commands(ctx):
            raise BadInputError(f"There is no command `{cmd_name}`", hint=suggest(cmd_name, self.list_commands(ctx)))
        if cmd_name not in self.commands:
            command = importlib.import_module(f"artifactstore.cli.commands.{cmd_name}").command
            for each in (command, *getattr(command, "commands", {}).values()):
                each.params.extend(common_options())
            self.add_command(command, cmd_name)
        return self.commands[cmd_name]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section, names in SECTIONS.items():
            with formatter.section(section):
                formatter.write_dl(
                    [(name.ljust(8), self.get_command(ctx, name).get_short_help_str(66)) for name in names]
                )


@click.group(cls=Commands, params=common_options(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="artstore")
def cli() -> None:
    """Store checkpoints by content, and compare them under an approved spec.

    \b
    In a folder that holds artstore.toml:
      artstore prepare
      artstore approve spec.json
      artstore eval --worker
    """


def main() -> NoReturn:
    app = App()
    signal.signal(signal.SIGTERM, _terminate)
    try:
        with shown_on(display_for(app)):
            sys.exit(cli.main(prog_name="artstore", obj=app, standalone_mode=False))
    except ArtstoreError as error:
        _fail(app, error.message, error.hint, error.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "artstore"
        _fail(app, error.format_message(), f"See `{command} --help`.", error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail(app, "Interrupted", GO_ON, 128 + signal.SIGINT)
    except _Terminated:
        _fail(app, "Stopped by SIGTERM", GO_ON, 128 + signal.SIGTERM)
    except OSError as error:
        cause = f"{os.fsdecode(error.filename)}: {error.strerror}" if isinstance(error.filename, str | bytes) else error
        _fail(app, str(cause), "Check the path, its permissions and the free space, then run the command again.", 1)


def _terminate(signum: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers repeat it, which must not cut the saving short
    raise _Terminated


def _fail(app: App, message: str, hint: str, code: int) -> NoReturn:
    app.complain(message, hint, code)
    sys.exit(code)
