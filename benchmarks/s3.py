"""A verified `push` to MinIO beside `aws s3 cp`, which verifies nothing afterwards.

The server shares the machine, so this measures overhead and not a network. All of it runs in a network namespace that
has only loopback, which needs root.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from artifactstore import Store
from artifactstore.store.hashing import hash_blocks
from benchmarks.harness import ARTSTORE, Line, Timing, peer_programs
from benchmarks.store import LARGE_FILES, LARGE_MIB, LARGEST_SCALE, measure
from tests.support.s3 import SETTINGS, Network, Server, is_foreign, why_not

ROUNDS = 3
SMALL_FILES = 5_000


def run(work: Path, scale: int) -> Iterator[Line]:
    if lack := why_not("minio"):
        sys.exit(f"The s3 benchmark {lack}.")
    aws = peer_programs("aws") / "aws"  # while there is a network
    for variable in filter(is_foreign, list(os.environ)):
        del os.environ[variable]
    os.environ.update(SETTINGS)
    large, small = LARGE_MIB * min(scale, LARGEST_SCALE), SMALL_FILES * scale
    with Network().entered(), closing(Server("minio", work / "server")) as server:
        os.environ.update(server.environment)
        _write(work / "large", {f"shard-{number}.bin": large * 2**20 for number in range(LARGE_FILES)})
        ours, theirs = _race(server, work / "large", aws)
        what = f"{LARGE_FILES * large / 1024:g} GiB in {LARGE_FILES} files"
        yield Line(f"Push and verify {what}, to MinIO", ours, "aws s3 cp", theirs, "at most 1.2x its time")
        _write(work / "small", {f"{number % 99}/{number}.bin": 1_000 for number in range(small)})
        ours, theirs = _race(server, work / "small", aws)
        yield Line(f"Push and verify {small:,} small files, to MinIO", ours, "aws s3 cp", theirs)


def _write(folder: Path, sizes: dict[str, int]) -> None:
    for path, size in sizes.items():
        (file := folder / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            stream.writelines(os.urandom(min(2**20, size - start)) for start in range(0, size, 2**20))


def _race(server: Server, folder: Path, aws: Path) -> tuple[Timing, Timing]:
    """The best of a few rounds, each side into an empty bucket that must then hold every file."""
    added = Store(folder / "store").add(folder / "data", name="data", kind="files")
    expected = {entry.digest for entry in added.manifest.files}

    def side(*command: object, is_first: bool) -> Timing:
        server.client.create_bucket(Bucket=(bucket := f"bucket-{os.urandom(4).hex()}"))
        timing, keys = measure(folder, *command, f"s3://{bucket}/data"), server.keys(bucket)
        bodies = (server.client.get_object(Bucket=bucket, Key=key)["Body"] for key in keys)
        if len(keys) < len(expected) or (
            is_first and expected - {hash_blocks(each.iter_chunks(2**20)) for each in bodies}
        ):
            raise RuntimeError("A side lost or changed a file")
        for start in range(0, len(keys), 1_000):
            objects = [{"Key": key} for key in keys[start : start + 1_000]]
            server.client.delete_objects(Bucket=bucket, Delete={"Objects": objects})
        return timing

    commands = (ARTSTORE, "push", "--store", "store", "data"), (aws, "s3", "cp", "--quiet", "--recursive", "data")
    rounds = [[side(*command, is_first=not number) for command in commands] for number in range(ROUNDS)]
    ours, theirs = (min(each, key=lambda timing: timing.seconds) for each in zip(*rounds, strict=True))
    return ours, theirs
