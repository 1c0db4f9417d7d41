"""The code that a spec binds, found by reading `import` statements, lazy ones too. None of it is run.

An approval covers every byte of the evaluator's source. A chunk's key covers only what `compute` and `Params` reach:

- of the evaluator's entry module, all but what only `plan` and `summarise` use;
- every other module of the evaluator's own that this imports, whole;
- of artstore itself, the functions and classes that it calls;
- the libraries that any of this imports, by name. A worker adds their versions.

Comments, docstrings and the words of errors and descriptions are in no key.
"""

import ast
import copy
import importlib.util
import symtable
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from typing import Literal, NamedTuple

from msgspec.structs import replace

from artifactstore.specs.libraries import is_library
from artifactstore.specs.registry import ENGINE, MACHINERY, find_module, read_source
from manifests.codec import fingerprint
from manifests.digest import Digest, digest_of
from manifests.spec import EvaluatorSource

_COMPUTING = ("compute", "Params")
_NOT_COMPUTING = ("plan", "summarise", "result_rows", "record_task", "reproduction", "EXAMPLE")
# These only carry values exactly, or describe the machine, so their versions move no number.
_CARRIERS = ("huggingface_hub", "msgspec", "psutil", "pyarrow", "rfc8785", "safetensors")
_OUR_ERRORS = ("ArtstoreError", "BadInputError")

Origin = Literal["python", "machinery", "own", "library"]


def evaluator_source(entry: EntryPoint) -> EvaluatorSource:
    modules = _Modules(entry)
    computing = _Computing(modules)
    computing.add_entry(entry.module)
    # What the key takes from artstore itself is approved too, or a later version could compute under this key.
    approved = sorted({*modules.own_closure(entry.module), *computing.parts})
    return EvaluatorSource(
        name=entry.name,
        modules={name: digest_of(module.source) for name in approved if (module := modules.get(name))},
        computing=computing.digest(),
        libraries=tuple(sorted(computing.libraries)),
    )


def with_libraries_of(
    source: EvaluatorSource, loaders: Iterable[str], quantisers: Iterable[str] = ()
) -> EvaluatorSource:
    """Models compute with libraries too: those that their loaders import, and those of their quantisers."""
    imports = (each for loader in loaders for each in _imports(ast.parse(loader), package=""))
    added = {each.top for each in imports if each.computes and each.top not in (*sys.stdlib_module_names, *MACHINERY)}
    return replace(source, libraries=tuple(sorted({*source.libraries, *added, *quantisers})))


class _Import(NamedTuple):
    """`import module`, or `from module import name`, where the name may be a submodule."""

    module: str
    name: str | None
    bound_to: str

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]

    @property
    def computes(self) -> bool:
        return self.top not in _CARRIERS or "pyarrow.compute" in self.paths

    @property
    def paths(self) -> list[str]:
        """Every module that this may run: the packages on the way too."""
        parts = [*self.module.split("."), *([self.name] if self.name else [])]
        return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _imports(tree: ast.AST, package: str) -> Iterator[_Import]:
    if isinstance(tree, ast.Import):
        yield from (_Import(each.name, None, each.asname or each.name.partition(".")[0]) for each in tree.names)
    elif isinstance(tree, ast.ImportFrom) and (package or not tree.level):
        module = importlib.util.resolve_name("." * tree.level + (tree.module or ""), package)
        yield from (_Import(module, each.name, each.asname or each.name) for each in tree.names)
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, ast.expr):  # which holds no statement
            yield from _imports(child, package)


class _Part:
    """A top-level statement, or one name of a top-level import."""

    def __init__(self, statement: ast.stmt, package: str) -> None:
        self._statement, self.imports = statement, list(_imports(statement, package))
        is_import = isinstance(statement, ast.Import | ast.ImportFrom)
        self.defines = [each.bound_to for each in self.imports] if is_import else _defined_by(statement)

    @cached_property
    def syntax(self) -> "_Syntax":
        return _Syntax(self._statement)

    @cached_property
    def global_names(self) -> set[str]:
        """What it takes from its module, as opposed to its own variables."""
        names, scopes = set(), [symtable.symtable(ast.unparse(self._statement), "", "exec")]
        for scope in scopes:
            scopes += scope.get_children()
            names |= {each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()}
        return names


class _Syntax:
    """A statement without its wording, in a form that the versions of Python agree on."""

    def __init__(self, statement: ast.stmt) -> None:
        self.code: list[str] = []
        self.used: set[str] = set()  # names and attributes, outside annotations
        self._read(statement, in_annotation=False)

    def _read(self, node: object, in_annotation: bool) -> None:
        if isinstance(node, list):
            for item in node:
                self._read(item, in_annotation)
        elif not isinstance(node, ast.AST):
            self.code.append(repr(node))
        elif not _is_inert(node):
            if isinstance(node, ast.Name | ast.Attribute) and not in_annotation:
                self.used.add(node.id if isinstance(node, ast.Name) else node.attr)
            self.code.append(f"{type(node).__name__}(")
            for name, value in _fields(node):
                self.code.append(name)
                self._read(value, in_annotation or name in ("annotation", "returns"))
            self.code.append(")")


