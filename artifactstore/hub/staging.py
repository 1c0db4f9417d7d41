"""Getting files ready for a commit: the large ones' bytes are sent, and none is damaged or about to be dropped."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Literal

import msgspec
from huggingface_hub import CommitOperationAdd, HfApi

from artifactstore.hub import xet
from artifactstore.hub.guard import guarded_client
from artifactstore.hub.hashes import git_id, uses_xet
from artifactstore.hub.parcel import Parcel
from artifactstore.hub.remote import Remote
from artifactstore.hub.threads import side_by_side
from artifactstore.progress import Advance
from manifests.digest import Digest, from_hex, to_hex
from manifests.errors import ArtstoreError

FILES_A_QUESTION = 256
READ_AT_ONCE = 2**16  # given a path, the client opens a small file three times

Additions = dict[str, CommitOperationAdd]


class _Verdict(msgspec.Struct, rename="camel"):
    path: str
    upload_mode: Literal["regular", "lfs", "xet"]
    should_ignore: bool = False


class _Verdicts(msgspec.Struct):
    files: list[_Verdict]


def stage(
    remote: Remote, parent: str, parcels: Sequence[Parcel], advance: Advance
) -> tuple[Additions, dict[str, Digest]]:
    """The client's additions by path, and the digests that go with those of the Hub's hashes that were met."""
    sources = {parcel.path: parcel.read() if parcel.size <= READ_AT_ONCE else parcel.source for parcel in parcels}
    additions = {path: CommitOperationAdd(path, source) for path, source in sources.items()}
    _ask_how_to_send(remote, additions)
    large = [addition for addition in additions.values() if addition._upload_mode != "regular"]
    hashes = {}
    if large and uses_xet():
        sent = xet.send(remote.xet_access("write"), [sources[addition.path_in_repo] for addition in large], advance)
        for addition, (xet_hash, digest) in zip(large, sent, strict=True):
            addition.upload_info.sha256 = bytes.fromhex(to_hex(digest))
            addition._xet_hash, addition._is_uploaded, hashes[xet_hash] = xet_hash, True, digest
    elif large:
        _send_by_lfs(remote, large, advance)
    for parcel in parcels:
        # This hash comes from reading the file, and never from the manifest.
        parcel.require(from_hex(additions[parcel.path].upload_info.sha256.hex()))
        if isinstance(content := sources[parcel.path], bytes):
            hashes[git_id(content, like=parent)] = parcel.digest
    return additions, hashes


def _ask_how_to_send(remote: Remote, additions: Additions) -> None:
    """The client then does not ask, which is as well: it silently leaves out files that are ignored or there."""
    files = [
        {"path": path, "size": each.upload_info.size, "sample": b64encode(each.upload_info.sample).decode()}
        for path, each in additions.items()
    ]

    def ask(start: int) -> list[_Verdict]:
        question = {"files": files[start : start + FILES_A_QUESTION], "supportsXetUploadMode": True}
        return remote.preupload(question, _Verdicts).files

    for verdict in (each for page in side_by_side(ask, range(0, len(files), FILES_A_QUESTION)) for each in page):
        if verdict.should_ignore:
            raise ArtstoreError(
                f"The .gitignore of {remote.address.repo} would drop {verdict.path}",
                hint="Take that pattern out of it, or push to another repo.",
            )
        if verdict.upload_mode == "xet" and not uses_xet():
            raise ArtstoreError(
                f"{remote.address.repo} takes large files only through Xet",
                hint="Unset HF_HUB_DISABLE_XET, and make sure that hf_xet is installed.",
            )
        addition = additions[verdict.path]
        addition._upload_mode = verdict.upload_mode if addition.upload_info.size else "regular"


def _send_by_lfs(remote: Remote, additions: list[CommitOperationAdd], advance: Advance) -> None:
    address = remote.address
    with guarded_client(advance):
        HfApi().preupload_lfs_files(
            address.repo, additions, repo_type=address.repo_type, revision=address.revision, free_memory=False
        )
