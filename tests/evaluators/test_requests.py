"""Requests are tokenised and scored as lm-eval's own model class does it."""

from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from artifactstore.slices.tokenizer import Tokenizers
from artifactstore.token_table import from_table, to_table
from evaluators.engine.loading import load_models
from evaluators.likelihoods import score_requests
from evaluators.requests import encode_requests, requests_line
from manifests.errors import BadInputError
from manifests.rows import Row
from tests.support.tiny_models import END, SENTENCES, model_files, save_model, tiny_tokenizer

CONTEXT = 48
QUESTIONS = [
    [("Question: what is two and three? Answer:", choice) for choice in (" five", " A", " B", " the old mill")],
    [("The river runs  \n", "past"), ("The river ran ", "past")],
    [("", "hello world"), ("", f"{END}hello"), ("the", " world")],
    [(f"{END}The riv", "er runs past the")],
    [(" ".join(SENTENCES), " north"), (" ".join(SENTENCES), " stone bridge")],
]


@pytest.fixture(params=[False, True], ids=["plain", "adds a start token"])
def folder(request, tmp_path):
    tokenizer = tiny_tokenizer()
    if request.param:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
    tokenizer.save_pretrained(save_model(tmp_path / "model", "llama", tokenizer_size=None))
    return tmp_path / "model"


def test_likelihoods_equal_those_of_lm_eval(folder):
    from lm_eval.models.huggingface import HFLM

    files = model_files(folder)
    tokenizer, (model,) = Tokenizers().of(files), load_models([files], "float32", "cpu")
    lines = [requests_line(n, Row(str(n)), encode_requests(tokenizer, pairs)) for n, pairs in enumerate(QUESTIONS)]
    progress = []

    found = score_requests(model, from_table(to_table(lines)), CONTEXT, progress.append)

    peer = HFLM(str(folder), device="cpu", dtype="float32", max_length=CONTEXT)
    expected = peer.loglikelihood([SimpleNamespace(args=pair) for pairs in QUESTIONS for pair in pairs])
    assert np.concatenate(found.logprobs) == pytest.approx([logprob for logprob, _ in expected], abs=1e-4)
    assert np.concatenate(found.is_greedy).tolist() == [is_greedy for _, is_greedy in expected]
    assert [len(each) for each in found.logprobs] == [len(pairs) for pairs in QUESTIONS]
    assert len(lines[-1].tokens) > CONTEXT
    assert sum(progress) == sum(len(line.tokens) for line in lines)


def test_a_continuation_without_a_token_is_refused(folder):
    requests = encode_requests(Tokenizers().of(model_files(folder)), [("hello", " world"), ("hello", "")])

    with pytest.raises(BadInputError, match="row q1 has a continuation with no token"):
        requests_line(0, Row("q1"), requests)
