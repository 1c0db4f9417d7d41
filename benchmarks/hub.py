"""A verified `push` beside the client's unverified `upload_folder`, and `pull` beside `snapshot_download`.

Both sides speak Xet to the loopback stand-in, which shares the machine, so this measures overhead and not a network.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from artifactstore import Store
from benchmarks.harness import ARTSTORE, Line, Timing, timed
from benchmarks.store import fastest
from manifests.digest import digest_of
from tests.support.hub.server import Hub

ROUNDS = 3
MANY_FILES = 10_000  # take the peer minutes, so they get one round
UPLOAD = """
import sys, huggingface_hub as hub
hub.create_repo("lab/theirs", private=True)
hub.upload_folder(repo_id="lab/theirs", folder_path=sys.argv[1])
"""
DOWNLOAD = "import sys, huggingface_hub as hub; hub.snapshot_download('lab/theirs', local_dir=sys.argv[1])"


def run(work: Path, scale: int) -> Iterator[Line]:
    adapter = {"adapter_model.bin": 2**20, **dict.fromkeys(("a.json", "b.json", "c.json", "README.md"), 600)}
    loads = {
        f"a checkpoint of {256 * scale:,} MiB": [{f"shard-{number}.bin": 2**26 for number in range(4 * scale)}],
        f"{64 * scale} adapters of 5 files": [adapter] * 64 * scale,
        f"{5_000 * scale:,} small files": [{f"{number % 99}/{number}.json": 1_000 for number in range(5_000 * scale)}],
    }
    hub = Hub()
    for name, folders in loads.items():
        place = work / "load"
        _write(place, folders)
        rounds = [_round(hub, place) for _ in range(ROUNDS if sum(map(len, folders)) < MANY_FILES else 1)]
        push, upload, pull, download = map(fastest, zip(*rounds, strict=True))
        yield Line(f"Push and verify {name}", push, "upload_folder", upload, "at most 1.2x its time")
        yield Line(f"Pull and hash {name}", pull, "snapshot_download", download)
        shutil.rmtree(place)
    hub.close()


def _write(place: Path, folders: list[dict[str, int]]) -> None:
    store = Store(place / "store")
    for number, sizes in enumerate(folders):
        folder = place / "files" / str(number)
        for path, size in sizes.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            content = os.urandom(size) if path.endswith(".bin") else os.urandom(size // 2).hex().encode()
            (folder / path).write_bytes(content)
        store.add(folder, name=f"item-{number}", kind="files")


def _round(hub: Hub, place: Path) -> tuple[Timing, Timing, Timing, Timing]:
    """Each side meets an empty Hub and has empty caches, so that neither gains from what the other sent."""
    fresh, expected = place / "fresh", _digests(place / "files")

    def side(*command: object) -> Timing:
        shutil.rmtree(fresh / "home", ignore_errors=True)
        environment = hub.environment(fresh / "home", xet=True) | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return timed(*command, env=environment)

    hub.reset()
    push = side(ARTSTORE, "push", "--all", "hf://lab/ours", "--store", place / "store", "--json")
    pull = side(ARTSTORE, "pull", "hf://lab/ours", "--store", fresh / "store")
    hub.reset()
    upload = side(sys.executable, "-c", UPLOAD, place / "files")
    download = side(sys.executable, "-c", DOWNLOAD, fresh / "files")

    pushed = {file["digest"] for file in json.loads(push.stdout)["files"]}
    if not all(expected <= found for found in (pushed, _digests(fresh / "store"), _digests(fresh / "files"))):
        raise RuntimeError("A side lost or changed a file")
    shutil.rmtree(fresh)
    return push, upload, pull, download


def _digests(folder: Path) -> set[str]:
    return {digest_of(file.read_bytes()) for file in folder.rglob("*") if file.is_file()}
