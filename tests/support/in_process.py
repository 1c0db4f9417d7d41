"""A recipe from `prepare` to its summary in the test's own process, which spares the guardian and a second torch."""

import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from artifactstore.checking import CellChecks
from artifactstore.plugin import Chunk, Finished, FinishedCell, Summary
from artifactstore.slices.stored import read_rows
from artifactstore.specs.inputs import InputFiles
from artifactstore.specs.registry import load_evaluator
from artifactstore.token_table import from_table
from manifests.digest import digest_of
from manifests.result import AnyView, Comparison
from manifests.spec import EvaluatorSource, Limits, Model, Slice, Spec, Weights
from tests.support.slices import write_jsonl


def write_recipe(evaluator, models, rows, gate=None, more_slices=None, **params):
    """`rows` is a list of records, or the keys of the slice, which is named `s`. A model is a folder, or its keys."""
    piece = rows
    if isinstance(rows, list):
        piece = {"source": write_jsonl("rows.jsonl", rows)} | ({"group": "group"} if "group" in rows[0] else {})
    tables = {"models": models, "slices.s": piece, "params": params, "gate": gate or {}}
    tables |= {f"slices.{name}": keys for name, keys in (more_slices or {}).items()}
    lines = [f'evaluator = "{evaluator}"']
    for title, table in tables.items():
        lines += [f"[{title}]", *(f"{key} = {_toml(value)}" for key, value in table.items())]
    Path("artstore.toml").write_text("\n".join(lines))
    return Path("artstore.toml")


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


def spec_of(cells, models=(), params=None, gate=None, **slice_keys):
    """A spec around finished cells that a test made up. The first model is the baseline."""
    planned, nothing = tuple(each.cell for each in cells), digest_of(b"")
    names = list(dict.fromkeys([*models, *(cell.model for cell in planned)]))
    return Spec(
        evaluator=EvaluatorSource("made up", {}),
        baseline=names[0],
        models=tuple(Model(name, Weights(nothing, scale=number), "", 0) for number, name in enumerate(names)),
        slices=tuple(Slice(name, nothing, 0, **slice_keys) for name in dict.fromkeys(cell.slice for cell in planned)),
        cells=planned,
        params=params or {},
        limits=Limits(60, 3, "any", 1, 0, 60),
        gate=gate or {},
        evidence={},
        notes=(),
        output_bytes=0,
        memory_bytes=0,
    )


@dataclass(frozen=True)
class Outcome:
    spec: Spec
    summary: Summary
    folder: Path
    token_rows: dict  # by model

    def lines(self, model, file="rows.parquet"):
        return pq.read_table(self.folder / file, filters=[("model", "=", model)]).to_pydict()


def evaluated(store, evaluator, models, rows, *, chunk_rows=None, dropped=(), **params):
    spec = store.prepare(write_recipe(evaluator, models, rows, **params)).document.spec
    module, named = load_evaluator(evaluator), {model.name: model for model in spec.models}
    settings, cells, token_rows = msgspec.convert(spec.params, module.Params), [], {}
    with InputFiles(store._volume) as views:
        for cell in (cell for cell in spec.cells if cell.model not in dropped):
            files = views.model_files([named[name] for name in cell.models])
            table, step = views.table(cell.tokens), chunk_rows or cell.chunk_rows
            token_rows[cell.model] = from_table(table)
            chunks = (
                Chunk(table.slice(at, step), "cpu", lambda tokens: None, files.copy)
                for at in range(0, len(table), step)
            )
            checks = CellChecks(cell.tokens.tokens)
            outputs = [as_stored(checks.compute(partial(module.compute, chunk, settings))) for chunk in chunks]
            cells.append(FinishedCell(cell, outputs.__iter__))
    slices = {each.name: store.resolve(each.artifact) for each in spec.slices}
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    with InputFiles(store._volume) as views:
        finished = Finished(spec, cells, folder, lambda name: read_rows(slices[name]), views.folder)
        summary = module.summarise(finished, settings)
    # What is sealed must be JSON that reads back.
    text = msgspec.json.encode([summary.metrics, summary.comparisons, summary.views])
    msgspec.json.decode(text, type=tuple[list[dict], list[Comparison], list[AnyView]])
    return Outcome(spec, summary, folder, token_rows)


def as_stored(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return pa.ipc.open_stream(sink.getvalue()).read_all()
