from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

from tests.support.binding import bind_one

pytestmark = pytest.mark.real


@pytest.mark.parametrize("repository", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_a_public_model_has_the_parameter_count_that_transformers_gives(store, repository):
    weights = try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{repository} is not in the Hub cache")
    folder = Path(weights).parent

    assert bind_one(store, folder).parameters == AutoModelForCausalLM.from_pretrained(folder).num_parameters()
