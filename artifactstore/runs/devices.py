"""The devices that a worker may use. A GPU is tried before it claims or pins anything, and again after a failure.

A fault of a GPU is never a fault of the work: that GPU is retired, and the others go on.
"""

import glob
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import msgspec

from artifactstore.machine import available_memory, cores, half_precision_units
from artifactstore.text import count
from manifests.errors import ArtstoreError, BadInputError
from manifests.spec import Spec

_TRIAL = Path(__file__).with_name("gpu_trial.py")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_USE_THE_CPU = "To run on the CPU instead, add --jobs 1."
# What CUDA and HIP say of the hardware or the driver, as opposed to the code, which asserts or reads out of bounds.
_DEVICE_FAULT = re.compile(
    r"\b(?:CUDA|HIP)\b[^\n]{0,40}(?:error|failed)[^\n]*"
    r"(?:\bECC\b|NVLink|busy or unavailable|driver|unspecified launch failure|unknown error|launch timed out|"
    r"initialization error|-capable device|hardware|system not yet initialized)[^\n]*",
    re.IGNORECASE,
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    """What one evaluator gets to itself."""

    label: str
    kind: str  # as the environment pins it
    memory: int
    variables: dict[str, str]  # that hide all other devices from it, and give it its share of the cores
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them


@dataclass(frozen=True)
class DeviceRequest:
    gpus: Sequence[int] | None = None  # numbered as CUDA numbers the visible ones; None for all
    jobs: int | None = None  # this many evaluators on the CPU

    def __post_init__(self) -> None:
        if self.jobs is not None and not (isinstance(self.jobs, Integral) and self.jobs >= 1):
            raise BadInputError(f"`jobs` is {self.jobs!r}", hint="Give the number of evaluators, from 1.")
        is_numbers = isinstance(self.gpus, Collection) and all(isinstance(each, Integral) for each in self.gpus)
        if self.gpus is not None and not is_numbers:
            raise BadInputError(f"`devices` is {self.gpus!r}", hint="Give a list of GPU numbers, such as [0, 1].")


class _Gpu(msgspec.Struct, frozen=True):
    """A line from `gpu_trial.py`."""

    variable: str
    entry: str
    name: str = ""
    free: int = 0
    fault: str = ""


def choose_devices(request: DeviceRequest, spec: Spec) -> list[Device]:
    limits = spec.limits
    if request.gpus is not None and limits.device == "cpu":
        raise BadInputError('The spec says device = "cpu", and --devices names GPUs', hint="Use --jobs instead.")
    if request.jobs and limits.needs_gpu:
        raise BadInputError("The spec needs a GPU, and --jobs runs on the CPU", hint="Use --devices instead.")
    insists = limits.needs_gpu or request.gpus is not None
    if request.jobs or not (insists or (spec.can_use_gpu and has_signs_of_a_gpu())):
        return _cpu_jobs(request.jobs or 1, spec)
    visible = _try_gpus()
    if not visible and not insists:
        _log.warning("This runs on the CPU, since torch finds no GPU. Check its build and CUDA_VISIBLE_DEVICES.")
        return _cpu_jobs(1, spec)
    sound = _sound(_chosen(visible, request.gpus), spec)
    starts = range(0, len(sound) - limits.gpus + 1, limits.gpus)
    return [_gpu_group(sound[start : start + limits.gpus], _threads(len(starts))) for start in starts]


def fault_in(error: BaseException) -> str | None:
    """What an evaluator's error says of the GPU itself, under whatever other errors were raised over it."""
    cause: BaseException | None = error
    while cause:
        if found := _DEVICE_FAULT.search(str(cause)):
            return found[0]
        cause = cause.__cause__ or cause.__context__
    return None


def fault_of(device: Device) -> str | None:
    """Try it again. Its evaluator must have ended, or the GPU may seem busy."""
    return next((gpu.fault for gpu in _try_gpus(device.gpus) if gpu.fault), None)


def has_signs_of_a_gpu() -> bool:
    """Spares a machine that has none the seconds that torch takes to load."""
    named = [os.environ[variable] for variable in _VISIBLE if variable in os.environ]
    if named:
        return not {"", "-1"}.intersection(named)
    device_files = (file for pattern in ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg") for file in glob.glob(pattern))
    return any(device_files) or bool(shutil.which("nvidia-smi"))


def _try_gpus(entries: Sequence[str] = ()) -> list[_Gpu]:
    done = subprocess.run([sys.executable, "-P", _TRIAL, *entries], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ArtstoreError(f"torch could not look for GPUs: {said}", f"Reinstall torch or the driver. {_USE_THE_CPU}")
    lines = (line for line in done.stdout.splitlines() if line.startswith(b'{"variable"'))  # drivers print too
    return [msgspec.json.decode(line, type=_Gpu) for line in lines]


def _chosen(visible: Sequence[_Gpu], numbers: Sequence[int] | None) -> dict[int, _Gpu]:
    if missing := sorted(set(numbers or ()) - set(range(len(visible)))):
        raise BadInputError(
            f"There is no GPU {missing[0]}: this worker can use {count(len(visible), 'GPU')}",
            hint="--devices counts from 0, within CUDA_VISIBLE_DEVICES, and needs a build of torch for the GPU.",
        )
    return {number: visible[number] for number in (range(len(visible)) if numbers is None else numbers)}


def _sound(gpus: dict[int, _Gpu], spec: Spec) -> list[tuple[int, _Gpu]]:
    """Where all have failed, the CPU does not take over: it would pin the run, and shut out other machines' GPUs."""
    sound = [(number, gpu) for number, gpu in gpus.items() if not gpu.fault]
    faults = [f"cuda:{number} failed its trial: {gpu.fault}" for number, gpu in gpus.items() if gpu.fault]
    if len(sound) < spec.limits.gpus:
        problem = (
            f"The spec needs {count(spec.limits.gpus, 'GPU')} for each evaluator, and this worker has {len(sound)}"
        )
        step = "Free or repair the GPU" if faults else "Check the build of torch and CUDA_VISIBLE_DEVICES"
        hint = f"{step}, or use another machine. Nothing was spent. {'' if spec.limits.needs_gpu else _USE_THE_CPU}"
        raise ArtstoreError("\n".join([problem, *faults]), hint.strip())
    for fault in faults:
        _log.warning("%s. The other GPUs go on.", fault.rstrip("."))
    return sound


def _gpu_group(gpus: Sequence[tuple[int, _Gpu]], threads: dict[str, str]) -> Device:
    entries = tuple(gpu.entry for _, gpu in gpus)
    return Device(
        label="cuda:" + ",".join(str(number) for number, _ in gpus),
        kind=" + ".join(sorted({gpu.name for _, gpu in gpus})),
        memory=sum(gpu.free for _, gpu in gpus),
        variables={gpus[0][1].variable: ",".join(entries)} | threads,
        gpus=entries,
    )


def _cpu_jobs(jobs: int, spec: Spec) -> list[Device]:
    kind = [platform.machine()]
    if set(spec.dtypes.values()) - {"float32"}:  # processors round half precision in ways of their own
        kind += half_precision_units()
    return [Device("cpu", f"cpu ({', '.join(kind)})", available_memory() // jobs, cpu_variables(jobs))] * jobs


def cpu_variables(jobs: int) -> dict[str, str]:
    # With huge pages for glibc's heap, a model loads in two thirds of the time. The user's own tunables win.
    tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))
    return {"CUDA_VISIBLE_DEVICES": "", "GLIBC_TUNABLES": tunables} | _threads(jobs)


def _threads(evaluators: int) -> dict[str, str]:
    """torch would start a thread for every core of the machine, in each evaluator."""
    share = max(1, cores() // evaluators)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if share >= (os.cpu_count() or 1) or (asked.isdecimal() and int(asked) <= share):
        return {}
    return {"OMP_NUM_THREADS": str(share)}
