"""The `where` filter. A value matches by what it means, so that 2020 in Parquet and "2020" in CSV or PGN are alike."""

import datetime
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from manifests.errors import BadInputError, suggest

UNMATCHED = "not matching `where`"

_UNKNOWN = (None, "", "?", "-", "????.??.??")  # how tables and PGN tags spell a missing value
_DATE = re.compile(r"(\d{4})[-./](\d\d|\?\?)[-./](\d\d|\?\?)")


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column that `name` means: itself, or the only one that differs in letter case or surrounding space."""
    alike = [column for column in columns if folded(column) == folded(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def value_in(values: Mapping[str, Any], name: str) -> Any:
    """None if the row has no such column."""
    return values[name] if name in values else values.get(find_column(name, values) or name)


def folded(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class OneOf:
    choices: tuple[Any, ...]

    def __call__(self, value: Any) -> bool:
        return value is not None and any(_equal(choice, value) for choice in self.choices)


@dataclass(frozen=True)
class Between:
    """Both ends are included."""

    column: str
    convert: Callable[[Any], Any]
    low: Any
    high: Any

    def __call__(self, value: Any) -> bool:
        found = self.convert(value)
        if found is None:
            if value in _UNKNOWN:
                return False
            kind = "a number such as 1234.5" if self.convert is as_number else "a date such as 2024-01-31"
            raise BadInputError(
                f"`{self.column}` is {value!r:.60}, and `where` needs {kind}", hint="Correct the value, or empty it."
            )
        return bool((self.low is None or found >= self.low) and (self.high is None or found <= self.high))


class Where:
    """All the conditions of a recipe. It can be pickled, for readers that work in several processes."""

    def __init__(self, conditions: Mapping[str, Any]) -> None:
        self.tests = {column: _test(column, wanted) for column, wanted in conditions.items()}

    def __call__(self, values: Mapping[str, Any]) -> bool:
        for column, test in self.tests.items():  # noqa: SIM110, since a generator for each row is slower
            if not test(value_in(values, column)):
                return False
        return True


def _test(column: str, wanted: Any) -> OneOf | Between:
    if not isinstance(wanted, dict):
        return OneOf(tuple(wanted) if isinstance(wanted, list | tuple) else (wanted,))
    if unknown := sorted(wanted.keys() - {"min", "max"}):
        raise BadInputError(f"`where.{column}` has no key `{unknown[0]}`", hint=suggest(unknown[0], ["min", "max"]))
    for convert in (as_number, _date):
        bounds = {end: convert(bound) for end, bound in wanted.items()}
        if bounds and None not in bounds.values():
            return Between(column, convert, bounds.get("min"), bounds.get("max"))
    raise BadInputError(
        f"`where.{column}` needs a `min` or a `max`, as numbers or as dates",
        hint='Write it like { min = 2020 } or { max = "2024-01-31" }.',
    )


def _equal(choice: Any, value: Any) -> bool:
    if isinstance(choice, bool) or isinstance(value, bool):
        return folded(str(choice)) == folded(str(value))
    if isinstance(choice, str) and isinstance(value, str):
        return choice.strip() == value.strip()
    convert = _date if isinstance(choice, datetime.date) or isinstance(value, datetime.date) else as_number
    return convert(choice) is not None and convert(choice) == convert(value)


def as_number(value: Any) -> float | None:
    if type(value) is int:
        return value
    try:
        # Whole numbers stay exact: ids of nineteen digits do not fit in a float.
        return int(value) if str(value).isdecimal() else float(value)
    except (TypeError, ValueError):
        return None


def _date(value: Any) -> tuple[int, ...] | None:
    found = _DATE.match(str(value).strip())
    return tuple(int(part.replace("??", "1")) for part in found.groups()) if found else None
