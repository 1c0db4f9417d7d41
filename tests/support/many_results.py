"""Made-up results, each with its spec and a real seal, written in one batch since running each would take seconds."""

import msgspec

from artifactstore.approval.signing import sign
from artifactstore.store import records
from artifactstore.store.artifacts import manifest_name, note_name
from artifactstore.store.blobs import blob_name
from artifactstore.store.specs import SpecPaths
from manifests import attestation as slsa
from manifests.artifact import Entry, Manifest, Note
from manifests.codec import encode
from manifests.digest import digest_of, to_hex
from manifests.references import references
from manifests.result import RESULT_FILE, CellResult, Comparison, Estimate, GateCheck, Result
from manifests.run import Circumstances, Environment, ModelSource, Prepared
from manifests.spec import Cell, EvaluatorSource, Limits, Model, Slice, Spec, Tokens, Weights

_ENVIRONMENT = Environment("cpu", {"python": "3.11.2", "torch": "2.9.0", "transformers": "5.0.0"})
_CODE = {f"evaluators/module_{number}.py": digest_of(b"%d" % number) for number in range(40)}  # as many as matched-nll


def fill_results(store, titles, *, models=("baseline", "candidate"), data="val", key=None):
    """The difference in the one with `titles[n]` is n / 1000 - 0.0105, so the first ten meet their gate."""
    key, files = key or store.keys.own(), {}
    for number, title in enumerate(titles):
        spec = _spec(number, title, models, data)
        paths = SpecPaths(digest_of(encoded := encode(spec)))
        result = _artifact(
            files, msgspec.json.format(msgspec.json.encode(_result(number, paths.digest, spec).to_json()))
        )
        sources = {each.name: ModelSource(f"checkpoint-{number}", each.weights.checkpoint) for each in spec.models}
        mark = Prepared(paths.digest, 0, "lab/artstore.toml", circumstances=Circumstances(None, sources))
        files[paths.spec], files[paths.seal] = encoded, encode(_seal(key, number, paths.digest, spec, result))
        files[f"{paths.prepared}/{to_hex(paths.digest)}.0"] = records.to_bytes(mark)
    store._volume.publish(files)


def _spec(number, title, names, data):
    digests = {name: digest_of(f"{name} {number}".encode()) for name in (*names, data)}
    tokens = Tokens(digests[data], digests[data], 100, 5000, 4900, 80)
    return Spec(
        evaluator=EvaluatorSource("matched-nll", _CODE),
        baseline=names[0],
        models=tuple(Model(name, Weights(digests[name]), "GPT2LMHeadModel, float32", 1000) for name in names),
        slices=(Slice(data, digests[data], 100),),
        cells=tuple(Cell((name,), data, tokens, 100) for name in names),
        params={"dtype": "float32"},
        limits=Limits(60, 3, "any", 1, 0, 60),
        gate={"max_delta_nll": 0.0},
        evidence={},
        notes=(),
        output_bytes=0,
        memory_bytes=0,
        cell_keys=tuple(digests[name] for name in names),
        title=title,
    )


def _result(number, digest, spec):
    value, (baseline, candidate) = number / 1000 - 0.0105, spec.cells
    estimate = Estimate(value, (value - 0.001, value + 0.001), 0.01)
    names = ("nll", "bits_per_byte", "token_accuracy", "exact_match")
    estimates = {f"delta_{name}": estimate for name in names}
    return Result(
        spec=digest,
        evaluator=spec.evaluator.name,
        environment=_ENVIRONMENT,
        cells=[CellResult(each.model, each.slice, "complete", dict.fromkeys(names, 1.5), 1, 0) for each in spec.cells],
        comparisons=[Comparison(baseline.model, candidate.model, baseline.slice, "delta_nll", estimates, "Made up.")],
        gate=[GateCheck("max_delta_nll", 0.0, estimate.ci95[1] < 0, "made up")],
        notes=(),
        views=(),
        contains_inputs=False,
        caveats=(),
    )


def _artifact(files, data):
    digest = digest_of(manifest := Manifest((Entry(RESULT_FILE, len(data), digest_of(data)),)).to_bytes())
    note = encode(Note(digest, "result", format=1))
    files |= {blob_name(digest_of(data)): data, manifest_name(digest): manifest, note_name(digest, note): note}
    return digest


def _seal(key, number, digest, spec, result):
    date = f"{2000 + number // 12:04}-{1 + number % 12:02}-01T00:00:00Z"
    facts = slsa.RunFacts(key.public.openssh, _ENVIRONMENT, 1.0, ())
    inputs = tuple(slsa.Resource.of(*reference) for reference in references(spec))
    definition = slsa.BuildDefinition(slsa.BUILD_TYPE, slsa.Request(digest, digest), facts, inputs)
    details = slsa.RunDetails(slsa.Builder("urn:artstore:runner"), slsa.RunMetadata(date, date))
    return sign(key, slsa.PROVENANCE_TYPE, [slsa.Resource.of("result", result)], slsa.Provenance(definition, details))
