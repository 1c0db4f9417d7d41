"""What a reader found by computing a result again, and how sure a sample of its rows can make them."""

from typing import Literal

import msgspec

from manifests.digest import Digest

REPRODUCE = "reproduce"  # stands for the evaluator in the spec that a reader prepares
FINDINGS_FILE = "findings.json"
CONFIDENCE = 0.95

# "in part" still has every finished cell's rows and figures checked. "not checked" lacks some of those.
Outcome = Literal["reproduced", "reproduced in part", "not checked", "differs"]


class SampledCell(msgspec.Struct, frozen=True):
    """One cell's rows, computed afresh."""

    model: str | None
    slice: str
    rows: int  # in the cell
    drawn: int  # at random
    chosen: int  # further ones, such as those that stand out most in the result
    worst: float | None  # the largest difference, as a share of what noise may explain; None if it has no size
    column: str | None = None  # the first that holds real numbers
    shift: float | None = None  # of the result's mean of that column from the fresh one, relative
    tolerated_shift: float | None = None
    rows_wanted: int = 0  # for a shift of 1% to show, where the draw is too small for that

    @property
    def share_caught(self) -> float:
        """The least share of altered rows of which the draw holds one with `CONFIDENCE`."""
        altered, missed = 0, 1.0
        while missed > 1 - CONFIDENCE and altered < self.rows:
            missed *= 1 - self.drawn / (self.rows - altered)
            altered += 1
        return altered / max(self.rows, 1)


class Findings(msgspec.Struct, frozen=True):
    """They name rows by number and quote none, so they may go wherever the result does."""

    spec: Digest
    result: Digest
    outcome: Outcome
    seed: str
    cells: tuple[SampledCell, ...]
    figures: int  # of the result's that were worked out again from its rows
    differences: tuple[str, ...]
    not_checked: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.outcome in ("reproduced", "reproduced in part")

    @property
    def is_coherent(self) -> bool:
        is_open = self.outcome in ("reproduced in part", "not checked")
        return (self.outcome == "differs") == bool(self.differences) and bool(
            self.differences or is_open == bool(self.not_checked)
        )
