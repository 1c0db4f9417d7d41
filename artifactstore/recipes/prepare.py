"""Turns a recipe into a spec: stores and binds every input, and refuses whatever can be known to fail."""

import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec

from artifactstore import sources
from artifactstore.checkpoints.live import leaving_the_caller_alone
from artifactstore.models.bind import bind_models
from artifactstore.outputs import write_whole
from artifactstore.plugin import BaseParams, Column, Evaluator, Plan
from artifactstore.recipes.gate import checked_gate
from artifactstore.recipes.git import git_state
from artifactstore.recipes.recipe import Recipe
from artifactstore.slices.build import bind_slice, require_columns, require_expected_targets
from artifactstore.slices.recipe import with_column_keys
from artifactstore.slices.split import split_caveats
from artifactstore.slices.table import SliceInputs
from artifactstore.specs.code import evaluator_source, with_libraries_of
from artifactstore.specs.diff import differences
from artifactstore.specs.history import record_prepared, record_without_file, spec_file_of
from artifactstore.specs.inputs import InputFiles
from artifactstore.specs.registry import entry_point, is_built_in, load_evaluator
from artifactstore.store.refs import read_spec_file
from artifactstore.store.volume import Volume
from manifests.codec import encode, fingerprint
from manifests.digest import Digest
from manifests.errors import BadInputError
from manifests.run import Circumstances, ModelSource
from manifests.spec import EvaluatorSource, Model, Slice, Spec, SpecDocument

BASELINE = "baseline"


@dataclass(frozen=True)
class PreparedSpec:
    document: SpecDocument
    file: Path | None  # None for a recipe that was a dict
    changes: list[str] | None  # since this recipe's last spec; None for its first
    first_row: Sequence[str] = ()  # lines that show it as a model reads it. They are no part of the spec


@dataclass(frozen=True)
class BoundInputs:
    """All that is known of a recipe before its evaluator plans."""

    evaluator: EvaluatorSource
    models: Sequence[Model]
    slices: Sequence[Slice]
    caveats: Sequence[str]


BeforePlan = Callable[[BoundInputs], SpecDocument | None]  # it may know the spec, and then nothing is planned


def prepare(store: Volume, recipe: Recipe, before_plan: BeforePlan = lambda inputs: None) -> PreparedSpec:
    file = _spec_file(recipe.source.file) if recipe.source.file else None
    git = git_state(recipe.folder, recipe.source.file)  # now, since storing the inputs can take hours
    with store.writing():
        document, first_row, models = _make_spec(store, recipe, before_plan)
        circumstances = Circumstances(git, models)
        if not (file and recipe.source.file):
            record_without_file(store, document, circumstances)
            return PreparedSpec(document, None, None, first_row)
        previous = record_prepared(store, document, recipe.source.file, recipe.source.text, circumstances)
    _require_replaceable(file)  # again, since storing the inputs can take hours
    write_whole(file, json.dumps(json.loads(document.data), indent=2).encode() + b"\n")
    return PreparedSpec(document, file, differences(previous, document) if previous else None, first_row)


def _spec_file(recipe: Path) -> Path:
    file = spec_file_of(recipe)
    _require_replaceable(file)
    return file


def _require_replaceable(file: Path) -> None:
    try:
        if file.exists() and (not file.is_file() or file.stat().st_size):
            read_spec_file(file)
    except BadInputError:
        raise BadInputError(f"{file} is in the way, and is not one of artstore's specs", "Move it first.") from None


