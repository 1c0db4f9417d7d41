"""The spec with which a reader reproduces a result, and the statement that they sign once it has run.

Of the author's spec it takes the weights, the slices and the parameters. The evaluator is the installed one, the tokens
are made here, the limits are the reader's, and the seed is new, so no chunk is ever reused.
"""

import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import msgspec
from msgspec.structs import replace

from artifactstore.approval.keys import SigningKey
from artifactstore.approval.signing import sign
from artifactstore.approval.trust import Trust
from artifactstore.models.recipe import require_model_name
from artifactstore.plugin import Plan
from artifactstore.recipes.prepare import is_slice_name
from artifactstore.recipes.recipe import LimitsRecipe
from artifactstore.reproduce.own_copies import require_inputs
from artifactstore.results.find import SealedResult, locate_result, read_result
from artifactstore.results.pulled import approval_behind, read_provenance
from artifactstore.results.reproductions import Reproduction, SignedReproduction
from artifactstore.slices.table import SliceInputs
from artifactstore.specs.code import evaluator_source, with_libraries_of
from artifactstore.specs.history import marks, record_without_file
from artifactstore.specs.inputs import InputFiles
from artifactstore.specs.registry import entry_point, load_evaluator
from artifactstore.store import records
from artifactstore.store.artifacts import load_artifact
from artifactstore.store.refs import identify
from artifactstore.store.specs import SpecPaths, is_spec, load_spec
from artifactstore.store.volume import Volume
from artifactstore.text import count, parse_duration
from manifests.attestation import REPRODUCTION_TYPE, Reproduced, Resource
from manifests.codec import decode, encode, fingerprint
from manifests.digest import PREFIX, Digest, digest_of, short, to_hex
from manifests.errors import BadInputError, DeadlineError, IntegrityError, NotApprovedError
from manifests.reproduction import FINDINGS_FILE, REPRODUCE, Findings
from manifests.spec import EvaluatorSource, Limits, Slice, Spec, SpecDocument


@dataclass(frozen=True)
class Request:
    rows: int | None  # from each cell; None is all
    allowed_loaders: Collection[str]
    budget: str
    gpus: int

    @property
    def limits(self) -> Limits:
        written = msgspec.structs.asdict(LimitsRecipe(budget=self.budget, gpus=self.gpus))
        seconds = {key: parse_duration(written[key]) for key in ("budget", "stall")}
        return msgspec.convert(written | seconds, Limits)


def spec_to_run(store: Volume, ref: str, request: Request) -> SpecDocument:
    """A new one for the result that `ref` means, unless it names such a spec of this store's, to go on with."""
    if request.gpus < 1 or (request.rows is not None and request.rows < 1):
        raise BadInputError("`rows` and `gpus` must be at least 1", hint="For every row, give `rows=None`.")
    limits, digest = request.limits, identify(store, ref)
    if is_spec(store, digest) and marks(store, digest) and _reproduces(own := load_spec(store, digest)):
        return own
    original, result = _signed_result(store, ref)
    _require_sound_names(original.spec)
    if not marks(store, original.digest):
        _require_allowed(original.spec, request.allowed_loaders)
    source, same_source = _installed_source(original.spec)
    with store.writing():
        require_inputs(store, original.spec)
        asked = {
            "evaluator": original.spec.evaluator.name,
            "result": result,
            "rows": request.rows,
            "seed": secrets.token_hex(16),
            "params": original.spec.params,
            "spec": original.data.decode(),
            "same_source": same_source,
        }
        plan = _plan(store, original.spec, result, asked)
        document = SpecDocument.from_canonical(encode(_own_spec(original, plan, source, limits)), "The new spec")
        record_without_file(store, document, f"(reproduces {short(result)})")
    return document


@contextmanager
def going_on_with(own: SpecDocument) -> Iterator[None]:
    """The same command again would draw other rows, and there is no recipe to change."""
    name = short(own.digest)
    try:
        yield
    except DeadlineError as error:
        more = f"`artstore approve {name} --again` and `artstore reproduce {name}`"
        raise DeadlineError(error.message, f"Lower --rows or raise --budget. Or keep what is done: {more}.") from None
    except NotApprovedError as error:
        raise NotApprovedError(
            error.message, error.hint.replace("run this again", f"`artstore reproduce {name}`")
        ) from None


def _reproduces(document: SpecDocument) -> bool:
    return document.spec.evaluator.name == REPRODUCE


def _signed_result(store: Volume, ref: str) -> tuple[SpecDocument, Digest]:
    """Its signatures must be sound, whoever made them."""
    located = locate_result(store, ref)
    signed, document = read_provenance(store, located.spec, located.path), load_spec(store, located.spec)
    approval_behind(store, signed)
    if (
        located.result not in (None, signed.result)
        or read_result(load_artifact(store, signed.result)).spec != signed.spec
    ):
        raise IntegrityError(f"{ref} is not the result that was signed for its spec", f"See `artstore audit {ref}`.")
    if _reproduces(document):
        raise BadInputError(f"{ref} is somebody's reproduction of a result", hint="Name that result itself.")
    return document, signed.result


