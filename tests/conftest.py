"""Every test gets a folder, a configuration and a key of its own, and never sees the user's."""

import gc
import os
import signal

import pytest
from hypothesis import settings

from artifactstore.machine import cores

# Tests run side by side, where OpenMP's spinning threads would only slow each other down.
os.environ["OMP_NUM_THREADS"] = "1"
# A suite that a shell started in the background would hand down an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
# As the command does: each full collection searches all that torch and transformers have made.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """One more than the cores, since the tests of deadlines and of Slurm mostly wait."""
    return cores() + 1


def pytest_collection_finish():
    """As the evaluator's process does once it has its imports."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
    for name in ("ARTSTORE_DIR", "ARTSTORE_KEY", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def store(tmp_path):
    """The store that the command line finds from the test's folder."""
    from artifactstore import Store

    return Store(tmp_path / ".artstore")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    from tests.support.lab import Lab

    lab = Lab(tmp_path, monkeypatch)
    yield lab
    lab.kill_all()
