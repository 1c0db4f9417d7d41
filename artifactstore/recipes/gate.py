"""Refuses a recipe's gate if the run could not judge it."""

from collections.abc import Mapping, Sequence

from artifactstore.recipes.recipe import Recipe
from manifests.errors import suggest
from manifests.spec import Gate


def checked_gate(recipe: Recipe, gateable: Sequence[str] | Mapping[str, Sequence[str]]) -> Gate:
    """The gate as a spec holds it, which is without the default, `require = "all"`."""
    by_slice = {name: gateable.get(name, ()) if isinstance(gateable, Mapping) else gateable for name in recipe.slices}
    for key, value in recipe.gate.items():
        if isinstance(value, dict):
            if key not in by_slice:
                raise recipe.source.error("the recipe has no such slice", suggest(key, by_slice), "gate", key)
            if not value:
                raise recipe.source.error("this table has no rule", "Add one, or remove the table.", "gate", key)
            for rule in value:
                _require_judged(recipe, rule, {key: by_slice[key]}, key)
        elif key != "require":
            _require_judged(recipe, key, by_slice)
    if [type(value) for value in recipe.gate.values()] == [str]:
        raise recipe.source.error("there is no rule to require", "Add one, or remove this.", "gate", "require")
    return {key: value for key, value in recipe.gate.items() if value != "all"}


def _require_judged(recipe: Recipe, rule: str, metrics: Mapping[str, Sequence[str]], *table: str) -> None:
    known = {name: [f"{side}_{each}" for each in own for side in ("max", "min")] for name, own in metrics.items()}
    having = [name for name in known if rule in known[name]]
    if len(having) == len(known):
        return
    problem, rules = "this run will have no such metric to judge", {each for own in known.values() for each in own}
    if having:
        problem = f"the slice {next(name for name in known if name not in having)} will have no such metric to judge"
        hint = f"Give the rule to the slices that have it, as under [gate.{having[0]}]."
    elif not rules or rule.replace("_delta_", "_", 1) in rules:
        hint = "This rule judges comparisons: add a candidate that can be compared so, or remove it."
    else:
        hint = suggest(rule, sorted(rules))
    raise recipe.source.error(problem, hint, "gate", *table, rule)
