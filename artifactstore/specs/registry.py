"""The installed evaluators, and whether the one that is installed is still the one that a spec binds.

A spec whose source has changed is outdated. It is neither approved nor run, and its recipe must be prepared again.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, cast

import msgspec

from artifactstore.siblings import import_sibling
from artifactstore.text import listed
from manifests.digest import Digest, digest_of, short
from manifests.errors import ArtstoreError, BadInputError, IntegrityError, NotApprovedError, suggest
from manifests.reproduction import REPRODUCE
from manifests.spec import SpecDocument

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint, EntryPoints

    from artifactstore.plugin import Evaluator, Finished, Summary

GROUP = "artstore.evaluators"
ENGINE = "evaluators"
MACHINERY = ("artifactstore", "manifests")
MOST_NAMED = 3
_PREPARE_AGAIN = "`artstore prepare` on its recipe and have the new spec approved"


def entry_point(name: str) -> "EntryPoint":
    import_sibling(ENGINE)
    installed = _installed()
    if name == REPRODUCE:  # which is no recipe's to name, and no package's to replace
        from importlib.metadata import EntryPoint

        return EntryPoint(name, f"{ENGINE}.{name}", GROUP)
    if name not in installed.names:
        raise BadInputError(f"There is no evaluator `{name}`", hint=suggest(name, installed.names))
    return installed[name]


def load_evaluator(name: str) -> "Evaluator":
    return cast("Evaluator", entry_point(name).load())


def is_built_in(name: str) -> bool:
    return entry_point(name).module.startswith(f"{ENGINE}.")


def why_outdated(document: SpecDocument) -> ArtstoreError | None:
    """None also where the evaluator is not installed, since that says nothing of the machines that have it."""
    if document.spec.format == 1:
        return NotApprovedError(
            f"Spec {short(document.digest)} is outdated: an earlier artstore prepared it",
            hint=f"Run {_PREPARE_AGAIN}. Its finished chunks are kept, and not reused.",
        )
    import_sibling(ENGINE)
    source = document.spec.evaluator
    changed = [module for module, digest in source.modules.items() if _source_digest(module) != digest]
    return _changed(document, changed) if changed and source.name in (*_installed().names, REPRODUCE) else None


def require_current(document: SpecDocument) -> None:
    if error := why_outdated(document):
        raise error


class ApprovedEvaluator:
    """A spec's evaluator in this process, which may import a module hours after its start and somebody's edit."""

    def __init__(self, document: SpecDocument) -> None:
        self._document, self._unchecked = document, dict(document.spec.evaluator.modules)
        require_current(document)
        if (module := entry_point(document.spec.evaluator.name).module) not in self._unchecked:
            raise _changed(document, [module])
        self.module = load_evaluator(document.spec.evaluator.name)
        self.params = msgspec.convert(document.spec.params, self.module.Params)

    def summarise(self, finished: "Finished") -> "Summary":
        try:
            return self.module.summarise(finished, self.params)
        finally:
            self.require_approved()

    def require_approved(self) -> None:
        """Check each module that has been imported since the last call."""
        for name in sorted(self._unchecked.keys() & sys.modules.keys()):
            module, approved = sys.modules[name], self._unchecked.pop(name)
            if module.__file__ and digest_of(Path(module.__file__).read_bytes()) != approved:
                raise _changed(self._document, [name])


def _source_digest(module: str) -> Digest | None:
    """Of the file that an import of the module would run now."""
    found = find_module(module)
    return digest_of(read_source(found)) if found else None


def find_module(module: str) -> ModuleSpec | None:
    """Unlike `find_spec` on a dotted name, this imports no package on the way."""
    top, *rest = module.split(".")
    found = importlib.util.find_spec(top)
    for part in rest:
        folders = found.submodule_search_locations if found else None
        found = PathFinder.find_spec(part, list(folders)) if folders else None
    return found


def read_source(found: ModuleSpec) -> bytes:
    return Path(found.origin).read_bytes() if found.origin else b""  # a namespace package has no file


def _installed() -> "EntryPoints":
    from importlib.metadata import entry_points  # a fifth of the time of `status`, which seldom needs it

    return entry_points(group=GROUP)


def _changed(document: SpecDocument, modules: list[str]) -> ArtstoreError:
    """A change to artstore's own modules is an upgrade, and so no sign of tampering."""
    named = listed(modules, MOST_NAMED)
    outdated = f"Spec {short(document.digest)} is outdated"
    reuse = "Finished chunks are reused, unless the code that computed them is what changed."
    if any(module.partition(".")[0] in (ENGINE, *MACHINERY) for module in modules):
        message = f"{outdated}: artstore has changed since it was prepared, in {named}"
        return NotApprovedError(message, hint=f"Run {_PREPARE_AGAIN}. {reuse}")
    message = (
        f"{outdated}: the source of `{document.spec.evaluator.name}` has changed since it was prepared, in {named}"
    )
    return IntegrityError(message, hint=f"Restore that source, or run {_PREPARE_AGAIN}. {reuse}")
