import os
from pathlib import Path

from tests.support.cli import artstore, artstore_json


def test_the_demo_shows_the_longer_run_winning_and_leaves_the_users_store_and_key_alone(store, monkeypatch):
    monkeypatch.setenv("ARTSTORE_DIR", str(store.root))
    monkeypatch.setenv("ARTSTORE_KEY", str(Path("mine.key").absolute()))
    before = sorted(store.root.rglob("*"))

    result = artstore_json("demo", "first-run")

    (comparison,) = result["comparisons"]
    assert comparison["ci95"][1] < -0.2
    assert sorted(store.root.rglob("*")) == before
    assert sorted(os.listdir()) == [".artstore", "first-run"]
    assert not os.listdir(os.environ["XDG_CONFIG_HOME"])


def test_the_demo_writes_into_no_folder_that_is_in_use():
    Path("artstore.toml").write_text("mine")

    assert "already in use" in artstore("demo", ".", code=2).stderr
    assert os.listdir() == ["artstore.toml"]
