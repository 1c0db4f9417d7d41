"""All that a reader of a verdict must be told. The approver's screen, the result, its report and its audit ask here.

A result is sealed with its caveats. Those of 0.1.0 have none, so theirs are worked out each time that they are shown.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from artifactstore.results.gate import copies_of_baseline, judge
from artifactstore.slices.prior_use import held_out_caveat
from artifactstore.text import listed, quoted
from manifests.codec import fingerprint
from manifests.digest import short
from manifests.result import Caveat, Result
from manifests.spec import Spec

LATE_GATE = (
    "The gate was not fixed before the numbers: some that it judges already existed in the store when it was approved."
)
_UNTOLD = " The approver signed elsewhere, and was not told."

_STORED_DTYPE = re.compile(r", (?:stored in )?(b?float\d\d)\b")  # in a model's description
_BITS = {"bfloat16": 16, "float16": 16, "bf16-mixed": 16, "float32": 32, "float64": 64}


def caveats_of(
    spec: Spec,
    result: Result | None = None,
    *,
    of_summary: Sequence[str] = (),
    late_gate: bool = False,
    approver_told: bool = True,
) -> tuple[Caveat, ...]:
    """Without a result, those that are known before the run. Those that weaken the verdict come first."""
    if result and result.caveats is not msgspec.UNSET:
        return result.caveats
    texts = [LATE_GATE + ("" if approver_told else _UNTOLD)] if late_gate else []
    texts += [caveat for data_slice in spec.slices if (caveat := held_out_caveat(data_slice))]
    texts += [*spec.caveats, *_copies(spec), *(_dropped(result) if result else ()), *of_summary]
    found = [*map(Caveat, texts), *_quantised(spec), *_dtypes(spec), *_own_settings(spec)]
    if result and spec.format == 1:
        found += [*map(Caveat, _of_first_release(spec, result)), *(Caveat(note, weakens=False) for note in spec.notes)]
    return tuple(sorted(dict.fromkeys(found), key=lambda caveat: not caveat.weakens))


def _copies(spec: Spec) -> Iterator[str]:
    if names := sorted({name for name, _ in copies_of_baseline(spec)}):
        yield f"The weights of {listed(names)} are those of {spec.baseline}. A copy of the baseline meets no gate."


def _dropped(result: Result) -> Iterator[str]:
    for cell in result.cells:
        if cell.status == "dropped":
            yield f"Dropped: {cell.label}. {cell.reason}"


def _quantised(spec: Spec) -> Iterator[Caveat]:
    by_scheme = defaultdict(list)
    for model in spec.models:
        if model.quantisation:
            by_scheme[model.quantisation].append(model.name)
    for each, names in by_scheme.items():
        yield Caveat(f"The weights of {listed(names)} are in {each.scheme}, {each.measured}.", not each.complete)


def _dtypes(spec: Spec) -> Iterator[Caveat]:
    """Only a wider type holds every weight as it is stored."""
    by_dtypes, runs = defaultdict(list), spec.dtypes
    for model in spec.models:
        stored, run = _STORED_DTYPE.search(model.description), runs.get(model.name, "")
        if stored and run in _BITS and stored[1] != run:
            by_dtypes[stored[1], run].append(model.name)
    for (dtype, run), names in by_dtypes.items():
        yield Caveat(
            f"The weights of {listed(names)} are stored in {dtype}, and run in {run}.",
            weakens=_BITS[run] <= _BITS.get(dtype, 0),
        )


def _own_settings(spec: Spec) -> Iterator[Caveat]:
    """They are what the author set out to compare, so they cast no doubt."""
    by_setting = defaultdict(list)
    for model in spec.models:
        weights = model.weights
        settings = (
            weights.dtype and f"running in {weights.dtype}",
            weights.chat_template and f"another chat template, {short(fingerprint(weights.chat_template))}",
            weights.system and f"the system prompt {quoted(weights.system)}",
        )
        for setting in filter(None, settings):
            by_setting[setting].append(model.name)
    for setting, names in by_setting.items():
        yield Caveat(f"The figures of {listed(names)} come from {setting}.", weakens=False)


def _of_first_release(spec: Spec, result: Result) -> Iterator[str]:
    if result.comparisons:
        yield (
            "These intervals are from artstore 0.1.0, and are too narrow if the rows are few, uneven, repeated or "
            "crossed, or if there are several candidates. To see today's, prepare and run the recipe again."
        )
    for sealed, now in zip(result.gate, judge(spec, result.cells, result.comparisons), strict=False):
        if sealed.met and not now.met:
            yield f"The gate {now.label} would not be met today: {now.reason}."
    if result.gate and any(
        cell.reused_chunks for cell in result.cells if cell.model != spec.baseline or not cell.model
    ):
        yield "It reused earlier work, and artstore 0.1.0 did not record whether the gate was fixed before that."
