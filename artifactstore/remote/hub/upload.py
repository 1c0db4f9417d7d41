"""Create-only uploads, in order and in few commits.

The Hub overwrites, and has no create-only flag. So each commit names as its parent a commit at which its paths were
seen to be free, and after any doubt the paths are looked up again.

Before a commit its files are staged: the large ones' bytes are sent, and none is damaged or about to be dropped. A hash
that goes into a commit comes from reading the file, and never from its manifest.
"""

import time
from base64 import b64encode
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import msgspec
from huggingface_hub import CommitOperationAdd

from artifactstore.progress import Advance, track
from artifactstore.remote.hub.attributes import ATTRIBUTES, extended, patterns_for
from artifactstore.remote.hub.client import FAILURES, Client, status_of, timeout, uses_xet, with_limits, xet_session
from artifactstore.remote.hub.confirm import Confirmer, git_id
from artifactstore.remote.transfer import Upload, in_parallel, size_of
from artifactstore.text import count, duration
from manifests.digest import Digest, from_hex, to_hex
from manifests.errors import ArtstoreError

FILES_A_COMMIT = 256  # at first; the Hub limits both the time of a commit and the commits in an hour
QUICK_COMMIT_SECONDS = 15
BYTES_A_COMMIT = 16 * 2**30  # what a push that is cut off may have to send again
INLINE_BYTES_A_COMMIT = 256 * 2**20  # small files may travel inside the commit, which is built in memory
LARGEST_INLINE = 10 * 2**20

POLL = 0.1
SILENCE_A_BYTE = 20 / 2**30  # at the end, the server checks all that was sent before it answers

FILES_A_REQUEST = 256
SAMPLE_BYTES = 512
READ_AT_ONCE = 2**16  # hf_xet is handed such a file's bytes, and need not open it

Mode = Literal["regular", "lfs", "xet"]  # inside the commit, or named in it by a SHA-256 or by a Xet hash


class Staged(NamedTuple):
    line: dict[str, Any]  # of the commit
    hub_hash: str | None  # the git blob id or Xet hash of the bytes that were checked and sent


class _Answer(msgspec.Struct, rename="camel"):
    path: str
    upload_mode: Mode
    should_ignore: bool = False


class _Answers(msgspec.Struct):
    files: list[_Answer]


class Sent(NamedTuple):
    xet_hash: str | None  # None: it went by LFS
    digest: Digest


