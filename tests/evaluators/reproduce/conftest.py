from functools import cache

import pytest

from artifactstore.recipes import prepare
from artifactstore.reproduce import own_spec
from artifactstore.specs.code import evaluator_source
from tests.support.tiny_models import save_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder / name, "llama", seed) for seed, name in enumerate(("baseline", "candidate"))}


@pytest.fixture(autouse=True)
def sources_read_once(monkeypatch, read=cache(evaluator_source)):  # noqa: B008
    """No test here edits an evaluator, and reading its source would be most of their time."""
    for module in (prepare, own_spec):
        monkeypatch.setattr(module, "evaluator_source", read)
