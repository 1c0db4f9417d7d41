"""A folder with toy models, rows and a recipe, and the toy evaluator installed the way a user's own would be."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from artifactstore import Store
from tests.support.cli import ARTSTORE
from tests.support.weights import write_checkpoint


@dataclass(frozen=True)
class Traced:
    kind: str
    model: str
    row: str
    pid: str
    gpus: str


def wait_for(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.02)
    return found


class Lab:
    def __init__(self, folder, monkeypatch):
        self.folder, self.plugin, self._trace = folder, folder / "plugins" / "toy.py", folder / "trace"
        package = self.plugin.parent / "toy-1.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
        (package / "entry_points.txt").write_text("[artstore.evaluators]\ntoy = toy\n")
        shutil.copy(Path(__file__).with_name("toy_evaluator.py"), self.plugin)
        self._trace.touch()
        sys.modules.pop("toy", None)  # an earlier test's copy
        monkeypatch.syspath_prepend(self.plugin.parent)
        monkeypatch.setenv("PYTHONPATH", str(self.plugin.parent), prepend=os.pathsep)
        monkeypatch.setenv("TOY_TRACE", str(self._trace))
        self._monkeypatch = monkeypatch
        self.inject("no_pandas", "pandas")
        self.store = Store(folder / ".artstore")

    def write_recipe(self, *, models=("baseline", "candidate"), rows=4, name="artstore", **sections):
        """Sections such as `params`, `limits` and `gate` are given as dicts."""
        for seed, model in enumerate(models):
            write_checkpoint(self.folder / model, seed)
        lines = (json.dumps({"id": f"r{row}", "tokens": [1, row % 60, row // 60]}) + "\n" for row in range(rows))
        (self.folder / "rows.jsonl").write_text("".join(lines))
        tables = {"models": {model: model for model in models}, "slices.rows": {"source": "rows.jsonl"}}
        text = 'evaluator = "toy"\n'
        for title, table in (tables | {key.replace("_", "."): value for key, value in sections.items()}).items():
            text += f"[{title}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        (self.folder / f"{name}.toml").write_text(text)
        return self.folder / f"{name}.toml"

    def inject(self, condition, module):
        """Have every process that starts from now on find a file of `conditions/` as this module."""
        (folder := self.plugin.parent / condition).mkdir()
        shutil.copy(Path(__file__).with_name("conditions") / f"{condition}.py", folder / f"{module}.py")
        self._monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def prepare(self, **recipe):
        return self.store.prepare(self.write_recipe(**recipe)).document

    def approved(self, **recipe):
        document = self.prepare(**recipe)
        self.store.approve(document)
        return document

    def traced(self, kind="chunk"):
        lines = (Traced(*line.split()) for line in self._trace.read_text().splitlines())
        return [line for line in lines if line.kind == kind]

    def start(self, *arguments, **options):
        """Start a command in the background."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([ARTSTORE, *map(str, arguments)], text=True, **streams, **options)

    def processes(self, containing=""):
        """Every living process that this lab has led to, whoever its parent now is."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.pid != os.getpid() and process.environ().get("TOY_TRACE") == str(self._trace)
                if ours and process.status() != psutil.STATUS_ZOMBIE and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def guardians(self):
        return self.processes("runs.guardian")

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
