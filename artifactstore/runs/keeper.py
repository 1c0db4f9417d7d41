"""The keeper: leads the evaluator's process group, and kills the tree when its deadline passes or its pipe closes.

The guardian keeps writing a later deadline, on this machine's monotonic clock, to the keeper's standard input. So the
tree dies when the guardian is killed or frozen. This file is run by path and touches no store, so nothing can block it.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

LAPSED = 125
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL = 0.02


def adopt_orphans() -> None:
    """Keep a descendant in our tree even if it leaves the process group and its parent exits."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def signal_descendants(pid: int, number: signal.Signals) -> None:
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)


def kill_tree(keeper: int) -> None:
    """For a guardian. The keeper dies last, so that it finishes the job if the guardian is killed halfway."""
    _kill_all(lambda: [process for process in _descendants() if process.pid != keeper and _is_alive(process)])
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper, signal.SIGKILL)
    kill_descendants()


def kill_descendants() -> None:
    _kill_all(_descendants)


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE  # a frozen keeper reaps nothing
    return False


def _kill_all(listing: Callable[[], list[psutil.Process]]) -> None:
    """Repeats, because a process may fork while the tree is being listed."""
    give_up = time.monotonic() + 10  # a process stuck in a driver call dies only when that returns
    while (tree := listing()) and time.monotonic() < give_up:
        for process in tree:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.005)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _keep(evaluator: subprocess.Popen[bytes], deadline: float) -> int:
    while evaluator.poll() is None:
        if select.select([sys.stdin], [], [], _POLL)[0]:
            deadlines = os.read(sys.stdin.fileno(), 2**20).split()
            deadline = float(deadlines[-1]) if deadlines else 0.0
        if time.monotonic() >= deadline:
            return LAPSED
    return evaluator.returncode if evaluator.returncode >= 0 else 128 - evaluator.returncode


def _main(deadline: str, events: str, *command: str) -> int:
    adopt_orphans()
    # It inherits only the pipes that the guardian passed on for it.
    evaluator = subprocess.Popen([*command, events], stdin=subprocess.DEVNULL, close_fds=False)
    for forwarded in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(forwarded, lambda number, frame: evaluator.send_signal(number))
    try:
        code = _keep(evaluator, float(deadline))
    finally:
        kill_descendants()
    if code == LAPSED:
        os.killpg(0, signal.SIGKILL)  # where orphans cannot be adopted, the group is the only hold on them
    return code


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
