"""The commands that check and repair a store, and free its room."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from artifactstore import Store
from artifactstore.cli.app import App, ask, complete_ref, pass_app
from artifactstore.terminal import is_terminal, table
from artifactstore.text import count, listed, printable, size
from manifests.digest import Digest, short
from manifests.errors import DISK_FULL, ArtstoreError, BadInputError, IntegrityError, NewerFormatError

if TYPE_CHECKING:
    from artifactstore.api import Packing, PrunedArtifact, Pruning, Repairs, Verification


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
    if found.pruned:
        yield f"Pruned, with no files to check: {count(len(found.pruned), 'artifact')}"
    if named := len(found.only_named) - len(found.pruned):
        yield f"Only named here, with no files to check: {count(named, 'artifact')}"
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


@click.command("pack")
@click.argument("refs", metavar="[REF]...", nargs=-1, shell_complete=complete_ref)
@pass_app
def pack_command(app: App, refs: tuple[str, ...]) -> None:
    """Keep weights losslessly in less room.

    Without a REF, all of them. Each tensor is kept as its difference from the version before it, or from a parent,
    where that is smaller. Every digest stays, and every command works as before.

    \b
    Example:
      artstore pack 'run@*'
    """
    packed = app.store.pack(*refs)
    app.report(packed, lambda: _packing_lines(packed, "pack", app.store.names()))


@click.command("unpack")
@click.argument("refs", metavar="[REF]...", nargs=-1, shell_complete=complete_ref)
@pass_app
def unpack_command(app: App, refs: tuple[str, ...]) -> None:
    """Keep packed weights as plain files again.

    Without a REF, all of them. A run then needs no decoded copy.

    \b
    Example:
      artstore unpack best
    """
    unpacked = app.store.unpack(*refs)
    app.report(unpacked, lambda: _packing_lines(unpacked, "unpack", {}))


def _packing_lines(done: "Packing", verb: str, names: dict[Digest, list[str]]) -> Iterator[str]:
    for file in done.left:
        yield f"Left {file.path} of {_called(file.artifact, names.get(file.artifact, []))} as it was: {file.left}"
    if done.files:
        change = f"{size(done.before)} to {size(done.after)}"
        share = f" ({done.after / done.before:.0%})" if verb == "pack" else ""
        yield f"{verb.capitalize()}ed {count(len(done.files), 'file')} from {change}{share}"
    elif not done.left:
        yield f"Nothing to {verb}"


def _called(digest: Digest, names: list[str]) -> str:
    return names[0] if names else short(digest)


@click.command("prune")
@click.argument("refs", metavar="REF...", nargs=-1, required=True, shell_complete=complete_ref)
@click.option("--keep-last", type=click.IntRange(min=0), default=0, metavar="N", help="Keep the newest N versions.")
@click.option("--originals", is_flag=True, help="Free only the .pt behind each, and keep what it was converted to.")
@click.option("--dry-run", "-n", is_flag=True, help="Say what would go, and write nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, even for what has no backup.")
@pass_app
def prune_command(app: App, /, refs: tuple[str, ...], yes: bool, **options: Any) -> None:
    """Free checkpoints' files, and keep their lineage and results.

    This may delete the only copy, so it shows what will go, and asks. It passes over what has another name, what an
    unfinished spec needs, and the base of an adapter that stays.

    \b
    Example:
      artstore prune 'run@*' --keep-last 2
    """

    def confirm(plan: "Pruning") -> None:
        for line in _pruning_lines(plan):
            click.echo(printable(line), err=True)
        if not is_terminal(sys.stdin):
            raise BadInputError("There is no terminal to ask on, so nothing was pruned", "To prune unasked, add --yes.")
        if not ask("Delete their files?", default=False):
            raise ArtstoreError(
                "Nothing was pruned", hint="`artstore push` makes a backup, and `artstore tag` keeps one."
            )
        asked.append(plan)

    asked: list[Pruning] = []
    with _needing_room(app.store):
        done = app.store.prune(*refs, confirm=None if yes else confirm, **options)
    is_as_shown = asked and asked[0].pruned == done.pruned
    app.report(done, lambda: [_pruning_total(done)] if is_as_shown else _pruning_lines(done))
    if any("unfinished spec" in each.reason for each in done.passed_over):
        app.say("`artstore rm SPEC` gives up a spec that will not be finished.")
    if options["keep_last"] and not done.pruned and not any(ref.endswith("@*") for ref in refs):
        app.say("A name alone is its newest version. All versions are written 'NAME@*'.")


def _pruning_lines(plan: "Pruning") -> Iterator[str]:
    if plan.pruned:
        rows = (
            (short(each.digest), ", ".join(each.names), size(each.size), _about(each, plan)) for each in plan.pruned
        )
        yield from table(("DIGEST", "NAMES", "SIZE", "BACKUP"), rows, right=("SIZE",))
    by_reason = defaultdict(list)
    for each in plan.passed_over:
        by_reason[each.reason].append(_called(each.digest, each.names))
    for reason, names in by_reason.items():
        yield f"Passed over {listed(names)}, {'each of which' if names[1:] else 'which'} {reason}"
    yield _pruning_total(plan)


def _about(each: "PrunedArtifact", plan: "Pruning") -> str:
    if each.backup or each.digest in plan.no_backup:
        remarks = [each.backup or "NONE VERIFIED", *([f"came from {each.origin}"] if each.origin else [])]
    else:
        remarks = [f"made from {short(each.copy_of or each.digest)}"]
    remarks += [f"stays converted, as {short(each.converted)}"] if each.converted else []
    remarks += (
        [f"weights stay, shared with {listed(list(map(short, each.shared_with)), 3)}"] if each.shared_with else []
    )
    return "; ".join(remarks)


def _pruning_total(plan: "Pruning") -> str:
    if not plan.pruned and not plan.bytes:
        return "Nothing to prune"
    verbs = ("Would prune", "free") if plan.dry_run else ("Pruned", "freed")
    unsaved = f" ({len(plan.no_backup):,} with no verified backup)" if plan.no_backup else ""
    total = f"{verbs[0]} {count(len(plan.pruned), 'artifact')}{unsaved} and {verbs[1]} {size(max(plan.bytes, 0))}"
    if plan.recoded and plan.dry_run:
        return f"{total}, less what {count(plan.recoded, 'kept file')} will grow by when packed against something else"
    return total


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
        if error.errno not in DISK_FULL:
            raise
        raise ArtstoreError(
            f"There is no room even to start: {error.strerror}",
            hint=f"Delete {store.root / 'cache'}, which loses nothing, or any small file on that disk, and try again.",
        ) from None
