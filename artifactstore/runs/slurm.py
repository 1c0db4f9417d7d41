"""Slurm: a job array of the same workers that run anywhere else. The store, not Slurm, knows what is done.

A job asks for the GPUs, cores, memory and time that the spec needs, within what its partition has. One that reaches its
time limit puts itself back in the queue.
"""

import logging
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.runs.ledger import Budget, open_ledger, resume
from artifactstore.store import records
from artifactstore.store.specs import JOB_NAME
from manifests.digest import short
from manifests.errors import ArtstoreError, BadInputError, DeadlineError
from manifests.run import Job

WARNING_SECONDS = 10  # Slurm looks twice a minute, so the warning comes up to 30 s earlier still
MARGIN_MINUTES = 3  # for that, and for starting and sealing
CORES_WITH_A_GPU, CORES_WITHOUT = 4, 8  # for each evaluator
WORKING_MEMORY = 4 * 2**30  # for each evaluator, besides half as much again as its weights

# For what we would ask, the options and variables by which a user asks instead. Some exclude each other in sbatch.
_OVERRIDDEN_BY = {
    "time": r"-t|--time(=|$)|SBATCH_TIMELIMIT",
    "cpus-per-task": r"-c|--cpus-per-",
    "mem": r"--mem(=|$|-per-)|SBATCH_MEM_PER_",
    "gpus-per-node": r"-G|--gpus|--gres(=|$)|SBATCH_GPUS|SBATCH_GRES$",
}
# The worker runs in the background, since a shell handles no signal while it waits for a command in the foreground.
_SCRIPT = """\
#!/bin/sh
trap 'warned=yes; kill -TERM $worker' USR1
{worker} &
worker=$!
wait $worker
code=$?
[ -n "$warned" ] || exit $code
wait $worker
code=$?
[ $code -ne {stopped} ] || scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_${{SLURM_ARRAY_TASK_ID}}"
exit $code
"""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlurmRequest:
    workers: int = 1
    partition: str | None = None
    gpus: str | None = None  # for each job, as sbatch takes it: "1" or "h100:8"
    account: str | None = None
    cpus: int | None = None  # for each job
    sbatch: Sequence[str] = ()  # any further options, as they are


@dataclass(frozen=True)
class Nodes:
    """The nodes of one kind in a partition."""

    count: int
    cores: int
    megabytes: int
    has_gpus: bool
    minutes: float  # the partition's limit


def submit(approved: ApprovedSpec, key_file: Path, request: SlurmRequest) -> Job:
    if not shutil.which("sbatch"):
        raise BadInputError(
            "There is no Slurm here (`sbatch` is not on PATH), so nothing was run",
            hint="Submit from a login node, or leave out --slurm to run on this machine.",
        )
    nodes = _nodes(request)
    command = ["sbatch", "--parsable", *sbatch_options(approved, request, nodes)]
    gpus, are_ours = _gpus(approved, request, nodes), request.gpus or not _is_overridden("gpus-per-node", request)
    if approved.spec.can_use_gpu and are_ours and not gpus:
        _log.warning("These jobs ask for no GPU, so they run on the CPU.")
    script = _script(approved, key_file, gpus if are_ours else 0)
    approved.store.open_log(f"{approved.paths.jobs}/.folder").close()  # Slurm does not make its output's folder
    resume(approved)
    job = Job(_slurm(command, script).strip().partition(";")[0], request.workers)
    records.create(approved.store, f"{approved.paths.jobs}/{job.id}.json", job)
    return job


def sbatch_options(approved: ApprovedSpec, request: SlurmRequest, nodes: Sequence[Nodes]) -> list[str]:
    gpus = _gpus(approved, request, nodes)
    needs = _needs(approved, request, [each for each in nodes if each.has_gpus or not gpus] or nodes, gpus)
    options = {
        "job-name": f"artstore-{short(approved.document.digest)}",
        "array": f"0-{request.workers - 1}",
        "nodes": 1,
        "signal": f"B:USR1@{WARNING_SECONDS}",
        "output": str(approved.store.root / approved.paths.jobs).replace("%", "%%") + "/%A_%a.log",
        "open-mode": "append",
        "partition": request.partition,
        "account": request.account,
        **{option: value for option, value in needs.items() if not _is_overridden(option, request)},
    }
    chosen = {"cpus-per-task": request.cpus, "gpus-per-node": request.gpus}
    options |= {option: value for option, value in chosen.items() if value}
    return [*(f"--{option}={value}" for option, value in options.items() if value), "--requeue", *request.sbatch]


def _gpus(approved: ApprovedSpec, request: SlurmRequest, nodes: Sequence[Nodes]) -> int:
    """For each job. A spec for any device gets GPUs where the partition has some, unless its run began without."""
    spec, ledger = approved.spec, open_ledger(approved)
    if request.gpus:
        if not (counts := re.findall(r"(?:^|:)(\d+)(?=,|$)", request.gpus)) or spec.limits.device == "cpu":
            raise BadInputError(
                f"--gpus {request.gpus} cannot be used", 'Write it like 1 or h100:8, with no device = "cpu".'
            )
        return sum(map(int, counts))
    began_on_cpu = ledger is not None and ledger.environment.device.startswith("cpu")
    would_help = spec.can_use_gpu and not began_on_cpu and any(each.has_gpus for each in nodes)
    return spec.limits.gpus if spec.limits.needs_gpu or would_help else 0


