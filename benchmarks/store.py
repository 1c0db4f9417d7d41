"""The store's commands beside DVC, Git LFS and restic, each as a whole process, with artstore's flushes on.

The peers keep their defaults, under which DVC and Git LFS flush nothing; restic also compresses and encrypts.
Sources are in the page cache, and the disk is synced before each timing, so that nobody pays for another's writes.
"""

import hashlib
import os
import random
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from artifactstore import Store
from artifactstore.store import artifacts, blobs, names
from artifactstore.store.volume import Volume
from benchmarks.harness import ARTSTORE, Line, Timing, peer_programs, timed
from manifests.artifact import Entry, Manifest, Note
from manifests.codec import encode
from manifests.digest import digest_of

SMALL_FILES = 20_000
LARGE_FILES = 4
LARGE_MIB = 512
LARGEST_SCALE = 4  # of the large files, which are on disk three times over
ARTIFACTS = 10_000
ENVIRONMENT = {
    "ARTSTORE_DIR": "",
    "DVC_NO_ANALYTICS": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_AUTHOR_NAME": "benchmark",
    "GIT_COMMITTER_NAME": "benchmark",
    "EMAIL": "benchmark@example.com",
    "RESTIC_PASSWORD": "benchmark",
    "RESTIC_REPOSITORY": ".restic",
    "RESTIC_CACHE_DIR": ".restic-cache",
}


def run(work: Path, scale: int) -> Iterator[Line]:
    yield from small_files(work / "small", SMALL_FILES * scale)
    yield from large_files(work / "large", LARGE_MIB * min(scale, LARGEST_SCALE))
    yield from quick_commands(work / "many", ARTIFACTS * scale)


def measure(folder: Path, *command: object, tries: int = 1) -> Timing:
    os.sync()
    environment = ENVIRONMENT | {"DVC_SITE_CACHE_DIR": str(folder / ".dvc-site")}
    return fastest(timed(*command, cwd=folder, env=environment) for _ in range(tries))


