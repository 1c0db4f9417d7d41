"""Runs the real `artstore` command in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

ARTSTORE = str(Path(sys.executable).with_name("artstore"))


def artstore(*arguments, code=0, **options):
    """Run a command, and check its exit code and that it printed no traceback."""
    options = {"stdin": subprocess.DEVNULL, "timeout": 300} | options
    done = subprocess.run([ARTSTORE, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def artstore_json(*arguments, **options):
    return json.loads(artstore(*arguments, "--json", **options).stdout)
