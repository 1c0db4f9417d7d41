"""Made-up results to report on, and two readers of a page: an HTML parser, and headless Chromium."""

import base64
import dataclasses
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from artifactstore.audit import Audit, Step
from artifactstore.plugin import Finished, FinishedCell
from artifactstore.report.excerpts import read_excerpts
from artifactstore.report.report import Report
from artifactstore.results.gate import judge
from artifactstore.slices.stored import write_rows
from evaluators.nll.loss_summary import summarise_scoring
from evaluators.nll.scoring import ChunkFacts
from manifests.digest import digest_of
from manifests.result import CellResult, Result
from manifests.rows import ROWS_FILE
from manifests.run import Environment
from manifests.spec import Cell, EvaluatorSource, Limits, Model, Slice, Spec, Tokens, Weights

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_QUIET = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
_DIGEST = digest_of(b"made up")


def scored_report(store, rows, models=("baseline", "candidate"), slices=("s",), gate=None):
    """A stored slice of `rows`, and matched-nll's real summary of random losses. The last row moves most."""
    with store._volume.scratch() as folder:
        size = write_rows(folder / ROWS_FILE, rows)
        piece = store.add(folder, kind="slice").digest
        (folder / "config.json").write_text("{}")
        weights = Weights(store.add(folder / "config.json", kind="files").digest)
        tokens = Tokens(_DIGEST, _DIGEST, size, 3 * size, 2 * size, 3)
        spec = Spec(
            evaluator=EvaluatorSource("matched-nll", {}),
            baseline=models[0],
            models=tuple(
                Model(name, replace(weights, scale=number), "GPT2LMHeadModel, float32", 1000)
                for number, name in enumerate(models)
            ),
            slices=tuple(Slice(name, piece, size) for name in slices),
            cells=tuple(Cell((model,), name, tokens, size) for model in models for name in slices),
            params={"dtype": "float32"},
            limits=Limits(60, 3, "any", 1, 0, 60),
            gate=gate or {},
            evidence={},
            notes=(),
            output_bytes=0,
            memory_bytes=0,
        )
        cells = [FinishedCell(cell, [_losses(cell, spec, seed)].__iter__) for seed, cell in enumerate(spec.cells)]
        summary = summarise_scoring(Finished(spec, cells, folder))
    result = Result(
        spec=_DIGEST,
        evaluator="matched-nll",
        environment=Environment("cpu", {}),
        cells=[
            CellResult(cell.model, cell.slice, "complete", metrics, 1, 0)
            for cell, metrics in zip(spec.cells, summary.metrics, strict=True)
        ],
        comparisons=summary.comparisons,
        gate=judge(spec, (), summary.comparisons),
        notes=summary.notes,
        views=summary.views,
        contains_inputs=False,
        rankings=summary.rankings,
    )
    return Report(spec, result, _passed(), read_excerpts(store._volume, spec, result, quote=True), store.resolve(piece))


def with_result(report, **changes):
    return dataclasses.replace(report, result=replace(report.result, **changes))


def _losses(cell, spec, seed):
    size, draw = cell.tokens.rows, np.random.default_rng(seed)
    loss = draw.normal(20 + draw.normal(0, 0.3), 0.5, size)
    loss[-1] += 0 if cell.model == spec.baseline else 8
    columns = {"row": np.arange(size), "id": pa.array(np.arange(size)).cast(pa.string())}
    columns |= {"group": pa.nulls(size, pa.string()), "bytes": np.full(size, 40), "targets": np.full(size, 8)}
    facts = ChunkFacts("plain", (np.linspace(5, 2, 14) + draw.normal(0, 0.1, 14)).tolist(), [1] * 14)
    return facts.attached_to(pa.table(columns | {"loss": loss, "correct": np.ones(size, int)}))


def _passed():
    unknown = dict.fromkeys(("approver", "runner", "seconds_used"))
    steps = [Step("result", "ok", "hashed in full")]
    return Audit(
        ok=True, spec=_DIGEST, result=_DIGEST, pulled=False, self_approved=True, attempts=(), inputs=[], steps=steps,
        **unknown,
    )  # fmt: skip


class Page(HTMLParser):
    """A page's tags and text, and the text in each of its figures, which must be well-formed SVG."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img" and (address := dict(attributes)["src"]).startswith("data:"):
            svg = ElementTree.fromstring(base64.b64decode(address.partition(",")[2]))
            self.figures.append(["".join(each.itertext()) for each in svg.iterfind(".//{*}text")])

    def handle_data(self, data):
        self.text += data


def open_in_chromium(file):
    """The page as Chromium holds it once loaded, what its console said, and the addresses that it asked for."""
    log = file.with_suffix(".net.json")
    flags = [*_QUIET.split(), "--disable-component-update", f"--user-data-dir={file.with_suffix('.profile')}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    flags += ["--enable-logging=stderr", f"--log-net-log={log}", *["--no-sandbox"] * (os.geteuid() == 0)]
    done = subprocess.run([CHROMIUM, *flags, "--dump-dom", file.as_uri()], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    requests = [event.get("params", {}) for event in json.loads(log.read_text())["events"]]
    # The browser's own requests have no initiator, and those of a local file have an opaque one.
    asked = {each["url"] for each in requests if each.get("initiator") in ("null", "file://") and "url" in each}
    return Page(done.stdout), [line for line in done.stderr.splitlines() if ":CONSOLE" in line], asked