class Uploader:
    def __init__(self, client: Client, confirmer: Confirmer) -> None:
        self._client, self._confirmer = client, confirmer
        self._staged: dict[Upload, Staged] = {}
        self._files_a_commit = FILES_A_COMMIT
        self._shown = 0

    def send(self, commit: str, uploads: Sequence[Upload]) -> str:
        """Add files whose paths are free at `commit`. Returns a commit that should hold them all."""
        pending, failures, done = list(uploads), 0, 0
        with track("Uploading", size_of(uploads), "bytes") as self._advance:
            while pending:
                batch = self._next_batch(pending)
                try:
                    commit = self._commit(commit, batch)
                    pending, failures, done = pending[len(batch) :], 0, done + size_of(batch)
                except FAILURES as error:
                    failures += 1
                    self._back_off(error, failures)
                    # Another writer may have come first, and a commit that failed may have landed.
                    commit = self._client.head().sha
                    there = self._confirmer.confirm(commit, pending)
                    pending = [upload for upload in pending if upload.path not in there]
                    done = size_of(uploads) - size_of(pending)
                self._show(done - self._shown)
        return commit

    def _show(self, amount: int) -> None:
        """Transfers report as they go. After each try, the sum is put right for small files and for what was lost."""
        self._shown += amount
        self._advance(amount)

    def _back_off(self, error: BaseException, failures: int) -> None:
        self._client.retry.wait_or_raise(error, failures)
        if status_of(error) not in (409, 412, 429):
            # What was sent may be lost, and the commit may have been too large for the Hub's own time limit.
            self._staged.clear()
            self._files_a_commit = max(self._files_a_commit // 2, 1 + FILES_A_COMMIT // 8)

    def _next_batch(self, pending: Sequence[Upload]) -> Sequence[Upload]:
        total = small = 0
        for number, upload in enumerate(pending[: self._files_a_commit]):
            if total >= BYTES_A_COMMIT or small >= INLINE_BYTES_A_COMMIT:
                return pending[:number]
            total += upload.size
            small += upload.size if upload.size <= LARGEST_INLINE else 0
        return pending[: self._files_a_commit]

    def _commit(self, parent: str, batch: Sequence[Upload]) -> str:
        if new := [upload for upload in batch if upload not in self._staged]:
            modes = _ask_how_to_send(self._client, new)
            if (ruled := self._with_rules(parent, [each for each in new if modes[each.path] != "regular"])) != parent:
                parent, modes = ruled, _ask_how_to_send(self._client, new)
            self._staged |= stage(self._client, parent, new, modes, self._show)
        self._confirmer.digests |= {
            each.hub_hash: upload.digest for upload, each in self._staged.items() if each.hub_hash
        }
        summary, lines = f"Add {count(len(batch), 'file')} with artstore", [self._staged[each].line for each in batch]
        began = time.monotonic()
        commit = self._client.commit(parent, summary, lines)
        if time.monotonic() - began < QUICK_COMMIT_SECONDS:
            self._files_a_commit = min(2 * self._files_a_commit, 4 * FILES_A_COMMIT)
        self._staged.clear()
        return commit

    def _with_rules(self, commit: str, large: Sequence[Upload]) -> str:
        """A commit whose `.gitattributes` covers these files."""
        if not (patterns := patterns_for(large)):
            return commit
        file = self._client.look_up(commit, [ATTRIBUTES]).get(ATTRIBUTES)
        rules = b"".join(self._client.read(commit, file)) if file else b""
        if (wanted := extended(rules, patterns)) == rules:
            return commit
        return self._client.commit(commit, "Keep binary files in LFS", [inline(ATTRIBUTES, wanted)])


def stage(
    client: Client, parent: str, uploads: Sequence[Upload], modes: dict[str, Mode], advance: Advance
) -> dict[Upload, Staged]:
    staged, large = {}, []
    for upload in uploads:
        if modes[upload.path] == "regular" or not upload.size:  # LFS takes no empty file
            content = upload.read()
            staged[upload] = Staged(inline(upload.path, content), git_id(content, like=parent))
        else:
            large.append(upload)
    if large:
        send = _send_by_xet if uses_xet() else _send_by_lfs
        with ExitStack() as held:
            sent = send(client, large, advance, held)
        for upload, (xet_hash, digest) in zip(large, sent, strict=True):
            upload.require(digest)
            algorithm, oid = ("xet", xet_hash) if modes[upload.path] == "xet" else ("sha256", to_hex(digest))
            pointer = {"path": upload.path, "algo": algorithm, "oid": oid, "size": upload.size}
            staged[upload] = Staged({"key": "lfsFile", "value": pointer}, xet_hash)
    return staged


def inline(path: str, content: bytes) -> dict[str, Any]:
    """The line of a commit that carries a file itself."""
    return {"key": "file", "value": {"content": b64encode(content).decode(), "path": path, "encoding": "base64"}}


def _ask_how_to_send(client: Client, uploads: Sequence[Upload]) -> dict[str, Mode]:
    files = [{"path": upload.path, "size": upload.size, "sample": _sample(upload)} for upload in uploads]

    def ask(start: int) -> list[_Answer]:
        question = {"files": files[start : start + FILES_A_REQUEST], "supportsXetUploadMode": True}
        return client.preupload(question, _Answers).files

    answers = [each for page in in_parallel(ask, range(0, len(files), FILES_A_REQUEST)) for each in page]
    for answer in answers:
        if answer.should_ignore:
            raise ArtstoreError(
                f"The .gitignore of {client.address.repo} would drop {answer.path}",
                hint="Take that pattern out of it, or push to another repo.",
            )
        if answer.upload_mode == "xet" and not uses_xet():
            raise ArtstoreError(
                f"{client.address.repo} takes large files only through Xet",
                hint="Unset HF_HUB_DISABLE_XET, and make sure that hf_xet is installed.",
            )
    modes = {answer.path: answer.upload_mode for answer in answers}
    if unanswered := [upload.path for upload in uploads if upload.path not in modes]:
        raise ArtstoreError(f"The Hub did not say how to send {unanswered[0]}", hint="Check any proxy and HF_ENDPOINT.")
    return modes


def _sample(upload: Upload) -> str:
    with upload.open() as file:
        return b64encode(file.read(SAMPLE_BYTES)).decode()


def _send_by_lfs(client: Client, uploads: Sequence[Upload], advance: Advance, held: ExitStack) -> list[Sent]:
    additions = [CommitOperationAdd(upload.path, upload.file_or_bytes(held)) for upload in uploads]
    with with_limits(advance):
        revision = client.address.revision
        client.api.preupload_lfs_files(**client.repo, additions=additions, revision=revision, free_memory=False)
    return [Sent(None, from_hex(addition.upload_info.sha256.hex())) for addition in additions]


def _send_by_xet(client: Client, uploads: Sequence[Upload], advance: Advance, held: ExitStack) -> list[Sent]:
    """Each file's Xet hash and SHA-256 come from the one pass that sends it."""
    # Driven from here, since hf_xet waits for ever on some stalled requests and the library shows nothing to watch.
    sources = [upload.read() if upload.size <= READ_AT_ONCE else upload.file_or_bytes(held) for upload in uploads]
    session = xet_session()
    with client.explaining_xet():
        commit = session.new_upload_commit(**client.xet_access("write"))

    def transfer() -> list[Sent]:
        started = [
            commit.start_upload_bytes(source) if isinstance(source, bytes) else commit.start_upload_file(source)
            for source in sources
        ]
        commit.wait_to_finish()
        return [Sent(info.hash, from_hex(info.sha256)) for info in (each.result().xet_info for each in started)]

    with client.explaining_xet(), ThreadPoolExecutor(1) as pool:
        try:
            return _watch(pool.submit(transfer), commit, advance)
        except BaseException:
            session.sigint_abort()
            raise


def _watch(transfer: Future[list[Sent]], commit: Any, advance: Advance) -> list[Sent]:
    limit = timeout().read or 0
    last, moved, reported = None, time.monotonic(), 0
    while True:
        finished, now = wait([transfer], POLL).done, commit.progress()
        advance(now.total_bytes_completed - reported)
        reported = now.total_bytes_completed
        if finished:
            return transfer.result()
        if (figures := (reported, now.total_transfer_bytes, now.total_transfer_bytes_completed)) != last:
            last, moved = figures, time.monotonic()
        elif (silence := time.monotonic() - moved) > limit + now.total_bytes * SILENCE_A_BYTE:
            raise TimeoutError(f"the upload stood still for {duration(silence)}")
