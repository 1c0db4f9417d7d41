"""Requests to one bucket, with the user's own AWS settings. Each has a time limit, and fails with a next step.

Nothing here checks content. The callers hash what they read.
"""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from artifactstore.extras import require_extra
from artifactstore.privacy import HIDDEN, secrets_in_environment
from artifactstore.remote.transfer import AGAIN, CONNECTIONS, RemoteFile, in_parallel
from manifests.errors import ArtstoreError, BadInputError

if TYPE_CHECKING:
    from artifactstore.remote.s3.quick_put import QuickPut

SCHEME = "s3://"
CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 60.0
SILENCE_WHILE_COPYING = 900.0  # a server may say nothing while it joins or copies a large file
RANGE_BYTES = 8 * 2**20
RANGES_AT_ONCE = 4
MOST_CONNECTIONS = CONNECTIONS * RANGES_AT_ONCE
TRIES = 3  # of an answer that breaks off, which boto3 does not ask for again
KEYS_A_PAGE = 1_000
HEADS_A_PAGE = 20  # asking for this many keys one by one costs about as much as a page of a listing

CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or sign in with the `aws` command."
ELSEWHERE = "For a server that is not Amazon's, set AWS_ENDPOINT_URL."

_ADDRESS = re.compile(rf"{SCHEME}([\w.-]{{3,255}})(?:/(.*?)/*)?", re.ASCII | re.DOTALL)
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


class Address(NamedTuple):
    bucket: str
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if re.match(rf"{SCHEME}[^/]*(:.*)?@", text):
            raise BadInputError("An s3:// address holds no keys", hint=f"Write s3://BUCKET/PREFIX. {CREDENTIALS}")
        found = _ADDRESS.fullmatch(text)
        if not found or (found[2] and {"", ".", ".."} & set(found[2].split("/"))):
            raise BadInputError(f"{text} is not an S3 address", hint=f"Write s3://BUCKET/PREFIX. {ELSEWHERE}")
        return cls(found[1], found[2] or "")

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.path}".removesuffix("/")


class Refusal(NamedTuple):
    """An answer that the caller was prepared for."""

    status: int
    code: str


