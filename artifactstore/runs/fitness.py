"""Whether this worker is fit for a spec. It says so before it spends any of the budget."""

import platform
import shutil
from collections.abc import Sequence
from importlib.metadata import version

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.runs.board import Board, pinned_board
from artifactstore.runs.devices import Device
from artifactstore.store import records
from artifactstore.text import size
from manifests.digest import short
from manifests.errors import ArtstoreError
from manifests.run import Environment

LIBRARIES = ("numpy", "peft", "scipy", "torch", "transformers")


def join(approved: ApprovedSpec, devices: Sequence[Device]) -> tuple[Board, list[Device]]:
    """Pin the environment if nobody has yet, and keep the devices that match it and have the memory."""
    devices = _with_memory(approved, devices)
    libraries = library_versions()
    board = pinned_board(approved) or Board(approved, Environment(devices[0].kind, libraries))
    _require_space(board)
    records.create(approved.store, approved.paths.environment, board.environment)
    board = pinned_board(approved) or board  # another worker may have been first
    matching = [device for device in devices if device.kind == board.environment.device]
    require_environment(board, Environment((matching or devices)[0].kind, libraries))
    return board, matching


def library_versions() -> dict[str, str]:
    return {"python": ".".join(platform.python_version_tuple()[:2])} | {name: version(name) for name in LIBRARIES}


def require_environment(board: Board, here: Environment) -> None:
    pinned, present = ({"device": each.device} | each.libraries for each in (board.environment, here))
    if unlike := [
        f"{key} is {present.get(key)}, not {value}" for key, value in pinned.items() if present.get(key) != value
    ]:
        name = short(board.approved.document.digest)
        raise ArtstoreError(
            f"This worker declines spec {name}, whose run began in another environment: here {'; '.join(unlike)}",
            hint=f"Use a worker like the first, or start afresh in this one: artstore approve {name} --again",
        )


def _with_memory(approved: ApprovedSpec, devices: Sequence[Device]) -> list[Device]:
    needed = approved.spec.memory_bytes
    if roomy := [device for device in devices if device.memory >= needed]:
        return roomy
    raise ArtstoreError(
        f"The models need {size(needed)} of memory, and {devices[0].label} has {size(devices[0].memory)} free",
        hint="Use a larger device or fewer --jobs, or set a smaller dtype or more limits.gpus in the recipe.",
    )


def _require_space(board: Board) -> None:
    spec, root = board.approved.spec, board.approved.store.root
    if not spec.output_bytes or board.drafted:
        return
    unfinished = len(board.snapshot().waiting) / sum(cell.chunks for cell in spec.cells)
    needed = spec.output_bytes * (unfinished + 2)  # the chunks, the summary's working copy and the stored result
    if (free := shutil.disk_usage(root).free) < needed:
        raise ArtstoreError(
            f"The output will not fit: it takes {size(needed)} while it is made, and {root} has {size(free)} free",
            hint="Free some space (`artstore gc`), or ask for less in the recipe.",
        )
