"""`generate.py JOB ENGINE SETTING…`: a peer continues the job's prompts greedily, in float32, once for each setting.

It prints the fastest. A setting is a JSON object. Loading is left out of the time, as it is of ours.
"""

import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

job = json.loads(Path(sys.argv[1]).read_text())
prompts, cap, ends = job["prompts"], job["cap"], job["ends"]


@cache
def transformers_model():
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).to(job["device"])
    model.generation_config.update(do_sample=False, max_new_tokens=cap, eos_token_id=ends or None, pad_token_id=0)
    with torch.inference_mode():
        model(torch.tensor(prompts[:1], device=job["device"]))  # touches the weights once
    return model


@contextmanager
def generate(batch):
    """Batches of like lengths, padded on the left."""
    import torch

    model, order = transformers_model(), sorted(range(len(prompts)), key=lambda row: len(prompts[row]))

    @torch.inference_mode()
    def answer():
        answers = {}
        for first in range(0, len(order), batch):
            rows = order[first : first + batch]
            width = max(len(prompts[row]) for row in rows)
            ids = torch.tensor([[-1] * (width - len(prompts[row])) + prompts[row] for row in rows], device=model.device)
            output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long())
            for row, new in zip(rows, output[:, width:].tolist(), strict=True):
                answers[row] = new[: next((place + 1 for place, token in enumerate(new) if token in ends), None)]
        return [answers[row] for row in sorted(answers)]

    yield answer


@contextmanager
def generate_batch(**settings):
    from transformers import ContinuousBatchingConfig

    model = transformers_model()
    model.generation_config.eos_token_id = ends or -1  # None would mean the model's own
    pages = sum(-(-(len(prompt) + cap) // settings["page_size"]) + 1 for prompt in prompts)

    def answer():
        config = ContinuousBatchingConfig(num_blocks=2 * pages, **settings)
        outputs = model.generate_batch(prompts, continuous_batching_config=config, warmup=False)
        by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in outputs.values()}
        return [by_prompt[tuple(prompt)] for prompt in prompts]

    yield answer


@contextmanager
def ctranslate2(workers):
    import ctranslate2

    threads = {"inter_threads": workers, "intra_threads": job["threads"] // workers}
    generator = ctranslate2.Generator(job["converted"], job["device"], compute_type="float32", **threads)
    words = json.loads(Path(job["converted"], "vocabulary.json").read_text())
    tokens = [[words[token] for token in prompt] for prompt in prompts]
    options = {"end_token": ends, "return_end_token": True, "include_prompt_in_result": False}
    options |= {"max_length": cap, "max_batch_size": -(-len(prompts) // workers)}
    generator.generate_batch(tokens[:1], max_length=1, include_prompt_in_result=False)
    yield lambda: [each.sequences_ids[0] for each in generator.generate_batch(tokens, **options)]


@contextmanager
def llama_cpp(options):
    """Its server is its one program that takes a batch of token ids and gives token ids back."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = len(prompts) * (max(map(len, prompts)) + cap + 1)
    command = ["llama-server", "-m", job["converted"], "--host", "127.0.0.1", "--port", port, "--offline", "-cram", 0]
    command += ["-np", len(prompts), "-c", context, "-t", job["threads"], "-fa", "off", "-ctk", "f32", "-ctv", "f32"]

    def ask(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())

    def answer():
        request = {"prompt": prompts, "n_predict": cap, "ignore_eos": not ends, "return_tokens": True}
        results = ask("/completion", request | {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False})
        return [each["tokens"] for each in sorted(results, key=lambda each: each["index"])]

    with subprocess.Popen([*map(str, command), *options.split()], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError):
                    if ask("/health").get("status") == "ok":
                        break
                time.sleep(0.1)
            yield answer
        finally:
            server.kill()


tries = []
for setting in map(json.loads, sys.argv[3:]):
    with globals()[sys.argv[2]](**setting) as answer:
        began = time.perf_counter()
        tries.append({"answers": answer(), "seconds": time.perf_counter() - began, "setting": setting})
    if tries[-1]["seconds"] > 1.1 * min(each["seconds"] for each in tries):  # settings have begun to lose
        break
print(json.dumps(min(tries, key=lambda each: each["seconds"])))
