"""SmolLM2-135M in Q4_0 against its original, beside `llama-perplexity --kl-divergence` on the very same tokens.

llama.cpp reads the Q4_0 file twice: with its own kernels, which also quantise activations, and with the weights
dequantised to float32, which is what artstore measures. llama.cpp's programs must be on the path.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from benchmarks.harness import Line, Timing, data_file, timed
from benchmarks.llama_cpp import WINDOW
from benchmarks.scoring import evaluate
from benchmarks.scoring_inputs import SMOL, downloaded

WINDOWS = 8
IN_FLOAT32 = ("-fa", "off", *llama_cpp.FLOAT32_CACHE)
BY_ITS_KERNELS = ("-ub", 16)  # a build with BLAS dequantises the weights for a batch of 32 tokens or more

# By our name: the line of llama.cpp's, the factor to our units, and how far the same arithmetic may differ.
# It saves the original's log-probabilities in 16 bits, and none that is more than 16 nats below the likeliest.
FIGURES = {
    "forward_kl": (r"Mean +KLD", 1, 0.005),
    "forward_kl_p50": (r"Median +KLD", 1, 0.02),
    "forward_kl_p99": (r"99\.0% +KLD", 1, 0.03),
    "largest_forward_kl": (r"Maximum KLD", 1, 0.002),
    "perplexity_ratio": (r"Mean PPL\(Q\)/PPL\(base\)", 1, 0.005),
    "top1_agreement": (r"Same top p", 0.01, 0.002),
    "mean_p_change": (r"Mean +Δp", 0.01, 0.002),
    "rms_p_change": (r"RMS Δp", 0.01, 0.002),
}
WITH_ITS_KERNELS = 0.1  # how far the mean KL may differ where llama.cpp quantises activations


def run(work: Path, scale: int) -> Iterator[Line]:
    original, windows = downloaded(SMOL), WINDOWS * scale
    whole, quantised, dequantised = (work / f"{name}.gguf" for name in ("F32", "Q4_0", "Q4_0-F32"))
    llama_cpp.smol_as_gguf(whole)
    timed("llama-quantize", whole, quantised, "Q4_0")
    timed("llama-quantize", "--allow-requantize", quantised, dequantised, "F32")
    text = data_file("text/wikitext2_raw_test_hfjoin.txt")
    base = _perplexity(whole, work, "-f", text, "--chunks", windows, *IN_FLOAT32)
    in_float32 = _perplexity(dequantised, work, "--kl-divergence", *IN_FLOAT32)
    as_served = _perplexity(quantised, work, "--kl-divergence", *BY_ITS_KERNELS)

    timing = _drift(work, original, quantised, windows)
    ours, theirs = json.loads(timing.stdout)["cells"][0]["metrics"], _figures(as_served)
    weights_only = _figures(in_float32)
    for name, (_, _, tolerance) in FIGURES.items():
        np.testing.assert_allclose(ours[name], weights_only[name], rtol=tolerance, err_msg=name)
    np.testing.assert_allclose(ours["forward_kl"], theirs["forward_kl"], rtol=WITH_ITS_KERNELS)

    both = Timing(base.seconds + in_float32.seconds, max(base.peak_bytes or 0, in_float32.peak_bytes or 0))
    yield Line(f"`prepare` to `result`, Q4_0, {ours['targets']:,} targets", timing, "`llama-perplexity`, float32", both)
    for name in FIGURES:
        peer = f"{theirs[name]:.5g}, and {weights_only[name]:.5g} in float32"
        yield Line(f"`{name}`: {ours[name]:.5g}", None, f"llama.cpp: {peer}")


def _perplexity(model: Path, work: Path, *options: object) -> Timing:
    return llama_cpp.perplexity(model, "--kl-divergence-base", work / "logits", "-b", WINDOW, *options)


def _figures(done: Timing) -> dict[str, float]:
    found = {name: re.search(rf"{line} *: *(-?[\d.]+)", done.stdout) for name, (line, _, _) in FIGURES.items()}
    if not all(found.values()):
        raise RuntimeError(f"llama-perplexity did not print all its figures:\n{done.stdout[-2000:]}")
    return {name: float(match[1]) * FIGURES[name][1] for name, match in found.items() if match}


def _drift(work: Path, original: Path, quantised: Path, windows: int) -> Timing:
    """llama.cpp saves its tokens after 20 bytes."""
    tokens = np.fromfile(work / "logits", np.int32, windows * WINDOW, offset=20).reshape(windows, WINDOW)
    rows = llama_cpp.as_it_scores(tokens.tolist())
    (work / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    models = f"baseline = {json.dumps(str(original))}\nq4 = {json.dumps(quantised.name)}"
    (work / "artstore.toml").write_text(f'evaluator = "drift"\n[models]\n{models}\n[slices.s]\nsource = "rows.jsonl"\n')
    return evaluate(work)
