"""Which choice a value of `gold` names: by the row's own label, an index from 0, a letter, or the choice's text.

One row often allows two readings, as 2 does among the choices 2, 3 and 5. So the file's rows are looked at together,
and only the readings that fit all of them count. A row that those read differently is refused.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from math import nan
from string import ascii_uppercase
from typing import Any, NamedTuple

from artifactstore.slices.cells import is_empty
from artifactstore.slices.where import as_number, folded
from manifests.errors import BadInputError

READINGS = ("label", "index", "letter", "text")

_FROM_1 = "from-1"
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")


class Gold(NamedTuple):
    column: str
    value: Any
    places: dict[str, int]  # from 0, under each reading that names one of the choices
    choices: int

    def place(self, readings: Collection[str]) -> int:
        found = {reading: place for reading, place in self.places.items() if reading in readings}
        if len(set(found.values())) == 1:
            return found.popitem()[1]
        said = f"`{self.column}` is {self.value!r:.80}"
        if found:
            ways = ", and ".join(f"choice {place + 1} as {reading}" for reading, place in found.items())
            options = " or ".join(f'`gold_as = "{reading}"`' for reading in found if reading != "label")
            raise BadInputError(f"{said}, which is ambiguous: it means {ways}", hint=f"Say which, with {options}.")
        if _FROM_1 in self.places and "letter" not in self.places:
            raise BadInputError(
                f"{said}, and the column does not count the row's {self.choices} choices from 0 throughout",
                hint=f'If it counts from 1, set `gold_as = "{_FROM_1}"`. Otherwise correct the rows.',
            )
        raise BadInputError(
            f"{said}, which names none of the row's {self.choices} choices",
            hint="Write an index from 0, a letter or the choice's text, in every row alike, or use `where`.",
        )


def read_gold(column: str, value: Any, texts: Sequence[str], labels: Sequence[Sequence[Any]]) -> Gold:
    """`labels` are what the file itself calls the choices, in each way that it does."""
    if isinstance(value, list):
        return Gold(column, value, _marked(value, len(texts)), len(texts))
    written = "" if is_empty(value) else str(value).strip()
    places = {"label": next((at for each in labels if (at := _among(written, each)) is not None), None)}
    if (number := as_number(written)) is not None and number % 1 == 0:
        places |= {"index": int(number), _FROM_1: int(number) - 1}
    elif letter := _LETTER.fullmatch(written):
        places |= dict.fromkeys(("letter", _FROM_1), ascii_uppercase.index(letter[1].upper()))
    elif folded(written) in ("false", "true"):  # whether true is first or last, only the user knows
        places["truth"] = int(folded(written) == "true")
    places["text"] = texts.index(value) if value in texts else _among(written, texts)
    fitting = {reading: at for reading, at in places.items() if at is not None and 0 <= at < len(texts)}
    return Gold(column, value, fitting if written else {}, len(texts))


def _marked(marks: list[Any], choices: int) -> dict[str, int]:
    """A 1 for the right choice, and a 0 for each other."""
    is_one_hot = len(marks) == choices and marks.count(1) == 1 and marks.count(0) == choices - 1
    return {"label": marks.index(1)} if is_one_hot else {}


def _among(written: str, names: Sequence[Any]) -> int | None:
    """Letter case, and how a number is written, count only where they tell two apart."""
    spelt = [str(name).strip() for name in names]
    if written in spelt:
        return spelt.index(written)
    number = nan if (found := as_number(written)) is None else found
    alike = [at for at, name in enumerate(spelt) if folded(name) == folded(written) or as_number(name) == number]
    return alike[0] if len(alike) == 1 else None


def readings_as_told(gold_as: str) -> Collection[str]:
    return ("index", "truth") if gold_as == "index" else (gold_as,)


def readings_that_fit(golds: Iterable[Gold]) -> Collection[str]:
    """Those that fit every row that any fits. If there is none, the file mixes them, and each row must be clear."""
    fitting, has_first, has_last = set(READINGS), False, False
    for gold in golds:
        if found := gold.places.keys() & READINGS:
            fitting &= found
        has_first |= gold.places.get("index") == 0
        has_last |= not found and _FROM_1 in gold.places
    if "label" in fitting and fitting != set(READINGS):  # so in ARC, "1" is the first choice
        return ("label",)
    may_count_from_1 = not has_first and (has_last or not fitting)
    return (fitting or set(READINGS)) - ({"index"} if may_count_from_1 else set())