def _make_spec(
    store: Volume, recipe: Recipe, before_plan: BeforePlan
) -> tuple[SpecDocument, list[str], dict[str, ModelSource]]:
    evaluator, source = _evaluator(recipe)
    params = recipe.source.convert(recipe.params, evaluator.Params, "params")
    encode([params, recipe.gate])  # refuses nan and huge integers before any work is done
    _check_slice_names(recipe)
    keep = _named_columns(params)
    asked = {name: with_column_keys(keys, params.column_keys) for name, keys in recipe.slices.items()}
    for keys in asked.values():
        require_columns(store, keys, recipe.folder, keep)  # now, since the models can take hours to fetch
    evidence = {name: sources.bind(store, place, recipe.folder) for name, place in recipe.evidence.items()}
    bound = bind_models(store, recipe.models, recipe.folder, evidence, getattr(params, "dtype", None))
    models = _baseline_first(bound.models)
    loaders = {model.weights.loader.source for model in models if model.weights.loader}
    source = with_libraries_of(source, loaders, bound.libraries)
    training = sorted({digest for model in models for digest in model.trained_on})
    slices = [
        bind_slice(store, name, keys, recipe.folder, keep=keep, training=training, evaluator=evaluator)
        for name, keys in asked.items()
    ]
    if known := before_plan(BoundInputs(source, models, slices, bound.caveats)):
        return known, [], bound.sources
    plan, slices, first_row = _plan(store, recipe, evaluator, params, models, slices, bound.given_tokenizer)
    gate = checked_gate(recipe, plan.gateable)
    if recipe.limits.max_dropped >= len(plan.cells):
        problem = f"would let all {len(plan.cells)} cells be dropped"
        raise recipe.source.error(problem, "Lower it.", "limits", "max_dropped")
    spec = Spec(
        evaluator=source,
        baseline=models[0].name if models else None,
        models=tuple(models),
        slices=tuple(slices),
        cells=tuple(plan.cells),
        params=msgspec.to_builtins(plan.params),
        limits=recipe.limits,
        gate=gate,
        evidence={name: artifact.digest for name, artifact in evidence.items()},
        notes=tuple(plan.notes),
        output_bytes=plan.output_bytes,
        memory_bytes=plan.memory_bytes,
        caveats=(*bound.caveats, *split_caveats(recipe.slices), *plan.caveats),
        cell_keys=_cell_keys(source, plan, models),
        title=recipe.title,
    )
    return SpecDocument.from_canonical(encode(spec), "The spec"), first_row, bound.sources


def _evaluator(recipe: Recipe) -> tuple[Evaluator, EvaluatorSource]:
    try:
        return load_evaluator(recipe.evaluator), evaluator_source(entry_point(recipe.evaluator))
    except SyntaxError as error:
        raise BadInputError(f"{error.filename}, line {error.lineno}: {error.msg}", "Mend the evaluator.") from None
    except BadInputError as error:
        raise recipe.source.error(error.message, error.hint, "evaluator") from None


def _cell_keys(source: EvaluatorSource, plan: Plan, models: Sequence[Model]) -> tuple[Digest, ...]:
    """All that a cell's chunks depend on, without labels or limits, so that specs which ask the same share them."""
    shared = fingerprint([source.computing, plan.params.for_compute()])
    weights = {model.name: model.weights.digest for model in models}
    return tuple(
        fingerprint([shared, [weights[name] for name in cell.models], cell.tokens.artifact, cell.chunk_rows])
        for cell in plan.cells
    )


def _check_slice_names(recipe: Recipe) -> None:
    """A slice's name becomes a folder in a result, also on a disk that ignores letter case."""
    folded = [name.casefold() for name in recipe.slices]
    for name in recipe.slices:
        if not is_slice_name(name) or folded.count(name.casefold()) > 1:
            hint = "Use letters, digits, `-`, `_` and `.`, and names that differ in more than letter case."
            raise recipe.source.error("this cannot be a slice's name", hint, "slices", name)


def is_slice_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.+@= -]{0,99}", name))


def _baseline_first(models: Sequence[Model]) -> list[Model]:
    return sorted(models, key=lambda model: model.name.lower() != BASELINE)


def _plan(
    store: Volume,
    recipe: Recipe,
    evaluator: Evaluator,
    params: BaseParams,
    models: Sequence[Model],
    slices: list[Slice],
    given_tokenizer: Container[str],
) -> tuple[Plan, list[Slice], list[str]]:
    # Our own evaluators plan from a checkpoint's headers. Another's may read anything.
    with InputFiles(store, quick=True, headers_only=is_built_in(recipe.evaluator)) as files, leaving_the_caller_alone():
        loadable = [replace(each, given_tokenizer=each.name in given_tokenizer) for each in files.model_files(models)]
        while True:
            inputs = SliceInputs(store, loadable, slices, recipe.folder)
            plan = evaluator.plan(inputs, params)
            planned, slices = slices, inputs.audited_slices()
            if [each.artifact for each in planned] == [each.artifact for each in slices]:
                break
    inputs.require_prompting_used()
    for each in slices:
        require_expected_targets(each.name, recipe.slices[each.name], plan.cells)
    return replace(plan, caveats=[*inputs.caveats, *plan.caveats]), slices, inputs.first_row()


def _named_columns(params: BaseParams) -> list[str]:
    hints: Mapping[str, object] = get_type_hints(type(params))
    values = (getattr(params, name) for name, hint in hints.items() if Column in (hint, *get_args(hint)))
    return [value for value in values if isinstance(value, str)]