def fastest(timings: Iterable[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing.seconds)


def start_dvc(folder: Path) -> Path:
    dvc = peer_programs("dvc") / "dvc"
    measure(folder, dvc, "init", "--no-scm")
    measure(folder, dvc, "config", "core.check_update", "false")
    return dvc


def small_files(folder: Path, count: int) -> Iterator[Line]:
    write_small_files(folder / "data", count)
    dvc, adding = start_dvc(folder), f"add {count:,} small files"
    add = measure(folder, ARTSTORE, "add", "data", "--name", "data")
    yield Line(adding, add, "dvc add", measure(folder, dvc, "add", "data"), "3x")
    measure(folder, "restic", "init")
    yield Line(adding, add, "restic backup", measure(folder, "restic", "backup", "data"))

    again = measure(folder, ARTSTORE, "add", "data", tries=3)
    if again.stdout != add.stdout:
        raise RuntimeError("Adding the same files again gave another digest")
    yield Line("add them again unchanged", again, "dvc status", measure(folder, dvc, "status", tries=3), "2x")

    # Moved rather than deleted: ext4 is slow to create files just after many were deleted.
    (folder / "data").rename(folder / "original")
    get, checkout = measure(folder, ARTSTORE, "get", "data", "copy"), measure(folder, dvc, "checkout")
    for restored in ("copy", "data"):
        measure(folder, "diff", "-r", "original", restored)
    yield Line("get them", get, "dvc checkout", checkout, "2x")

    if count > SMALL_FILES:
        write_small_files(folder / "fewer", SMALL_FILES)
        fewer = measure(folder, ARTSTORE, "add", "fewer", "--store", "second-store")
        yield Line(f"add {SMALL_FILES:,} of them", fewer, adding, add, f"at most {1.2 * count / SMALL_FILES:g}x")


def write_small_files(folder: Path, count: int) -> None:
    chance = random.Random(0)
    for number in range(count):
        if number % 200 == 0:
            (inner := folder / f"{number // 200:04}").mkdir(parents=True)
        (inner / f"{number}.bin").write_bytes(chance.randbytes(chance.randrange(512, 4096)))


def large_files(folder: Path, mebibytes: int) -> Iterator[Line]:
    sums = [write_random(folder / "data" / f"shard-{number}", mebibytes * 2**20) for number in range(LARGE_FILES)]
    amount = f"{LARGE_FILES * mebibytes / 1024:g} GiB"
    adding, verifying = f"add {amount} in {LARGE_FILES} files", f"verify {amount}"

    copies, adds = [], []
    for _ in range(3):  # by turns, since a disk's speed drifts
        copies.append(measure(folder, "sh", "-c", "cp -r data copy && sync"))
        shutil.rmtree(folder / "copy")
        shutil.rmtree(folder / ".artstore", ignore_errors=True)
        adds.append(measure(folder, ARTSTORE, "add", "data", "--name", "data", "--store", ".artstore"))
    add, copy = fastest(adds), fastest(copies)
    if measure(folder, ARTSTORE, "show", "data", "--sha256sums").stdout.split()[::2] != sums:
        raise RuntimeError("The stored digests are not the files' SHA-256")
    verify = measure(folder, ARTSTORE, "verify", tries=2)
    yield Line(adding, add, "cp and sync", copy, "0.87x, under 150 MB")

    yield Line(adding, add, "dvc add", measure(folder, start_dvc(folder), "add", "data"))
    shutil.rmtree(folder / ".dvc")

    measure(folder, "restic", "init")
    yield Line(adding, add, "restic backup", measure(folder, "restic", "backup", "data"))
    yield Line(verifying, verify, "restic check", measure(folder, "restic", "check", "--read-data", tries=2), "4x")
    shutil.rmtree(folder / ".restic")

    measure(folder, "sh", "-c", "git init && git lfs install --local && git lfs track 'data/*'")
    yield Line(adding, add, "git add with LFS", measure(folder, "git", "add", "--force", ".gitattributes", "data"))
    measure(folder, "git", "commit", "--message", "Add the data")
    if sorted(file.name for file in folder.glob(".git/lfs/objects/*/*/*")) != sorted(sums):
        raise RuntimeError("Git LFS did not store the same objects")
    yield Line(verifying, verify, "git lfs fsck", measure(folder, "git", "lfs", "fsck", tries=2), "4x")
    shutil.rmtree(folder)


def write_random(file: Path, size: int) -> str:
    """Random bytes, which compress no better than weights do. Returns their SHA-256."""
    file.parent.mkdir(parents=True, exist_ok=True)
    hasher = hashlib.sha256()
    with file.open("wb") as stream:
        for start in range(0, size, 2**20):
            stream.write(block := os.urandom(min(2**20, size - start)))
            hasher.update(block)
    return hasher.hexdigest()


def quick_commands(folder: Path, count: int) -> Iterator[Line]:
    fill_store(Store(folder / ".artstore"), count)
    measure(folder, ARTSTORE, "verify")
    dvc_help = measure(folder, peer_programs("dvc") / "dvc", "--help", tries=5)
    yield Line("--help", measure(folder, ARTSTORE, "--help", tries=5), "dvc --help", dvc_help, "under 0.25 s")
    for command in (["show", "step-0"], ["status"]):
        timing = measure(folder, ARTSTORE, *command, tries=5)
        yield Line(f"{command[0]}, among {count:,} artifacts", timing, target="under 0.25 s")
    listing = measure(folder, ARTSTORE, "ls", tries=3)
    if listing.stdout.count(" checkpoint ") != count:
        raise RuntimeError("ls left artifacts out")
    yield Line(f"ls of {count:,} artifacts", listing, target=f"under {count / ARTIFACTS:g} s")


def fill_store(store: Store, count: int) -> None:
    """Checkpoints of two files, one in ten with a name. One batch, since adding each would take minutes."""
    files = {}
    for number in range(count):
        contents = {"config.json": b"{}", "weights": b"%d" % number}
        manifest = Manifest(
            tuple(Entry(path, len(data), digest_of(data)) for path, data in contents.items())
        ).to_bytes()
        digest = digest_of(manifest)
        note = encode(Note(digest, "checkpoint", facts={"architecture": "GPT2LMHeadModel", "parameters": 124_439_808}))
        files |= {blobs.blob_name(digest_of(data)): data for data in contents.values()}
        files |= {artifacts.manifest_name(digest): manifest, artifacts.note_name(digest, note): note}
        if number % 10 == 0:
            files[names.version_name(f"step-{number}", 1)] = encode(names.Version(digest))
    Volume(store.root).publish(files)
