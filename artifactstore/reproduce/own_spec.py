"""The spec with which a reader reproduces a result.

Of the author's spec it takes the weights, the slices and the parameters. The evaluator is the installed one, the tokens
are made here, the limits are the reader's, and the seed is new, so no chunk is ever reused.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from artifactstore.models.recipe import require_model_name
from artifactstore.plugin import Plan
from artifactstore.recipes.prepare import is_slice_name
from artifactstore.recipes.recipe import LimitsRecipe
from artifactstore.reproduce.own_copies import own_inputs
from artifactstore.results.find import locate_result, read_result
from artifactstore.results.pulled import approval_behind, read_provenance
from artifactstore.slices.table import SliceInputs
from artifactstore.specs.code import evaluator_source, with_libraries_of
from artifactstore.specs.history import preparations, record_without_file
from artifactstore.specs.inputs import InputFiles
from artifactstore.specs.registry import entry_point, load_evaluator
from artifactstore.store.artifacts import load_artifact
from artifactstore.store.refs import identify
from artifactstore.store.specs import is_spec, load_spec
from artifactstore.store.volume import Volume
from artifactstore.text import count, parse_duration
from manifests.codec import encode, fingerprint
from manifests.digest import PREFIX, Digest, digest_of, short, to_hex
from manifests.errors import BadInputError, IntegrityError, NotApprovedError
from manifests.reproduction import REPRODUCE
from manifests.run import Circumstances
from manifests.spec import EvaluatorSource, Limits, Slice, Spec, SpecDocument

USUAL_ROWS = 100


@dataclass(frozen=True)
class Request:
    rows: int | Literal["all"] | None  # from each cell
    allowed_loaders: Collection[str] = ()
    budget: float = 3600
    gpus: int = 1

    def __post_init__(self) -> None:
        numbers = [self.gpus, *([] if self.rows in ("all", None) else [self.rows])]
        if not all(type(each) is int and 0 < each < 2**53 for each in numbers):
            raise BadInputError("`rows` and `gpus` are whole numbers from 1", hint='For every row, give rows="all".')

    @property
    def limits(self) -> Limits:
        usual = LimitsRecipe()
        return Limits(self.budget, usual.attempts, usual.device, self.gpus, 0, parse_duration(usual.stall))


def spec_to_run(store: Volume, ref: str, request: Request) -> SpecDocument:
    """A new one for the result that `ref` means, unless it names such a spec of this store's, to go on with."""
    digest = identify(store, ref)
    if is_spec(store, digest) and preparations(store, digest) and _reproduces(own := load_spec(store, digest)):
        return own
    original, result = _signed_result(store, ref)
    _require_sound_names(original.spec)
    if not preparations(store, original.digest):
        _require_allowed(original.spec, request.allowed_loaders)
    source, same_source = _installed_source(original.spec)
    with store.writing():
        slices, libraries = own_inputs(store, original.spec)
        source = replace(source, libraries=tuple(sorted({*source.libraries, *libraries})))
        asked = {
            "evaluator": original.spec.evaluator.name,
            "result": result,
            "rows": None if request.rows == "all" else request.rows or USUAL_ROWS,
            "seed": secrets.token_hex(16),
            "params": original.spec.params,
            "spec": original.data.decode(),
            "same_source": same_source,
        }
        plan = _plan(store, original.spec, slices, result, asked)
        document = SpecDocument.from_canonical(
            encode(_own_spec(original, slices, plan, source, request.limits)), "The new spec"
        )
        record_without_file(store, document, Circumstances())
    return document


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


def _plan(store: Volume, spec: Spec, slices: Sequence[Slice], result: Digest, asked: Mapping[str, object]) -> Plan:
    evaluator = load_evaluator(REPRODUCE)
    with InputFiles(store, quick=True) as files:
        inputs = SliceInputs(store, files.model_files(spec.models), slices, files.folder(result))
        return evaluator.plan(inputs, msgspec.convert(asked, evaluator.Params))


def _own_spec(
    original: SpecDocument, slices: Sequence[Slice], plan: Plan, source: EvaluatorSource, limits: Limits
) -> Spec:
    params, theirs = msgspec.to_builtins(plan.params), original.spec
    tables = [cell["tokens"]["artifact"] for cell in params["cells"]]
    return Spec(
        evaluator=source,
        baseline=theirs.baseline,
        models=tuple(replace(model, trained_on=()) for model in theirs.models),
        slices=tuple(slices),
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
