"""Requests to one repo. Each has a time limit, and all but a commit have retries whose waits are limited too.

Nothing here checks content. The callers hash what they read.
"""

import json
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar
from urllib.parse import quote

import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx, parse_ratelimit_headers

from artifactstore.progress import Advance, track
from artifactstore.remote.hub.address import Address
from artifactstore.remote.transfer import AGAIN, NotFoundError, RemoteFile, in_parallel, stop_if_abandoned
from artifactstore.text import duration, parse_duration
from manifests.digest import Digest, from_hex
from manifests.errors import ArtstoreError, BadInputError, IntegrityError

if TYPE_CHECKING:
    from huggingface_hub import HfApi, RepoFile, RepoFolder

PATHS_A_REQUEST = 1_000
TRIES = 7
FIRST_WAIT = 1.0
LONGEST_WAIT = 330.0  # the Hub's request quota is renewed every five minutes
CONNECT_SECONDS = 10.0
SILENCE_SECONDS = max(90.0, constants.HF_HUB_DOWNLOAD_TIMEOUT)  # the Hub gives itself a minute for a commit

SIGN_IN = "Sign in with `hf auth login` or set HF_TOKEN; a push needs a token that can write."

TRANSIENT = {408, 409, 412, 429, 500, 502, 503, 504}
# The library reports some failed transfers as these built-in errors.
FAILURES = (httpx.HTTPError, ConnectionError, TimeoutError, RuntimeError, ValueError)

T = TypeVar("T")

# These name files in the library's cache, so decoding checks their form. A gated repo shows stars instead.
Hash = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f*]{40,64}\Z")]


class NoSuchPathError(NotFoundError):
    """The repo and the revision exist, and the path does not."""


class TooLargeError(ArtstoreError):
    """The Hub refused a request for its size."""


class Pointer(msgspec.Struct, frozen=True):
    oid: Hash


class HubFile(msgspec.Struct, frozen=True, rename="camel"):
    """An entry of a repo's tree."""

    type: str
    path: str
    oid: Hash
    size: int = 0
    lfs: Pointer | None = None
    xet_hash: Hash | None = None

    @classmethod
    def of(cls, entry: "RepoFile | RepoFolder") -> Self:
        if hasattr(entry, "tree_id"):
            return cls("directory", entry.path, entry.tree_id)
        lfs = {"oid": entry.lfs.sha256} if entry.lfs else None
        ids = {"oid": entry.blob_id, "lfs": lfs, "xetHash": entry.xet_hash}
        return msgspec.convert({"type": "file", "path": entry.path, "size": entry.size} | ids, cls)

    @property
    def in_git(self) -> bool:
        """Whether `oid` is the id of the content, which the server derived, and not that of a pointer."""
        return self.lfs is None and self.xet_hash is None

    @property
    def declared(self) -> Digest | None:
        """The SHA-256 that the uploader gave, which the Hub is not known to check."""
        return from_hex(self.lfs.oid) if self.lfs else None


class Head(msgspec.Struct, frozen=True):
    sha: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{40,64}$")]
    private: bool = False


class _Commit(msgspec.Struct, rename="camel"):
    commit_oid: str


class _XetToken(msgspec.Struct, rename="camel"):
    cas_url: str
    access_token: str
    exp: int


