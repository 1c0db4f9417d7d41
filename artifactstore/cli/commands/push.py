"""`artstore push`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.cli.layout import table
from artifactstore.text import count, size
from manifests.errors import ArtstoreError

if TYPE_CHECKING:
    from artifactstore.hub.push import Checked, Receipt

MOST_SHOWN = 20


@click.command("push")
@click.argument("refs", nargs=-1, metavar="[REF]...", shell_complete=complete_ref)
@click.argument("to", metavar="hf://ORG/REPO")
@click.option("--all", "everything", is_flag=True, help="Back up all that the Hub does not already serve.")
@click.option("--with-inputs", is_flag=True, help="Send a result's models and data too, not only their manifests.")
@click.option("--public", is_flag=True, help="Allow a repo that anyone can read.")
@click.option("--deep", is_flag=True, help="Verify by reading every file back.")
@click.option("--check", "only_check", is_flag=True, help="Send nothing; exit 0 only if the Hub has it all.")
@pass_app
def command(
    app: App,
    refs: tuple[str, ...],
    to: str,
    everything: bool,
    with_inputs: bool,
    public: bool,
    deep: bool,
    only_check: bool,
) -> None:
    """Upload to the Hugging Face Hub, and verify every file.

    \b
    Examples:
      artstore push spec.json hf://my-lab/results
      artstore push --all hf://my-lab/backup
      artstore push --check hf://my-lab/backup
    """
    if (refs and everything) or not (refs or everything or only_check):
        raise click.UsageError("Name what to push, or give --all, and end with the hf:// address")
    from huggingface_hub.utils import disable_progress_bars

    from artifactstore.hub.address import Address
    from artifactstore.hub.cargo import Cargo
    from artifactstore.hub.push import check, push

    Address.parse(to)  # before the slower work of packing
    disable_progress_bars()  # the client's own would be drawn over ours
    store = app.store()
    if refs:
        cargo = Cargo.of_refs(store, refs, with_inputs=with_inputs)
    else:
        cargo = Cargo.of_store(store, lambda: app.key(store), may_be_public=with_inputs)
    if only_check:
        checked = check(cargo, to, deep=deep)
        app.report(checked, lambda: _checked_lines(checked, to, whole_store=not refs))
        if not checked.safe:
            missing = "" if checked.commit else f", and {to} was not found or is private"
            again = shlex.join([*(refs or ["--all"]), *(["--with-inputs"] if with_inputs else []), to])
            raise ArtstoreError(f"Some of this exists only here{missing}", hint=f"Send it: artstore push {again}")
        return
    receipt = push(cargo, to, public=public, deep=deep)
    app.report(receipt, lambda: _receipt_lines(receipt))
    app.say(f"The receipt is {store.path(receipt.path)}")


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
            yield "This store is safe to delete. Logs, signing keys and files never added to it are not on the Hub."
    else:
        rows = [(each.what, f"{each.files:,}", size(each.size)) for each in checked.only_here]
        yield from table(["ONLY HERE", "FILES", "SIZE"], rows, right=("FILES", "SIZE"))
