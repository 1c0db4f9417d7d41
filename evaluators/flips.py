"""Which rows one model gets right and the other wrong, in words and as views, for any measure that is an `Accuracy`.

The comparison loop counts them by itself, into `Comparison.flips`.
"""

from collections.abc import Sequence

import numpy as np

from artifactstore.text import count
from evaluators.paired import Pair
from evaluators.statistics import Accuracy, Floats
from evaluators.verdicts import Finding, judged, plain_verdict
from evaluators.views import furthest_rows
from manifests.result import Examples


def accuracy_verdict(finding: Finding) -> str:
    """For a headline of any other kind, the plain verdict."""
    baseline, candidate, estimate = finding.baseline, finding.candidate, finding.estimate
    flips, name = finding.flips.get(finding.headline.key), finding.headline.name
    if flips is None or estimate.value is None:
        return plain_verdict(finding)
    if finding.identical:
        return f"{candidate} and {baseline} have the same {name} on every row."
    flipped = f"It does better on {count(flips.gained, 'row')} and worse on {flips.lost:,}."
    if not estimate.value:
        return f"{candidate}'s {name} is the same as {baseline}'s. {flipped}"
    amount = f"{abs(estimate.value) * 100:.3g} points"
    side, merit = ("higher", "better") if estimate.value > 0 else ("lower", "worse")
    observed = f"{candidate}'s {name} is {amount} {side} than {baseline}'s"
    return f"{judged(observed, estimate, f'{candidate} is {merit} than {baseline} by {amount} of {name}')} {flipped}"


def flipped_rows(pair: Pair, measure: Accuracy, by: tuple[str, Floats] | None = None) -> Sequence[Examples]:
    """A view of the rows that the candidate loses, and one of those that it gains. Its table must have `row`.

    The two have one title up to its colon, by which a report tells what was left out.
    `by` names a figure and gives it for each of the candidate's rows. Those where it is largest are shown, with it.
    """
    rows, differences = pair.candidate, pair.differences(measure)
    label, values = by or (f"change in {measure.name}", differences)
    numbers = rows.table["row"].to_numpy()
    return [
        furthest_rows(
            f"Rows that flipped in {measure.name}: {rows.cell.label} ({flipped.sum():,} {verb})",
            rows.cell.slice,
            label,
            numbers[flipped],
            values[flipped],
        )
        for verb, flipped in (("lost", differences < 0), ("gained", differences > 0))
        if np.any(flipped)
    ]
