"""CTranslate2 as a peer: a checkpoint in its format, and the libraries that it can multiply with."""

from pathlib import Path

from benchmarks.harness import peer_programs, timed

# By default it takes MKL on Intel's processors, and oneDNN on others.
LIBRARIES = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"}}


def convert(model: Path, converted: Path) -> Path:
    """In float32. Returns the Python that can run it."""
    programs = peer_programs("ctranslate2")
    timed(
        programs / "ct2-transformers-converter", "--model", model, "--output_dir", converted, "--quantization=float32"
    )
    return programs / "python"