class Client:
    def __init__(self, address: Address) -> None:
        require_extra("s3", "boto3", "An s3:// address")
        self.address, self._connecting = address, threading.Lock()
        self.quick: QuickPut | None = None

    @cached_property
    def _session(self) -> Any:
        import boto3

        return boto3.Session()

    @cached_property
    def _s3(self) -> Any:
        return self._connect()

    @cached_property
    def _patient_s3(self) -> Any:
        return self._connect(SILENCE_WHILE_COPYING)

    def _connect(self, silence: float = 0, **options: Any) -> Any:
        from botocore.config import Config

        config = Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=silence or SILENCE_SECONDS,
            retries={"mode": "standard"},
            max_pool_connections=MOST_CONNECTIONS,
            parameter_validation=False,
            # Our own checksums and reading back cover the bytes, so the library need not hash them again.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
            **options,
        )
        return self._session.client("s3", config=config)

    def name_of(self, key: str, size: int, tag: str) -> str:
        """Names these very bytes of this server, for a cache."""
        return f"{self._s3.meta.endpoint_url}/{self.address.bucket}/{key} {size} {tag}"

    def call(self, operation: str, **request: Any) -> dict[str, Any]:
        with self._explaining():
            return self._request(operation, request)

    def attempt(self, operation: str, *expected: int, **request: Any) -> dict[str, Any] | Refusal:
        """Like `call`, but an answer with one of the expected statuses is no failure."""
        from botocore.exceptions import ClientError

        with self._explaining():
            try:
                return self._request(operation, request)
            except ClientError as error:
                if (refusal := _refusal(error)).status not in expected or refusal.code in (*_BAD_KEYS, "NoSuchBucket"):
                    raise
                return refusal

    def _request(self, operation: str, request: dict[str, Any]) -> dict[str, Any]:
        with self._connecting:  # a session may not be shared between threads
            s3 = self._patient_s3 if operation in ("copy_object", "complete_multipart_upload") else self._s3
        return dict(getattr(s3, operation)(Bucket=self.address.bucket, **request))

    @contextmanager
    def learning_to_put(self, key: str) -> Iterator[None]:
        """Around a `put_object` of this key, while no other is under way."""
        from artifactstore.remote.s3.quick_put import QuickPut

        def learn(request: Any, **_: Any) -> None:
            self.quick = QuickPut(self._s3, self._session.get_credentials(), key, request)

        self._s3.meta.events.register("before-send.s3.PutObject", learn)
        try:
            yield
        finally:
            self._s3.meta.events.unregister("before-send.s3.PutObject", learn)

    def anyone_can_read(self, key: str) -> bool:
        """Asks for it without credentials."""
        from botocore import UNSIGNED
        from botocore.exceptions import ClientError

        with self._explaining():
            try:
                self._connect(signature_version=UNSIGNED).get_object(Bucket=self.address.bucket, Key=key)["Body"].read()
            except ClientError as error:
                if _refusal(error).status not in (400, 401, 403, 404):
                    raise
                return False
        return True

    def head(self, key: str) -> RemoteFile | None:
        found = self.attempt("head_object", 403, 404, Key=key)
        if not isinstance(found, Refusal):
            return self._file(key, found["ContentLength"], found)
        # A 403 gives no reason here, and may be all that one who can list only a prefix is told of a missing key.
        listed = next(self.pages(key))[0] if found.status == 403 else []
        return next((file for file in listed if file.path == key), None)

    def pages(self, prefix: str) -> Iterator[tuple[list[RemoteFile], bool]]:
        """The files whose keys start so, a page at a time, each with whether more follow."""
        request: dict[str, Any] = {"Prefix": prefix, "MaxKeys": KEYS_A_PAGE}
        more = True
        while more:
            page = self.call("list_objects_v2", **request)
            more, request["ContinuationToken"] = page.get("IsTruncated", False), page.get("NextContinuationToken")
            if "IsTruncated" not in page or (more and not request["ContinuationToken"]):
                raise self._not_s3()
            yield [self._file(each["Key"], each["Size"], each) for each in page.get("Contents", ())], more

    def list_files(self, prefix: str) -> list[RemoteFile]:
        return [file for files, _ in self.pages(prefix) for file in files if not file.path.endswith("/")]

    def look_up(self, groups: Sequence[Sequence[str]]) -> dict[str, RemoteFile]:
        """Whichever keys exist. Those of a group lie near each other, so a listing may be the cheaper way to ask."""
        found: dict[str, RemoteFile] = {}
        unknown: list[str] = []
        for listed, left in in_parallel(self._by_listing, groups):
            found |= listed
            unknown += left
        return found | {file.path: file for file in in_parallel(self.head, unknown, MOST_CONNECTIONS) if file}

    def _by_listing(self, keys: Sequence[str]) -> tuple[dict[str, RemoteFile], list[str]]:
        """What it finds, and what it leaves open. It stops once it has cost as much as asking for each key."""
        found: dict[str, RemoteFile] = {}
        wanted = set(keys)
        prefix = os.path.commonpath([key.rpartition("/")[0] for key in keys]) + "/"
        for _, (files, more) in zip(range(-(-(len(keys) - 2) // HEADS_A_PAGE)), self.pages(prefix), strict=False):
            found |= {file.path: file for file in files if file.path in wanted}
            if not more:
                return found, []
        return found, [key for key in keys if key not in found]

    def _file(self, key: str, size: int, described: dict[str, Any]) -> RemoteFile:
        return RemoteFile(key, size, partial(self._read, key, size), tag_of(described))

    def _read(self, key: str, size: int) -> Iterator[bytes]:
        """Several ranges at a time. One that breaks off is asked for again by itself."""
        starts, tags = range(0, size, RANGE_BYTES), set()
        for first in range(0, len(starts), RANGES_AT_ONCE):
            for tag, data in in_parallel(partial(self._range, key, size), starts[first : first + RANGES_AT_ONCE]):
                tags.add(tag)
                if len(tags) > 1:
                    raise self._changed(key)
                yield data

    def _range(self, key: str, size: int, start: int) -> tuple[str, bytes]:
        from botocore.exceptions import HTTPClientError, IncompleteReadError

        end = min(start + RANGE_BYTES, size)

        def fetch() -> tuple[str, bytes]:
            answer = self.attempt("get_object", 404, 416, Key=key, Range=f"bytes={start}-{end - 1}")
            if isinstance(answer, Refusal) or _range_of(answer) != f"bytes {start}-{end - 1}/{size}":
                raise self._changed(key)
            return tag_of(answer), answer["Body"].read()

        with self._explaining():
            for _ in range(TRIES - 1):
                with suppress(HTTPClientError, IncompleteReadError):
                    return fetch()
            return fetch()

    def _changed(self, key: str) -> ArtstoreError:
        return ChangedError(f"{SCHEME}{self.address.bucket}/{key} changed while it was being read", hint=AGAIN)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.parsers import ResponseParserError

        try:
            yield
        except ResponseParserError:
            raise self._not_s3() from None
        except ClientError as error:
            raise self._refused(error) from None
        except (BotoCoreError, ValueError) as error:  # the latter for an endpoint that is no URL
            raise self._failed(error) from None

    def _not_s3(self) -> ArtstoreError:
        return ArtstoreError(f"{self._server} does not answer as S3 does", hint="Check AWS_ENDPOINT_URL and any proxy.")

    def _refused(self, error: Any) -> ArtstoreError:
        status, code = _refusal(error)
        said = _without_secrets(f"HTTP {status} {code}: {error.response.get('Error', {}).get('Message', '')}")
        if code == "NoSuchBucket":
            hint = f"Check the spelling, or make it with `aws s3 mb {SCHEME}{self.address.bucket}`. {ELSEWHERE}"
            return BadInputError(f"There is no bucket {self.address.bucket} at {self._server}", hint)
        if code in _BAD_KEYS:
            return BadInputError(
                f"{self._server} does not accept these credentials ({code})", f"{CREDENTIALS} {ELSEWHERE}"
            )
        if status in (401, 403):
            hint = "Reading needs s3:ListBucket and s3:GetObject, and pushing s3:PutObject too."
            return BadInputError(f"Access to {self.address} was refused: {said}", f"{hint} {CREDENTIALS}")
        hint = AGAIN if status >= 500 or status in (408, 429) else "Check AWS_DEFAULT_REGION and AWS_ENDPOINT_URL."
        return ArtstoreError(f"A request to {self.address} failed: {said}", hint=hint)

    def _failed(self, error: Exception) -> ArtstoreError:
        from botocore import exceptions

        said = _without_secrets(str(error))
        match error:
            case exceptions.NoCredentialsError():
                return BadInputError(f"There are no AWS credentials for {self.address}", hint=CREDENTIALS)
            case exceptions.ConnectionError():
                hint = "Check the network, any proxy and AWS_ENDPOINT_URL."
                return ArtstoreError(f"Cannot reach {self.address}: {said}", hint=hint)
            case exceptions.HTTPClientError() | exceptions.IncompleteReadError() if "header" not in said:
                return ArtstoreError(f"A request to {self.address} failed: {said}", hint=AGAIN)
        return BadInputError(
            f"The AWS settings cannot be used for {self.address}: {said}", f"{CREDENTIALS} {ELSEWHERE}"
        )

    @property
    def _server(self) -> str:
        return _without_secrets(self._s3.meta.endpoint_url)


class ChangedError(ArtstoreError):
    """Somebody wrote to a file, or deleted it, between two requests."""


def tag_of(described: dict[str, Any]) -> str:
    return str(described.get("ETag", "")).strip('"')


def _range_of(answer: dict[str, Any]) -> str:
    """A server may answer for a whole file as if no range had been asked for."""
    size = answer.get("ContentLength", 0)
    return str(answer.get("ContentRange", f"bytes 0-{size - 1}/{size}"))


def _refusal(error: Any) -> Refusal:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return Refusal(status, error.response.get("Error", {}).get("Code", ""))


def _without_secrets(text: str) -> str:
    """Without a URL's password or query, a header's value, or a secret of the environment."""
    for secret in secrets_in_environment():
        text = text.replace(secret.strip(), HIDDEN)
    text = re.sub(r"(?s)(?<=header value ).*", HIDDEN, text)
    return re.sub(r'[^/\s]*@|\?[^\s"]+', "", text)[:400].rstrip(".: ")
