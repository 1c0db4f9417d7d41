"""A look at a source's first row, for choosing how to read it. What is wrong with it is left for the reading to say."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from artifactstore.slices.files import finding, reader_for
from artifactstore.slices.recipe import RowsRecipe
from artifactstore.slices.stored import read_rows
from artifactstore.sources import Source
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from manifests.errors import BadInputError

_HOW_TO_READ = ("source", "format", "encoding", "quoting")


def first_columns(store: Volume, keys: Mapping[str, Any]) -> list[str]:
    """`keys` are a slice's, with paths from the working folder."""
    with suppress(BadInputError, msgspec.ValidationError), finding(store, Path()) as finder:
        recipe = msgspec.convert({key: keys[key] for key in _HOW_TO_READ if key in keys}, RowsRecipe)
        if (ref := Source.parse(recipe.source).ref) and (artifact := resolve(store, ref)).kind in ("slice", "result"):
            for row in read_rows(artifact):
                return [*row.columns, *(["choices"] if row.choices else [])]
        file = finder.files(recipe.source, recipe)[0]
        if file.path.is_file():  # a pipe can be read only once
            for _, values in reader_for(file, recipe).read(file, finder.reading(recipe, Counter())):
                return list(values)
    return []
