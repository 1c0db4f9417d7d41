"""An evaluator's process that imports torch while `compare` still plans and asks, since that is most of a short run.

It starts under a guardian and a keeper like any other. Until the guardian has checked the approval and paid, it knows
of no store and no spec, sees no GPU and imports only libraries. If it is not needed, it ends with its caller.
"""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from artifactstore.runs.devices import DeviceRequest, cpu_variables, has_signs_of_a_gpu
from artifactstore.runs.messages import LaunchArgs, command

EARLY = "early"  # in place of a process's launch arguments, which then come through a pipe
LONGEST_WAIT = 600.0  # so that a question left unanswered holds no memory for long

_LIBRARIES = ("transformers.modeling_utils", "transformers.modeling_layers", "transformers.models.auto.modeling_auto")

Process = subprocess.Popen[bytes]

_waiting: ContextVar[list[tuple[Mapping[str, str], Process]] | None] = ContextVar("waiting", default=None)


@contextmanager
def head_start(request: DeviceRequest) -> Iterator[Callable[[], None]]:
    """Gives a function that starts the process. A run on the CPU within this block takes it over."""

    def start() -> None:
        if request.jobs or (request.gpus is None and not has_signs_of_a_gpu()):
            variables = cpu_variables(request.jobs or 1)
            waiting.append((variables, _start(EARLY, variables)))

    waiting: list[tuple[Mapping[str, str], Process]] = []
    token = _waiting.set(waiting)
    try:
        yield start
    finally:
        _waiting.reset(token)
        for _, process in waiting:
            process.communicate()  # which closes its pipe, and so ends it


def start_guardian(args: LaunchArgs, variables: Mapping[str, str]) -> Process:
    """The one that has a head start on this kind of device, or else a new one."""
    waiting = _waiting.get()
    if waiting and waiting[-1][0] == variables and waiting[-1][1].poll() is None:
        process = waiting.pop()[1]
        assert process.stdin
        with suppress(BrokenPipeError):  # then its attempt is lost, like any other
            os.write(process.stdin.fileno(), args.text.encode() + b"\n")
        return process
    return _start(args.text, variables)


def _start(argument: str, variables: Mapping[str, str]) -> Process:
    return subprocess.Popen(
        command("guardian", argument),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **variables},
        start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops the rest in order
    )


def read_line(pipe: int) -> str:
    """Empty if the pipe closes first. What follows the line is lost, which can only be heartbeats."""
    data = b""
    while b"\n" not in data:
        if not (block := os.read(pipe, 65_536)):
            return ""
        data += block
    return data.partition(b"\n")[0].decode()


def launch_line(args: LaunchArgs, log: str) -> bytes:
    return json.dumps([args.text, log]).encode() + b"\n"


def import_and_wait(pipe: int) -> str:
    """In the evaluator's process: its launch arguments, once they come. From then on it prints to its attempt's log."""
    for name in _LIBRARIES:
        with suppress(Exception):  # the evaluator will meet the same error, where it is logged
            importlib.import_module(name)
    if not (line := read_line(pipe)):
        os._exit(0)
    os.close(pipe)
    argument, log = json.loads(line)
    with open(log, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    return str(argument)
