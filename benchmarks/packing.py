"""`pack` on a real training run beside the room that DVC and restic take, and on a fine-tuned model beside its base.

Every packed file is fetched with `get` and compared with its source.
"""

import filecmp
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from artifactstore.checkpoints.safetensors import Planned, read_header, write_tensors
from benchmarks.harness import ARTSTORE, Line, Timing
from benchmarks.packing_inputs import training_run
from benchmarks.scoring_inputs import SMOL, downloaded
from benchmarks.store import LARGEST_SCALE, measure, start_dvc

WEIGHTS = "model.safetensors"
LARGE_COPIES = 4  # of the model's weights, in one tensor
TARGET = "500 MB/s, under 300 MB"


def run(work: Path, scale: int) -> Iterator[Line]:
    checkpoints = training_run()
    parts = (
        partial(a_run, checkpoints),
        a_fine_tune,
        partial(one_large_tensor, checkpoints[:2], LARGE_COPIES * min(scale, LARGEST_SCALE)),
    )
    for part in parts:
        (folder := work / "part").mkdir()
        yield from part(folder)
        shutil.rmtree(folder)


def a_run(checkpoints: list[Path], folder: Path) -> Iterator[Line]:
    for checkpoint in checkpoints:
        measure(folder, ARTSTORE, "add", checkpoint, "--name", "run", "--store", ".artstore")
    sizes = [room(checkpoint) for checkpoint in checkpoints]
    yield speed(f"pack {len(checkpoints)} checkpoints", measure(folder, ARTSTORE, "pack"), sum(sizes))
    gets = [get(folder, f"run@v{number}", each) for number, each in enumerate(checkpoints, 1)]
    yield speed("get the first", gets[0], sizes[0])
    yield speed("get the last", gets[-1], sizes[-1])

    ours = room(folder / ".artstore")
    dvc = start_dvc(folder)
    measure(folder, "restic", "init")
    for checkpoint in checkpoints:
        shutil.copytree(checkpoint, folder / "run", dirs_exist_ok=True)
        measure(folder, dvc, "add", "run")
        measure(folder, "restic", "backup", "run")
    yield share("Room for them", ours, "DVC", room(folder / ".dvc" / "cache"), "at most 25%")
    yield share("Room for them", ours, "restic", room(folder / ".restic"), "at most 33%")


def a_fine_tune(folder: Path) -> Iterator[Line]:
    base, tuned = (downloaded(name) / WEIGHTS for name in (SMOL, f"{SMOL}-Instruct"))
    measure(folder, ARTSTORE, "add", base, "--name", "base", "--store", ".artstore")
    measure(folder, ARTSTORE, "pack")
    before, size = room(folder / ".artstore" / "packed"), tuned.stat().st_size
    measure(folder, ARTSTORE, "add", tuned, "--name", "tuned", "--parent", "base")
    yield speed("pack Instruct against its packed base", measure(folder, ARTSTORE, "pack"), size)
    yield speed("get it", get(folder, "tuned", tuned.parent), size)
    yield share("Room for the base", before, "its file", base.stat().st_size, "")
    yield share("Room for Instruct", room(folder / ".artstore" / "packed") - before, "its file", size, "at most 54%")


def one_large_tensor(checkpoints: list[Path], copies: int, folder: Path) -> Iterator[Line]:
    """Memory must grow with neither the file nor the tensor."""
    for checkpoint in checkpoints:
        tensors = read_header(checkpoint / WEIGHTS, WEIGHTS).values()
        size = copies * sum(tensor.size for tensor in tensors)
        blocks = (block for _ in range(copies) for tensor in tensors for block in tensor.blocks())
        (source := folder / checkpoint.name).mkdir()
        whole = Planned("BF16", (size // 2,), size, blocks.__iter__)
        write_tensors(source / WEIGHTS, {"weight": whole})
        measure(folder, ARTSTORE, "add", source, "--name", "large", "--store", ".artstore")
    yield speed(f"pack two files of one {size / 1e9:.1f} GB tensor", measure(folder, ARTSTORE, "pack"), 2 * size)
    yield speed("get the second", get(folder, "large", source), size)


def get(folder: Path, ref: str, source: Path) -> Timing:
    timing = measure(folder, ARTSTORE, "get", ref, "copy")
    if not filecmp.cmp(folder / "copy" / WEIGHTS, source / WEIGHTS, shallow=False):
        raise RuntimeError(f"{ref} did not come back the same")
    shutil.rmtree(folder / "copy")
    return timing


def room(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def speed(work: str, timing: Timing, size: int) -> Line:
    return Line(f"{work}: {size / timing.seconds / 1e6:,.0f} MB/s", timing, target=TARGET)


def share(work: str, ours: int, peer: str, theirs: int, target: str) -> Line:
    return Line(
        f"{work}: {ours / 1e6:,.0f} MB, {ours / theirs:.1%}", None, f"{peer}, {theirs / 1e6:,.0f} MB", None, target
    )
