"""Adding one file to a bucket, so that its name never holds bytes that were not checked.

A strict server refuses a wrong SHA-256 and a second write, so a file goes straight to its name. On any other it goes
under a private name, is read back, and is then copied by the server: there a write that is cut off or damaged would
take with it the good file of whoever wrote first.

A large file goes in parts, several at a time. The parts that a server holds already are not sent again.
"""

import hashlib
import os
import threading
from base64 import b64encode
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from artifactstore.progress import Advance, track
from artifactstore.remote.plain import holds
from artifactstore.remote.s3.client import Client, Refusal, tag_of
from artifactstore.remote.transfer import CONNECTIONS, Upload, in_parallel
from manifests.digest import digest_of, to_hex
from manifests.errors import ArtstoreError, IntegrityError

PART_BYTES = 8 * 2**20
MOST_PARTS = 10_000

TAKEN, RIVAL, GONE, WRONG = 412, 409, 404, 400
_DAMAGED = ("BadDigest", "XAmzContentChecksumMismatch", "IncompleteBody", "RequestTimeout")
_STALE_PARTS = ("InvalidPart", "InvalidRequest")

# Whoever holds a part in memory holds one of these, however many files are on their way.
_buffers = threading.BoundedSemaphore(CONNECTIONS)


class NotArrivedError(Exception):
    """The bytes were changed on their way, or another writer came between. The same may work next time."""


def part_size(size: int) -> int:
    return max(PART_BYTES, -(-size // MOST_PARTS))


def checksum(data: bytes) -> str:
    return b64encode(hashlib.sha256(data).digest()).decode()


def md5(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


def send_strictly(client: Client, upload: Upload, advance: Advance) -> str | None:
    """The tag of the file that the server checked, or None if another writer was first."""
    return _Transfer(client, upload, upload.path, advance, strict=True).run()


def send_and_read_back(client: Client, upload: Upload, incoming: str, advance: Advance) -> None:
    start = f"{incoming}/{to_hex(digest_of(upload.path.encode()))}."
    transfer = _Transfer(client, upload, start + os.urandom(8).hex(), advance, strict=False)
    transfer.run(resuming=start)
    try:
        with track("Verifying", upload.size, "bytes") as read:
            if not ((file := client.head(transfer.key)) and holds(file, upload, read)):
                raise NotArrivedError
        if not client.head(upload.path):
            client.call("copy_object", Key=upload.path, CopySource={"Bucket": client.address.bucket, "Key": file.path})
    finally:
        client.attempt("delete_object", 403, GONE, Key=transfer.key)


class _Transfer:
    def __init__(self, client: Client, upload: Upload, key: str, advance: Advance, *, strict: bool) -> None:
        self._client, self._upload, self._advance, self._strict = client, upload, advance, strict
        self.key = key
        self._only_if_free = {"IfNoneMatch": "*"} if strict else {}

    def run(self, resuming: str | None = None) -> str | None:
        """The new file's tag. It takes over an unfinished upload of its key, or of one that starts with `resuming`."""
        if self._upload.size > PART_BYTES:
            return self._in_parts(resuming or self.key)
        data = self._upload.read()
        summed, quick = self._checksum(data), self._client.quick
        tag = quick.put(self.key, data, summed["ChecksumSHA256"]) if summed and quick else None
        if tag is None and (answer := self._ask("put_object", Body=data, **summed, **self._only_if_free)):
            tag = tag_of(answer)
        self._advance(len(data))
        return tag

    def _in_parts(self, resuming: str) -> str | None:
        upload_id, there = self._unfinished(resuming) or (self._begin(), {})
        size, reading = part_size(self._upload.size), threading.Lock()
        blocks = enumerate(self._upload.blocks(size), start=1)

        def send_next(_: int) -> dict[str, Any]:
            with _buffers:
                with reading:  # in order, since that is how the whole is checked
                    number, data = next(blocks, (0, b""))  # none is left once another thread has failed to read
                return self._send_part(upload_id, number, data, there.get(number, {})) if number else {}

        try:
            parts = sorted(in_parallel(send_next, range(-(-self._upload.size // size))), key=itemgetter("PartNumber"))
        except IntegrityError:
            self._abort(upload_id)
            raise
        return self._complete(upload_id, parts)

    def _complete(self, upload_id: str, parts: list[dict[str, Any]]) -> str | None:
        request = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}} | self._only_if_free
        try:
            if answer := self._ask("complete_multipart_upload", **request):
                return tag_of(answer)
        except NotArrivedError:
            self._abort(upload_id)
            raise
        self._abort(upload_id)
        return None

    def _begin(self) -> str:
        options = {"ChecksumAlgorithm": "SHA256"} if self._strict else {}
        return str(self._client.call("create_multipart_upload", Key=self.key, **options)["UploadId"])

    def _unfinished(self, start: str) -> tuple[str, dict[int, dict[str, Any]]] | None:
        """The oldest upload that was cut off, or that another writer is at, with its parts."""
        listed = self._client.attempt("list_multipart_uploads", 403, GONE, 501, Prefix=start)
        for each in [] if isinstance(listed, Refusal) else listed.get("Uploads", ()):
            if each["Key"] == self.key or (not self._strict and each["Key"].startswith(start)):
                parts = {part["PartNumber"]: part for part in self._parts(each["Key"], each["UploadId"])}
                if parts and (not self._strict or all("ChecksumSHA256" in part for part in parts.values())):
                    self.key = each["Key"]
                    return each["UploadId"], parts
        return None

    def _parts(self, key: str, upload_id: str) -> Iterator[dict[str, Any]]:
        request: dict[str, Any] = {"Key": key, "UploadId": upload_id}
        while not isinstance(page := self._client.attempt("list_parts", 403, GONE, 501, **request), Refusal):
            yield from page.get("Parts", ())
            if not page.get("IsTruncated"):
                return
            request["PartNumberMarker"] = page["NextPartNumberMarker"]

    def _send_part(self, upload_id: str, number: int, data: bytes, there: dict[str, Any]) -> dict[str, Any]:
        summed = self._checksum(data)
        is_there = bool(there) and (summed.items() <= there.items() if summed else tag_of(there) == md5(data).hex())
        if not is_there:
            there = self._ask("upload_part", UploadId=upload_id, PartNumber=number, Body=data, **summed) or {}
        self._advance(len(data))
        return {"PartNumber": number, "ETag": there.get("ETag", ""), **summed}

    def _abort(self, upload_id: str) -> None:
        self._client.attempt("abort_multipart_upload", 403, GONE, Key=self.key, UploadId=upload_id)

    def _checksum(self, data: bytes) -> dict[str, str]:
        return {"ChecksumSHA256": checksum(data)} if self._strict else {}

    def _ask(self, operation: str, **request: Any) -> dict[str, Any] | None:
        """None if the key is taken."""
        answer = self._client.attempt(operation, TAKEN, RIVAL, GONE, WRONG, Key=self.key, **request)
        if not isinstance(answer, Refusal):
            return answer
        if answer.status == TAKEN:
            return None
        if answer.status == WRONG and answer.code not in (*_DAMAGED, *_STALE_PARTS):
            raise ArtstoreError(
                f"{self._client.address} refused {self._upload.name} in {self._upload.owner}: {answer.code}",
                hint="Check the server's limits on names and sizes, or push to another.",
            )
        raise NotArrivedError