class Client:
    """One repo: its head, tree, files and commits."""

    def __init__(self, address: Address) -> None:
        self.address, self.retry = address, Retry(address)
        self._url = f"{constants.ENDPOINT}/api/{address.repo_type}s/{address.repo}"
        self.repo: dict[str, Any] = {"repo_id": address.repo, "repo_type": address.repo_type}  # as `api` takes it
        self._revision = quote(address.revision, safe="")
        self._headers = build_hf_headers(library_name="artstore")

    @cached_property
    def api(self) -> "HfApi":
        from huggingface_hub import HfApi  # slow to import, and a pinned address that was added before asks nothing

        return HfApi(library_name="artstore")

    def head(self) -> Head:
        options: dict[str, Any] = {"expand": ["sha", "private"], "timeout": timeout()}

        def head() -> Head:
            with self._expecting_the_hub():
                found = self.api.repo_info(**self.repo, revision=self.address.revision, **options)
                return msgspec.convert({"sha": found.sha, "private": bool(found.private)}, Head)

        return self.retry.call(head)

    def create(self) -> None:
        def create() -> None:
            try:
                with with_limits():
                    self.api.create_repo(**self.repo, private=True)
            except FAILURES as error:
                # A conflict means that someone else is creating it, or has just done so.
                if status_of(error) != 409 or not self._exists():
                    raise

        self.retry.call(create)

    def tree(self, commit: str, folder: str, *, recursive: bool) -> list[HubFile]:
        """What lies in a folder, which is nothing if there is no such folder."""
        # Not `list_repo_tree`: it sends the token wherever a mirror's link points, and cannot go on from a failed page.
        url = f"{self._url}/tree/{commit}{'/' if folder else ''}{quote(folder, safe='')}"
        try:
            reply = self._ask("GET", url, params={"recursive": recursive})
        except NoSuchPathError:
            return []
        found = self._parse(reply, list[HubFile])
        while "next" in reply.links:
            reply = self._ask("GET", url, params=httpx.URL(reply.links["next"]["url"]).params)
            found += self._parse(reply, list[HubFile])
        return found

    def look_up(self, commit: str, paths: Sequence[str]) -> dict[str, HubFile]:
        """Whichever of exactly these paths exist, so that the cost does not grow with the repo."""

        def ask_once(some: Sequence[str]) -> list[HubFile]:
            with self._expecting_the_hub():
                return list(map(HubFile.of, api.get_paths_info(**self.repo, paths=list(some), revision=commit)))

        def ask(some: Sequence[str]) -> list[HubFile]:
            try:
                return self.retry.call(partial(ask_once, some))
            except TooLargeError:
                if len(some) == 1:
                    raise
                return ask(some[::2]) + ask(some[1::2])

        api, starts = self.api, range(0, len(paths), PATHS_A_REQUEST)
        with with_limits():
            pages = in_parallel(ask, [paths[start : start + PATHS_A_REQUEST] for start in starts])
        return {file.path: file for page in pages for file in page}

    def preupload(self, question: dict[str, Any], answer: type[T]) -> T:
        return self._parse(self._ask("POST", f"{self._url}/preupload/{self._revision}", json=question), answer)

    def commit(self, parent: str, summary: str, lines: Sequence[dict[str, Any]]) -> str:
        """One try, since a commit that fails may have landed.

        The library's `create_commit` would leave out files unasked, and at times the check of the parent too.
        """
        header = {"key": "header", "value": {"summary": summary, "description": "", "parentCommit": parent}}
        body = b"".join(json.dumps(line).encode() + b"\n" for line in (header, *lines))
        headers = self._headers | {"content-type": "application/x-ndjson"}
        reply = _request("POST", f"{self._url}/commit/{self._revision}", headers, content=body)
        return self._parse(reply, _Commit).commit_oid

    def xet_access(self, purpose: str) -> dict[str, Any]:
        """What hf_xet needs to "read" or "write". It would ask for a first token without a time limit."""
        url = f"{self._url}/xet-{purpose}-token/{self._revision}"
        token = self._parse(self._ask("GET", url), _XetToken)
        first = {"endpoint": token.cas_url, "token": token.access_token, "token_expiry_unix_secs": token.exp}
        return first | {"token_refresh_url": url, "token_refresh_headers": self._headers}

    @contextmanager
    def explaining_xet(self) -> Iterator[None]:
        """hf_xet's own errors are a `PermissionError` and a `FileNotFoundError`, which would blame a local path."""
        from hf_xet import XetAuthenticationError, XetObjectNotFoundError

        try:
            yield
        except XetAuthenticationError as error:
            raise ArtstoreError(f"The Hub refused access to {self.address}: {_summary(error)}", SIGN_IN) from None
        except XetObjectNotFoundError as error:
            raise ArtstoreError(
                f"The Hub's storage lacks a file of {self.address}: {_summary(error)}",
                hint="Keep any copy that you have. Try again, and if it fails again, tell the repo's owner.",
            ) from None

    def readable(self, commit: str, file: HubFile) -> RemoteFile:
        return RemoteFile(file.path, file.size, partial(self.read, commit, file))

    def read(self, commit: str, file: HubFile) -> Iterator[bytes]:
        """A file's bytes from the Hub itself and no cache, going on from where a transfer broke."""
        done = failures = 0
        while done < file.size:
            try:
                for block in self._transfer(commit, file, done):
                    stop_if_abandoned()
                    done, failures = done + len(block), 0
                    if done > file.size:
                        raise IntegrityError(f"The Hub sent more of {file.path} than the {file.size:,} bytes it lists")
                    yield block
                if done < file.size:
                    raise ConnectionError(f"{file.path} ended early")
            except FAILURES as error:
                failures += 1
                self.retry.wait_or_raise(error, failures)

    def _transfer(self, commit: str, file: HubFile, start: int) -> Iterator[bytes]:
        if file.xet_hash and uses_xet():
            from hf_xet import XetFileInfo

            with self.explaining_xet():
                yield from self._xet.download_stream(XetFileInfo(file.xet_hash, file.size), start=start)
            return
        url = f"{constants.ENDPOINT}/{self.address.repo_path}/resolve/{commit}/{quote(file.path)}"
        headers = self._headers | {"accept-encoding": "identity"} | ({"range": f"bytes={start}-"} if start else {})
        with get_session().stream("GET", url, headers=headers, timeout=timeout()) as reply:
            hf_raise_for_status(reply)
            repeated = 0 if reply.status_code == 206 else start
            for block in reply.iter_bytes():
                if len(block) > repeated:
                    yield block[repeated:]
                repeated = max(0, repeated - len(block))

    @cached_property
    def _xet(self) -> Any:
        return xet_session().new_download_stream_group(**self.xet_access("read"))

    def _exists(self) -> bool:
        with suppress(NotFoundError):
            return bool(self.head())
        return False

    def _ask(self, method: str, url: str, **content: Any) -> httpx.Response:
        return self.retry.call(lambda: _request(method, url, self._headers, **content))

    def _parse(self, reply: httpx.Response, kind: type[T]) -> T:
        with self._expecting_the_hub():
            return msgspec.json.decode(reply.content, type=kind)

    @contextmanager
    def _expecting_the_hub(self) -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
            raise ArtstoreError(
                f"The answer about {self.address} is not the Hub's: {error}", hint="Check any proxy and HF_ENDPOINT."
            ) from None


