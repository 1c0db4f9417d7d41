"""Which candidates and slices an evaluator's figures leave out, read off the views so that it holds for all.

Views whose titles are the same up to a colon are of one kind. After the colon, and on its axes, a view names what it
draws, as `MODEL`, `SLICE` or `MODEL on SLICE`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from artifactstore.text import count, listed
from manifests.result import AnyView, Examples, HeatMap, Result


def undrawn(result: Result, views: Iterable[AnyView]) -> list[str]:
    baselines = {each.baseline for each in result.comparisons}
    cells = [(each.candidate, each.slice) for each in result.comparisons]
    cells += [(cell.model, cell.slice) for cell in result.cells if cell.model and cell.model not in baselines]
    models: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for model, name in cells:
        models[name][model] = None
    kinds, gaps = defaultdict(list), defaultdict(list)
    for view in views:
        kinds[view.title.partition(": ")[0]].append(_named_in(view))
    for kind, named in kinds.items():
        for gap in _gaps(named, {name: list(own) for name, own in models.items()}):
            gaps[gap].append(f"“{kind}”")
    return [f"Left out of {' and '.join(titles)}: {gap}." for gap, titles in gaps.items()]


def _gaps(views: Sequence[set[str]], models: dict[str, list[str]]) -> Iterator[str]:
    """A kind that names no slice, or no model, is not drawn by slice, or by model."""
    drawn = {name: set().union(*(view for view in views if name in view)) for name in models}
    if not any(drawn.values()):
        drawn = dict.fromkeys(models, set().union(*views))
    elif absent := [name for name, named in drawn.items() if not named]:
        yield f"{len(absent):,} of {count(len(models), 'slice')} ({listed(absent)})"
    for name, own in models.items():
        if 0 < len(absent := [model for model in own if model not in drawn[name]]) < len(own):
            yield f"{len(absent):,} of {count(len(own), 'candidate')} on {name} ({listed(absent)})"


def _named_in(view: AnyView) -> set[str]:
    subject = view.title.partition(": ")[2]
    match view:
        case HeatMap():
            labels = [*view.rows, *view.columns]
        case Examples():
            labels = [view.slice, *view.samples]
        case _:
            labels = list(view.series)
    labels += [subject, subject.partition(" (")[0]]
    return {*labels, *(part for label in labels for part in label.split(" on "))}
