"""SmolLM2-135M in Q4_0 against its original, beside `llama-perplexity --kl-divergence` on the very same tokens.

llama.cpp reads the weights dequantised to float32, which is what artstore measures, on 4 windows of 512 tokens of
WikiText-2. It then reads the Q4_0 file with its own kernels, which also quantise activations, on 2 windows of 128:
built without AVX, as on conda-forge, they read ten tokens a second on a core. Our time is for all six windows, and its
time for the long ones. Its programs must be on the path.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp
from benchmarks.harness import ARTSTORE, Line, Timing, data_file, timed
from benchmarks.scoring_inputs import SMOL, downloaded

SLICES = {"long": (512, 4), "short": (128, 2)}  # the tokens in a window, and the windows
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
    whole, quantised, dequantised = (work / f"{name}.gguf" for name in ("F32", "Q4_0", "Q4_0-F32"))
    llama_cpp.smol_as_gguf(whole)
    timed("llama-quantize", whole, quantised, "Q4_0")
    timed("llama-quantize", "--allow-requantize", quantised, dequantised, "F32")
    text = data_file("text/wikitext2_raw_test_hfjoin.txt")
    base, _ = (
        _perplexity(whole, work / name, "-f", text, "--chunks", windows * scale, *IN_FLOAT32)
        for name, (_, windows) in SLICES.items()
    )
    in_float32 = _perplexity(dequantised, work / "long", "--kl-divergence", *IN_FLOAT32)
    as_served = _figures(_perplexity(quantised, work / "short", "--kl-divergence", *BY_ITS_KERNELS))

    timing, weights_only = _drift(work, quantised, scale), _figures(in_float32)
    ours = {cell["slice"]: cell["metrics"] for cell in json.loads(timing.stdout)["cells"]}
    for name, (_, _, tolerance) in FIGURES.items():
        np.testing.assert_allclose(ours["long"][name], weights_only[name], rtol=tolerance, err_msg=name)
    np.testing.assert_allclose(ours["short"]["forward_kl"], as_served["forward_kl"], rtol=WITH_ITS_KERNELS)

    both = Timing(base.seconds + in_float32.seconds, max(base.peak_bytes or 0, in_float32.peak_bytes or 0))
    yield Line("`compare --evaluator drift`, Q4_0", timing, "`llama-perplexity`, float32", both)
    yield from (_line(name, ours["long"], weights_only, "in float32") for name in FIGURES)
    yield _line("forward_kl", ours["short"], as_served, "with its own kernels")


def _line(name: str, ours: dict[str, float], theirs: dict[str, float], how: str) -> Line:
    return Line(
        f"`{name}`, {ours['targets']:,} targets: {ours[name]:.5g}", None, f"llama.cpp {how}: {theirs[name]:.5g}"
    )


def _perplexity(model: Path, logits: Path, *options: object) -> Timing:
    """`logits` is named after its slice. The original's pass writes it, and the others read it."""
    window, _ = SLICES[logits.name]
    return llama_cpp.perplexity(model, "--kl-divergence-base", logits, "-b", window, *options, window=window)


def _figures(done: Timing) -> dict[str, float]:
    found = {name: re.search(rf"{line} *: *(-?[\d.]+)", done.stdout) for name, (line, _, _) in FIGURES.items()}
    if not all(found.values()):
        raise RuntimeError(f"llama-perplexity did not print all its figures:\n{done.stdout[-2000:]}")
    return {name: float(match[1]) * FIGURES[name][1] for name, match in found.items() if match}


def _drift(work: Path, quantised: Path, scale: int) -> Timing:
    """llama.cpp saves its tokens after 20 bytes."""
    data = []
    for name, (window, windows) in SLICES.items():
        tokens = np.fromfile(work / name, np.int32, scale * windows * window, offset=20).reshape(-1, window)
        rows = llama_cpp.as_it_scores(tokens.tolist())
        (work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data += ["--data", f"{name}.jsonl"]
    options = ("--evaluator", "drift", "--store", "store", "--yes", "--json")
    return timed(ARTSTORE, "compare", downloaded(SMOL), quantised, *data, *options, cwd=work)
