"""The approver's screen. All of it but the count of earlier evaluations comes from the bytes that are signed."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from artifactstore.approval.exposure import held_out_finding, times_evaluated
from artifactstore.cli.layout import paragraph
from artifactstore.store.core import ArtifactStore
from artifactstore.text import count, duration, size
from manifests.codec import fingerprint
from manifests.digest import short
from manifests.spec import Limits, Model, Slice, Spec, SpecDocument

MOST_IN_A_FLEET = 4  # more are shown as one line
GPUS_IN_A_NODE = 8


def review(document: SpecDocument, store: ArtifactStore | None) -> Iterator[str]:
    spec = document.spec
    yield f"Spec {document.digest}"
    yield ""
    source = f"{count(len(spec.evaluator.modules), 'module')} of source, {short(fingerprint(spec.evaluator.modules))}"
    yield from _field("Evaluator", f"{spec.evaluator.name} ({source})")
    yield from _models(spec)
    for piece in spec.slices:
        yield from _slice(spec, piece, store)
    yield from _field("Work", _work(spec))
    yield from _field("Params", ", ".join(f"{name} = {_value(value)}" for name, value in spec.params.items()))
    yield from _field("Evidence", ", ".join(f"{name} {short(digest)}" for name, digest in spec.evidence.items()))
    for note in spec.notes:
        yield from _field("Note", note)
    yield from _field("Budget", _budget(spec.limits))
    yield from _field("Limits", _limits(spec.limits))
    gate = ", ".join(f"{rule} = {limit:g}" for rule, limit in spec.gate.items())
    yield from _field("Gate", f"{gate}, on the worse end of the 95% interval" if gate else "none")
    yield from _loaders(spec.models)


def _field(label: str, text: str) -> list[str]:
    return paragraph(text, first=label.ljust(11))


def _models(spec: Spec) -> Iterator[str]:
    for _, members in groupby(spec.models, key=lambda model: model.name.partition(".")[0]):
        fleet = list(members)
        if len(fleet) > MOST_IN_A_FLEET:
            kinds = list(dict.fromkeys(map(_describe, fleet)))
            described = "; ".join(kinds[:2]) + (f"; and {len(kinds) - 2} other kinds" if kinds[2:] else "")
            yield from _field("Models", f"{len(fleet)}, {fleet[0].name} to {fleet[-1].name}: {described}")
        else:
            for model in fleet:
                role = " (the baseline)" if model.name == spec.baseline != "baseline" else ""
                yield from _field(
                    "Model", f"{model.name}{role}: {_describe(model)}, {short(model.weights.artifacts[-1])}"
                )


def _describe(model: Model) -> str:
    return f"{model.description}, {count(model.parameters, 'parameter')}"


def _slice(spec: Spec, piece: Slice, store: ArtifactStore | None) -> Iterator[str]:
    tables = list({cell.tokens.artifact: cell.tokens for cell in spec.cells if cell.slice == piece.name}.values())
    counts = [count(piece.rows, "row")]
    counts += [_range([getattr(each, noun) for each in tables], noun) for noun in ("tokens", "targets") if tables]
    yield from _field("Slice", f"{piece.name}: {', '.join(counts)}, {short(piece.artifact)}")
    left_out = piece.left_out | {reason: rows for each in tables for reason, rows in each.left_out.items()}
    if left_out:
        yield from _field("", "left out: " + ", ".join(f"{rows:,} {reason}" for reason, rows in left_out.items()))
    yield from _field("", f"held out: {held_out_finding(piece.held_out)}")
    if piece.role == "test":
        seen = f"this store has evaluated it {count(times_evaluated(store, piece.artifact), 'time')}" if store else ""
        yield from _field("", f"a test slice: {seen or 'only the store that runs it knows how often it was evaluated'}")


def _range(amounts: Sequence[int], noun: str) -> str:
    return f"{min(amounts):,}{f' to {max(amounts):,}' if max(amounts) > min(amounts) else ''} {noun}"


def _work(spec: Spec) -> str:
    work = f"{count(len(spec.cells), 'cell')} in {count(sum(cell.chunks for cell in spec.cells), 'chunk')}"
    work += f", {sum(cell.tokens.tokens for cell in spec.cells):,} tokens"
    work += f"; the models take {size(spec.memory_bytes)} of memory" if spec.memory_bytes else ""
    return work + (f"; the output takes {size(spec.output_bytes)} on disk" if spec.output_bytes else "")


def _value(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:30]}… ({len(text):,} characters; see the spec)"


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


def _loaders(models: Sequence[Model]) -> Iterator[str]:
    for loader in dict.fromkeys(model.weights.loader for model in models if model.weights.loader):
        users = ", ".join(model.name for model in models if model.weights.loader == loader)
        yield ""
        yield from paragraph(f"This code runs under your approval. Its `{loader.function}` builds {users}:")
        yield from (f"  | {line.expandtabs()}" for line in loader.source.replace("\r\n", "\n").split("\n"))
