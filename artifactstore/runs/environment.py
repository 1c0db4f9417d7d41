"""The environment of a run: the kind of device and the libraries that compute, which its first attempt pins.

A worker that differs, or that lacks the memory or the disk space, says so before it spends any of the budget.
"""

import logging
import shutil
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.extras import require_quantisers
from artifactstore.runs.devices import Device
from artifactstore.runs.ledger import RunLedger, open_ledger
from artifactstore.specs.libraries import versions
from artifactstore.store import records
from artifactstore.text import size
from manifests.digest import short
from manifests.errors import ArtstoreError
from manifests.run import Environment, PinnedEnvironment

# A result also names these, whether or not they computed its chunks: they may have made its summary.
_ALWAYS_NAMED = ("numpy", "peft", "scipy", "torch", "transformers")

_log = logging.getLogger(__name__)


def join(approved: ApprovedSpec, devices: Sequence[Device]) -> tuple[RunLedger, list[Device]]:
    """Pin the environment if nobody has yet, and keep the devices that match it and have the memory."""
    require_quantisers(approved.spec.evaluator.libraries, "A quantised model of this spec")
    devices = _with_memory(approved, devices)
    libraries = versions(approved.spec.evaluator.libraries)
    ledger = open_ledger(approved) or RunLedger(approved, Environment(devices[0].kind, libraries))
    _require_space(ledger)
    records.create(approved.store, approved.paths.environment, PinnedEnvironment(**asdict(ledger.environment)))
    ledger = open_ledger(approved) or ledger  # another worker may have been first
    matching = [device for device in devices if device.kind == ledger.environment.device]
    require_environment(ledger, Environment((matching or devices)[0].kind, libraries))
    return ledger, matching


def require_environment(ledger: RunLedger, here: Environment) -> None:
    pinned, present = ({"device": each.device} | each.libraries for each in (ledger.environment, here))
    if unlike := [
        f"{key} is {present.get(key, 'missing')}, not {pinned.get(key, 'missing')}"
        for key in pinned | present
        if present.get(key) != pinned.get(key)
    ]:
        name = short(ledger.approved.document.digest)
        raise ArtstoreError(
            f"This worker declines spec {name}, whose run began in another environment: here {'; '.join(unlike)}",
            hint=f"Use a worker like the first, or start afresh in this one: artstore approve {name} --again",
        )


def for_result(pinned: Environment) -> Environment:
    return replace(pinned, libraries=versions(set(_ALWAYS_NAMED) - pinned.libraries.keys()) | pinned.libraries)


def _with_memory(approved: ApprovedSpec, devices: Sequence[Device]) -> list[Device]:
    needed = approved.spec.memory_bytes
    if large_enough := [device for device in devices if device.memory >= needed]:
        for device in (device for device in devices if device not in large_enough):
            _log.warning("%s is not used, since it has only %s of memory free.", device.label, size(device.memory))
        return large_enough
    raise ArtstoreError(
        f"The models need {size(needed)} of memory, and {devices[0].label} has {size(devices[0].memory)} free",
        hint="Use a larger device or fewer --jobs, or set a smaller dtype or more limits.gpus in the recipe.",
    )


def _require_space(ledger: RunLedger) -> None:
    spec, root = ledger.approved.spec, ledger.approved.store.root
    if not spec.output_bytes or ledger.drafted:
        return
    unfinished = len(ledger.state().waiting) / sum(cell.chunks for cell in spec.cells)
    needed = spec.output_bytes * (unfinished + 2)  # the chunks, the summary's working copy and the stored result
    if (free := shutil.disk_usage(root).free) < needed:
        raise ArtstoreError(
            f"The output will not fit: it takes {size(needed)} while it is made, and {root} has {size(free)} free",
            hint="Free some space (`artstore gc`), or ask for less in the recipe.",
        )
