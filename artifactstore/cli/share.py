"""The commands that move work between stores, and say whose signatures count."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from artifactstore.cli.app import App, complete_ref, pass_app
from artifactstore.cli.progress import hide_the_hubs_bars
from artifactstore.cli.render import table
from artifactstore.text import count, size
from manifests.digest import short
from manifests.errors import ArtstoreError
from manifests.trust import Role, key_fingerprint

if TYPE_CHECKING:
    from artifactstore.api import Checked, Pulled, Receipt

MOST_SHOWN = 20


@click.command("push")
@click.argument("refs", nargs=-1, metavar="[REF]...", shell_complete=complete_ref)
@click.argument("to", metavar="REMOTE")
@click.option("--all", "everything", is_flag=True, help="Back up the whole store.")
@click.option("--with-inputs", is_flag=True, help="Send a result's models and data too, not only their manifests.")
@click.option("--allow", multiple=True, metavar="FILE", help="Send this file although it looks like a secret.")
@click.option("--leave-to-origins", is_flag=True, help="With --all or --check: rely on the repos that files came from.")
@click.option("--public", is_flag=True, help="Allow a remote that anyone can read.")
@click.option("--deep", is_flag=True, help="Verify by reading every file back.")
@click.option("--check", "only_check", is_flag=True, help="Send nothing; exit 0 only if the remote has it all.")
@pass_app
def push_command(
    app: App,
    refs: tuple[str, ...],
    to: str,
    everything: bool,
    with_inputs: bool,
    allow: tuple[str, ...],
    leave_to_origins: bool,
    public: bool,
    deep: bool,
    only_check: bool,
) -> None:
    """Upload to a folder, S3 or the Hub, and verify every file.

    REMOTE is a folder, s3://BUCKET/PREFIX or hf://ORG/REPO.

    \b
    Examples:
      artstore push spec.json hf://my-lab/results
      artstore push --all /mnt/disk/backup
      artstore push --check s3://my-lab/backup
    """
    if (refs and everything) or not (refs or everything or only_check):
        raise click.UsageError("Name what to push, or give --all, and end with a folder, s3://… or hf://…")
    if refs and leave_to_origins:
        raise click.UsageError("--leave-to-origins is for a backup of the whole store")
    hide_the_hubs_bars(to)
    store = app.store
    options: dict[str, Any] = {"key": app.key_path, "with_inputs": with_inputs, "deep": deep}
    if only_check:
        checked = store.check_backup(to, refs, leave_to_origins=leave_to_origins, **options)
        app.report(checked, lambda: _checked_lines(checked, to, whole_store=not refs))
        if not checked.safe:
            missing = "" if checked.found else f", and {to} was not found or is private"
            given = ["--with-inputs"] * with_inputs + ["--leave-to-origins"] * leave_to_origins
            again = shlex.join([*(refs or ["--all"]), *given, to])
            raise ArtstoreError(f"Some of this exists only here{missing}", hint=f"Send it: artstore push {again}")
        return
    if refs:
        receipt = store.push(refs, to, public=public, allow=allow, **options)
    else:
        receipt = store.back_up(to, public=public, allow=allow, leave_to_origins=leave_to_origins, **options)
    app.report(receipt, lambda: _receipt_lines(receipt))
    app.say(f"The receipt is {store.root / receipt.path}")


def _receipt_lines(receipt: "Receipt") -> Iterator[str]:
    if receipt.artifacts:
        yield from table(
            ["WHAT", "SUBFOLDER"], [(each.label, each.subfolder) for each in receipt.artifacts[:MOST_SHOWN]]
        )
    if len(receipt.artifacts) > MOST_SHOWN:
        yield f"and {len(receipt.artifacts) - MOST_SHOWN:,} more, which the receipt lists"
    yield from _origin_lines(receipt.left_to_origins.values())
    methods = Counter(file.confirmed_by for file in receipt.files)
    sent = f"{count(receipt.uploaded_files, 'file')}, {size(receipt.uploaded_bytes)}"
    yield f"Uploaded {sent}." if receipt.uploaded_files else "Nothing needed uploading."
    how = ", ".join(f"{number:,} {'' if way == 'read back' else 'by '}{way}" for way, number in methods.most_common())
    yield f"Verified {count(len(receipt.files), 'file')} ({how}) at {receipt.address}"


def _origin_lines(origins: Iterable[str]) -> Iterator[str]:
    return (f"Not copied, and kept only while this commit lasts: {origin}" for origin in sorted(set(origins)))


def _checked_lines(checked: "Checked", to: str, *, whole_store: bool) -> Iterator[str]:
    if checked.safe:
        where = f"{to} at commit {checked.commit}" if checked.commit else to
        yield f"Verified all {count(checked.confirmed_files, 'file')} in {where}."
        yield from _origin_lines(checked.left_to_origins.values())
        if whole_store:
            verdict = (
                "can be restored only while those commits last" if checked.left_to_origins else "is safe to delete"
            )
            yield f"This store {verdict}. Logs, signing keys and files never added to it are not there."
    else:
        rows = [(each.what, f"{each.files:,}", size(each.size)) for each in checked.only_here]
        yield from table(["ONLY HERE", "FILES", "SIZE"], rows, right=("FILES", "SIZE"))


@click.command("pull")
@click.argument("source", metavar="REMOTE")
@click.argument("refs", nargs=-1, metavar="[REF]...")
@pass_app
def pull_command(app: App, source: str, refs: tuple[str, ...]) -> None:
    """Bring back what was pushed, hashing every byte.

    \b
    Examples:
      artstore pull hf://my-lab/backup
      artstore pull /mnt/disk/backup best
    """
    pulled = app.store.pull(source, refs)
    app.report(pulled, lambda: _pull_lines(pulled))
    if pulled.results:
        app.say(
            f"Check a result with its author's key: artstore audit {short(pulled.results[0].result)} --trust KEY.pub"
        )


def _pull_lines(pulled: "Pulled") -> Iterator[str]:
    named = sum(artifact.only_named for artifact in pulled.artifacts)
    yield f"Downloaded {count(pulled.downloaded_files, 'file')}, {size(pulled.downloaded_bytes)}, from {pulled.address}"
    yield (
        f"Pulled {count(len(pulled.artifacts) - named, 'artifact')}, {count(len(pulled.specs), 'spec')}"
        f" and {count(len(pulled.names), 'name')}"
        + (f", and {count(named, 'manifest')} without files." if named else ".")
    )
    for each in pulled.results:
        yield f"Result {short(each.result)} of spec {short(each.spec)}, signed by {key_fingerprint(each.runner)}"
    for signer in pulled.cell_signers:
        yield f"Finished cells signed by {key_fingerprint(signer)}; `eval` reuses them if it trusts that runner."
    for name, meanings in pulled.names_not_taken.items():
        yield f"The name {name} is left as it was here. At the remote it means {' or '.join(map(short, meanings))}."


@click.group("keys", invoke_without_command=True)
@click.pass_context
def keys_command(context: click.Context) -> None:
    """Show your public key and the keys that this store trusts.

    \b
    Example:
      artstore keys add lead.pub --approver --name lead
    """
    if context.invoked_subcommand is None:
        _show_keys(context.ensure_object(App))


@keys_command.command("new")
@click.argument("file", type=click.Path())
@pass_app
def keys_new(app: App, file: str) -> None:
    """Make a signing key in FILE, and its public half in FILE.pub."""
    key = app.store.keys.new(file)
    made = {"key": key.public.openssh, "fingerprint": key.public.fingerprint, "file": str(key.file)}
    app.report(made, lambda: [key.public.openssh], verbatim=True)
    app.say(f"Wrote {key.file} and {key.file.name}.pub. Sign with it by --key or ARTSTORE_KEY.")


@keys_command.command("add")
@click.argument("pubkey")
@click.option("--approver", is_flag=True, help="It may approve specs. The default.")
@click.option("--runner", is_flag=True, help="It may run specs, and its pulled results count.")
@click.option("--name", default="", help="A label for the listing.")
@pass_app
def keys_add(app: App, pubkey: str, approver: bool, runner: bool, name: str) -> None:
    """Trust a public key, given as a .pub file or as its line."""
    wanted: dict[Role, bool] = {"approver": approver or not runner, "runner": runner}
    app.store.keys.add(pubkey, [role for role in wanted if wanted[role]], name=name)
    _show_keys(app)


@keys_command.command("remove")
@click.argument("which", metavar="KEY")
@pass_app
def keys_remove(app: App, which: str) -> None:
    """Stop trusting a key, given by fingerprint, name or file.

    Its running and queued work stops, and its old results stay valid.
    """
    app.store.keys.remove(which)
    _show_keys(app)


@keys_command.command("separate")
@click.argument("setting", type=click.Choice(["on", "off"], case_sensitive=False))
@pass_app
def keys_separate(app: App, setting: str) -> None:
    """Require that a spec's approver and its runner differ."""
    app.store.keys.separate = setting == "on"
    _show_keys(app)


def _show_keys(app: App) -> None:
    keys = app.store.keys
    mine = keys.own(app.key_path)
    data = {
        "key": mine.public.openssh,
        "fingerprint": mine.public.fingerprint,
        "file": str(mine.file),
        "separate": keys.separate,
        "trusted": [each._asdict() for each in keys.trusted()],
    }
    app.report(data, lambda: _keys_lines(data), verbatim=True)


def _keys_lines(data: dict[str, Any]) -> Iterator[str]:
    yield from (f"Your public key, from {data['file']}:", data["key"], "")
    rows = [
        (each["fingerprint"], ", ".join(each["roles"]), each["name"] or ("you" if each["key"] == data["key"] else ""))
        for each in data["trusted"]
    ]
    yield from table(["TRUSTED KEY", "ROLES", "NAME"], rows) if rows else ["No key is trusted here yet."]
    if data["separate"]:
        yield "A spec's approver and its runner must differ."
