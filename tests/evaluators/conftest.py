import pytest

from evaluators.engine import loading


@pytest.fixture(autouse=True)
def no_models_in_memory(monkeypatch):
    """Tiny models of one seed have one digest, so a test's hooks and batch sizes would reach the next test."""
    monkeypatch.setattr(loading, "_held", [])
