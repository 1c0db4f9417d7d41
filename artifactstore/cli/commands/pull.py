"""`artstore pull`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.text import count, size
from manifests.digest import short

if TYPE_CHECKING:
    from artifactstore.hub.pull import Pulled


@click.command("pull")
@click.argument("source", metavar="hf://ORG/REPO")
@click.argument("refs", nargs=-1, metavar="[REF]...")
@pass_app
def command(app: App, source: str, refs: tuple[str, ...]) -> None:
    """Bring back what was pushed, hashing every byte.

    \b
    Examples:
      artstore pull hf://my-lab/backup
      artstore pull hf://my-lab/backup best
    """
    from artifactstore.hub.address import Address

    Address.parse(source)  # before a store is made
    pulled = app.store(create=True).pull(source, refs)
    app.report(pulled, lambda: _lines(pulled))
    if pulled.results:
        app.say(
            f"Check a result with its author's key: artstore audit {short(pulled.results[0].result)} --trust KEY.pub"
        )


def _lines(pulled: "Pulled") -> Iterator[str]:
    from artifactstore.approval.keys import PublicKey

    named = sum(artifact.only_named for artifact in pulled.artifacts)
    yield f"Downloaded {count(pulled.downloaded_files, 'file')}, {size(pulled.downloaded_bytes)}, from {pulled.address}"
    yield (
        f"Pulled {count(len(pulled.artifacts) - named, 'artifact')}, {count(len(pulled.specs), 'spec')}"
        f" and {count(len(pulled.names), 'name')}"
        + (f", and {count(named, 'manifest')} without files." if named else ".")
    )
    for each in pulled.results:
        yield f"Result {short(each.result)} of spec {short(each.spec)}, signed by {PublicKey(each.runner).fingerprint}"
    for signer in pulled.cell_signers:
        yield f"Finished cells signed by {PublicKey(signer).fingerprint}; `eval` reuses them if it trusts that runner."
    for name, meanings in pulled.names_not_taken.items():
        yield f"The name {name} is left as it was here. In the repo it means {' or '.join(map(short, meanings))}."
