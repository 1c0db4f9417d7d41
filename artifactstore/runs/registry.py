"""Finds evaluators through their entry points, and hashes the source that they really import."""

import ast
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, cast

from artifactstore.siblings import import_sibling
from manifests.digest import Digest, digest_of, short
from manifests.errors import BadInputError, IntegrityError, suggest
from manifests.spec import EvaluatorSource, SpecDocument

if TYPE_CHECKING:
    from artifactstore.plugin import Evaluator

GROUP = "artstore.evaluators"
ENGINE_PACKAGE = "evaluators"
# These decide what runs and when, not the numbers, so upgrading them does not void approvals.
_MACHINERY = {"artifactstore", "manifests"}


def load_evaluator(name: str) -> "Evaluator":
    return cast("Evaluator", _entry_point(name).load())


def evaluator_source(name: str) -> EvaluatorSource:
    """Follow the evaluator's imports, lazy ones too, through its own code and the engine. Runs none of it."""
    entry = _entry_point(name)
    own = {entry.module.partition(".")[0], ENGINE_PACKAGE}
    own |= {file.parts[0].removesuffix(".py") for file in (entry.dist.files if entry.dist else None) or ()}
    modules: dict[str, Digest] = {}
    pending, seen = [entry.module], set()
    while pending:
        module = pending.pop()
        if module not in seen and (found := _own_module(module, own)) and found.origin:
            source = Path(found.origin).read_bytes()
            modules[module] = digest_of(source)
            pending += _imports(source, found) if found.origin.endswith(".py") else []
            pending += [module.rpartition(".")[0]]
        seen.add(module)
    return EvaluatorSource(name, dict(sorted(modules.items())))


def require_approved_source(document: SpecDocument) -> None:
    approved = document.spec.evaluator
    try:
        present = evaluator_source(approved.name)
    except SyntaxError as error:  # it parsed at `prepare`
        raise _changed_source(document, [str(error.filename)]) from None
    if changed := sorted({module for module, _ in approved.modules.items() ^ present.modules.items()}):
        raise _changed_source(document, changed)


class ImportedSource:
    """The spec's modules as this process imports them, which may be hours after its start and somebody's edit."""

    def __init__(self, document: SpecDocument) -> None:
        self._document, self._unchecked = document, dict(document.spec.evaluator.modules)

    def require_approved(self) -> None:
        """Check each module that has been imported since the last call."""
        for module in sorted(self._unchecked.keys() & sys.modules.keys()):
            if digest_of(Path(inspect.getfile(sys.modules[module])).read_bytes()) != self._unchecked.pop(module):
                raise _changed_source(self._document, [module])


def _changed_source(document: SpecDocument, modules: list[str]) -> IntegrityError:
    return IntegrityError(
        f"The source of `{document.spec.evaluator.name}` has changed since spec {short(document.digest)} was "
        f"prepared: {', '.join(modules)}",
        hint="Restore that source, or run `artstore prepare` and have the new spec approved.",
    )


def _entry_point(name: str) -> EntryPoint:
    import_sibling(ENGINE_PACKAGE)
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise BadInputError(f"There is no evaluator `{name}`", hint=suggest(name, installed.names))
    return installed[name]


def _own_module(module: str, own: set[str]) -> ModuleSpec | None:
    """Where a module would be imported from, unless it is part of Python, a library or the machinery."""
    top, *rest = module.split(".")
    if not top or top in sys.stdlib_module_names or top in _MACHINERY:
        return None
    found = importlib.util.find_spec(top)
    if found is None or (top not in own and _is_installed(found)):
        return None
    for part in rest:
        if found is None or found.submodule_search_locations is None:
            return None
        found = PathFinder.find_spec(f"{found.name}.{part}", list(found.submodule_search_locations))
    return found


def _is_installed(found: ModuleSpec) -> bool:
    place = Path(found.origin or next(iter(found.submodule_search_locations or "/")))
    return place.is_relative_to(sysconfig.get_path("purelib")) or bool(
        {"site-packages", "dist-packages"} & {*place.parts}
    )


def _imports(source: bytes, importer: ModuleSpec) -> Iterator[str]:
    for node in ast.walk(ast.parse(source, importer.origin or "")):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), importer.parent)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)  # each name may be a submodule
