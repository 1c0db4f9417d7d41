"""The list of commands."""

import difflib
import importlib

import click

from artifactstore.cli.app import common_options
from manifests.errors import BadInputError

SECTIONS = {
    "Start": ("demo", "init"),
    "Store": ("add", "slice", "ls", "show", "get", "diff", "lineage", "verify", "average", "rm", "gc"),
    "Run": ("prepare", "approve", "revoke", "eval", "status", "logs", "cancel"),
    "Read": ("result", "report", "audit"),
    "Share": ("push", "pull", "keys"),
}


class Commands(click.Group):
    """Imports only the command that is asked for, from the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in self.list_commands(ctx):
            nearest = difflib.get_close_matches(cmd_name.lower(), self.list_commands(ctx), n=1)
            hint = f"Did you mean `{nearest[0]}`?" if nearest else "`artstore --help` lists the commands."
            raise BadInputError(f"There is no command `{cmd_name}`", hint=hint)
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
