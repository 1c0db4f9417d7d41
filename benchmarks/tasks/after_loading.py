"""One task's requests, tokenised and answered by a model that is already loaded. Our time includes the check."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from artifactstore import Store
from artifactstore.slices.stored import read_batches
from artifactstore.slices.text_tokens import TextEncoder, TextParams
from artifactstore.slices.tokenizer import Tokenizers
from benchmarks.harness import REPOSITORY, Line, Timing, timed
from benchmarks.in_process import DEVICE, compute_cell
from benchmarks.scoring import require_equal
from benchmarks.scoring_inputs import SMOL, downloaded
from benchmarks.tasks.inputs import Keys, peer_settings, write_recipe
from evaluators import harness
from evaluators.harness.encoding import RequestEncoder


def beside_lm_eval(
    label: str, data: Path, keys: Keys, batch_sizes: Sequence[int], target: str, other: tuple[str, Path] | None = None
) -> Line:
    """On SmolLM2-135M, or on the `other` model, by its name and folder."""
    folder, (model_name, model) = data.parent / keys["task"], other or ("SmolLM2-135M", downloaded(SMOL))
    store = Store(folder / "store")
    spec = store.prepare(write_recipe(folder, data, [model], [keys])).document.spec
    tokenizer = Tokenizers().load(model, model, SMOL)
    encoder = RequestEncoder(TextEncoder(tokenizer, tokenizer.vocabulary, TextParams()), None)
    began = time.perf_counter()
    for batch in read_batches(store.resolve(spec.slices[0].artifact)):
        list(encoder.encode(batch))
    tokenising = time.perf_counter() - began
    ours = compute_cell(store, spec, harness)

    files = folder / "job.json", folder / "peer.json"
    files[0].write_text(json.dumps({**keys, "model": str(model), "device": DEVICE, "batch_sizes": batch_sizes}))
    timed(sys.executable, "-P", REPOSITORY / "benchmarks" / "peers" / "tasks.py", *files, **peer_settings(data))
    peer = json.loads(files[1].read_text())
    texts, logprobs = (ours.output[name].combine_chunks().flatten().to_pylist() for name in ("texts", "logprobs"))
    if not texts:
        require_equal(label, logprobs, [logprob for logprob, _ in peer["responses"]], 1e-4)
    elif texts != peer["responses"]:
        raise RuntimeError(f"{label}: the generated texts differ")
    label = f"{label}, {model_name}, {len(ours.rows):,} documents"
    theirs = f"lm-eval, batches of {peer['batch_size']}"
    return Line(label, Timing(tokenising + ours.seconds), theirs, Timing(peer["seconds"]), target)
