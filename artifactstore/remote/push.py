"""`push` and `push --check`. A receipt exists only once every file has been confirmed at one version of the remote.

A push can stop anywhere, since it keeps to the order of its plan. What a plan holds is pinned for as long as it is
sent or checked.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from artifactstore.remote import layout
from artifactstore.remote.backend import Remote
from artifactstore.remote.credentials import require_no_secrets
from artifactstore.remote.plan import PushPlan
from artifactstore.remote.receipts import ConfirmedFile, PushedArtifact, Receipt
from artifactstore.remote.transfer import NotFoundError, Upload, size_of
from artifactstore.store.pins import slow_writers, using
from artifactstore.store.volume import Volume
from artifactstore.text import count, timestamp
from manifests.digest import Digest
from manifests.errors import BadInputError, IntegrityError

MOST_LOOKS = 4


class Consent(NamedTuple):
    """What the user lets a push do, and the one file that it never sends."""

    public: bool = False
    allowed: Collection[str] = ()  # files that look like secrets, by their paths in their artifacts
    signing_key: Path | None = None


class OnlyHere(msgspec.Struct, frozen=True):
    what: str
    files: int
    size: int


class Checked(msgspec.Struct, frozen=True):
    """What the remote's newest version holds of all that a push would send."""

    safe: bool
    found: bool  # False: there is no such remote, or it may not be seen
    commit: str | None
    confirmed_files: int
    only_here: list[OnlyHere]
    left_to_origins: dict[Digest, str]

    def __bool__(self) -> bool:
        return self.safe


def push(
    store: Volume,
    make_plan: Callable[[], PushPlan],
    remote: Remote,
    consent: Consent,
    *,
    deep: bool = False,
    leave_to_origins: bool = False,
) -> Receipt:
    with using(store, make_plan, PushPlan.needs) as plan:
        left = plan.leave_to_origins(deep=deep) if leave_to_origins else {}
        return _send(plan, remote, consent, left, deep=deep)


def _send(plan: PushPlan, remote: Remote, consent: Consent, left: dict[Digest, str], *, deep: bool) -> Receipt:
    uploads = _some_uploads(plan, remote)
    version, confirmed, sent = deliver(plan, uploads, remote, consent, deep=deep)
    artifacts = [
        PushedArtifact(digest, plan.label(artifact), remote.prefix + layout.artifact_folder(digest))
        for digest, artifact in plan.whole.items()
    ]
    files = [ConfirmedFile(upload.path, upload.size, upload.digest, confirmed[upload.path]) for upload in uploads]
    pinned = remote.address(version)
    receipt = Receipt(pinned, version or None, timestamp(), len(sent), size_of(sent), artifacts, files, left)
    plan.store.publish({receipt.path: receipt.to_bytes()})
    return receipt


def deliver(
    plan: PushPlan, uploads: list[Upload], remote: Remote, consent: Consent, *, deep: bool = False
) -> tuple[str, dict[str, str], list[Upload]]:
    """The version that holds them all, how each was confirmed there, and those that had to be sent."""
    version = _head_if_any(remote)
    if searched := version is None:  # a push that is refused makes no remote
        require_no_secrets(uploads, consent.allowed, consent.signing_key)
    version = remote.create() if version is None else version
    if remote.is_public():
        _require_consent(remote, plan, public=consent.public)

    confirmed = remote.confirm(version, uploads, deep=deep)
    if absent := [upload for upload in uploads if upload.path not in confirmed]:
        if not searched:
            require_no_secrets(absent, consent.allowed, consent.signing_key)
        version = remote.upload(version, absent)
        confirmed = remote.confirm(version, uploads, deep=deep)
    if dropped := [upload.path for upload in uploads if upload.path not in confirmed]:
        raise IntegrityError(
            f"{remote.address(version)} lacks {count(len(dropped), 'file')} that it accepted, such as {dropped[0]}",
            hint="Keep this store, and run the command again.",
        )
    return version, confirmed, absent


def check(
    store: Volume,
    make_plan: Callable[[], PushPlan],
    remote: Remote,
    *,
    deep: bool = False,
    leave_to_origins: bool = False,
) -> Checked:
    """Ask the remote, and no receipt, about all that a `push` would send. Nothing is written to the remote.

    That can take hours, so the remote and then the store are looked at again, and the answer holds as of the end.
    """
    with using(store, make_plan, PushPlan.needs) as plan:
        left = plan.leave_to_origins(deep=deep) if leave_to_origins else {}
        version, confirmed = _confirm_at_newest(remote, _some_uploads(plan, remote), deep=deep)
        writers = slow_writers(store) if plan.is_backup else []
        with using(store, make_plan, PushPlan.needs) as latest:
            latest.whole = {digest: each for digest, each in latest.whole.items() if digest not in left}
            uploads = latest.uploads(remote.prefix)
    absent: dict[str, list[Upload]] = {f"what {writer.holder} is still writing": [] for writer in writers}
    for upload in uploads:
        if upload.path not in confirmed:
            absent.setdefault(upload.owner, []).append(upload)
    only_here = [OnlyHere(owner, len(files), size_of(files)) for owner, files in absent.items()]
    return Checked(not only_here, version is not None, version or None, len(confirmed), only_here, left)


def _confirm_at_newest(remote: Remote, uploads: list[Upload], *, deep: bool) -> tuple[str | None, dict[str, str]]:
    """Only the first look reads files, so a later one is quick, and even a busy remote is soon caught up with."""
    version, confirmed = None, {}
    for look in range(MOST_LOOKS):
        newest = _head_if_any(remote)
        if newest == version and (newest or look > 1):  # without versions, only a second look can show a change
            break
        version, confirmed = newest, {} if newest is None else remote.confirm(newest, uploads, deep=deep)
    return version, confirmed


def _some_uploads(plan: PushPlan, remote: Remote) -> list[Upload]:
    # An empty store is more likely the wrong one, and calling it safe would lose the right one.
    if not (uploads := plan.uploads(remote.prefix)):
        raise BadInputError(f"The store at {plan.store.root} holds nothing to push", hint="Name another with --store.")
    return uploads


def _head_if_any(remote: Remote) -> str | None:
    with suppress(NotFoundError):
        return remote.head()
    return None


def _require_consent(remote: Remote, plan: PushPlan, *, public: bool) -> None:
    if not public:
        raise BadInputError(
            f"{remote.address()} is public, so anyone could read what is pushed",
            hint="If that is meant, add --public. A repo or a folder that `push` makes is private.",
        )
    if not plan.may_be_public:
        raise BadInputError(
            f"A backup holds every slice and checkpoint in the store, and {remote.address()} is public",
            hint="If anyone may read them, add --with-inputs too.",
        )
