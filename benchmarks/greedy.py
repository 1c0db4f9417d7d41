"""Greedy sampling on SmolLM2-135M in float32, after loading, beside CTranslate2, llama.cpp and `generate_batch`.

48 passages of 32 tokens each get 96 more, so no engine gains from a shared prefix or an early end. A peer's settings
are tried on a few new tokens, and the best is timed. llama.cpp's programs must be on the path.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.harness import THREADS, Line, Timing, peer_programs
from benchmarks.llama_cpp import smol_as_gguf
from benchmarks.sampling import Job, Sampled, Setting, passages
from benchmarks.scoring_inputs import CTRANSLATE2_LIBRARIES, SMOL, as_ctranslate2, downloaded

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 48, 32, 96
TRIAL_PROMPT_TOKENS, TRIAL_NEW_TOKENS = 4, 12  # in the same proportion

# A build with BLAS uses it for 32 tokens or more, and llama.cpp's own kernels for fewer.
_LLAMA_CPP = ("-no-kvu -ub 512", "-no-kvu -ub 24")


def run(work: Path, scale: int) -> Iterator[Line]:
    model = downloaded(SMOL)
    job = Job(model, passages(model, [PROMPT_TOKENS] * PROMPTS * scale), NEW_TOKENS)
    ours = job.ours()
    label = f"Greedy, SmolLM2-135M, {len(job.prompts)} prompts of {PROMPT_TOKENS} tokens, {NEW_TOKENS} new"
    peers = [("CTranslate2", ctranslate2, "3x"), ("llama.cpp", llama_cpp, ""), ("`generate_batch`", generate_batch, "")]
    for name, peer, target in peers:
        theirs = peer(job, work)
        job.require_equal(ours.answers, theirs.answers)
        yield Line(label, Timing(ours.seconds), name, Timing(theirs.seconds), target)


def ctranslate2(job: Job, work: Path) -> Sampled:
    programs, job = peer_programs("ctranslate2"), replace(job, converted=as_ctranslate2(job.model, work))
    python = {"python": programs / "python"}
    tries = [({"workers": workers}, python | env) for env in CTRANSLATE2_LIBRARIES.values() for workers in {1, THREADS}]
    return _at_its_best(job, work, "ctranslate2", tries)


def llama_cpp(job: Job, work: Path) -> Sampled:
    job = replace(job, converted=smol_as_gguf(work / "model.gguf"))
    return _at_its_best(job, work, "llama_cpp", [({"options": options}, {}) for options in _LLAMA_CPP])


def generate_batch(job: Job, work: Path) -> Sampled:
    return job.peer(work, "generate_batch", {"page_size": 32, "max_batch_tokens": 256})


def _at_its_best(job: Job, work: Path, engine: str, tries: Sequence[tuple[Setting, dict[str, Any]]]) -> Sampled:
    trial = replace(job, prompts=[prompt[:TRIAL_PROMPT_TOKENS] for prompt in job.prompts], cap=TRIAL_NEW_TOKENS)
    setting, process = min(tries, key=lambda each: trial.peer(work, engine, each[0], **each[1]).seconds)
    return job.peer(work, engine, setting, **process)
