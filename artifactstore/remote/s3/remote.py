"""A prefix in a bucket as a remote. What a server enforces is tried before it is relied on, since many enforce nothing.

A file is confirmed by the SHA-256 that a strict server checked as it came in, or later by its ETag, where that is the
MD5 of our bytes: no MD5 is ever sent, so the server derived it. Anything else is read back, and so is everything on a
server that has once failed the trial.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from artifactstore.progress import Advance
from artifactstore.remote.plain import OWN, TRIES, PlainRemote
from artifactstore.remote.s3.client import MOST_CONNECTIONS, Address, ChangedError, Client, Refusal
from artifactstore.remote.s3.upload import (
    PART_BYTES,
    TAKEN,
    WRONG,
    NotArrivedError,
    checksum,
    md5,
    part_size,
    send_and_read_back,
    send_strictly,
)
from artifactstore.remote.transfer import RemoteFile, Upload, in_parallel
from artifactstore.store.cache import Cache
from artifactstore.store.hashing import LARGE
from manifests.digest import Digest
from manifests.errors import IntegrityError

BY_SHA256 = "SHA-256"
BY_ETAG = "ETag"

# The digest that an object with its ETag stands for, so that a large file is not hashed again for every push.
KNOWN = Cache("s3-objects", Digest)
WAITS_FOR_A_RIVAL = (0.2, 1.0, 3.0)

_MARK = b"artstore writes this file to find out who can read here, and whether the server refuses to overwrite.\n"
_LAX = b"This server took a wrong checksum or a second write. While this file is here, artstore reads all back.\n"


class S3Remote(PlainRemote):
    def __init__(self, address: str) -> None:
        super().__init__()
        self._client = Client(Address.parse(address))
        self.prefix = f"{self._client.address.path}/".removeprefix("/")
        self._own = self.prefix + OWN

    def address(self, version: str = "") -> str:
        return str(self._client.address)

    def head(self) -> str:
        """A prefix needs no making. A bucket does, and that is left to whoever pays for it."""
        next(self._client.pages(f"{self._own}/mark"))
        return ""

    def create(self) -> str:
        return self.head()

    def is_public(self) -> bool:
        return self._is_public

    @cached_property
    def _is_public(self) -> bool:
        if not self._client.head(mark := f"{self._own}/mark"):
            self._client.call("put_object", Key=mark, Body=_MARK)
        return self._client.anyone_can_read(mark)

    @cached_property
    def _was_lax(self) -> bool:
        return self._client.head(f"{self._own}/lax") is not None

    @cached_property
    def _is_strict(self) -> bool:
        """The mark is there by now, so a strict server refuses both of these, and keeps nothing."""

        def status(name: str, data: bytes, **request: str) -> int | None:
            answer = self._client.attempt(
                "put_object", TAKEN, WRONG, 501, Key=f"{self._own}/{name}", Body=data, **request
            )
            return answer.status if isinstance(answer, Refusal) else None

        if not self._was_lax:
            with self._client.learning_to_put(f"{self._own}/mark"):
                second_write = status("mark", _MARK, ChecksumSHA256=checksum(_MARK), IfNoneMatch="*")
            if second_write != TAKEN or status("lax", _LAX, ChecksumSHA256=checksum(b"")) != WRONG:
                self._client.call("put_object", Key=f"{self._own}/lax", Body=_LAX)
                self._was_lax = True
        return not self._was_lax

    def list_files(self, version: str, folder: str) -> list[RemoteFile]:
        return self._client.list_files(f"{folder}/")

    def look_up(self, version: str, paths: Sequence[str]) -> dict[str, RemoteFile]:
        groups = defaultdict(list)
        for path in paths:
            top, second, third, *_ = path.removeprefix(self.prefix).split("/")
            groups[{"artifacts": third, "records": second}.get(top, top)].append(path)
        return self._client.look_up(list(groups.values()))

    def _send(self, uploads: Sequence[Upload], advance: Advance) -> None:
        send = self._send_strictly if self._is_strict else self._send_and_read_back

        def add(upload: Upload) -> None:
            for tried in range(TRIES):
                with suppress(NotArrivedError):
                    return None if tried and self._client.head(upload.path) else send(upload, advance)
            raise self._never_arrived(upload)

        # A small file's time goes in waiting for the answer, and a large one's in sending.
        in_parallel(add, [each for each in uploads if each.size < LARGE], MOST_CONNECTIONS)
        in_parallel(add, [each for each in uploads if each.size >= LARGE])

    def _send_strictly(self, upload: Upload, advance: Advance) -> None:
        if tag := send_strictly(self._client, upload, advance):
            self._arrived[upload.path, upload.size, tag] = BY_SHA256
            self._remember(upload, tag)

    def _send_and_read_back(self, upload: Upload, advance: Advance) -> None:
        send_and_read_back(self._client, upload, f"{self._own}/incoming", advance)

    def _check(self, upload: Upload, file: RemoteFile, advance: Advance, *, deep: bool) -> str:
        if not self._was_lax and not deep and self._tag_fits(upload, file):
            advance(upload.size)
            return BY_ETAG
        # A lax server may show a file while it is still copying that for another writer.
        for seconds in WAITS_FOR_A_RIVAL if self._was_lax else ():
            with suppress(IntegrityError, ChangedError):
                return super()._check(upload, file, advance, deep=deep)
            time.sleep(seconds)
            file = self._client.head(file.path) or file
        return super()._check(upload, file, advance, deep=deep)

    def _tag_fits(self, upload: Upload, file: RemoteFile) -> bool:
        if file.size != upload.size:
            return False
        if upload.size <= PART_BYTES:
            return file.tag == md5(upload.read()).hex()
        if KNOWN.recall(upload.store, self._client.name_of(file.path, file.size, file.tag)) == upload.digest:
            return True
        parts = [md5(part) for part in upload.blocks(part_size(upload.size))]
        if fits := file.tag == f"{md5(b''.join(parts)).hex()}-{len(parts)}":
            self._remember(upload, file.tag)
        return fits

    def _remember(self, upload: Upload, tag: str) -> None:
        if upload.size > PART_BYTES:
            KNOWN.remember(upload.store, {self._client.name_of(upload.path, upload.size, tag): upload.digest})
