"""What holds for a chunk as a whole rather than for a row. It travels in the metadata of the chunk's table."""

from collections.abc import Iterable
from typing import Self

import msgspec
import pyarrow as pa

_KEY = b"facts"


class Facts(msgspec.Struct, frozen=True):
    """An evaluator that knows more of a chunk adds fields in a subclass."""

    path: str  # the fast paths that ran, or empty if no model did

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        return msgspec.json.decode(table.schema.metadata[_KEY], type=cls)

    def attached_to(self, table: pa.Table) -> pa.Table:
        return table.replace_schema_metadata({_KEY: msgspec.json.encode(self)})


def path_metric(paths: Iterable[str]) -> dict[str, str]:
    """A cell's `path`, from those of its chunks."""
    return {"path": "; ".join(sorted(set(paths) - {""}))}
