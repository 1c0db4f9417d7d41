"""The decision rule, fixed before the numbers are seen and judged on the worse end of each 95% interval."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from artifactstore.text import count, listed
from manifests.result import CellResult, Comparison, GateCheck, Interval, Result
from manifests.spec import Rule, Spec

_INCOMPLETE = "not every planned comparison was made"


class _Subject(NamedTuple):
    """What a rule judges: a candidate on a slice or, where there is none, the one model."""

    model: str
    slice: str
    intervals: dict[str, Interval | None]  # of its differences and of its own figures
    refusal: str = ""  # why it meets no rule


def judge(spec: Spec, cells: Sequence[CellResult], comparisons: Sequence[Comparison]) -> list[GateCheck]:
    subjects = _subjects(spec, cells, comparisons)
    if not (spec.any_candidate_will_do and subjects):
        dropped = any(cell.status == "dropped" for cell in cells)
        refusal = _INCOMPLETE if dropped or not subjects else next(filter(None, (s.refusal for s in subjects)), "")
        return [_check(rule, subjects, refusal) for rule in spec.rules]
    checks = _by_candidate(spec, subjects)
    nearest = max(checks, key=lambda name: sum(check.met for check in checks[name]))
    winners = [name for name, own in checks.items() if all(check.met for check in own)]
    tried = count(max(len(checks), len(spec.models) - 1), "candidate")
    outcome = f"of {tried}, every rule is met by {listed(winners) if winners else 'none'}"
    return [GateCheck(c.rule, c.limit, c.met, f"{c.reason}; {outcome}", c.slice) for c in checks[nearest]]


def met_by(spec: Spec, result: Result) -> list[str]:
    """The models for which a result met its gate: none if it has no gate, or if that is not met."""
    if not result.gate or not result.meets_gate:
        return []
    checks = _by_candidate(spec, _subjects(spec, result.cells, result.comparisons))
    return [name for name, own in checks.items() if all(check.met for check in own)]


def copies_of_baseline(spec: Spec) -> set[tuple[str, str]]:
    """Each candidate, with its slice, that has the baseline's weights and reads the same tokens."""
    weights = {model.name: model.weights for model in spec.models}
    tables = {cell.slice: cell.tokens.artifact for cell in spec.cells if cell.model == spec.baseline}
    return {
        (cell.model, cell.slice)
        for cell in spec.cells
        if cell.model
        and spec.baseline
        and cell.model != spec.baseline
        and weights[cell.model] == weights[spec.baseline]
        and (spec.baseline in cell.models or cell.tokens.artifact == tables.get(cell.slice))
    }


def _subjects(spec: Spec, cells: Sequence[CellResult], comparisons: Sequence[Comparison]) -> list[_Subject]:
    own = {(each.model, each.slice): each for cell in cells for each in _own_figures(cell)}
    if not comparisons:
        return list(own.values()) if len(spec.models) <= 1 else []
    subjects, copies = [], copies_of_baseline(spec)
    for each in comparisons:
        key = (each.candidate, each.slice)
        intervals = {name: estimate.ci95 for name, estimate in each.estimates.items()}
        is_copy = each.baseline == spec.baseline and key in copies
        refusal = f"{each.candidate} is a copy of {each.baseline}" if is_copy else ""
        subjects.append(_Subject(*key, (own[key].intervals if key in own else {}) | intervals, refusal))
    return subjects


def _own_figures(cell: CellResult) -> Iterator[_Subject]:
    """A cell that reports on several models has each one's metrics under its name."""
    for name, intervals in cell.metrics.items():
        owner, _, key = name.rpartition(".")
        if key == "ci95" and isinstance(intervals, dict):
            yield _Subject(owner or cell.model or "the model", cell.slice, intervals)


def _by_candidate(spec: Spec, subjects: Sequence[_Subject]) -> dict[str, list[GateCheck]]:
    judged = {each.name for each in spec.slices if spec.rules_on(each.name)}
    checks = {}
    for name in dict.fromkeys(each.model for each in subjects):
        own = [each for each in subjects if each.model == name and each.slice in judged]
        refusal = _INCOMPLETE if len(own) < len(judged) else next(filter(None, (s.refusal for s in own)), "")
        checks[name] = [_check(rule, own, refusal) for rule in spec.rules]
    return checks


def _check(rule: Rule, subjects: Sequence[_Subject], refusal: str) -> GateCheck:
    judged = [each for each in subjects if rule.slice in (None, each.slice)]
    met, reason = (False, refusal or _INCOMPLETE) if refusal or not judged else _judge_rule(rule, judged)
    return GateCheck(rule.name, rule.limit, met, reason, rule.slice)


def _judge_rule(rule: Rule, subjects: Sequence[_Subject]) -> tuple[bool, str]:
    is_upper, bounds = rule.name.startswith("max_"), []
    for each in subjects:
        label, interval = f"{each.model} on {each.slice}", each.intervals.get(rule.metric)
        if interval is None or not 0 < interval[1] - interval[0] < math.inf:
            return False, f"{label} has no interval for {rule.metric}"
        bounds.append((interval[is_upper], label))
    bound, label = max(bounds) if is_upper else min(bounds)
    inside = bound < rule.limit if is_upper else bound > rule.limit
    may_touch = not rule.metric.startswith("delta_")
    return inside or (may_touch and bound == rule.limit), f"the worst bound is {bound:.4g}, for {label}"
