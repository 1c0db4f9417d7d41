"""What an approver is shown. All of it comes from the bytes that are signed, but for what the store remembers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from artifactstore.approval.approvals import approved_before
from artifactstore.caveats import caveats_of
from artifactstore.slices.prior_use import held_out_finding, times_evaluated
from artifactstore.specs.history import preparations
from artifactstore.store.volume import Volume
from artifactstore.text import count, duration, quoted, size
from manifests.codec import fingerprint
from manifests.digest import Digest, short
from manifests.reproduction import REPRODUCE
from manifests.spec import Limits, Model, Slice, Spec, SpecDocument

MOST_LISTED = 4  # of the models that one pattern gives; more are shown as one line
GPUS_IN_A_NODE = 8

Field = tuple[str, str]  # a label, which is empty for a remark on the field before, and its text


@dataclass(frozen=True)
class Review:
    document: SpecDocument
    fields: list[Field]
    code: list[Field]  # each loader's source, under a sentence on what it builds
    earlier: list[Digest]  # specs of the same recipe that are still approved and unfinished
    first_row: Sequence[str] = ()  # as a model reads it, where the spec has just been prepared


def review(store: Volume | None, document: SpecDocument, *, late_gate: bool) -> Review:
    fields = [(label, text) for label, text in _fields(document.spec, store) if text]
    if document.spec.gate and not (store and preparations(store, document.digest)):
        fields.append(
            ("", "only the store that runs it knows whether these numbers exist already; the result will say")
        )
    fields += [("Caveat", caveat.text) for caveat in caveats_of(document.spec, late_gate=late_gate)]
    earlier = approved_before(store, document) if store else []
    return Review(document, fields, list(_loaders(document.spec.models)), earlier)


def _fields(spec: Spec, store: Volume | None) -> Iterator[Field]:
    source = f"{count(len(spec.evaluator.modules), 'module')} of source, {short(fingerprint(spec.evaluator.modules))}"
    yield "Title", spec.title
    yield "Evaluator", f"{spec.evaluator.name} ({source})"
    yield from _models(spec)
    for data_slice in spec.slices:
        yield from _slice(spec, data_slice, store)
    yield "Work", _work(spec)
    params = spec.params["params"] if spec.evaluator.name == REPRODUCE else spec.params
    yield "Params", ", ".join(f"{name} = {quoted(value)}" for name, value in params.items())
    yield "Evidence", ", ".join(f"{name} {short(digest)}" for name, digest in spec.evidence.items())
    yield from (("Note", note) for note in spec.notes)
    yield "Budget", _budget(spec.limits)
    yield "Limits", _limits(spec.limits)
    gate = ", ".join(map(str, spec.rules))
    yield "Gate", f"{gate}, on the worse end of the 95% interval" if gate else "none"
    if spec.any_candidate_will_do:
        yield "", "one candidate that meets every rule is enough; the intervals are widened for the number tried"


def _models(spec: Spec) -> Iterator[Field]:
    for _, members in groupby(spec.models, key=lambda model: model.name.partition(".")[0]):
        matches = list(members)
        if len(matches) > MOST_LISTED:
            kinds = list(dict.fromkeys(map(_describe, matches)))
            described = "; ".join(kinds[:2]) + (f"; and {len(kinds) - 2} other kinds" if kinds[2:] else "")
            yield ("Models", f"{len(matches)}, {matches[0].name} to {matches[-1].name}: {described}")
        else:
            for model in matches:
                role = " (the baseline)" if model.name == spec.baseline != "baseline" else ""
                yield ("Model", f"{model.name}{role}: {_describe(model)}, {short(model.weights.artifacts[-1])}")


def _describe(model: Model) -> str:
    return f"{model.description}, {count(model.parameters, 'parameter')}"


def _slice(spec: Spec, data_slice: Slice, store: Volume | None) -> Iterator[Field]:
    tables = list({cell.tokens.artifact: cell.tokens for cell in spec.cells if cell.slice == data_slice.name}.values())
    counts = [count(data_slice.rows, "row")]
    counts += [_range([getattr(each, noun) for each in tables], noun) for noun in ("tokens", "targets") if tables]
    yield ("Slice", f"{data_slice.name}: {', '.join(counts)}, {short(data_slice.artifact)}")
    left_out = data_slice.left_out | {reason: rows for each in tables for reason, rows in each.left_out.items()}
    if left_out:
        yield ("", "left out: " + ", ".join(f"{rows:,} {reason}" for reason, rows in left_out.items()))
    yield ("", f"held out: {held_out_finding(data_slice.held_out)}")
    if data_slice.role == "test":
        seen = times_evaluated(store, data_slice.artifact) if store else ""
        yield ("", f"a test slice: {seen or 'only the store that runs it knows how often it was evaluated'}")


def _range(amounts: Sequence[int], noun: str) -> str:
    return f"{min(amounts):,}{f' to {max(amounts):,}' if max(amounts) > min(amounts) else ''} {noun}"


def _work(spec: Spec) -> str:
    work = f"{count(len(spec.cells), 'cell')} in {count(sum(cell.chunks for cell in spec.cells), 'chunk')}"
    work += f", {sum(cell.tokens.tokens for cell in spec.cells):,} tokens"
    work += f"; the models take {size(spec.memory_bytes)} of memory" if spec.memory_bytes else ""
    return work + (f"; the output takes {size(spec.output_bytes)} on disk" if spec.output_bytes else "")


def _budget(limits: Limits) -> str:
    if limits.device == "cpu" or limits.budget <= 3_600:
        return f"at most {duration(limits.budget)} of device time, over all workers and restarts"
    gpus = max(GPUS_IN_A_NODE, limits.gpus)
    return f"at most {round(limits.budget / 3_600, 1):g} GPU-hours, about {duration(limits.budget / gpus)} on {gpus}"


def _limits(limits: Limits) -> str:
    parts = [
        f"{limits.gpus} GPUs for each evaluator" if limits.gpus > 1 else f"{limits.device} device",
        f"{count(limits.attempts, 'attempt')} a chunk",
        f"stalled after {duration(limits.stall)}",
        f"up to {count(limits.max_dropped, 'cell')} dropped" if limits.max_dropped else "no cell dropped",
    ]
    return ", ".join(parts)


def _loaders(models: Sequence[Model]) -> Iterator[Field]:
    for loader in dict.fromkeys(model.weights.loader for model in models if model.weights.loader):
        users = ", ".join(model.name for model in models if model.weights.loader == loader)
        yield f"This code runs under your approval. Its `{loader.function}` builds {users}:", loader.source