def _needs(approved: ApprovedSpec, request: SlurmRequest, nodes: Sequence[Nodes], gpus: int) -> dict[str, object]:
    """By sbatch's option. A job that asked for more than any node has would wait for ever."""
    spec, name = approved.spec, short(approved.document.digest)
    if not (left := Budget(approved).left() / spec.limits.gpus):
        raise DeadlineError(f"The budget of spec {name} is spent", f"To grant more: artstore approve {name} --again")
    # Twice a fair share lets the rest finish if half the jobs are lost, without asking each for the whole budget.
    minutes = math.ceil(min(left, 2 * left / request.workers) / 60) + MARGIN_MINUTES
    evaluators = max(gpus // spec.limits.gpus, 1)
    cores = evaluators * (CORES_WITH_A_GPU if gpus else CORES_WITHOUT)
    side_by_side = sum(each.count * each.cores for each in nodes) // request.workers
    megabytes = evaluators * (spec.memory_bytes * 3 // 2 + WORKING_MEMORY) >> 20
    largest = max(each.megabytes for each in nodes)
    return {
        "time": min(minutes, *(each.minutes for each in nodes)),
        "cpus-per-task": max(min(cores, side_by_side, max(each.cores for each in nodes)), 1),
        "mem": f"{min(megabytes, largest)}M" if largest > 1 else None,  # 1 is Slurm's word for "not configured"
        "gpus-per-node": gpus,
    }


def _is_overridden(option: str, request: SlurmRequest) -> bool:
    return any(re.match(_OVERRIDDEN_BY[option], word) for word in (*request.sbatch, *os.environ))


def _nodes(request: SlurmRequest) -> list[Nodes]:
    """Of the partition that the jobs will go to."""
    passed = re.search(r"(?:^|\n)(?:--partition[=\n]|-p\n?)(.+)", "\n".join(request.sbatch))
    named = (passed and passed[1]) or request.partition or os.environ.get("SBATCH_PARTITION")
    listing = _slurm(["sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%m|%G|%l"])
    nodes = [
        Nodes(int(count), int(cores), int(memory), "gpu" in resources, _minutes(limit))
        for partition, count, cores, memory, resources, limit in (line.split("|") for line in listing.splitlines())
        if int(count) and (partition.rstrip("*") in named.split(",") if named else partition.endswith("*"))
    ]
    if not nodes:
        problem = f"Invalid partition: {named} has no nodes" if named else "This cluster has no default partition"
        raise ArtstoreError(problem, hint="Name one from `sinfo` with --partition.")
    return nodes


def _minutes(limit: str) -> float:
    """Of a time as sinfo prints it: [[days-]hours:]minutes:seconds, or a word for no limit."""
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)):
        return math.inf
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return (days * 24 + hours) * 60 + minutes


def queued_jobs(approved: ApprovedSpec) -> dict[str, str]:
    """The state of each of this approval's jobs that Slurm still holds, if Slurm can be asked from here."""
    ours = {name.removesuffix(".json") for name in records.names(approved.store, approved.paths.jobs, JOB_NAME)}
    if not ours or not shutil.which("squeue"):
        return {}
    # By name as well as by id, since another cluster may have given the same id to somebody else's job.
    name = f"--name=artstore-{short(approved.document.digest)}"
    listing = _slurm(["squeue", "--noheader", "--array", "--format=%F %i %T", name])
    return {task: state.lower() for job, task, state in map(str.split, listing.splitlines()) if job in ours}


def cancel_jobs(approved: ApprovedSpec) -> None:
    if jobs := queued_jobs(approved):
        _slurm(["scancel", *jobs])


def job_logs(approved: ApprovedSpec) -> list[Path]:
    return sorted((approved.store.root / approved.paths.jobs).glob("*.log"))


def _script(approved: ApprovedSpec, key_file: Path, gpus: int) -> str:
    worker = [sys.executable, "-P", "-m", "artifactstore", "eval", "--worker", approved.document.digest]
    worker += [f"--store={approved.store.root}", f"--key={key_file}"]
    if gpus:  # so that a job which finds none fails, and does not pin the run to the CPU
        worker.append(f"--devices={','.join(map(str, range(gpus)))}")
    return _SCRIPT.format(worker=shlex.join(worker), stopped=128 + signal.SIGTERM)


def _slurm(command: list[str], script: str = "") -> str:
    try:
        return subprocess.run(command, input=script, capture_output=True, text=True, check=True, timeout=60).stdout
    except subprocess.SubprocessError as error:
        said = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else "no answer in a minute"
        raise ArtstoreError(
            f"{command[0]} failed: {said}", hint="Check `sinfo`, the partition and the account."
        ) from None
