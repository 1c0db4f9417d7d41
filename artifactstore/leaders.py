"""A result's rankings in words and as tables of text, which the terminal, the page and the Markdown all lead with."""

from collections import Counter
from collections.abc import Iterator

from artifactstore.text import count, listed
from manifests.result import Comparison, Estimate, Place, Ranking, Result

MOST_IN_FULL = 3  # slices
MOST_NAMED = 8  # in a sentence; the table has them all
METHOD = (
    "Each candidate is compared with the best, row by row, at a level that allows for the best having been picked "
    "from all of them."
)


def leads(result: Result) -> list[str]:
    """A paragraph for each slice or, of many, one that counts each winner's."""
    if len(result.rankings) <= MOST_IN_FULL:
        return [lead(result, each) for each in result.rankings]
    wins = Counter(each.best for each in result.rankings)
    kept = Counter(model for each in result.rankings for model in (each.best, *each.tied))
    winners = [f"{with_step(result, model)} on {times:,}" for model, times in wins.most_common()]
    never_worse = [model for model, times in kept.items() if times == len(result.rankings)]
    return [
        f"Of {count(len(result.rankings), 'slice')}, the best candidate is {listed(winners, MOST_NAMED)}. "
        + (
            f"Not clearly worse than the best on any: {listed(never_worse, MOST_NAMED)}."
            if never_worse
            else "Every candidate is clearly worse than the best on some slice."
        )
    ]


def lead(result: Result, ranking: Ranking) -> str:
    """The best, those that cannot be told from it, and how it compares with the baseline."""
    field, figure = count(len(ranking.places), "candidate"), ranking.metric.removeprefix("delta_")
    sentences = [f"Of {field} on {ranking.slice}, {with_step(result, ranking.best)} has the best {figure}."]
    sentences += _others(ranking)
    sentences += [f"Not ranked, having no {ranking.metric}: {listed(ranking.unranked)}."] * bool(ranking.unranked)
    return " ".join([*sentences, *(each.verdict for each in comparisons_of(result, ranking)[:1])])


def with_step(result: Result, model: str) -> str:
    return f"{model} (step {result.steps[model]:,})" if model in result.steps else model


def standing(ranking: Ranking, place: Place) -> str:
    return "best" if place is ranking.places[0] else "worse" if place.clearly_worse else "not told apart"


def against_baseline(ranking: Ranking, estimate: Estimate) -> str:
    """A distance from the baseline is not tested against zero."""
    if not estimate.is_clear or estimate.value is None:
        return "-" if estimate.p_value is None else "not told apart"
    return "better" if (estimate.value < 0) == (ranking.better == "lower") else "worse"


def comparisons_of(result: Result, ranking: Ranking) -> list[Comparison]:
    """Those with the baseline, in the order of the places."""
    found = {each.candidate: each for each in result.comparisons if each.slice == ranking.slice}
    return [found[place.model] for place in ranking.places if place.model in found]


def _others(ranking: Ranking) -> Iterator[str]:
    tied, worse = ranking.tied, [each.model for each in ranking.places if each.clearly_worse]
    names = f"{', '.join(tied[:-1])} and {tied[-1]}" if 1 < len(tied) <= MOST_NAMED else listed(tied, MOST_NAMED)
    if tied:
        yield f"It cannot be told from {names}."
    if worse:
        yield f"It is clearly better than {f'the other {len(worse):,}' if worse[1:] else worse[0]}."
