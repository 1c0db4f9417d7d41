"""`extract`: the answer within a text. A sample is right when its answer equals the one that `gold` gives."""

import re
from collections.abc import Iterable
from decimal import Decimal

from artifactstore.slices.texts import choice_text
from manifests.errors import BadInputError
from manifests.rows import Row

# A hyphen after a word or a number is no sign, and a comma counts only between thousands.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−][$€£]?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?P<under>/[0-9]+)?"
)
_HINT = '`extract` is "last-number", "whole" or a regular expression, and must find the answer in `gold` too.'


class Extractor:
    def __init__(self, setting: str) -> None:
        try:
            self._pattern = None if setting in ("last-number", "whole") else re.compile(setting)
        except (re.error, RecursionError, OverflowError) as error:
            raise BadInputError(f"`extract` is not a regular expression: {error}", _HINT) from None
        self._setting = setting

    def __call__(self, text: str) -> str | None:
        if self._pattern is None:
            return _last_number(text) if self._setting == "last-number" else text.strip() or None
        if found := self._pattern.search(text):
            return next((group for group in found.groups() if group is not None), found[0]).strip() or None
        return None

    def right_answers(self, slice_name: str, rows: Iterable[Row]) -> list[str]:
        """By the rows' numbers."""
        answers = []
        for row in rows:
            if row.gold is None:
                raise BadInputError(
                    f"Slice {slice_name}: row {row.id} has no `gold`, which `extract` needs",
                    hint="For a correction round, the first round must have had it. Otherwise remove `extract`.",
                )
            gold = row.gold if isinstance(row.gold, str) else choice_text((row.choices or ())[row.gold])
            if (answer := self(gold)) is None:
                raise BadInputError(
                    f"Slice {slice_name}: `extract` finds no answer in the `gold` of row {row.id}, …{gold[-80:]!r}",
                    _HINT,
                )
            answers.append(answer)
        return answers


def _last_number(text: str) -> str | None:
    """In one spelling for each value, so that 1,200.50 is 1200.5. A fraction stays as it is written."""
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    digits = f"{Decimal(numbers[-1]['digits'].replace(',', '')):f}"
    digits = digits.rstrip("0").removesuffix(".") if "." in digits else digits
    return "-" * bool(numbers[-1]["sign"] and digits != "0") + digits + (numbers[-1]["under"] or "")
