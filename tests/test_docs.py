"""Follows each page of the manual as a reader would: offline, in order, from an empty folder.

A block marked `sh` or `python` is run, and one marked `file=NAME` is written to that file. One marked `text output`
must be what the block before it printed, apart from numbers, digests and what `…` leaves out. Any other is only for
reading.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from artifactstore.cli.dispatch import SECTIONS
from manifests.errors import ArtstoreError
from tests.support.cli import artstore

REPOSITORY = Path(__file__).parents[1]
DOCS = REPOSITORY / "docs"
PAGES = sorted([REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *DOCS.rglob("*.md")])
BLOCK = re.compile(r"^```(\w+)(?: (output)| file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
FIGURE = re.compile(r"SHA256:[\w+/]+|\b[0-9a-f]{12,}\b|(?<!exit )[-+]?\d(?:[\d.,]*\d)?(?:e[-+]\d+)?")
DEMO = re.compile(r"artstore demo --no-run (\S+) && cd \1\b.*\n")


def name_of(page):
    return page.relative_to(REPOSITORY).with_suffix("").as_posix()


def blocks(page):
    found = BLOCK.findall(page.read_text())
    return [
        (language, output, file, text)
        for language, output, file, text in found
        if output or file or language in RUNNERS
    ]


def without_figures(text):
    return " ".join(FIGURE.sub("#", text).split())


def is_shown(shown, printed):
    parts = [re.escape(part.strip()) for part in without_figures(shown).split("…")]
    return re.search(".*".join(parts), without_figures(printed))


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    return [((page.parent / file).resolve() if file else page.resolve(), anchor) for file, anchor in found]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Most pages start with this command, so it is run once and its folder is copied."""
    folder = tmp_path_factory.mktemp("demo")
    artstore("demo", "--no-run", str(folder))
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_a_pages_commands_run_and_print_what_it_shows(page, demo, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    printed = ""

    for language, output, file, text in blocks(page):
        if output:
            assert is_shown(text, printed), f"The page shows:\n{text}\nThe command printed:\n{printed}"
        elif file:
            Path(file).write_text(text)
        else:
            if start := DEMO.match(text):
                monkeypatch.chdir(shutil.copytree(demo, start[1]))
            done = subprocess.run([*RUNNERS[language], text[start.end() if start else 0 :]], text=True, **streams)
            printed = done.stdout
            assert done.returncode == 0, f"{text}\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(REPOSITORY / "README.md")}

    assert [name_of(page) for page in DOCS.rglob("*.md") if page.resolve() not in linked] == []


def test_every_command_is_in_the_reference():
    reference = (DOCS / "reference" / "commands.md").read_text()

    assert [name for names in SECTIONS.values() for name in names if f"| `{name}" not in reference] == []


def test_every_exit_code_is_explained_with_its_class():
    guide = (DOCS / "guides" / "errors.md").read_text()
    kinds = [kind for kind in ArtstoreError.__subclasses__() if "exit_code" in vars(kind)]

    assert [kind for kind in kinds if f"| {kind.exit_code} | `{kind.__name__}`" not in guide] == []
