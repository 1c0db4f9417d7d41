"""The words in which every evaluator says how sure a difference is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from artifactstore.text import count
from evaluators.statistics import Measure
from manifests.result import Estimate, Flips

_NO_INTERVAL = "there is no interval, which needs independent units that differ"


@dataclass(frozen=True)
class Finding:
    """What comparing one candidate found, for a verdict to put into words. It holds no rows."""

    baseline: str
    candidate: str
    headline: Measure
    estimates: dict[str, Estimate]  # by each measure's `key`
    metrics: Mapping[str, Any]  # the candidate's own
    rows: int  # the candidate's
    paired_rows: int  # those that count in the headline
    identical: bool  # the headline is 0 in each of those
    same_tokens: bool
    units: int  # the independent ones among the paired rows
    basis: str | None  # the same in words
    flips: dict[str, Flips] = field(default_factory=dict)  # by the `key` of each measure that is an `Accuracy`

    @property
    def estimate(self) -> Estimate:
        return self.estimates[self.headline.key]


def plain_verdict(finding: Finding) -> str:
    """The difference in the headline's unit, with no word on whether that is better."""
    estimate, unit = finding.estimate, finding.headline.unit or f"in {finding.headline.name}"
    if estimate.value is None:
        return nothing_in_common(finding.candidate, finding.baseline)
    differs = f"{finding.candidate} differs from {finding.baseline} by"
    if shows_no_difference(estimate):
        return f"{differs} 0 {unit}, so there is no p-value."
    if finding.headline.relative and estimate.p_value is None:  # a distance or a share is not tested against zero
        return f"{differs} {estimate.value:.4g} {unit} ({interval_words(estimate, '.4g')})."
    return judged(f"{differs} {estimate.value:+.4g} {unit}", estimate)


def judged(observed: str, estimate: Estimate, if_clear: str = "") -> str:
    """A sentence from the clause that says what was `observed`. `if_clear` replaces it when chance is ruled out."""
    if estimate.ci95 is None:
        return f"{observed}, but {_NO_INTERVAL}."
    if estimate.is_clear:
        return f"{if_clear or observed}."
    among = "" if estimate.p_holm is None else " among this many candidates"
    return f"No clear difference: {observed}, which could be chance{among}."


def shows_no_difference(estimate: Estimate) -> bool:
    """In no row or group, as far as there are several to tell."""
    return estimate.value == 0 and estimate.ci95 is None


def nothing_in_common(candidate: str, baseline: str) -> str:
    return f"{candidate} and {baseline} have no row in common, so they are not compared."


def interval_words(estimate: Estimate, style: str) -> str:
    if estimate.ci95 is None:
        return _NO_INTERVAL
    return f"95% interval {estimate.ci95[0]:{style}} to {estimate.ci95[1]:{style}}"


def pairing_words(paired: int, rows: int, same_tokens: bool) -> str:
    """What a verdict must add when the two models did not read the very same rows."""
    if paired < rows:
        return f" Only {paired:,} of its {count(rows, 'row')} could be compared."
    return "" if same_tokens else " The two read different tokens."
