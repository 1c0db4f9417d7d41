"""Results that are signed as they are or after a change, and their reproduction, all in the test's own process."""

import json
import tempfile
from functools import partial
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from artifactstore.approval.approvals import sign_approval
from artifactstore.approval.keys import SigningKey
from artifactstore.approval.signing import SignedProvenance, sign
from artifactstore.checking import CellChecks
from artifactstore.plugin import Chunk, Finished, FinishedCell
from artifactstore.reproduce.own_spec import Request, spec_to_run
from artifactstore.results.pulled import pulled_record
from artifactstore.runs.draft import result_of
from artifactstore.slices.stored import read_rows
from artifactstore.specs.inputs import InputFiles
from artifactstore.specs.registry import load_evaluator
from artifactstore.store import records
from artifactstore.store.specs import SpecPaths
from manifests import attestation as slsa
from manifests.references import references
from manifests.reproduction import FINDINGS_FILE, Findings
from manifests.result import RESULT_FILE, CellResult
from manifests.run import Environment
from tests.support.in_process import as_stored
from tests.support.tiny_models import SENTENCES

ENVIRONMENT = Environment("cpu", {})
TEXTS = [f"{number}: {SENTENCES[number % 4][number % 7 :]}" for number in range(60)]


def computed(store, document):
    """Each cell's chunks."""
    spec, module = document.spec, load_evaluator(document.spec.evaluator.name)
    params, named = msgspec.convert(spec.params, module.Params), {model.name: model for model in spec.models}
    cells = []
    with InputFiles(store._volume) as inputs:
        for cell in spec.cells:
            files, table = inputs.model_files([named[name] for name in cell.models]), inputs.table(cell.tokens)
            parts = (table.slice(at, cell.chunk_rows) for at in range(0, len(table), cell.chunk_rows))
            work = (partial(module.compute, Chunk(part, "cpu", lambda n: None, files.copy), params) for part in parts)
            cells.append(list(map(as_stored, map(CellChecks(cell.tokens.tokens).compute, work))))
    return cells


def summarised(store, document, chunks):
    """A folder with the files of the result that these chunks give. A cell that has none is dropped."""
    spec, module = document.spec, load_evaluator(document.spec.evaluator.name)
    folder, slices = Path(tempfile.mkdtemp(dir=Path.cwd())), {each.name: each.artifact for each in spec.slices}
    cells = [FinishedCell(cell, tables.__iter__) for cell, tables in zip(spec.cells, chunks, strict=True) if tables]
    with InputFiles(store._volume) as inputs:
        finished = Finished(spec, cells, folder, lambda name: read_rows(store.resolve(slices[name])), inputs.folder)
        summary = module.summarise(finished, msgspec.convert(spec.params, module.Params))
    metrics = dict(zip((each.cell.label for each in cells), summary.metrics, strict=True))
    figures = [
        CellResult(cell.model, cell.slice, "complete" if tables else "dropped", metrics.get(cell.label, {}), 1, 0)
        for cell, tables in zip(spec.cells, chunks, strict=True)
    ]
    result = result_of(document.digest, spec, ENVIRONMENT, figures, summary)
    (folder / RESULT_FILE).write_bytes(msgspec.json.encode(result.to_json()))
    return folder


def signed(store, document, folder):
    """The folder as a result that a stranger has validly signed, and that this store has pulled."""
    key = SigningKey.new(Path(tempfile.mkdtemp(dir=Path.cwd())) / "key")
    result, approval = store.add(folder, kind="result").digest, sign_approval(document, key, 60, again=False)
    definition = slsa.BuildDefinition(
        slsa.BUILD_TYPE,
        slsa.Request(document.digest, approval.digest),
        slsa.RunFacts(key.public.openssh, ENVIRONMENT, 1.0, ()),
        tuple(slsa.Resource.of(*each) for each in references(document.spec)),
    )
    details = slsa.RunDetails(slsa.Builder("test"), slsa.RunMetadata(*[approval.terms.approved] * 2))
    subject = slsa.Resource.of("result", result)
    envelope = sign(key, slsa.PROVENANCE_TYPE, [subject], slsa.Provenance(definition, details))
    records.create(store._volume, SpecPaths(document.digest).approval(approval.digest), approval.envelope)
    store._volume.publish(pulled_record(document.digest, SignedProvenance.verify(envelope)))
    return result


def findings_for(store, result, rows="all"):
    own = spec_to_run(store._volume, result, Request(rows))
    folder = summarised(store, own, computed(store, own))
    return msgspec.json.decode((folder / FINDINGS_FILE).read_bytes(), type=Findings)


def with_column(table, name, change):
    values = pa.array(change(table[name].to_numpy(zero_copy_only=False)), table.schema.field(name).type)
    return table.set_column(table.column_names.index(name), name, values)


def edit_json(folder, change):
    document = json.loads((folder / RESULT_FILE).read_text())
    change(document)
    (folder / RESULT_FILE).write_text(json.dumps(document))
    return folder


def edit_rows(folder, change):
    pq.write_table(change(pq.read_table(folder / "rows.parquet")), folder / "rows.parquet")
    return folder
