"""Checks of what belongs to no spec: the store's folders and marker, names, receipts and retired approvals."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

from artifactstore.damage.inspection import Inspection, Remedy, by_giving_up
from artifactstore.remote import receipts
from artifactstore.store import names
from artifactstore.store.artifacts import HEX
from artifactstore.store.specs import ATTEMPT_NAME, RETIRED, TASK_NAME
from artifactstore.store.volume import MARKER, StoreFormat
from artifactstore.text import timestamp
from manifests.codec import Mark, encode
from manifests.digest import Digest, from_hex, short
from manifests.errors import IntegrityError

LOST = from_hex("0" * 64)  # what a version means once it has been given up

Folders = dict[str, "Folders"]

_RUN: Folders = {"tickets|claims|cancels|jobs": {}, "attempts": {ATTEMPT_NAME: {}}, "failures": {TASK_NAME: {}}}
_FOLDERS: Folders = {
    "damaged|leases|packed|receipts|retired|trust": {},
    "blobs": {"[0-9a-f]{2}": {}},
    "artifacts": {HEX.pattern: {}},
    "chunks": {HEX.pattern: {HEX.pattern: {}}},
    "names": {"[a-z0-9%][a-z0-9._+=%-]*": {}},
    "specs": {HEX.pattern: {"prepared|grants|approvals|offers|reproductions": {}, "runs": {HEX.pattern: _RUN}}},
}


def files_for_folders(root: str, prefix: str = "", expected: Folders = _FOLDERS) -> Iterator[str]:
    """The paths at which the store needs a folder and something else lies."""
    with suppress(FileNotFoundError), os.scandir(f"{root}/{prefix}") as entries:
        for entry in entries:
            for pattern, inner in expected.items():
                if not re.fullmatch(pattern, entry.name):
                    continue
                if not entry.is_dir():
                    yield prefix + entry.name
                elif inner:
                    yield from files_for_folders(root, f"{prefix}{entry.name}/", inner)


def check_store(found: Inspection, artifacts: Collection[Digest]) -> None:
    with found.checking(MARKER, found.rewriting(MARKER, encode(StoreFormat()))):
        found.store.read_format()
    _check_names(found, artifacts)
    for name in found.names(RETIRED, HEX.pattern):
        found.read(f"{RETIRED}/{name}", Mark, found.rewriting(f"{RETIRED}/{name}", Mark()))
    for name in found.names(receipts.RECEIPTS, receipts.RECEIPT_NAME):
        path = f"{receipts.RECEIPTS}/{name}"
        with found.checking(path, found.dropping(path, "and the next push to that remote writes another.")):
            receipts.read_checked(found.store, path)


def _check_names(found: Inspection, artifacts: Collection[Digest]) -> None:
    # A version may name what was removed. One that shares half its digits with an artifact was changed, though.
    by_half = {half: digest for digest in artifacts for half in _halves(digest)}
    with suppress(IntegrityError):
        for name in names.all_names(found.store):
            newest, ends = names.recorded_numbers(found.store, name)
            for path in (names.withdrawal_name(name, number) for number in sorted(ends)):
                found.read(path, names.Withdrawal, _losing_date(found, path))
            for path in (names.version_name(name, number) for number in range(1, newest + 1)):
                version = found.read(path, names.Version, _losing_version(found, path))
                if version and version.artifact not in artifacts:
                    for meant in filter(None, map(by_half.get, _halves(version.artifact))):
                        remedy = found.rewriting(path, names.Version(meant))
                        found.add(path, f"has a changed digit: it meant {short(meant)}", remedy)


def _halves(digest: Digest) -> tuple[str, str]:
    return digest[-64:-32], digest[-32:]


def _losing_date(found: Inspection, path: str) -> Remedy:
    return found.rewriting(path, names.Withdrawal(timestamp()), "writes it again, with today's date.")


def _losing_version(found: Inspection, path: str) -> Remedy:
    loss = "makes this version mean nothing. The artifact stays, and `add --name` names it again."
    return by_giving_up(loss, partial(found.rewrite, path, names.Version(LOST)))
