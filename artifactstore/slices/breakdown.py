"""`by`: each row's value in the columns that a result is broken down by."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from artifactstore.slices.cells import is_empty, label
from artifactstore.slices.where import value_in
from manifests.errors import BadInputError
from manifests.rows import Row

MOST_VALUES = 1000

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def with_breakdown_values(row: Row, columns: Sequence[str], values: Mapping[str, Any]) -> Row:
    return replace(row, by=row.by | {name: _value(name, values) for name in columns})


def _value(name: str, values: Mapping[str, Any]) -> str:
    """As text, so that a CSV file and a JSON file of the same rows agree."""
    value = value_in(values, name)
    if is_empty(value) or (isinstance(value, str) and not value.strip()):
        return ""
    text = unicodedata.normalize("NFC", label(value, name))
    if _WHOLE_FLOAT.fullmatch(text):  # pandas writes 2019.0 in a column that has gaps
        return text.removesuffix(".0")
    return text.lower() if text.lower() in ("true", "false") else text


def limiting_breakdown_values(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
    seen: dict[str, set[str]] = {name: set() for name in columns}
    for row in rows:
        for name, values in seen.items():
            values.add(row.by[name])
            if len(values) > MOST_VALUES:
                raise BadInputError(
                    f"`by` names the column `{name}`, which has more than {MOST_VALUES:,} values",
                    hint=f'Name a column of categories. `keep = ["{name}"]` puts this one into rows.parquet.',
                )
        yield row
