"""A repo on the Hub, or a folder of one, as a remote. Its versions are commits."""

from collections.abc import Sequence

from artifactstore.remote.hub.address import Address
from artifactstore.remote.hub.client import Client
from artifactstore.remote.hub.confirm import Confirmer
from artifactstore.remote.transfer import NotFoundError, RemoteFile, Upload
from manifests.errors import BadInputError


class HubRemote:
    def __init__(self, address: str, *, to_write: bool) -> None:
        self._address = Address.parse(address)
        if to_write and self._address.pinned:
            raise BadInputError(f"{address} names a commit, which cannot change", hint="Leave out the part after @.")
        self.prefix = f"{self._address.path}/" if self._address.path else ""
        self._client = Client(self._address)
        self._confirmer = Confirmer(self._client)
        self._is_private = False

    def address(self, version: str = "") -> str:
        return str(self._address.at(version) if version else self._address)

    def head(self) -> str:
        head = self._client.head()
        self._is_private = head.private
        return head.sha

    def create(self) -> str:
        if self._address.revision != "main":
            raise NotFoundError(f"{self._address} does not exist", hint="Leave out the part after @.")
        self._client.create()
        return self.head()

    def is_public(self) -> bool:
        return not self._is_private

    def list_files(self, version: str, folder: str) -> list[RemoteFile]:
        entries = self._client.tree(version, folder, recursive=True)
        return [self._client.readable(version, entry) for entry in entries if entry.type == "file"]

    def look_up(self, version: str, paths: Sequence[str]) -> dict[str, RemoteFile]:
        entries = self._client.look_up(version, paths)
        return {path: self._client.readable(version, entry) for path, entry in entries.items()}

    def upload(self, version: str, uploads: Sequence[Upload]) -> str:
        from artifactstore.remote.hub.upload import Uploader  # only a push that sends something needs its imports

        return Uploader(self._client, self._confirmer).send(version, uploads)

    def confirm(self, version: str, uploads: Sequence[Upload], *, deep: bool) -> dict[str, str]:
        return self._confirmer.confirm(version, uploads, deep=deep)
