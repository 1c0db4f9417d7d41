"""Runs the commands in the docs.

Each page's blocks run in order, offline, in one fresh folder that starts with the demo's models and text. A block
marked `sh` or `python` is run, one marked `file=NAME` is written to that file, and any other is only for reading.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from artifactstore.cli.dispatch import SECTIONS

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted([REPOSITORY / "README.md", *(REPOSITORY / "docs").rglob("*.md")])
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def blocks(page):
    return [
        (language, file, text)
        for language, file, text in BLOCK.findall(page.read_text())
        if file or language in RUNNERS
    ]


@pytest.fixture(scope="session")
def demo_inputs(tmp_path_factory):
    from artifactstore.cli.demo_inputs import make_inputs

    folder = tmp_path_factory.mktemp("demo")
    make_inputs(folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.stem)
def test_a_pages_commands_run(page, demo_inputs, tmp_path, monkeypatch):
    shutil.copytree(demo_inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    for language, file, text in blocks(page):
        if file:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).write_text(text)
        else:
            done = subprocess.run([*RUNNERS[language], text], stdin=subprocess.DEVNULL, capture_output=True, text=True)
            assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text()))

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_command_is_in_the_reference():
    reference = (REPOSITORY / "docs" / "reference" / "commands.md").read_text()

    assert [name for names in SECTIONS.values() for name in names if f"| `{name}" not in reference] == []
