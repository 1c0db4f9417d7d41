"""The public data sets behind tests marked `real`, which are not part of the repository."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("ARTSTORE_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")


def real_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not under ARTSTORE_TEST_DATA")
    return DATA / name
