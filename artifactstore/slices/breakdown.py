"""`by`: each row's value in the columns that a result is broken down by."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from artifactstore.slices.cells import is_empty, label
from artifactstore.slices.where import find_column
from manifests.errors import BadInputError
from manifests.rows import Row

MOST_VALUES = 1000


def with_values(row: Row, columns: Sequence[str], values: Mapping[str, Any]) -> Row:
    return replace(row, by=row.by | {name: _value(name, values) for name in columns})


def _value(name: str, values: Mapping[str, Any]) -> str:
    """As text, so that a CSV file and a JSON file of the same rows agree."""
    value = values.get(name if name in values else find_column(name, values) or name)
    if is_empty(value) or (isinstance(value, str) and not value.strip()):
        return ""
    text = label(value, name)
    return text.lower() if text.lower() in ("true", "false") else text


def with_few_values(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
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
