"""`artstore verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_ref
from artifactstore.text import count, size
from manifests.errors import IntegrityError

if TYPE_CHECKING:
    from artifactstore.store.verify import Verification


@click.command("verify")
@click.argument("ref", required=False, shell_complete=complete_ref)
@click.option("--against", type=click.Path(path_type=Path), metavar="DIR", help="Also compare REF with this folder.")
@pass_app
def command(app: App, ref: str | None, against: Path | None) -> None:
    """Hash an artifact, all that a spec needs, or the whole store.

    \b
    Example:
      artstore verify best --against runs/step-9000
    """
    found = app.store().verify(ref, against=against)
    app.report(found, lambda: _lines(found, against))
    if faults := len(found.bad_blobs) + len(found.bad_records):
        raise IntegrityError(
            f"Found {count(faults, 'fault')} in the store", hint="Adding a good copy of a file again repairs it."
        )
    if not found.ok:
        raise IntegrityError(f"{against} differs from {ref}", hint="`artstore get` writes a true copy to a new folder.")


def _lines(found: "Verification", against: Path | None) -> Iterator[str]:
    for bad in found.bad_blobs:
        yield f"{bad.fault} blob {bad.blob}"
        yield from (f"  {need.path} of {need.description}" for need in bad.needed_by)
    yield from found.bad_records
    if found.against:
        for fault, paths in msgspec.structs.asdict(found.against).items():
            yield from (f"{fault:8}{path}" for path in paths)
    if found.only_named:
        yield f"Only named here, with no files to check: {count(len(found.only_named), 'artifact')}"
    if found.ok:
        checked = f"{count(found.artifacts, 'artifact')}, {count(found.blobs, 'blob')}, {size(found.bytes)}"
        yield f"Sound: {checked}" + (f"; {against} is the same" if against else "")
