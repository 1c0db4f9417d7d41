"""Libraries that few users need are extras. One that is missing names its install command."""

from collections.abc import Container
from importlib.util import find_spec

from manifests.errors import BadInputError

QUANTISERS = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors", "gguf": "gguf"}  # by extra


def require_extra(extra: str, module: str, needed_for: str) -> None:
    """Does not import the module, which may be slow or have effects."""
    found = find_spec(module)
    if found is None or found.origin is None:  # a folder that merely has the module's name has no origin
        raise BadInputError(
            f"{needed_for} needs the `{extra}` extra", f'Run `pip install ".[{extra}]"` in your clone of artstore.'
        )


def require_quantisers(libraries: Container[str], needed_for: str) -> None:
    for extra, module in QUANTISERS.items():
        if module in libraries:
            require_extra(extra, module, needed_for)
