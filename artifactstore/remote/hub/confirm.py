"""Confirming that a commit holds the bytes that it should, by the Hub's three hashes or by reading back.

A file counts only by a hash that the server derived itself, which is a git blob id or a Xet hash. The SHA-256 of a
large file is merely its uploader's word, so it can refute a file but never confirm one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from artifactstore.progress import Advance, track
from artifactstore.remote.hub.client import Client, HubFile, can_hash_xet
from artifactstore.remote.transfer import READ_BACK, Upload, in_parallel, size_of
from artifactstore.store.cache import Cache
from artifactstore.store.hashing import hash_blocks
from manifests.digest import Digest
from manifests.errors import IntegrityError

BY_GIT_ID = "git blob id"
BY_XET_HASH = "Xet hash"

# The digest that a hash of the Hub's stands for, noted once both were taken from the same bytes.
KNOWN = Cache("hub-hashes", Digest)
WORTH_REMEMBERING = 8 * 2**20

Pair = tuple[Upload, HubFile]


def git_id(content: bytes, like: str) -> str:
    """The blob id of `content`, in the algorithm that gave the id `like`."""
    algorithm = "sha256" if len(like) == 64 else "sha1"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def xet_hash_of(file: Path | str) -> str:
    from hf_xet import hash_files

    return str(hash_files([str(file)])[0].hash)


class Confirmer:
    """Confirms uploads at one commit after another, and does the work for each remote file only once."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._confirmed: dict[HubFile, str] = {}
        self.digests: dict[str, Digest] = {}  # by git blob id or Xet hash, where both came from the same bytes

    def confirm(self, commit: str, uploads: Sequence[Upload], *, deep: bool = False) -> dict[str, str]:
        """How each upload that is at `commit` was confirmed, by path. Other bytes at its path are an error."""
        there = self._client.look_up(commit, [upload.path for upload in uploads])
        pairs = [(upload, there[upload.path]) for upload in uploads if upload.path in there]
        enough = (READ_BACK,) if deep else (READ_BACK, BY_GIT_ID, BY_XET_HASH)
        new = [(upload, file) for upload, file in pairs if self._confirmed.get(file) not in enough]
        for upload, file in new:
            if (file.type, file.size, file.declared or upload.digest) != ("file", upload.size, upload.digest):
                raise self._differs(upload, "its type, size or SHA-256")
        methods = {file: READ_BACK if deep else _cheapest_method(upload, file) for upload, file in new}
        self._check(commit, new, methods)
        self._confirmed |= methods
        return {upload.path: self._confirmed[file] for upload, file in pairs}

    def _check(self, commit: str, pairs: Sequence[Pair], methods: dict[HubFile, str]) -> None:
        left: dict[str, list[Pair]] = defaultdict(list)
        for upload, file in pairs:
            # What was hashed while it was being sent need not be read again.
            if methods[file] == READ_BACK or self.digests.get(file.xet_hash or file.oid) != upload.digest:
                left[methods[file]].append((upload, file))
        with track("Verifying", size_of(upload for group in left.values() for upload, _ in group), "bytes") as advance:
            for pair in left[BY_GIT_ID]:
                self._compare_git_id(*pair, advance)
            in_parallel(lambda pair: self._compare_xet_hash(*pair, advance), left[BY_XET_HASH])
            in_parallel(lambda pair: self._read_back(commit, *pair, advance), left[READ_BACK])
        for upload, file in pairs:
            if methods[file] == BY_XET_HASH and upload.size >= WORTH_REMEMBERING:
                KNOWN.remember(upload.store, {str(file.xet_hash): upload.digest})

    def _compare_git_id(self, upload: Upload, file: HubFile, advance: Advance) -> None:
        if git_id(upload.read(), like=file.oid) != file.oid:
            raise self._differs(upload, "its git blob id")
        advance(upload.size)

    def _compare_xet_hash(self, upload: Upload, file: HubFile, advance: Advance) -> None:
        if KNOWN.recall(upload.store, str(file.xet_hash)) != upload.digest:
            upload.require_intact()
            with ExitStack() as held:
                if xet_hash_of(str(upload.file_or_bytes(held))) != file.xet_hash:
                    raise self._differs(upload, "its Xet hash")
        advance(upload.size)

    def _read_back(self, commit: str, upload: Upload, file: HubFile, advance: Advance) -> None:
        if hash_blocks(self._client.read(commit, file), advance) != upload.digest:
            raise self._differs(upload, "what was read back")

    def _differs(self, upload: Upload, evidence: str) -> IntegrityError:
        return upload.conflict(self._client.address.repo, evidence)


def _cheapest_method(upload: Upload, file: HubFile) -> str:
    if file.in_git:
        return BY_GIT_ID
    return BY_XET_HASH if file.xet_hash and upload.record is None and can_hash_xet() else READ_BACK
