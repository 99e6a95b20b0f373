"""Digests of the code that is reachable from a class or function.

The traversal resolves names from definition to definition, across user modules and this project's modules,
and stops at installed libraries, which contribute their version. An edit to a helper therefore invalidates its
callers, while an edit to a comment, a docstring or an unreferenced definition in the same file does not. Where
names cannot be resolved statically (`globals()`, a module passed as a value), the whole module is included.
"""

import ast
import importlib.metadata
import importlib.util
import re
import sys
import uuid
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..core.hashing import hash_values
from .helper_imports import (
    Importer,
    SnapshotLoader,
    find_helper_spec,
    get_snapshot_loader,
    remove_helper_prefix,
)
from .observation import suspend_observation
from .path_ownership import PROJECT_PACKAGES, is_user_path

_DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DYNAMIC_LOOKUP_NAMES = {"globals", "eval", "exec", "__subclasses__"}
_DYNAMIC_ASSIGNMENT_NAMES = {"setattr", "__setattr__", "vars", "__dict__"}
_MAIN_GUARD_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")
_DottedName = tuple[str, ...]
_fingerprint_cache: dict[Any, str] = {}
_parsed_modules: WeakKeyDictionary[ModuleType, ParsedModule | None] = WeakKeyDictionary()
"""The source of each imported module at its first visit, so that later edits do not change fingerprints."""


class _Import(NamedTuple):
    bound_name: str
    module: str
    attributes: _DottedName


class _Statement:
    """A top-level statement `node` of a module in `package`."""

    def __init__(self, node: ast.stmt, package: str) -> None:
        self.node, self.package = node, package

    @property
    def imports(self) -> Iterator[_Import]:
        """The imports at any depth within the statement."""
        for node in ast.walk(self.node):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    root_package = alias.name.partition(".")[0]
                    yield _Import(
                        alias.asname or root_package, alias.name if alias.asname else root_package, ()
                    )
            elif isinstance(node, ast.ImportFrom) and (self.package or not node.level):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), self.package)
                for alias in node.names:
                    yield _Import(alias.asname or alias.name, module, (alias.name,))

    @cache  # noqa: B019 (a statement has the same lifetime as its module)
    def analyze_node(self) -> tuple[str, set[_DottedName], list[_Import]]:
        """Return the statement's digest without docstrings, the dotted names it references and its imports."""
        referenced_names: set[_DottedName] = set()
        pending_nodes: list[ast.AST] = [self.node]
        while pending_nodes:
            node = pending_nodes.pop()
            if isinstance(node, _DEFINITION_NODES):
                node.body = [child for child in node.body if not _is_docstring(child)]
            if dotted_name := _get_dotted_name(node):
                referenced_names.add(dotted_name)
            else:
                pending_nodes.extend(ast.iter_child_nodes(node))
        return hash_values(ast.dump(self.node)), referenced_names, list(self.imports)


class ParsedModule:
    """The top-level statements of `source_code`, a module in `package`, indexed by the names they bind.

    `importer` resolves the module's imports, if it has one. `is_main` is true for the running script.
    """

    def __init__(
        self, source_code: str | bytes, package: str, importer: Importer | None = None, is_main: bool = False
    ) -> None:
        self.importer = importer
        self.definitions: dict[str, list[_Statement]] = defaultdict(list)
        self.imports: dict[str, list[_Import]] = defaultdict(list)
        self.side_effects: list[_Statement] = []
        for node, is_guarded in _iter_executed_statements(ast.parse(source_code), is_main):
            statement = _Statement(node, package)
            if not isinstance(node, _DEFINITION_NODES):
                for binding in statement.imports:
                    self.imports[binding.bound_name].append(binding)
            bound_names = _get_bound_names(node) or (_list_stored_names(node) if is_guarded else [])
            for name in bound_names:
                self.definitions[name].append(statement)
            # A decorator defined in this module may register a definition that no name references.
            has_local_decorator = any(
                getattr(child, "id", None) in self.definitions
                for decorator in getattr(node, "decorator_list", [])
                for child in ast.walk(decorator)
            )
            # Under the main guard, a script calls the harness, whose arguments must not affect fingerprints.
            has_side_effects = not (bound_names or is_guarded or isinstance(node, ast.Import | ast.ImportFrom))
            if has_local_decorator or has_side_effects:
                self.side_effects.append(statement)