def _request(method: str, url: str, headers: dict[str, str], **content: Any) -> httpx.Response:
    reply = get_session().request(method, url, headers=headers, timeout=timeout(), **content)
    hf_raise_for_status(reply)
    return reply


# Xet, the Hub's storage for large files


@cache
def can_hash_xet() -> bool:
    return find_spec("hf_xet") is not None


def uses_xet() -> bool:
    return can_hash_xet() and not constants.HF_HUB_DISABLE_XET


def xet_session() -> Any:
    from hf_xet import XetConfig, XetSession

    config = XetConfig().with_config("client.read_timeout", timedelta(seconds=SILENCE_SECONDS))
    config = config.with_config("chunk_cache.size_bytes", 0)  # reading back must ask the Hub itself
    if constants.HF_HUB_DISABLE_TELEMETRY:
        config = config.with_config("telemetry.enabled", False)
    return XetSession(config=config)


# Time limits


def timeout() -> httpx.Timeout:
    return httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS)


_limited: list[Advance] = []  # one for each `with_limits` in progress, in any thread
_limited_lock = threading.Lock()


@contextmanager
def with_limits(advance: Advance = lambda amount: None) -> Iterator[None]:
    """For calls into the library, whose requests have no time limit and may wait or loop without end."""
    # Not `set_client_factory`: it closes a user's own client and drops their factory, which cannot be read back.
    session = get_session()
    with _limited_lock:
        _limited.append(advance)
        vars(session).setdefault("send", partial(_send_with_limits, session.send))
    try:
        yield
    finally:
        with _limited_lock:
            _limited.remove(advance)
            if not _limited:
                vars(session).pop("send", None)


def _send_with_limits(send: Callable[..., httpx.Response], request: httpx.Request, **options: Any) -> httpx.Response:
    """Raise what the library would retry, so that `Retry` decides."""
    request.extensions["timeout"] = timeout().as_dict()
    # The library's few retries of one part of a large file are worth keeping.
    is_part = request.method == "PUT"
    try:
        reply = send(request, **options)
    except httpx.TransportError as error:
        if is_part and not isinstance(error, httpx.ConnectError):
            raise
        raise ConnectionError(str(error) or type(error).__name__) from None
    asks_to_wait = reply.status_code == 429 or "retry-after" in reply.headers
    if reply.status_code in TRANSIENT and (asks_to_wait or not is_part):
        hf_raise_for_status(reply)
    if is_part and reply.is_success:
        for advance in tuple(_limited):
            advance(int(request.headers.get("content-length", 0)))
    return reply


