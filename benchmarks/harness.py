"""What the benchmarks share: timing a whole command, the peers' own environments, and the lines of the table."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
ARTSTORE = Path(sys.executable).with_name("artstore")
THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)  # for peers that must be told
PEERS = {
    "models": ["lm-eval[hf]", "nnsight", "peft"],
    "ctranslate2": ["ctranslate2", "transformers", "torch"],  # its converter needs the other two
    "dvc": ["dvc[s3]"],
    "aws": ["awscli"],
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int | None = None
    stdout: str = ""
    stderr: str = ""


@dataclass(frozen=True)
class Line:
    """One comparison. A benchmark gives one only after checking that both sides' results agree."""

    work: str
    ours: Timing | None  # None for a figure that is no time
    peer: str = ""
    theirs: Timing | None = None
    target: str = ""

    def __str__(self) -> str:
        ratio = f"{self.theirs.seconds / self.ours.seconds:.2f}x" if self.ours and self.theirs else ""
        return f"| {self.work} | {_cost(self.ours)} | {self.peer} {_cost(self.theirs)} | {ratio} | {self.target} |"


def _cost(timing: Timing | None) -> str:
    if timing is None:
        return ""
    return f"{timing.seconds:.2f} s" + (f", {timing.peak_bytes / 1e6:,.0f} MB" if timing.peak_bytes else "")


def timed(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> Timing:
    """Wall time of a command, and the peak resident memory of the largest process in its tree."""
    with tempfile.NamedTemporaryFile("r") as figures:
        stopwatch = [sys.executable, "-I", "-S", Path(__file__).with_name("stopwatch.py"), figures.name]
        done = subprocess.run(
            [*stopwatch, *map(str, command)], cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-4000:]}")
        seconds, peak_bytes = figures.read().split()
    return Timing(float(seconds), int(peak_bytes), done.stdout, done.stderr)


def peer_programs(name: str) -> Path:
    """The `bin` folder of a peer's own virtual environment, which is made on first use."""
    venv = REPOSITORY / f".venv-{name}"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        install = ["install", "--quiet", "--constraint", REPOSITORY / "constraints.txt", *PEERS[name]]
        subprocess.run([venv / "bin" / "pip", *install], check=True)
        (venv / "installed").touch()
    return venv / "bin"


def data_file(name: str) -> Path:
    file = Path(os.environ.get("ARTSTORE_TEST_DATA") or REPOSITORY.parent / "shared" / "data") / name
    if not file.exists():
        sys.exit(f"{name} is not under ARTSTORE_TEST_DATA; docs/benchmarks.md says where it comes from.")
    return file
