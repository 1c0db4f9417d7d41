"""The figures of a cell. Each is one column's sum over another's, so each is averaged and compared the same way."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    name: str
    total: str  # the column that is summed
    per: str  # the column that it is divided by; every row counts 1 in "rows"
    unit: str
    factor: float = 1.0

    @property
    def delta(self) -> str:
        return f"delta_{self.name}"


NLL = Measure("nll", "loss", "targets", "nats per token")
BITS_PER_BYTE = Measure("bits_per_byte", "loss", "bytes", "bits per byte", 1 / math.log(2))
MEASURES = (
    NLL,
    BITS_PER_BYTE,
    Measure("token_accuracy", "correct", "targets", "of targets"),
    Measure("exact_match", "exact", "rows", "of rows"),
)
