"""Whether a gate comes after its numbers: the store holds work for both sides of a comparison that it judges.

Finished chunks and results count, own or pulled, from any spec. A gate that an earlier approval fixed in time stays in
time while it is only given more budget, models or slices. Leaving a comparison out makes it another gate.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from artifactstore.store import records
from artifactstore.store.specs import SpecPaths, has_chunks, is_sealed, load_spec, pulled_for, stored_specs
from artifactstore.store.volume import Volume
from manifests.digest import Digest
from manifests.run import Grant
from manifests.spec import SpecDocument

Work = tuple[str, tuple[Digest, ...], Digest]  # a cell's evaluator, weights and token table, whatever code computed it
Sides = frozenset[Work]  # of one comparison


class _Judged(NamedTuple):
    sides: Sides
    rules: frozenset[tuple[str, float]]
    telling: Sides  # the work that tells whether some rule is met


@dataclass(frozen=True)
class _Stored:
    store: Volume
    document: SpecDocument

    @cached_property
    def works(self) -> list[Work]:
        spec = self.document.spec
        weights = {model.name: model.weights.digest for model in spec.models}
        return [
            (spec.evaluator.name, tuple(weights[name] for name in cell.models), cell.tokens.artifact)
            for cell in spec.cells
        ]

    @cached_property
    def _compared(self) -> list[tuple[str, Work, Sides]]:
        """Each slice, candidate and comparison. Where the baseline has no cell of its own, one holds both sides."""
        spec = self.document.spec
        cells = list(zip(spec.cells, self.works, strict=True))
        baselines = {cell.slice: work for cell, work in cells if cell.model == spec.baseline}
        return [
            (cell.slice, work, frozenset({work, baselines.get(cell.slice, work)}))
            for cell, work in cells
            if cell.model != spec.baseline or not cell.model or cell.slice not in self._with_candidates
        ]

    @cached_property
    def comparisons(self) -> set[Sides]:
        return {sides for _, _, sides in self._compared}

    @cached_property
    def judged(self) -> set[_Judged]:
        found = set()
        for slice_name, candidate, sides in self._compared:
            if rules := self.document.spec.rules_on(slice_name):
                needs_baseline = all(rule.metric.startswith("delta_") for rule in rules)
                limits = frozenset((rule.name, rule.limit) for rule in rules)
                found.add(_Judged(sides, limits, sides if needs_baseline else frozenset({candidate})))
        return found

    @cached_property
    def _with_candidates(self) -> set[str]:
        return {cell.slice for cell in self.document.spec.cells if cell.model != self.document.spec.baseline}

    def done(self) -> Iterator[tuple[Work, Digest]]:
        """The cells that have any numbers here, with their keys."""
        store, digest = self.store, self.document.digest
        has_result = is_sealed(store, digest) or pulled_for(store, digest, "result")
        pulled = set(pulled_for(store, digest, "cell").values())
        for work, key in zip(self.works, self.document.spec.cell_keys, strict=True):
            if has_result or key in pulled or has_chunks(store, key):
                yield work, key

    def has_params_of(self, other: "_Stored") -> bool:
        """Of those that both have, since another version of an evaluator may have more."""
        ours, theirs = self.document.spec.params, other.document.spec.params
        return all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())


def is_late_gate(store: Volume, document: SpecDocument) -> bool:
    if not document.spec.gate:
        return False
    ours = _Stored(store, document)
    others = (_Stored(store, each) for each in records.read_each(stored_specs(store), partial(load_spec, store)))
    related = [each for each in others if not set(each.works).isdisjoint(ours.works)]
    keys, known = set(document.spec.cell_keys), {work for work, _ in ours.done()}
    known |= {work for each in related for work, key in each.done() if key in keys or each.has_params_of(ours)}
    in_time = {judged for each in related if _fixed_this_gate(each, ours, related) for judged in each.judged}
    return any(judged.telling <= known for judged in ours.judged - in_time)


def _fixed_this_gate(earlier: _Stored, ours: _Stored, related: list[_Stored]) -> bool:
    spec, now = earlier.document.spec, ours.document.spec
    if not earlier.judged <= ours.judged or not earlier.has_params_of(ours):
        return False
    if now.any_candidate_will_do != spec.any_candidate_will_do:
        return False
    if [model.weights for model in spec.models[:1]] != [model.weights for model in now.models[:1]]:
        return False  # with the sides swapped, the same rule says the opposite
    first = records.read(earlier.store, f"{SpecPaths(earlier.document.digest).grants}/0", Grant)
    if first is None or first.late_gate is not None:
        return first is not None and not first.late_gate
    # 0.1.0 did not record it, so it was in time unless another gate, or none, may have come first.
    return all(each.document.spec.gate == now.gate for each in related if each.comparisons & earlier.comparisons)
