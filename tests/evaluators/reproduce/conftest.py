import pytest

from tests.support.tiny_models import save_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder / name, "llama", seed) for seed, name in enumerate(("baseline", "candidate"))}
