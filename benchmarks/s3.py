"""A verified `push` to MinIO beside `aws s3 cp` and `dvc push`, which verify nothing afterwards.

The server shares the machine, so this measures overhead and not a network. All of it runs in a network namespace that
has only loopback, which needs root, with static keys and the AWS config files at /dev/null. dvc-s3 cannot read that as
a config file, so DVC starts through peers/dvc_cli.py, which makes its `_load_aws_config_file` return no settings.
DVC's analytics and update check are off, and it keeps its default number of jobs. Neither store's `add` is timed.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from artifactstore import Store
from artifactstore.store.hashing import hash_blocks
from benchmarks.harness import ARTSTORE, Line, Timing, peer_programs
from benchmarks.store import LARGE_FILES, LARGE_MIB, LARGEST_SCALE, fastest, measure, start_dvc, write_random
from tests.support.s3 import SETTINGS, Network, Server, is_foreign, why_not

ROUNDS = 3
SMALL_FILES = 5_000
DVC_CLI = Path(__file__).with_name("peers") / "dvc_cli.py"

Push = Callable[[Path, str], Timing]  # sends `data` in a folder to an address


def run(work: Path, scale: int) -> Iterator[Line]:
    if lack := why_not("minio"):
        sys.exit(f"The s3 benchmark {lack}.")
    # Installed while there is a network.
    aws, dvc = partial(_aws_cp, peer_programs("aws")), partial(_dvc_push, peer_programs("dvc"))
    for variable in filter(is_foreign, list(os.environ)):
        del os.environ[variable]
    os.environ.update(SETTINGS)
    with Network().entered(), closing(Server("minio", work / "server")) as server:
        os.environ.update(server.environment)
        yield from large_files(server, work / "large", LARGE_MIB * min(scale, LARGEST_SCALE), aws)
        yield from small_files(server, work / "small", SMALL_FILES * scale, aws, dvc)


def large_files(server: Server, folder: Path, mebibytes: int, aws: Push) -> Iterator[Line]:
    for number in range(LARGE_FILES):
        write_random(folder / "data" / f"shard-{number}.bin", mebibytes * 2**20)
    ours, by_aws = _race(server, folder, _push, aws)
    work = f"Push and verify {LARGE_FILES * mebibytes / 1024:g} GiB in {LARGE_FILES} files, to MinIO"
    yield Line(work, ours, "aws s3 cp", by_aws, "at most 1.2x its time")


def small_files(server: Server, folder: Path, count: int, aws: Push, dvc: Push) -> Iterator[Line]:
    for number in range(count):
        write_random(folder / "data" / f"{number % 99}/{number}.bin", 1_000)
    measure(folder, start_dvc(folder), "add", "data")
    ours, by_aws, by_dvc = _race(server, folder, _push, aws, dvc)
    work = f"Push and verify {count:,} small files, to MinIO"
    yield Line(work, ours, "aws s3 cp", by_aws)
    yield Line(work, ours, "dvc push", by_dvc, "2x")


def _push(folder: Path, address: str) -> Timing:
    return measure(folder, ARTSTORE, "push", "--store", "store", "data", address)


def _aws_cp(programs: Path, folder: Path, address: str) -> Timing:
    return measure(folder, programs / "aws", "s3", "cp", "--quiet", "--recursive", "data", address)


def _dvc_push(programs: Path, folder: Path, address: str) -> Timing:
    measure(folder, programs / "dvc", "remote", "add", "--default", "--force", "minio", address)
    return measure(folder, programs / "python", DVC_CLI, "push", "--quiet")


def _race(server: Server, folder: Path, *sides: Push) -> list[Timing]:
    """The best of a few rounds, each side into an empty bucket that must then hold every file."""
    added = Store(folder / "store").add(folder / "data", name="data", kind="files")
    expected = {entry.digest for entry in added.manifest.files}

    def timed(push: Push, *, read_back: bool) -> Timing:
        server.client.create_bucket(Bucket=(bucket := f"bucket-{os.urandom(4).hex()}"))
        timing, keys = push(folder, f"s3://{bucket}/data"), server.keys(bucket)
        bodies = (server.client.get_object(Bucket=bucket, Key=key)["Body"] for key in keys)
        found = {hash_blocks(body.iter_chunks(2**20)) for body in bodies} if read_back else expected
        if len(keys) < len(expected) or expected - found:
            raise RuntimeError("A side lost or changed a file")
        for start in range(0, len(keys), 1_000):
            objects = [{"Key": key} for key in keys[start : start + 1_000]]
            server.client.delete_objects(Bucket=bucket, Delete={"Objects": objects})
        return timing

    rounds = [[timed(push, read_back=not number) for push in sides] for number in range(ROUNDS)]
    return list(map(fastest, zip(*rounds, strict=True)))
