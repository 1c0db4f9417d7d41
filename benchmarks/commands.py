"""Every main command, from the shell and from Python; and what the guardian adds to a bare engine."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from pathlib import Path

from artifactstore import Store
from benchmarks.harness import ARTSTORE, REPOSITORY, Line, Timing, timed
from benchmarks.scoring import require_equal
from benchmarks.scoring_inputs import DISTILGPT2, GPT2, downloaded, last_words, write_recipe
from tests.support.stored import blob_path

Call = Callable[[Store], object]

# In order: each needs those before it.
STEPS: dict[str, Call] = {
    "add model --name distilgpt2": lambda store: store.add("model", name="distilgpt2"),
    "slice rows.jsonl --name rows": lambda store: store.slice("rows.jsonl", name="rows"),
    "average distilgpt2 distilgpt2 --name mean": lambda store: store.average(["distilgpt2"] * 2, name="mean"),
    "diff distilgpt2 mean": lambda store: store.diff("distilgpt2", "mean"),
    "prepare": lambda store: store.prepare(),
    "approve spec.json --yes": lambda store: store.approve("spec.json"),
    "eval spec.json": lambda store: store.eval("spec.json"),
    "status spec.json": lambda store: store.status("spec.json"),
    "result spec.json": lambda store: store.result("spec.json"),
    "lineage rows": lambda store: store.lineage("rows"),
    "audit spec.json": lambda store: store.audit("spec.json").require_passed(),
    "report spec.json -o report.html": lambda store: store.report("spec.json").save(Path("report.html")),
    "results": lambda store: store.results(),
    "compare distilgpt2 --data rows --param eos=true --yes": lambda store: store.compare(
        "distilgpt2", data="rows", params={"eos": True}, confirm=lambda review: None
    ),
    "reproduce spec.json --rows 10 --yes": lambda store: store.reproduce(
        "spec.json", rows=10, confirm=lambda review: None
    ),
    "push --all ./backup": lambda store: store.back_up("./backup"),
    "pull ./backup --store second": lambda store: Store("second").pull("./backup"),
    "pack distilgpt2": lambda store: store.pack("distilgpt2"),
    "unpack distilgpt2": lambda store: store.unpack("distilgpt2"),
    "tag distilgpt2 best": lambda store: store.tag("distilgpt2", "best"),
    "prune distilgpt2 best --yes": lambda store: store.prune("distilgpt2", "best"),
    "rm mean": lambda store: store.rm("mean"),
    "gc": lambda store: store.gc(),
}
ROWS, REPEATS = 40, 3


def run(work: Path, scale: int) -> Iterator[Line]:
    models, rows = [downloaded(DISTILGPT2), downloaded(GPT2)], last_words(ROWS * scale)
    for folder in (work / "shell", work / "python"):
        write_recipe(folder, models, rows)
        (folder / "model").symlink_to(models[0])
    store = Store(work / "python" / ".artstore")
    for command, call in STEPS.items():
        in_shell = timed(ARTSTORE, *command.split(), cwd=work / "shell")
        with chdir(work / "python"):
            began = time.perf_counter()
            call(store)
        yield Line(f"`{command}`", in_shell, "the Python API", Timing(time.perf_counter() - began))
    yield _beside_bare_engine(work / "shell", len(rows), REPEATS if scale == 1 else 1)
    if scale == 1:
        yield from _one_row(work / "one-row", models[0])


def _one_row(folder: Path, model: Path) -> Iterator[Line]:
    """Each repeat has another row, so nothing is reused. The first also copies the model into an empty store."""
    folder.mkdir()
    compare = (ARTSTORE, "compare", model, "--data", "row.jsonl", "--yes", "--json")
    ours, bare = [], []
    for row in last_words(1 + REPEATS):
        (folder / "row.jsonl").write_text(json.dumps({"text": row["prompt"]}))
        ours.append(timed(*compare, cwd=folder))
        bare.append(
            timed(sys.executable, REPOSITORY / "benchmarks/peers/bare_transformers.py", model, "row.jsonl", cwd=folder)
        )
    losses = [json.loads(each.stdout)["cells"][0]["metrics"]["nll"] for each in ours]
    require_equal("transformers", losses, [float(each.stdout) for each in bare], 1e-5)
    label, peer = "`compare`, distilgpt2, one row", ("a bare transformers script", _fastest(bare))
    yield Line(label, _fastest(ours[1:]), *peer, "at most 1.2x as long")
    yield Line(f"{label}, into an empty store", ours[0], *peer)
    yield Line(f"{label}, again", timed(*compare, cwd=folder), *peer)


def _fastest(timings: Sequence[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing.seconds)


def _beside_bare_engine(folder: Path, rows: int, repeats: int) -> Line:
    guarded, bare = [], []
    for number in range(repeats):
        store = ("--store", folder / f"store{number}")
        timed(ARTSTORE, *store, "prepare", cwd=folder)
        timed(ARTSTORE, *store, "approve", "spec.json", "--yes", cwd=folder)
        guarded.append(timed(ARTSTORE, *store, "eval", "spec.json", "--json", cwd=folder))
        bare.append(timed(sys.executable, "-m", "benchmarks.peers.bare_engine", *_bare_inputs(folder), cwd=REPOSITORY))
    ours = [cell["metrics"]["nll"] for cell in json.loads(guarded[0].stdout)["cells"]]
    require_equal("the bare engine", ours, json.loads(bare[0].stdout), 1e-6)
    label = f"`eval`, distilgpt2 and gpt2, {rows} LAMBADA rows"
    return Line(label, _fastest(guarded), "a bare script on our engine", _fastest(bare), "at most 1 s more")


def _bare_inputs(folder: Path) -> list[Path]:
    store = Store(folder / ".artstore")
    tokens = store.resolve(store.spec(folder / "spec.json").spec.cells[0].tokens.artifact)
    table = blob_path(store, tokens.manifest.files[0].digest)
    return [folder / "spec.json", table, downloaded(DISTILGPT2), downloaded(GPT2)]
