"""Runs the real `artstore` command in a process of its own or, where there are very many, in this one."""

import io
import json
import os
import pty
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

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


def on_a_terminal(*arguments, typed=""):
    """The exit code, and all that the terminal was sent."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen([ARTSTORE, *arguments], stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    os.write(ours, typed.encode())
    shown = b""
    with suppress(OSError):  # Linux's way to say that the other end has closed
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    return process.wait(), shown.decode()


class Done(NamedTuple):
    code: int
    output: str
    error: str


def in_this_process(*arguments):
    """What would be a traceback is raised."""
    from artifactstore.cli import dispatch
    from artifactstore.cli.app import App

    app, output = App(), io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(io.StringIO()):
            code = dispatch.cli.main(list(map(str, arguments)), "artstore", obj=app, standalone_mode=False)
    except Exception as error:
        if not (failure := dispatch._explain(error, app)):
            raise
        return Done(failure[2], output.getvalue(), f"{failure[0]}. {failure[1]}")
    return Done(code or 0, output.getvalue(), "")