# Retries


@dataclass
class Retry:
    """The retries of the requests to one repo."""

    address: Address
    reached: bool = False

    def call(self, action: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                answer = action()
            except FAILURES as error:
                failures += 1
                self.wait_or_raise(error, failures)
            else:
                self.reached = True
                return answer

    def wait_or_raise(self, error: BaseException, failures: int) -> None:
        if isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__
        # With no network at all, an answer now is worth more than a minute of trying.
        unreachable = not self.reached and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        if failures >= (2 if unreachable else TRIES) or not _is_transient(error):
            raise self._explained(error) from None
        seconds = _asked_wait(error) or FIRST_WAIT * 2 ** (failures - 1) * random.uniform(0.5, 1)
        if seconds > LONGEST_WAIT:
            raise ArtstoreError(
                f"The Hub asks to wait {duration(seconds)}: {_summary(error)}",
                hint="Run the command again then; what is finished is kept.",
            )
        with track(f"Waiting {duration(seconds)} for the Hub", None, "tries"):
            time.sleep(seconds)

    def _explained(self, error: BaseException) -> ArtstoreError:
        match error:
            case errors.OfflineModeIsEnabled():
                hint = "Unset it. Only an address pinned to a commit, and added here before, works without the Hub."
                return ArtstoreError(f"{self.address} needs the Hub, and HF_HUB_OFFLINE is set", hint=hint)
            case errors.GatedRepoError():
                return BadInputError(f"{self.address} is gated", hint=f"Accept its terms on the Hub. {SIGN_IN}")
            case errors.RemoteEntryNotFoundError():
                return NoSuchPathError(f"A path of {self.address} does not exist", hint="Check the address.")
            case errors.RevisionNotFoundError():
                return NotFoundError(f"{self.address} names no branch, tag or commit", hint="Check the part after @.")
            case errors.HfHubHTTPError() if (
                isinstance(error, errors.RepositoryNotFoundError) or status_of(error) == 404
            ):
                hint = f"Check the spelling; a data set starts with hf://datasets/. {SIGN_IN}"
                return NotFoundError(f"{self.address} was not found, or is private", hint=hint)
            case errors.HfHubHTTPError() if status_of(error) in (401, 403):
                return ArtstoreError(f"The Hub refused access to {self.address}: {_summary(error)}", hint=SIGN_IN)
            case httpx.ConnectError() | httpx.ConnectTimeout():
                hint = "Check the network, any proxy and HF_ENDPOINT."
                return ArtstoreError(f"Cannot reach the Hub for {self.address}: {_summary(error)}", hint=hint)
        hint = AGAIN if _is_transient(error) else "Put that right, then retry."
        kind = TooLargeError if status_of(error) == 413 else ArtstoreError
        return kind(f"A request to {self.address} failed: {_summary(error)}", hint=hint)


def status_of(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_transient(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in TRANSIENT
    if isinstance(error, errors.OfflineModeIsEnabled):
        return False
    # Xet has done its own retries, and names a refusal only in its text.
    broke = isinstance(error, httpx.TransportError | ConnectionError | TimeoutError)
    return broke and not re.search(r"\b(401 Unauthorized|403 Forbidden)", str(error))


def _asked_wait(error: BaseException) -> float | None:
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    headers = error.response.headers
    # On the cap on commits, this header describes another quota, and only the text gives the wait.
    if (quota := parse_ratelimit_headers(headers)) and quota.remaining == 0:
        return quota.reset_in_seconds + FIRST_WAIT
    if (after := headers.get("retry-after", "")).isdigit():
        return int(after) + FIRST_WAIT
    written = re.search(r"in (?:about )?([1-9]\d{0,5}) (second|minute|hour)", error.server_message or "")
    return parse_duration(written[1] + written[2][0]) if written else None


def _summary(error: BaseException) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code} {error.server_message or error.response.reason_phrase}"[:400]
    # The query of a signed URL is a credential.
    return re.sub(r"\?\S+", "", str(error))[:400] or type(error).__name__
