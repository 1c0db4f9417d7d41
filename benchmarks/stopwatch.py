"""`stopwatch.py FILE COMMAND…` writes the command's seconds and peak memory to FILE.

It is a small process of its own, because a child's peak memory starts at the size of the process that forked it.
"""

import os
import sys
import time

file, *command = sys.argv[1:]
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(file, "w") as figures:
    print(time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), file=figures)
sys.exit(bool(status))
