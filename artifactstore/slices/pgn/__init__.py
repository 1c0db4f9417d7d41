"""PGN text into games. It lies apart from the readers so that a worker process need not import pyarrow."""

from importlib.util import find_spec

from manifests.errors import BadInputError


def require_python_chess() -> None:
    """Call this before importing a module that imports `chess`."""
    found = find_spec("chess")
    if found is None or found.origin is None:  # a folder named chess has no origin
        raise BadInputError(
            "Chess needs the package python-chess, which is GPL-licensed and so not installed by default",
            hint='Run `pip install ".[chess]"` in your clone of artstore.',
        )
