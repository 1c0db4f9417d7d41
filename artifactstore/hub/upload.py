"""Create-only uploads, in order and in few commits.

The Hub overwrites, and has no create-only flag. So each commit names as its parent a commit at which its paths were
seen to be free, and after any doubt the paths are looked up again.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.utils import are_progress_bars_disabled

from artifactstore.hub.confirm import Confirmer
from artifactstore.hub.guard import guarded_client
from artifactstore.hub.hashes import uses_xet, xet_hashes
from artifactstore.hub.parcel import Parcel
from artifactstore.hub.remote import Head, Remote
from artifactstore.hub.retries import FAILURES, NotOnHubError, NotYetError, status_of
from artifactstore.progress import track
from artifactstore.text import count
from manifests.digest import from_hex
from manifests.errors import ArtstoreError

FILES_A_COMMIT = 256
BYTES_A_COMMIT = 16 * 2**30  # what a push that is cut off may have to send again
INLINE_BYTES_A_COMMIT = 256 * 2**20  # small files may travel inside the commit, which is built in memory
LARGEST_INLINE = 10 * 2**20

ATTRIBUTES = ".gitattributes"
ZARR_RULE = b"**/*.zarr/**/[0-9]* filter=lfs diff=lfs merge=lfs -text\n"


class Uploader:
    def __init__(self, remote: Remote, confirmer: Confirmer) -> None:
        self._remote, self._confirmer = remote, confirmer
        self._api = HfApi(library_name="artstore")
        self._repo = {"repo_id": remote.address.repo, "repo_type": remote.address.repo_type}
        self._staged: dict[str, CommitOperationAdd] = {}
        self._files_a_commit = FILES_A_COMMIT

    def head_of_new_or_old_repo(self) -> Head:
        def create() -> None:
            try:
                with guarded_client():
                    self._api.create_repo(self._repo["repo_id"], repo_type=self._repo["repo_type"], private=True)
            except FAILURES as error:
                if status_of(error) != 409:
                    raise
                # Someone else is creating it, or has just done so.
                if not self._remote.find_head():
                    raise

        if head := self._remote.find_head():
            return head
        if self._remote.address.revision != "main":
            raise NotOnHubError(f"{self._remote.address} does not exist", hint="Leave out the part after @.")
        self._remote.patience.call(create)
        return self._remote.head()

    def send(self, commit: str, parcels: Sequence[Parcel]) -> str:
        """Upload parcels whose paths are free at `commit`. Returns a commit that should hold them all."""
        pending, failures = list(parcels), 0
        # The client's own bars follow a large file as it goes, where ours moves once a commit.
        total = sum(parcel.size for parcel in parcels)
        bar = track("Uploading", total, "bytes") if are_progress_bars_disabled() else nullcontext(lambda amount: None)
        with bar as advance:
            while pending:
                batch = self._next_batch(pending)
                try:
                    commit = self._commit(self._with_zarr_rule(commit, batch), batch)
                    pending, failures = pending[len(batch) :], 0
                    advance(sum(parcel.size for parcel in batch))
                except FAILURES as error:
                    failures += 1
                    self._remote.patience.wait_or_raise(error, failures)
                    if status_of(error) not in (409, 412, 429):
                        self._staged.clear()
                        self._files_a_commit = max(self._files_a_commit // 2, 1 + FILES_A_COMMIT // 8)
                    # Another writer may have come first, and a commit that failed may have landed.
                    commit = self._remote.head().sha
                    there = self._confirmer.confirm(commit, pending)
                    pending = [parcel for parcel in pending if parcel.path not in there]
        return commit

    def _next_batch(self, pending: Sequence[Parcel]) -> Sequence[Parcel]:
        total = inline = 0
        for number, parcel in enumerate(pending[: self._files_a_commit]):
            if total >= BYTES_A_COMMIT or inline >= INLINE_BYTES_A_COMMIT:
                return pending[:number]
            total += parcel.size
            inline += parcel.size if parcel.size <= LARGEST_INLINE else 0
        return pending[: self._files_a_commit]

    def _commit(self, parent: str, batch: Sequence[Parcel]) -> str:
        self._stage([parcel for parcel in batch if parcel.path not in self._staged])
        operations = [self._staged[parcel.path] for parcel in batch]
        commit = self._create_commit(parent, operations, f"Add {count(len(batch), 'file')} with artstore")
        self._staged.clear()
        return commit

    def _stage(self, parcels: Sequence[Parcel]) -> None:
        """Send the large files' bytes, and stop before the commit if any file is damaged or would be dropped."""
        operations = [CommitOperationAdd(parcel.path, parcel.source) for parcel in parcels]
        # Hashing beside the upload reads each file from the disk once.
        files = {parcel.digest: parcel.source for parcel in parcels if isinstance(parcel.source, Path)}
        with ThreadPoolExecutor(1) as pool, guarded_client():
            hashing = pool.submit(xet_hashes, list(files.values())) if uses_xet() else None
            revision = self._remote.address.revision
            self._api.preupload_lfs_files(additions=operations, revision=revision, free_memory=False, **self._repo)  # type: ignore[arg-type]
        for parcel, operation in zip(parcels, operations, strict=True):
            if operation._should_ignore:
                raise ArtstoreError(
                    f"The .gitignore of {self._remote.address.repo} would drop {parcel.path}",
                    hint="Take that pattern out of it, or push to another repo.",
                )
            parcel.require(from_hex(operation.upload_info.sha256.hex()))
            self._staged[parcel.path] = operation
        if hashing:
            self._confirmer.xet_hashes.update(zip(files, hashing.result(), strict=True))

    def _with_zarr_rule(self, commit: str, batch: Sequence[Parcel]) -> str:
        """The Hub adds a line to .gitattributes for each binary file without a rule, until that blocks all commits."""
        if not any(".zarr/" in parcel.path and parcel.path[-1].isdigit() for parcel in batch):
            return commit
        file = self._remote.look_up(commit, [ATTRIBUTES]).get(ATTRIBUTES)
        rules = b"".join(self._remote.read(commit, file)) if file else b""
        if ZARR_RULE in rules:
            return commit
        extended = rules + (b"\n" if rules and not rules.endswith(b"\n") else b"") + ZARR_RULE
        return self._create_commit(commit, [CommitOperationAdd(ATTRIBUTES, extended)], "Keep zarr chunks in LFS")

    def _create_commit(self, parent: str, operations: list[CommitOperationAdd], message: str) -> str:
        with guarded_client():
            made = self._api.create_commit(  # type: ignore[call-overload]
                operations=operations,
                commit_message=message,
                revision=self._remote.address.revision,
                parent_commit=parent,
                **self._repo,
            )
        # With nothing to add, the client returns the head as if it were ours, and never checks the parent.
        if not operations[0]._is_committed:
            raise NotYetError("its head does not yet show files that it already holds")
        return str(made.oid)
