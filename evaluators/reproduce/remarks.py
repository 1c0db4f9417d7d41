"""What was found to differ and what could not be checked, and the outcome that follows from those."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from manifests.reproduction import Outcome

MOST_REMARKS = 12  # of each kind


@dataclass
class Remarks:
    differences: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    _falls_short: bool = False

    def fall_short(self, what: str) -> None:
        """Without this, nothing backs the result's numbers."""
        self.not_checked.insert(0, what)
        self._falls_short = True

    @property
    def outcome(self) -> Outcome:
        if self.differences or self._falls_short:
            return "differs" if self.differences else "not checked"
        return "reproduced in part" if self.not_checked else "reproduced"

    def in_brief(self) -> Iterator[tuple[str, ...]]:
        for remarks in (self.differences, self.not_checked):
            distinct = [each[:500] for each in dict.fromkeys(remarks)]
            more = [f"and {len(distinct) - MOST_REMARKS:,} more"] if distinct[MOST_REMARKS:] else []
            yield (*distinct[:MOST_REMARKS], *more)