def compute_fingerprint(definition: Any) -> str:
    """Return the digest of the code reachable from `definition`: a class, a function or a (module, name) pair.

    It includes the files that were read while the module of `definition` was imported from a user's file.
    A definition that is not at the top level of a source file gets a new random digest in each process.
    """
    if definition not in _fingerprint_cache:
        module, name = (
            definition if isinstance(definition, tuple) else (definition.__module__, definition.__qualname__)
        )
        visitor = _visit_definition(module, name)
        data_digests = loader.observation.list_data_digests() if (loader := get_snapshot_loader(module)) else []
        fingerprint = (
            hash_values(name, sorted(visitor.dependencies), *data_digests) if visitor else uuid.uuid4().hex
        )
        if isinstance(definition, tuple):  # Not cached: the same pair may refer to new code after an edit.
            return fingerprint
        _fingerprint_cache[definition] = fingerprint
    return _fingerprint_cache[definition]


def list_attribute_names(definition: type) -> set[str] | None:
    """Return the attribute names in the code that `definition` and its bases reach, outside the harness.

    Return None if that code has no source, or may assign attributes whose names it computes.
    """
    names: set[str] = set()
    for base in definition.__mro__:
        if base.__module__.partition(".")[0] not in ("bench", *sys.stdlib_module_names):
            if (visitor := _visit_definition(base.__module__, base.__qualname__)) is None:
                return None
            names |= {
                getattr(node, "attr", None) or getattr(node, "id", "")
                for statement in visitor.visited
                if isinstance(statement, _Statement) and statement.package.partition(".")[0] != "bench"
                for node in ast.walk(statement.node)
                if isinstance(node, ast.Attribute) or getattr(node, "id", None) in _DYNAMIC_ASSIGNMENT_NAMES
            }
    # Python prefixes a private attribute with the name of its class.
    mangled_names = {f"_{base.__name__.lstrip('_')}{name}" for base in definition.__mro__ for name in names}
    return None if names & _DYNAMIC_ASSIGNMENT_NAMES else names | mangled_names


def _visit_definition(module: str, name: str) -> _DependencyVisitor | None:
    """Return a visitor that has visited `name` in `module`, or None if it is not at the top level of a file."""
    visitor = _DependencyVisitor(module.partition(".")[0])
    with suspend_observation():
        if "<locals>" in name or visitor.get_parsed_module(module) is None:
            return None
        visitor.visit_name(module, (name.partition(".")[0],))
    return visitor


class _DependencyVisitor:
    """Collects the statement digests, imports and library versions reachable from names in `root_package`."""

    def __init__(self, root_package: str) -> None:
        self.root_package = root_package
        self.dependencies: set[str] = set()
        self.visited: set[object] = set()
        self.get_parsed_module = cache(self._load_parsed_module)

    def _load_parsed_module(self, module_name: str) -> ParsedModule | None:
        """Return the parsed source of `module_name`. For a library, record its version and return None."""
        package = module_name.partition(".")[0]
        if not (package in (self.root_package, *PROJECT_PACKAGES) or is_local_package(package)):
            self.dependencies.add(get_library_version(package))
            return None
        if not isinstance(module := sys.modules.get(module_name), ModuleType):
            return _parse_module(module_name)
        if module not in _parsed_modules:
            _parsed_modules[module] = _parse_module(module_name)
        return _parsed_modules[module]

    def visit_import(self, parsed_module: ParsedModule, module: str, dotted_name: _DottedName) -> None:
        """Visit `dotted_name` in the module that `parsed_module` imports under the name `module`."""
        importer = parsed_module.importer
        self.visit_name(importer.resolve_name(module) if importer else module, dotted_name)

    def visit_name(self, module: str, dotted_name: _DottedName) -> None:
        """Collect the dependencies of `dotted_name` in `module`, or of the whole module if it is empty."""
        if (module, dotted_name) in self.visited or (parsed_module := self.get_parsed_module(module)) is None:
            return
        self.visited.add((module, dotted_name))
        for statement in parsed_module.side_effects:
            self.visit_statement(module, parsed_module, statement)
        if not dotted_name:
            for name in [*parsed_module.definitions, *parsed_module.imports]:
                self.resolve_name(module, parsed_module, (name,))
        elif not self.resolve_name(module, parsed_module, dotted_name):
            self.visit_name(f"{module}.{dotted_name[0]}", dotted_name[1:])

    def resolve_name(self, module: str, parsed_module: ParsedModule, dotted_name: _DottedName) -> bool:
        """Visit the definitions and imports that bind `dotted_name` in `module`. Return whether any exists."""
        name = dotted_name[0]
        for statement in parsed_module.definitions.get(name, []):
            self.visit_statement(module, parsed_module, statement)
        for binding in parsed_module.imports.get(name, []):
            self.dependencies.add(repr(binding))
            if binding.module == remove_helper_prefix(module) and binding.attributes:  # its own submodule
                self.visit_name(f"{module}.{binding.attributes[0]}", dotted_name[1:])
            else:
                self.visit_import(parsed_module, binding.module, binding.attributes + dotted_name[1:])
        for binding in parsed_module.imports.get("*", []):
            self.visit_import(parsed_module, binding.module, ())
        return name in parsed_module.definitions or name in parsed_module.imports

    def visit_statement(self, module: str, parsed_module: ParsedModule, statement: _Statement) -> None:
        """Record the digest of `statement`, and visit the names that it references in `module`."""
        if statement in self.visited:
            return
        self.visited.add(statement)
        digest, referenced_names, imports = statement.analyze_node()
        self.dependencies.add(digest)
        local_imports = {binding.bound_name: binding for binding in imports}
        for dotted_name in referenced_names:
            if dotted_name[0] in _DYNAMIC_LOOKUP_NAMES or dotted_name[-1] == "__subclasses__":
                self.visit_name(module, ())
            if binding := local_imports.get(dotted_name[0]):
                self.visit_import(parsed_module, binding.module, binding.attributes + dotted_name[1:])
            self.resolve_name(module, parsed_module, dotted_name)


