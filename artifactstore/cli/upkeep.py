"""The commands that check and repair a store, and free its room."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from artifactstore import Store
from artifactstore.cli.app import App, complete_ref, pass_app
from artifactstore.text import count, size
from manifests.digest import short
from manifests.errors import ArtstoreError, IntegrityError, NewerFormatError

if TYPE_CHECKING:
    from artifactstore.api import Repairs, Verification


@click.command("verify")
@click.argument("ref", required=False, shell_complete=complete_ref)
@click.option("--against", type=click.Path(path_type=Path), metavar="DIR", help="Also compare REF with this folder.")
@pass_app
def verify_command(app: App, ref: str | None, against: Path | None) -> None:
    """Check an artifact, all that a spec needs, or the whole store.

    Every file is hashed and every record is read. Each fault is named, with its repair.

    \b
    Example:
      artstore verify best --against runs/step-9000
    """
    found = app.store.verify(ref, against=against)
    app.report(found, lambda: _verify_lines(found, against))
    _require_sound(found)
    if not found.ok:
        raise IntegrityError(f"{against} differs from {ref}", hint="`artstore get` writes a true copy to a new folder.")


def _require_sound(found: "Verification") -> None:
    if found.findings:
        raise IntegrityError(f"Found {count(len(found.findings), 'fault')} in the store", "Each names its repair.")
    if found.newer_records:
        newer = count(len(found.newer_records), "record")
        raise NewerFormatError(f"Only a newer artstore can check {newer} in the store", hint="Upgrade artstore.")


def _verify_lines(found: "Verification", against: Path | None = None) -> Iterator[str]:
    for finding in found.findings:
        yield finding.problem
        yield from (f"  {need.path} of {need.description}" for need in finding.needed_by)
        yield f"  {finding.repair}"
    yield from found.newer_records
    if found.against:
        for fault, paths in msgspec.structs.asdict(found.against).items():
            yield from (f"{fault:8}{path}" for path in paths)
    if found.only_named:
        yield f"Only named here, with no files to check: {count(len(found.only_named), 'artifact')}"
    if found.ok:
        checked = f"{count(found.artifacts, 'artifact')}, {count(found.blobs, 'blob')}, {size(found.bytes)}"
        yield f"Sound: {checked}" + (f"; {against} is the same" if against else "")


@click.command("repair")
@click.option("--give-up", is_flag=True, help="Also write off the lost records for which `verify` offers this.")
@pass_app
def repair_command(app: App, give_up: bool) -> None:
    """Rebuild what is damaged, where the store can, and verify it.

    A result is rebuilt from its chunks, and counts only if its digest is the signed one.

    \b
    Example:
      artstore repair
    """
    repairs = app.store.repair(give_up=give_up)
    app.report(repairs, lambda: _repair_lines(repairs))
    _require_sound(repairs.verification)


def _repair_lines(repairs: "Repairs") -> Iterator[str]:
    yield from (f"Repaired {file}" for file in repairs.repaired)
    for file, consequence in repairs.given_up.items():
        yield from (f"Gave up {file}", f"  This {consequence}")
    yield from (f"Could not repair {file}: {cause}" for file, cause in repairs.failed.items())
    yield from _verify_lines(repairs.verification)


@click.command("rm")
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--dry-run", "-n", is_flag=True, help="Make the same checks, and remove nothing.")
@pass_app
def rm_command(app: App, refs: tuple[str, ...], dry_run: bool) -> None:
    """Remove artifacts or specs that nothing else needs.

    A spec takes its approvals, logs and result with it.

    \b
    Example:
      artstore rm best@v1 && artstore gc
    """
    store = app.store
    finished = {spec.digest for spec in store.ls("spec") if spec.result}
    with _needing_room(store):
        removed = store.rm(*refs, dry_run=dry_run)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {short(digest)}{', with its result' if digest in finished else ''}" for digest in removed]
    app.report({"removed": removed, "dry_run": dry_run}, lambda: lines)
    if not dry_run:
        app.say("`artstore gc` frees the space.")


@click.command("gc")
@click.option("--dry-run", "-n", is_flag=True, help="Say what would be freed, and write nothing.")
@pass_app
def gc_command(app: App, dry_run: bool) -> None:
    """Free what was removed, and what crashes left behind.

    It is safe to start beside writers and runs.

    \b
    Example:
      artstore gc --dry-run
    """
    with _needing_room(app.store):
        freed = app.store.gc(dry_run=dry_run)
    amounts = {
        "blob": freed.blobs,
        "unneeded artifact": len(freed.artifacts),
        "chunk folder": freed.cells,
        "leftover": freed.leftovers,
    }
    what = ", ".join(count(amount, noun) for noun, amount in amounts.items() if amount)
    line = f"{'Would free' if dry_run else 'Freed'} {size(freed.bytes)}: {what}" if what else "Nothing to free"
    app.report(freed, lambda: [line])


@contextmanager
def _needing_room(store: Store) -> Iterator[None]:
    """Other commands advise `rm` and `gc` on a full disk, which is no help to those two."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ArtstoreError(
            f"There is no room even to start: {error.strerror}",
            hint=f"Delete {store.root / 'cache'}, which loses nothing, or any small file on that disk, and try again.",
        ) from None