def _require_sound_names(spec: Spec) -> None:
    """A summary may make folders of them."""
    models, slices = ([each.name for each in part] for part in (spec.models, spec.slices))
    for name in models:
        require_model_name(name)
    is_distinct = len(set(models)) == len(models) and len(set(slices)) == len(slices)
    if not (is_distinct and slices and all(map(is_slice_name, slices)) and spec.baseline == next(iter(models), None)):
        raise IntegrityError("The result's spec is not one that artstore prepares", hint="Do not rely on the result.")


def _require_allowed(spec: Spec, allowed: Collection[str]) -> None:
    given = {each.strip().lower().removeprefix(PREFIX) for each in allowed}
    sources = dict.fromkeys(model.weights.loader.source for model in spec.models if model.weights.loader)
    refused = {digits: source for source in sources if (digits := to_hex(digest_of(source.encode()))) not in given}
    if refused:
        lines = [f"The spec brings {count(len(refused), 'loader')}: Python of its author's, which would run as you."]
        for digits, source in refused.items():
            lines += [f"SHA-256 {digits}", *(f"| {line}" for line in source.expandtabs().splitlines())]
        flags = " ".join(f"--allow-loader {digits}" for digits in refused)
        raise NotApprovedError(
            "\n".join(lines), hint=f"Nothing has run. If you have read it and trust it, add: {flags}"
        )


def _installed_source(spec: Spec) -> tuple[EvaluatorSource, bool]:
    """All the code that will run, and whether the evaluator's is what the result's spec binds."""
    try:
        theirs = evaluator_source(entry_point(spec.evaluator.name))
    except BadInputError:
        raise BadInputError(
            f"The result is of the evaluator `{spec.evaluator.name}`, which is not installed",
            hint="No code is ever taken from a result. If you trust that evaluator, install its package.",
        ) from None
    ours = evaluator_source(entry_point(REPRODUCE))
    both = replace(
        ours,
        modules=theirs.modules | ours.modules,
        computing=fingerprint([theirs.computing, ours.computing]),
        libraries=(*theirs.libraries, *ours.libraries),
    )
    try:
        both = with_libraries_of(both, {model.weights.loader.source for model in spec.models if model.weights.loader})
    except (SyntaxError, ValueError) as error:
        raise BadInputError(f"The spec's loader is not Python that runs here: {error}", "Ask its author.") from None
    return both, theirs.modules == spec.evaluator.modules


def _plan(store: Volume, spec: Spec, result: Digest, asked: Mapping[str, object]) -> Plan:
    evaluator = load_evaluator(REPRODUCE)
    with InputFiles(store, quick=True) as files:
        inputs = SliceInputs(store, files.model_files(spec.models), spec.slices, files.folder(result))
        return evaluator.plan(inputs, msgspec.convert(asked, evaluator.Params))


def _own_spec(original: SpecDocument, plan: Plan, source: EvaluatorSource, limits: Limits) -> Spec:
    params, theirs = msgspec.to_builtins(plan.params), original.spec
    tables = [cell["tokens"]["artifact"] for cell in params["cells"]]
    return Spec(
        evaluator=source,
        baseline=theirs.baseline,
        models=tuple(replace(model, trained_on=()) for model in theirs.models),
        slices=tuple(Slice(each.name, each.artifact, each.rows) for each in theirs.slices),
        cells=tuple(plan.cells),
        params=params,
        limits=limits,
        gate={},
        evidence={"result": params["result"]} | {f"tokens.{n}": each for n, each in enumerate(dict.fromkeys(tables))},
        notes=tuple(plan.notes),
        output_bytes=plan.output_bytes,
        memory_bytes=plan.memory_bytes,
        cell_keys=tuple(fingerprint([params["seed"], number]) for number in range(len(plan.cells))),
        title=f"Reproduces result {short(params['result'])} of spec {short(original.digest)} ({theirs.evaluator.name})",
    )


def sign_findings(store: Volume, run: SealedResult, key: SigningKey) -> Reproduction:
    """The statement holds the time of the run, so signing it again gives the same."""
    with run.artifact.open(FINDINGS_FILE) as file:
        findings = decode(file.read(), Findings, FINDINGS_FILE)
    own, located = run.result.spec, locate_result(store, findings.result)
    finished = read_provenance(store, own, SpecPaths(own).seal).provenance.run_details.metadata.finished_on
    facts = Reproduced(key.public.openssh, findings, own, finished, run.result.environment, version("artstore"))
    signed = SignedReproduction.verify(sign(key, REPRODUCTION_TYPE, [Resource.of("result", findings.result)], facts))
    with store.writing():
        records.create(store, signed.path, signed.envelope)
    runner = read_provenance(store, located.spec, located.path).runner
    return signed.as_shown(lambda signer: Trust(store).trusts(signer, "runner"), runner)