def _iter_executed_statements(tree: ast.Module, is_main: bool) -> Iterator[tuple[ast.stmt, bool]]:
    """Yield each top-level statement of `tree` that runs, and whether it is under the main guard."""
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARD_TESTS:
            yield from ((child, is_main) for child in (node.body if is_main else node.orelse))
        elif not _is_docstring(node):
            yield node, False


def _list_stored_names(node: ast.stmt) -> list[str]:
    """Return the names that `node` assigns to at any depth, or whose items or attributes it sets."""
    targets = (child for child in ast.walk(node) if isinstance(getattr(child, "ctx", None), ast.Store))
    return [child.id for target in targets for child in ast.walk(target) if isinstance(child, ast.Name)]


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _get_dotted_name(node: ast.AST) -> _DottedName | None:
    """Return the components of `node` if it is a name or an attribute chain on a name, otherwise None."""
    if isinstance(node, ast.Attribute):
        prefix = _get_dotted_name(node.value)
        return prefix and (*prefix, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else None


def _get_bound_names(node: ast.stmt) -> list[str]:
    """Return the names that `node` binds, or [] unless it is a definition or assigns only to names."""
    if isinstance(node, _DEFINITION_NODES):
        return [node.name]
    if isinstance(node, ast.TypeAlias):
        return [node.name.id]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    names = [target.id for target in targets if isinstance(target, ast.Name)]
    return names if len(names) == len(targets) else []


def _find_module_path(module_name: str) -> Path | None:
    """Return the file of `module_name`, or the directory of a namespace package, without importing it."""
    if file := getattr(sys.modules.get(module_name), "__file__", None):
        return Path(file)
    try:
        spec = find_helper_spec(module_name) or importlib.util.find_spec(module_name)
    except ImportError, ValueError, AttributeError:
        return None
    if spec is None:
        return None
    locations = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or [])
    return Path(locations[0]) if locations and locations[0] else None


def is_local_package(package: str) -> bool:
    """Return whether the top-level `package` exists outside Python, installed libraries and this project."""
    path = None if package in sys.stdlib_module_names else _find_module_path(package)
    return path is not None and is_user_path(path)


def _parse_module(module_name: str) -> ParsedModule | None:
    """Return the parsed source of `module_name` (empty for a namespace package), or None if it has none."""
    loader = get_snapshot_loader(module_name) or getattr(find_helper_spec(module_name), "loader", None)
    path = _find_module_path(module_name)
    if path is None or path.is_dir():
        return None if path is None else ParsedModule("", module_name)
    package = remove_helper_prefix(module_name if path.stem == "__init__" else module_name.rpartition(".")[0])
    if isinstance(loader, SnapshotLoader):
        return ParsedModule(loader.read_source(), package, loader.importer)
    if path.suffix != ".py" or not path.is_file():
        return None
    return ParsedModule(path.read_bytes(), package, is_main=module_name == "__main__")


@cache
def get_library_version(name: str) -> str:
    """Return the version of the library with the import name, or else the distribution name, `name`.

    Return "" for a standard module, and for a name that is not installed.
    """
    if name in sys.stdlib_module_names:
        return ""
    distributions = _index_distributions(tuple(sys.path)).get(name) or importlib.metadata.distributions(
        name=name
    )
    # The first distribution of each name shadows the later ones.
    versions = {distribution.name: distribution.version for distribution in reversed(list(distributions))}
    return " ".join(version for _, version in sorted(versions.items()))


@cache
def _index_distributions(search_path: tuple[str, ...]) -> dict[str, list[importlib.metadata.Distribution]]:
    """Return the distributions on `search_path`, keyed by the top-level names that they install.

    `packages_distributions` is many times slower, because it parses all metadata and checks every file.
    """
    index = defaultdict(list)
    for distribution in importlib.metadata.distributions(path=list(search_path)):
        listing = distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or ""
        for name in set(re.findall(r"\n(\w+)", f"\n{listing}")):
            index[name].append(distribution)
    return index
