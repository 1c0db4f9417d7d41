"""S3 as a source: the files that an address means now. One that this store has added before is not downloaded again.

A bucket's name may be private and its files can change, so no origin is noted. The artifact's digest is what pins them.
"""

import hashlib
import re
from functools import partial
from pathlib import Path

from artifactstore.globs import matching, split_at_wildcard
from artifactstore.remote.s3.client import Address, Client
from artifactstore.remote.transfer import Download, Fetched, NotFoundError, RemoteFile, download
from artifactstore.store.blobs import has_blob
from artifactstore.store.cache import Cache
from artifactstore.store.ingest import Select
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Manifest, require_safe_paths
from manifests.digest import Digest
from manifests.errors import BadInputError, IntegrityError

# By an address, the digests of the objects that were added from it, each named with its size and ETag.
_ADDED = Cache("s3-sources", dict[str, Digest])


def fetch(store: Volume, source: str, select: Select) -> Fetched:
    """Store the files that `select` picks. This needs `writing`."""
    client = Client(Address.parse(source))
    listed = _list_files(client)
    files = {path: listed[path] for path in sorted(set(select(sorted(listed))))}
    _require_plain_paths(source, list(files))

    added = _ADDED.recall(store, source) or {}
    names = {path: client.name_of(file.path, file.size, file.tag) for path, file in files.items()}
    missing = [path for path, name in names.items() if not (name in added and has_blob(store, added[name]))]
    downloads = [Download(files[path], partial(_matches_tag, client, files[path])) for path in missing]
    added |= zip((names[path] for path in missing), download(store, source, downloads), strict=True)
    _ADDED.remember(store, {source: {name: added[name] for path, name in names.items() if files[path].tag}})
    return Fetched([Entry(path, file.size, added[names[path]]) for path, file in files.items()], origin=None)


def list_paths(source: str) -> list[str]:
    return list(_list_files(Client(Address.parse(source))))


def _list_files(client: Client) -> dict[str, RemoteFile]:
    """The files, by the paths that they will have in an artifact."""
    path = client.address.path
    folder, pattern = split_at_wildcard(path)
    if path and not pattern and (file := client.head(path)):
        return {path.rpartition("/")[2]: file}
    prefix = f"{folder}/".removeprefix("/")
    files = {file.path: file for file in client.list_files(prefix)}
    keys = sorted({path, *matching(path, files)} & files.keys()) if pattern else list(files)
    if not keys:
        hint = "`*` stays within a folder; `**` crosses them." if pattern else "Check the path with `aws s3 ls`."
        raise NotFoundError(f"No file matches {client.address}", hint=hint)
    return {key.removeprefix(prefix): files[key] for key in keys}


def _require_plain_paths(source: str, paths: list[str]) -> None:
    """Keys can be what no folder could hold, such as `a//b`, or both `a` and `a/b`."""
    if not paths:
        raise BadInputError(f"{source} holds no files to add", hint="Check the address.")
    try:
        require_safe_paths(Manifest(tuple(Entry(path, 0, Digest("")) for path in paths)))
    except IntegrityError as error:
        raise BadInputError(
            error.message.replace("A manifest", source), hint="Leave that key out, with a pattern or --exclude."
        ) from None


def _matches_tag(client: Client, file: RemoteFile, staged: Path, digest: Digest) -> bool:
    """An ETag is the MD5 of a file that went up in one piece, unless that is encrypted with its owner's key."""
    if not re.fullmatch("[0-9a-f]{32}", file.tag):
        return True
    with staged.open("rb") as stream:
        if hashlib.file_digest(stream, partial(hashlib.md5, usedforsecurity=False)).hexdigest() == file.tag:
            return True
    return "kms" in client.call("head_object", Key=file.path).get("ServerSideEncryption", "")