def _is_inert(node: ast.AST) -> bool:
    """A docstring, or a block that only a type checker enters."""
    if isinstance(node, ast.If):
        return getattr(node.test, "id", "") == "TYPE_CHECKING" and not node.orelse
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _fields(node: ast.AST) -> Iterator[tuple[str, object]]:
    """Without the empty ones, which differ between versions of Python, and without words for people."""
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.Call):
        callee = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if callee in _OUR_ERRORS:
            fields = {"callee": callee}
        elif callee == "Meta":
            fields["keywords"] = [keyword for keyword in node.keywords if keyword.arg != "description"]
    return ((name, value) for name, value in fields.items() if value is not None and value != [])


class _Module:
    def __init__(self, name: str, found: ModuleSpec) -> None:
        self.source = read_source(found)
        package = name if found.submodule_search_locations is not None else name.rpartition(".")[0]
        # A compiled extension has no syntax, so its bytes stand in.
        text = self.source if (found.origin or "").endswith(".py") else f"_ = {digest_of(self.source)!r}"
        self.parts = _parts_of(text, found.origin or name, package)

    def defining(self, names: Iterable[str]) -> list[_Part]:
        wanted = set(names)
        return [part for part in self.parts if wanted.intersection(part.defines)]

    def needed_by(self, roots: Iterable[_Part]) -> set[_Part]:
        """These, and all of this module that they name."""
        found = set(roots)
        while new := set(self.defining(name for part in found for name in part.global_names)) - found:
            found |= new
        return found

    def digest_of(self, wanted: set[_Part]) -> Digest:
        return digest_of("\0".join(word for part in self.parts if part in wanted for word in part.syntax.code).encode())


@lru_cache(512)  # a program that prepares many specs reads each source anew, and parses it once
def _parts_of(text: bytes | str, file: str, package: str) -> tuple[_Part, ...]:
    statements = (each for each in ast.parse(text, file).body if not _is_inert(each))
    return tuple(_Part(each, package) for statement in statements for each in _one_import_each(statement))


def _one_import_each(statement: ast.stmt) -> Iterator[ast.stmt]:
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        yield statement
        return
    for name in statement.names:
        single = copy.copy(statement)
        single.names = [name]
        yield single


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    targets = [statement.target] if isinstance(statement, ast.AnnAssign) else targets
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]


class _Modules:
    """The modules that one evaluator can import, each read once."""

    def __init__(self, entry: EntryPoint) -> None:
        self._distribution = entry.dist
        self._origins: dict[str, Origin] = {entry.module.partition(".")[0]: "own", ENGINE: "own"}
        self._read: dict[str, _Module | None] = {}

    def origin(self, module: str) -> Origin:
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names:
            return "python"
        if top in MACHINERY:
            return "machinery"
        if top not in self._origins:
            self._origins[top] = "library" if is_library(top, beside=self._distribution) else "own"
        return self._origins[top]

    def get(self, name: str) -> _Module | None:
        if name not in self._read:
            found = find_module(name)
            self._read[name] = _Module(name, found) if found else None
        return self._read[name]

    def own_closure(self, start: str) -> set[str]:
        closure, pending = set(), _Import(start, None, "").paths
        while pending:
            name = pending.pop()
            if name not in closure and self.origin(name) == "own" and (module := self.get(name)):
                closure.add(name)
                pending += [path for part in module.parts for each in part.imports for path in each.paths]
        return closure


class _Computing:
    """Gathers what goes into a chunk's key."""

    def __init__(self, modules: _Modules) -> None:
        self._modules = modules
        self.parts: dict[str, set[_Part]] = {}  # by module
        self.libraries = {"numpy"}  # whose arrays `compute` is given, and can use without importing it

    def digest(self) -> Digest:
        return fingerprint(
            {name: module.digest_of(self.parts[name]) for name in self.parts if (module := self._modules.get(name))}
        )

    def add_entry(self, name: str) -> None:
        module = self._modules.get(name)
        assert module
        # Left out is only what is known to serve the other steps, since any other line may act as it is imported.
        others = module.needed_by(module.defining(_NOT_COMPUTING))
        roots = [*module.defining(_COMPUTING), *(part for part in module.parts if part not in others)]
        self._add_own(name, module.needed_by(roots))
        self._follow(_Import(name, None, ""), set())  # the packages above it
        self._add_machinery("artifactstore.plugin", ["Chunk"])  # which makes the rows that `compute` is given

    def _add_own(self, name: str, parts: Iterable[_Part]) -> None:
        self.parts[name] = reached = set(parts)
        used = {word for part in reached for word in part.syntax.used}
        for each in (each for part in reached for each in part.imports):
            self._follow(each, used)

    def _add_machinery(self, name: str, wanted: Iterable[str]) -> None:
        if (module := self._modules.get(name)) is None:
            return
        for part in module.defining(wanted):
            if part not in self.parts.setdefault(name, set()):
                self.parts[name].add(part)
                named = part.global_names & part.syntax.used
                for each in (each for other in (part, *module.defining(named)) for each in other.imports):
                    self._follow(each, {*part.syntax.used, each.bound_to})
                self._add_machinery(name, named)

    def _follow(self, imported: _Import, used: set[str]) -> None:
        match self._modules.origin(imported.module):
            case "library" if imported.computes:
                self.libraries.add(imported.top)
            case "own":
                for path in imported.paths:
                    if path not in self.parts and (module := self._modules.get(path)):
                        self._add_own(path, module.parts)
            case "machinery" if imported.name == "*":
                self._add_machinery(imported.module, used)
            case "machinery" if imported.bound_to in used:
                self._add_machinery(imported.module, [imported.name or ""])
                self._add_machinery(
                    imported.paths[-1], used
                )  # if it is a module, the attributes that are taken from it
