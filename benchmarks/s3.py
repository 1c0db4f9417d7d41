"""A verified `push` to MinIO beside `aws s3 cp` and `dvc push`, which verify nothing afterwards.

The server shares the machine, so this measures overhead and not a network. All of it runs in a network namespace that
has only loopback, which needs root.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from artifactstore import Store
from benchmarks.harness import ARTSTORE, Line, Timing, peer_programs
from benchmarks.store import measure
from tests.support.s3 import Network, Server, is_foreign, why_not

ROUNDS = 3
LARGE_FILES = 4
LARGE_MIB = 512
SMALL_FILES = 5_000


def run(work: Path, scale: int) -> Iterator[Line]:
    if lack := why_not("minio"):
        sys.exit(f"The s3 benchmark {lack}.")
    aws, dvc = peer_programs("aws") / "aws", peer_programs("dvc-s3") / "dvc"  # while there is a network
    for variable in filter(is_foreign, list(os.environ)):
        del os.environ[variable]
    with Network().entered():
        server = Server("minio", work / "server")
        os.environ.update(server.environment)
        try:
            yield _large_files(server, work / "large", aws, LARGE_MIB * min(scale, 4))
            yield _small_files(server, work / "small", dvc, SMALL_FILES * scale)
        finally:
            server.close()


def _large_files(server: Server, folder: Path, aws: Path, mib: int) -> Line:
    (folder / "data").mkdir(parents=True)
    for number in range(LARGE_FILES):
        with open(folder / "data" / f"shard-{number}.bin", "wb") as file:
            file.writelines(os.urandom(2**20) for _ in range(mib))
    ours, theirs = _race(
        server, folder, lambda to: measure(folder, aws, "s3", "cp", "--quiet", "--recursive", "data", to)
    )
    work = f"Push and verify {LARGE_FILES * mib / 1024:g} GiB in {LARGE_FILES} files to MinIO"
    return Line(work, ours, "aws s3 cp", theirs, "at most 1.2x its time")


def _small_files(server: Server, folder: Path, dvc: Path, count: int) -> Line:
    for number in range(count):
        (file := folder / "data" / str(number % 99) / f"{number}.json").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(os.urandom(500).hex())
    for command in (["init", "--no-scm"], ["config", "core.check_update", "false"], ["add", "data"]):
        measure(folder, dvc, *command)

    def push(to: str) -> Timing:
        measure(folder, dvc, "remote", "add", "--force", "--default", "minio", to)
        return measure(folder, dvc, "push")

    ours, theirs = _race(server, folder, push)
    return Line(f"Push and verify {count:,} small files to MinIO", ours, "dvc push", theirs, "2x")


def _race(server: Server, folder: Path, peer: Callable[[str], Timing]) -> tuple[Timing, Timing]:
    """The best of a few rounds, each side into an empty bucket that must then hold every file."""
    Store(folder / "store").add(folder / "data", name="data", kind="files")
    expected = {_digest(file.open("rb")) for file in (folder / "data").rglob("*") if file.is_file()}

    def push(to: str) -> Timing:
        timing = measure(folder, ARTSTORE, "push", "data", to, "--store", "store", "--json")
        if len(json.loads(timing.stdout)["files"]) < len(expected):
            raise RuntimeError("The push did not verify every file")
        return timing

    def side(send: Callable[[str], Timing], number: int) -> Timing:
        server.client.create_bucket(Bucket=(bucket := f"bucket-{os.urandom(4).hex()}"))
        timing = send(f"s3://{bucket}/data")
        keys = server.keys(bucket)
        if not number and not expected <= {
            _digest(server.client.get_object(Bucket=bucket, Key=key)["Body"]) for key in keys
        }:
            raise RuntimeError("A side lost or changed a file")
        for start in range(0, len(keys), 1_000):
            objects = [{"Key": key} for key in keys[start : start + 1_000]]
            server.client.delete_objects(Bucket=bucket, Delete={"Objects": objects})
        return timing

    rounds = [(side(push, number), side(peer, number)) for number in range(ROUNDS)]
    ours, theirs = (min(each, key=lambda timing: timing.seconds) for each in zip(*rounds, strict=True))
    return ours, theirs


def _digest(stream) -> str:
    hasher = hashlib.sha256()
    while block := stream.read(2**20):
        hasher.update(block)
    return hasher.hexdigest()
