"""Provenance names the commit of the recipe's folder, which moves no spec and runs nothing of the repository's."""

import os
import subprocess
from pathlib import Path

import pytest

from artifactstore.recipes.git import git_state
from manifests.run import GitState

RECIPE = Path("artstore.toml")


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def commit(lab):
    lab.write_recipe()
    Path("train.py").write_text("steps = 1\n")
    git("init")
    assert git_state(Path(), RECIPE) is None
    git("add", "artstore.toml", "train.py")
    git("commit", "-m", "Start")
    return git("rev-parse", "HEAD")


def test_the_commit_is_signed_with_the_result_and_is_no_part_of_the_spec(lab, commit):
    git("remote", "add", "origin", "https://someone:secret@example.org/lab.git")
    first = lab.store.prepare(RECIPE).document
    assert lab.store.show(first.digest).git == GitState(commit, clean=True)

    Path("train.py").write_text("steps = 2\n")
    assert lab.store.prepare(RECIPE).document == first
    lab.store.approve(first)
    lab.store.eval(first)

    (step,) = (each for each in lab.store.audit(first).steps if each.name == "provenance")
    assert step.details[-1] == f"prepared at the git commit {commit}, with uncommitted changes"
    assert lab.store.show(first.digest).git == GitState(commit, clean=False)


def test_a_recipe_that_was_never_committed_is_not_clean(commit):
    Path("new.toml").touch()

    assert git_state(Path(), Path("new.toml")) == GitState(commit, clean=False)
    assert git_state(Path("baseline"), None) == GitState(commit, clean=True)


def test_nothing_that_the_repository_names_is_run(commit, tmp_path):
    for script in (tmp_path / "script", tmp_path / ".git/hooks/post-index-change"):
        script.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\ncat\n")
        script.chmod(0o755)
    Path("included").write_text(f'[filter "a=b.c"]\nclean = {tmp_path}/script\nrequired = true\n')
    Path(".git/info/attributes").write_text("*.py filter=a=b.c\n*.toml filter=other\n")
    git("config", "include.path", "../included")
    git("config", "filter.other.clean", f"{tmp_path}/script")
    git("config", "core.fsmonitor", f"{tmp_path}/script")
    for file in ("train.py", RECIPE):
        os.utime(file, (1, 1))  # so that git must read it

    assert git_state(Path(), RECIPE) == GitState(commit, clean=True) and not Path("ran").exists()
    subprocess.run(["git", "status"], stdin=subprocess.DEVNULL, capture_output=True)
    assert Path("ran").exists()


def test_without_git_there_is_no_commit(commit, monkeypatch):
    monkeypatch.setenv("PATH", "")

    assert git_state(Path(), RECIPE) is None
