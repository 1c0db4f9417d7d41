"""The words in which every evaluator says how sure a difference is."""

from artifactstore.text import count
from manifests.result import Estimate


def judged(observed: str, estimate: Estimate, if_clear: str = "") -> str:
    """A sentence from the clause that says what was `observed`. `if_clear` replaces it when chance is ruled out."""
    if estimate.ci95 is None:
        return f"{observed}, but one row or group gives no interval."
    if estimate.p_value is None:
        return f"{observed}, by the same amount in every row or group, so there is no p-value."
    if estimate.is_clear:
        return f"{if_clear or observed}."
    among = "" if estimate.p_holm is None else " among this many candidates"
    return f"No clear difference: {observed}, which could be chance{among}."


def shows_no_difference(estimate: Estimate) -> bool:
    """In no row or group, as far as there are several to tell."""
    return estimate.ci95 == (0, 0) or (estimate.value == 0 and estimate.ci95 is None)


def nothing_in_common(candidate: str, baseline: str) -> str:
    return f"{candidate} and {baseline} have no row in common, so they are not compared."


def interval_words(estimate: Estimate, style: str) -> str:
    if estimate.ci95 is None:
        return "one row or group gives no interval"
    return f"95% interval {estimate.ci95[0]:{style}} to {estimate.ci95[1]:{style}}"


def pairing_words(paired: int, rows: int, same_tokens: bool) -> str:
    """What a verdict must add when the two models did not read the very same rows."""
    if paired < rows:
        return f" Only {paired:,} of its {count(rows, 'row')} could be compared."
    return "" if same_tokens else " The two read different tokens."
