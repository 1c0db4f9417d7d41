"""The Hub as a source: the files that an address means at one commit, each checked against the Hub's hash of it.

A file that the store already holds is not downloaded, and one in the library's own cache is copied from there. An
origin is only a claim, and commits can vanish, so a backup relies on one only once its files have been confirmed.
"""

from functools import partial
from pathlib import Path

from huggingface_hub import constants

from artifactstore.globs import matching, split_at_wildcard
from artifactstore.remote.hub.address import Address
from artifactstore.remote.hub.client import Client, HubFile, can_hash_xet
from artifactstore.remote.hub.confirm import KNOWN, Confirmer, git_id, xet_hash_of
from artifactstore.remote.transfer import Download, Fetched, NotFoundError, Upload, download
from artifactstore.store.artifacts import Artifact
from artifactstore.store.blobs import has_blob
from artifactstore.store.cache import Cache
from artifactstore.store.ingest import Select
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.digest import Digest
from manifests.errors import ArtstoreError, BadInputError, suggest

_LISTINGS = Cache("hub-listings", dict[str, HubFile])


def fetch(store: Volume, source: str, select: Select | None = None) -> Fetched:
    """Store the files at an address, or those that `select` picks. This needs `writing`."""
    client, pinned, listed = _pinned(store, source)
    paths = sorted(set(select(sorted(listed))) if select else listed)
    if not paths:
        raise BadInputError(f"{source} holds no files to add", hint="Check the address.")

    files = [listed[path] for path in paths]
    digests = {file: digest for file in files if (digest := _stored_as(store, file))}
    missing = [file for file in files if file not in digests]
    downloads = [
        Download(client.readable(pinned.revision, file), partial(_matches_hub, file), _in_library_cache(pinned, file))
        for file in missing
    ]
    digests.update(zip(missing, download(store, str(pinned), downloads), strict=True))
    KNOWN.remember(store, {file.xet_hash or file.oid: digests[file] for file in missing if not file.declared})
    return Fetched([Entry(path, listed[path].size, digests[listed[path]]) for path in paths], str(pinned))


def list_pinned(store: Volume, source: str) -> tuple[str, list[str]]:
    """The address at its present commit, and the paths of its files. None is downloaded."""
    _, pinned, listed = _pinned(store, source)
    return str(pinned), list(listed)


def _pinned(store: Volume, source: str) -> tuple[Client, Address, dict[str, HubFile]]:
    address = Address.parse(source)
    client = Client(address)
    pinned = address if address.pinned else address.at(client.head().sha)
    return client, pinned, _list_files_once(store, client, pinned)


def serves(store: Volume, source: str, artifact: Artifact, *, deep: bool) -> bool:
    """Whether a pinned address still holds all of an artifact's files."""
    origin = Address.parse(source)
    client, entries = Client(origin), artifact.manifest.files
    there = _list_files(client, origin) if origin.pinned else {}
    if not all(entry.path in there for entry in entries):
        return False
    uploads = [Upload.of_blob(store, there[each.path].path, each.size, each.digest, each.path) for each in entries]
    return len(Confirmer(client).confirm(origin.revision, uploads, deep=deep)) == len(uploads)


def _list_files(client: Client, pinned: Address) -> dict[str, HubFile]:
    """The files, by the paths that they will have in an artifact."""
    folder, found = _list(client, pinned)
    files = {file.path.removeprefix(f"{folder}/"): file for file in found if file.type == "file"}
    if not files:
        raise NotFoundError(f"No file matches {client.address}", hint="`*` stays within a folder; `**` crosses them.")
    return files


def _list_files_once(store: Volume, client: Client, pinned: Address) -> dict[str, HubFile]:
    """A commit never changes, so a pinned address that was added before needs no network."""
    if not (files := _LISTINGS.recall(store, str(pinned))):
        _LISTINGS.remember(store, {str(pinned): (files := _list_files(client, pinned))})
    return files


def _list(client: Client, pinned: Address) -> tuple[str, list[HubFile]]:
    """The folder that paths are relative to, and the entries."""
    commit, (folder, pattern) = pinned.revision, split_at_wildcard(pinned.path)
    if not pinned.path:
        return "", client.tree(commit, "", recursive=True)
    if pattern:
        entries = client.tree(commit, folder, recursive="/" in pattern or pattern == "**")
        matches = {pinned.path, *matching(pinned.path, (file.path for file in entries))}
        return folder, [file for file in entries if file.path in matches]
    parent = pinned.path.rpartition("/")[0]
    beside = {file.path: file for file in client.tree(commit, parent, recursive=False)}
    if pinned.path not in beside:
        raise NotFoundError(f"{client.address} does not exist", hint=suggest(pinned.path, list(beside)[:50]))
    if beside[pinned.path].type == "file":
        return parent, [beside[pinned.path]]
    return pinned.path, client.tree(commit, pinned.path, recursive=True)


def _stored_as(store: Volume, file: HubFile) -> Digest | None:
    digest = file.declared or KNOWN.recall(store, file.xet_hash or file.oid)
    return digest if digest and has_blob(store, digest) else None


def _in_library_cache(address: Address, file: HubFile) -> Path:
    """The library names its copies by the Hub's hash, whichever commit they came from."""
    repo = "--".join([f"{address.repo_type}s", *address.repo.split("/")])
    return Path(constants.HF_HUB_CACHE, repo, "blobs", file.lfs.oid if file.lfs else file.xet_hash or file.oid)


def _matches_hub(file: HubFile, local: Path, digest: Digest) -> bool:
    if file.declared:
        return digest == file.declared
    if file.in_git:
        return git_id(local.read_bytes(), like=file.oid) == file.oid
    if not can_hash_xet():
        raise ArtstoreError(f"The Hub has only a Xet hash of {file.path}", hint="To check it: pip install hf_xet")
    return xet_hash_of(local) == file.xet_hash
