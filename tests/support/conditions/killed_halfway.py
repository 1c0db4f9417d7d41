"""As `sitecustomize`: the guardian is killed once it has itself sent SIGKILL as many times as KILLS says."""

import os
import signal
import sys

_kill, _left = os.kill, int(os.environ["KILLS"])


def _counting(call):
    def counting(pid, number):
        global _left
        _left -= number == signal.SIGKILL
        try:
            call(pid, number)
        finally:
            if not _left:
                _kill(os.getpid(), signal.SIGKILL)

    return counting


if "artifactstore.runs.guardian" in sys.orig_argv:
    os.kill, os.killpg = _counting(os.kill), _counting(os.killpg)
