"""What `push`, `push --check` and `pull` need of a remote, and the one place that knows which kinds there are.

A back end is imported only once an address names it. It fits the protocol without importing this module.
"""

import re
from collections.abc import Sequence
from typing import Protocol

from artifactstore.remote.transfer import Fetched, RemoteFile, Upload
from artifactstore.store.artifacts import Artifact
from artifactstore.store.ingest import Select
from artifactstore.store.volume import Volume
from manifests.errors import BadInputError


class Remote(Protocol):
    """Files that are added and never changed. Every wait has a limit, and every failure is an `ArtstoreError`.

    A version is the remote's own name for a state of its files, or empty if it keeps none. A path starts with `prefix`.
    """

    @property
    def prefix(self) -> str:
        """The folder that the address names, with a closing `/`, or nothing."""

    def address(self, version: str = "") -> str:
        """The address, pinned to a version if one is given."""

    def head(self) -> str:
        """The newest version. `NotFoundError` if there is no such remote."""

    def create(self) -> str:
        """Make the remote, private, and give its version. Another writer may be doing the same."""

    def is_public(self) -> bool:
        """Whether strangers are known to be able to read it. Only a writer asks, after `head` or `create`."""

    def list_files(self, version: str, folder: str) -> list[RemoteFile]:
        """The files at any depth below a folder, which need not exist."""

    def look_up(self, version: str, paths: Sequence[str]) -> dict[str, RemoteFile]:
        """Whichever of exactly these paths exist, at a cost that does not grow with the remote."""

    def upload(self, version: str, uploads: Sequence[Upload]) -> str:
        """Add files whose paths were free at `version`, and give a version that should hold them all.

        No record shows before what it names, none overwrites, and none is accepted if this store's copy is damaged.
        """

    def confirm(self, version: str, uploads: Sequence[Upload], *, deep: bool) -> dict[str, str]:
        """By path, how each upload that is there was confirmed. Other bytes at its path are an `IntegrityError`.

        Only a hash that the remote derived itself counts, or reading back. With `deep`, only reading back does.
        """


def open_remote(address: str, store: Volume | None, *, to_write: bool = False) -> Remote:
    """Refuse an address that cannot be used. Nothing is asked of the remote yet."""
    if address.startswith("hf://"):
        from artifactstore.remote.hub.remote import HubRemote

        return HubRemote(address, to_write=to_write)
    if address.startswith("s3://"):
        from artifactstore.remote.s3.remote import S3Remote

        return S3Remote(address)
    if scheme := re.match(r"[^/:.~][^/:]*:|\s*$", address):  # the rest is not shown, since it may hold a password
        raise BadInputError(
            f'An address that starts with "{scheme[0]}" is no kind of remote' if scheme[0] else "The address is empty",
            hint="Write hf://ORG/REPO, s3://BUCKET/PREFIX, or a folder such as ./backup or /mnt/disk/backup.",
        )
    from artifactstore.remote.folder import FolderRemote

    return FolderRemote(address, store, to_write=to_write)


def fetch_source(store: Volume, source: str, select: Select) -> Fetched:
    """Store the files that `select` picks from an address that the user gave. This needs `writing`."""
    if source.startswith("s3://"):
        from artifactstore.remote.s3.fetch import fetch

        return fetch(store, source, select)
    return fetch_origin(store, source, select)


# An origin comes from a note, which anyone may have written. So it is never opened as a remote of just any kind.


def fetch_origin(store: Volume, origin: str, select: Select) -> Fetched:
    """Store the files that `select` picks from where an artifact was first added. This needs `writing`."""
    from artifactstore.remote.hub.fetch import fetch

    return fetch(store, origin, select)


def origin_serves(store: Volume, origin: str, artifact: Artifact, *, deep: bool) -> bool:
    """Whether an artifact's files can be fetched from there again, confirmed as strictly as those of a push."""
    from artifactstore.remote.hub.fetch import serves

    return serves(store, origin, artifact, deep=deep)
