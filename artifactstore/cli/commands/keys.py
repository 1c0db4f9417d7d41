"""`artstore keys`"""

import os
from collections.abc import Iterator
from typing import Any

import click

from artifactstore import Store
from artifactstore.cli.app import App, pass_app
from artifactstore.cli.layout import table
from manifests.trust import Role


@click.group("keys", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Show your public key and the keys that this store trusts.

    \b
    Example:
      artstore keys add lead.pub --approver --name lead
    """
    if context.invoked_subcommand is None:
        app = context.ensure_object(App)
        _show(app, app.store_if_any())


@command.command("add")
@click.argument("pubkey")
@click.option("--approver", is_flag=True, help="It may approve specs. The default.")
@click.option("--runner", is_flag=True, help="It may run specs, and its pulled results count.")
@click.option("--name", default="", help="A label for the listing.")
@pass_app
def add(app: App, pubkey: str, approver: bool, runner: bool, name: str) -> None:
    """Trust a public key, given as a .pub file or as its line."""
    from artifactstore.approval.keys import PublicKey
    from artifactstore.approval.trust import Trust

    wanted: dict[Role, bool] = {"approver": approver or not runner, "runner": runner}
    key, store = PublicKey.from_argument(pubkey), app.store(create=True)
    Trust(store).add(key, [role for role in wanted if wanted[role]], name)
    _show(app, store)


@command.command("remove")
@click.argument("which", metavar="KEY")
@pass_app
def remove(app: App, which: str) -> None:
    """Stop trusting a key, given by fingerprint, name or file.

    Its running and queued work stops, and its old results stay valid.
    """
    from artifactstore.approval.keys import PublicKey
    from artifactstore.approval.trust import Trust

    store = app.store()
    is_key = os.path.isfile(which) or which.startswith("ssh-")
    Trust(store).remove(PublicKey.from_argument(which).fingerprint if is_key else which)
    _show(app, store)


@command.command("separate")
@click.argument("setting", type=click.Choice(["on", "off"], case_sensitive=False))
@pass_app
def separate(app: App, setting: str) -> None:
    """Require that a spec's approver and its runner differ."""
    from artifactstore.approval.trust import Trust

    store = app.store(create=True)
    Trust(store).set_separate(setting == "on")
    _show(app, store)


def _show(app: App, store: Store | None) -> None:
    from artifactstore.approval.trust import Trust

    mine, trust = app.key(store), Trust(store) if store else None
    data = {
        "key": mine.public.openssh,
        "fingerprint": mine.public.fingerprint,
        "file": str(mine.file),
        "separate": bool(trust and trust.separate),
        "trusted": [
            {"key": key.openssh, "fingerprint": key.fingerprint, "roles": entry.roles, "name": entry.name}
            for key, entry in (trust.keys if trust else {}).items()
        ],
    }
    app.report(data, lambda: _lines(data), verbatim=True)


def _lines(data: dict[str, Any]) -> Iterator[str]:
    yield from (f"Your public key, from {data['file']}:", data["key"], "")
    rows = [
        (each["fingerprint"], ", ".join(each["roles"]), each["name"] or ("you" if each["key"] == data["key"] else ""))
        for each in data["trusted"]
    ]
    yield from table(["TRUSTED KEY", "ROLES", "NAME"], rows) if rows else ["No key is trusted here yet."]
    if data["separate"]:
        yield "A spec's approver and its runner must differ."
