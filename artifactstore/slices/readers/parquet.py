"""Parquet, read a few rows at a time and only in the columns that the recipe uses."""

from collections.abc import Iterator

import pyarrow as pa

from artifactstore.slices.columns import content_names, used_names
from artifactstore.slices.readers.base import Reading, Record, SourceFile
from artifactstore.slices.where import folded
from manifests.errors import BadInputError

_BATCH_ROWS = 256


def read_parquet(file: SourceFile, reading: Reading) -> Iterator[Record]:
    import pyarrow.parquet as pq

    if file.codec:
        raise BadInputError(f"{file.name} cannot be read while it is compressed as a whole", "Decompress it first.")
    try:
        with pq.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as parquet:
            names = parquet.schema_arrow.names
            used = [name for name in names if folded(name) in used_names(reading.recipe)]
            # The first record names every column, for the hint after a misspelt one.
            unread = dict.fromkeys(names)
            columns = used if content_names(reading.recipe) & set(map(folded, used)) else names
            batches = parquet.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
                yield number, unread | values if number == 1 else values
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInputError(
            f"{file.name} cannot be read as Parquet: {error}", hint="Download or write it again."
        ) from None
