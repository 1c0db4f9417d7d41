"""`manifests` and `evaluators` are common folder names. Ours are the ones that lie beside this package."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_HOME = Path(__file__).parents[1]


def import_sibling(name: str) -> None:
    """Import our package of this name, even if the working directory or PYTHONPATH has another."""
    found = PathFinder.find_spec(name, [str(_HOME)])
    assert found and found.loader
    if name not in sys.modules:
        sys.modules[name] = module = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    elif getattr(sys.modules[name], "__file__", None) != found.origin:
        raise ImportError(
            f"This program has imported its own `{name}`, which hides artstore's. Use the artstore command instead."
        )
