"""Getting files ready for a commit: the large ones' bytes are sent, and none is damaged or about to be dropped."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Literal

import msgspec
from huggingface_hub import CommitOperationAdd, HfApi

from artifactstore.hub import xet
from artifactstore.hub.guard import guarded_client
from artifactstore.hub.hashes import uses_xet
from artifactstore.hub.parcel import Parcel
from artifactstore.hub.remote import Remote
from artifactstore.progress import Advance
from manifests.digest import Digest, from_hex, to_hex
from manifests.errors import ArtstoreError


class _Verdict(msgspec.Struct, rename="camel"):
    path: str
    upload_mode: Literal["regular", "lfs", "xet"]
    should_ignore: bool = False


class _Verdicts(msgspec.Struct):
    files: list[_Verdict]


def stage(
    remote: Remote, api: HfApi, parcels: Sequence[Parcel], advance: Advance
) -> tuple[dict[str, CommitOperationAdd], dict[Digest, str]]:
    """The client's operations by path, and the Xet hashes of what went through Xet."""
    operations = {parcel.path: CommitOperationAdd(parcel.path, parcel.source) for parcel in parcels}
    _ask_how_to_send(remote, operations)
    large = [parcel for parcel in parcels if operations[parcel.path]._upload_mode != "regular"]
    xet_hashes = {}
    if large and uses_xet():
        sent = xet.send(remote.xet_access("write"), [parcel.source for parcel in large], advance)
        for parcel, (xet_hash, digest) in zip(large, sent, strict=True):
            operation = operations[parcel.path]
            operation.upload_info.sha256 = bytes.fromhex(to_hex(digest))
            operation._xet_hash, operation._is_uploaded, xet_hashes[digest] = xet_hash, True, xet_hash
    elif large:
        address = remote.address
        with guarded_client(advance):
            api.preupload_lfs_files(
                address.repo,
                operations.values(),
                repo_type=address.repo_type,
                revision=address.revision,
                free_memory=False,
            )
    # These hashes come from reading the files, and never from the manifest.
    for parcel in parcels:
        parcel.require(from_hex(operations[parcel.path].upload_info.sha256.hex()))
    return operations, xet_hashes


def _ask_how_to_send(remote: Remote, operations: dict[str, CommitOperationAdd]) -> None:
    """The client then does not ask, which is as well: it silently leaves out files that are ignored or there."""
    files = [
        {"path": path, "size": each.upload_info.size, "sample": b64encode(each.upload_info.sample).decode()}
        for path, each in operations.items()
    ]
    for verdict in remote.preupload({"files": files, "supportsXetUploadMode": True}, _Verdicts).files:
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
        operation = operations[verdict.path]
        operation._upload_mode = verdict.upload_mode if operation.upload_info.size else "regular"
