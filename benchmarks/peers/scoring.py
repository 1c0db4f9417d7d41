"""Scores the jobs in a file with lm-eval or a plain loop, in the peers' environment, at each one's best batch size.

Loading and tokenising are left out of the time, as they are of ours.
"""

import functools
import json
import sys
import time
from pathlib import Path

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM


def lm_eval(job):
    named = {key: job[key] for key in ("tokenizer", "dtype", "device")}
    model = HFLM(job["model"], **named, max_length=job["context"], add_bos_token=False, softmax_dtype="float32")
    model.tok_encode = functools.cache(model.tok_encode)
    pages = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in job.get("texts", [])]
    for page in pages:
        model.tok_encode(page.args[0])
    pairs = [(None, ids[:start], ids[start:end]) for ids, start, end in job["rows"]]
    model._loglikelihood_tokens([(None, [1] * 18, [2] * 18)], disable_tqdm=True)  # touches the weights once

    def score(batch_size):
        model.batch_size_per_gpu = batch_size
        if pages:
            return [-total for total in model.loglikelihood_rolling(pages, disable_tqdm=True)]
        return [-total for total, _ in model._loglikelihood_tokens(pairs, disable_tqdm=True)]

    return score


def loop(job):
    """Batches in file order, with whole logits."""
    device = job["device"]
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"]).to(device)
    rows = [torch.tensor(ids) for ids, _, _ in job["rows"]]

    @torch.inference_mode()
    def losses(batch):
        ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100).to(device)
        logits = model(ids[:, :-1].clamp(min=0), use_cache=False).logits
        each = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        return each.view(len(batch), -1).sum(1)

    losses([rows[0][:36]])
    return lambda size: torch.cat([losses(rows[start : start + size]) for start in range(0, len(rows), size)]).tolist()


def best(job):
    score, tries = {"lm-eval": lm_eval, "loop": loop}[job["peer"]](job), []
    weights = torch.cuda.memory_allocated()
    for batch_size in job["batch_sizes"]:
        if job["device"] == "cuda":
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        found = {"losses": score(batch_size), "seconds": time.perf_counter() - began, "batch_size": batch_size}
        tries.append(found | {"peak_bytes": torch.cuda.max_memory_allocated() - weights})
        # Stop once larger batches have begun to lose, or one holds every row.
        if found["seconds"] > 1.1 * min(each["seconds"] for each in tries) or batch_size >= 2 * len(job["rows"]):
            break
    return min(tries, key=lambda each: each["seconds"])


jobs, results = map(Path, sys.argv[1:])
results.write_text(json.dumps([best(job) for job in json.loads(jobs.read_text())]))
