"""Resolves the imports of users' files to helper modules, separately for each directory.

A helper is a module outside the standard library, installed libraries and this project. Each user module gets
an `__import__` that prefers the helpers in its own directory. A helper has its ordinary name in `sys.modules`,
which `pickle` and `multiprocessing` rely on, unless that name refers to another file; it then gets a prefix.

The text of each file is read once into a `Snapshot`, from which it is both fingerprinted and executed.
"""

import builtins
import hashlib
import importlib
import importlib.util
import pkgutil
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from .observation import FileState, Observation, observe_files, record_files, suspend_observation
from .path_ownership import PROJECT_PACKAGES, is_user_path

_PREFIX_PATTERN = re.compile(r"^_bench_helper_[0-9a-f]+_")
_START_TIME_NS = time.time_ns()
_RESOLUTION_LOCK = threading.RLock()


class Snapshot:
    """One version of users' files: the text of each source file at its first use, and the helpers loaded."""

    def __init__(self, sources: dict[Path, bytes] | None = None) -> None:
        self.sources = sources or {}
        """The text of each source file that was executed or fingerprinted."""
        self.files: dict[str, FileState] = {}
        """The state of each source file, and of each file that a module read while it was imported."""
        self.module_names: dict[tuple[str, ...], str] = {}
        """The name in `sys.modules` of each top-level helper, keyed by its locations."""
        self.importers: dict[Path, Importer] = {}
        self.is_current = sources is None
        """Whether helpers may take their ordinary names in `sys.modules`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.sources,)

    def read_source(self, path: Path) -> bytes:
        """Return the text that the source file at `path` had at the first call."""
        if path not in self.sources:
            with suspend_observation():
                self.sources.setdefault(path, path.read_bytes())
        self.files.setdefault(str(path), FileState(hashlib.sha256(self.sources[path]).hexdigest()))
        return self.sources[path]

    def get_importer(self, directory: Path) -> Importer:
        """Return the importer that the files in `directory` share."""
        if directory not in self.importers:
            self.importers.setdefault(directory, Importer(self, directory))
        return self.importers[directory]

    def unload_helpers(self) -> None:
        """Remove the helpers from `sys.modules`. Code that remains in use reloads them from `sources`."""
        with _RESOLUTION_LOCK:
            self.is_current = False
            for name in list(sys.modules):
                if name.partition(".")[0] in self.module_names.values():
                    del sys.modules[name]
            for name in self.module_names.values():
                del _helpers[name]
            self.module_names.clear()
            for importer in self.importers.values():
                importer.resolved_names.clear()


class SnapshotLoader(SourceFileLoader):
    """Executes the snapshot of a source file with the `__import__` of `importer`. It uses no bytecode cache."""

    def __init__(self, module_name: str, path: Path, importer: Importer) -> None:
        super().__init__(module_name, str(path))
        self.importer = importer
        self.observation = Observation()
        """The files that the module and the helpers that it imports read during its execution."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotLoader, (self.name, Path(self.path), self.importer)

    def read_source(self) -> bytes:
        """Return the text that the loader executes."""
        return self.importer.snapshot.read_source(Path(self.path))

    def get_code(self, fullname: str) -> CodeType:
        with suspend_observation():
            return compile(self.read_source(), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        code, snapshot = self.get_code(self.name), self.importer.snapshot
        vars(module)["__builtins__"] = self.importer.builtins
        with observe_files() as self.observation:
            record_files({}, {self.path: snapshot.files[self.path]})
            exec(code, vars(module))
        for path, state in self.observation.data_files.items():
            snapshot.files.setdefault(path, state)


class Importer:
    """Resolves the module names in the files of `directory`, and loads helpers from `snapshot`."""

    def __init__(self, snapshot: Snapshot, directory: Path) -> None:
        self.snapshot, self.directory = snapshot, directory
        self.resolved_names: dict[str, str] = {}
        """The name in `sys.modules` of each top-level name that was resolved."""
        self.builtins = vars(builtins) | {
            "__import__": self._import_eagerly,
            "__lazy_import__": self._import_lazily,
        }
        """The `__builtins__` of the modules in `directory`."""
        self._importlib = ModuleType(importlib.__name__)
        vars(self._importlib).update(
            __getattr__=importlib.__getattribute__, import_module=self._import_dynamically
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot.get_importer, (self.snapshot, self.directory)

    def resolve_name(self, module_name: str, package: str | None = None) -> str:
        """Return the name in `sys.modules` for `module_name`, which may be relative to `package`."""
        absolute_name = remove_helper_prefix(importlib.util.resolve_name(module_name, package))
        root_name, separator, submodule_name = absolute_name.partition(".")
        if root_name in sys.stdlib_module_names or root_name in (*PROJECT_PACKAGES, "__main__"):
            return absolute_name
        if root_name not in self.resolved_names:
            with suspend_observation():
                spec = self._find_root_spec(root_name)
                if spec is None:  # Not stored, because the module may appear when `sys.path` changes.
                    return absolute_name
                with _RESOLUTION_LOCK:
                    self.resolved_names[root_name] = self._assign_name(root_name, spec)
        return self.resolved_names[root_name] + separator + submodule_name

    def _find_root_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec of the library `name`, or else of the sibling, or else of a helper on `sys.path`."""
        default_spec = _find_default_spec(name)
        if default_spec and not _is_helper(default_spec):
            return default_spec
        sibling_spec = _find_spec_in(name, [str(self.directory)])
        is_source = sibling_spec and (sibling_spec.has_location or any((self.directory / name).rglob("*.py")))
        return sibling_spec if is_source else default_spec

    def _assign_name(self, name: str, spec: ModuleSpec) -> str:
        """Return the name in `sys.modules` for the top-level module of `spec`, and register it if it is new."""
        if not _is_helper(spec):
            return name
        snapshot, locations = self.snapshot, _list_locations(spec)
        if locations not in snapshot.module_names:
            directory, default_spec = Path(locations[0]).parent, _find_default_spec(name)
            is_available = name not in _helpers and (
                default_spec is None or _list_locations(default_spec) == locations
            )
            if is_available and name in sys.modules and _track_imported_modules(snapshot, directory):
                return name
            if not (is_available and name not in sys.modules and snapshot.is_current):
                name = f"_bench_helper_{uuid.uuid4().hex[:12]}_{name}"
            if _HelperFinder not in sys.meta_path:
                sys.meta_path.insert(0, _HelperFinder)
            _helpers[name] = _Helper(spec, snapshot.get_importer(directory))
            snapshot.module_names[locations] = name
        return snapshot.module_names[locations]

    def _import_eagerly(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module_name = self.resolve_name("." * level + name, globals["__package__"] if level else None)
        module = builtins.__import__(module_name, None, None, fromlist)
        for observation in _list_observations(module_name, fromlist or ()):
            record_files(observation.data_files, observation.source_files)
        return self._importlib if module is importlib else module

    def _import_lazily(self, name: str, globals: Any, locals: Any, fromlist: Any, level: int) -> Any:
        # `lazy from` bypasses `__import__` for a name in `sys.modules`, so the name is resolved here too.
        module_name = self.resolve_name("." * level + name, globals.get("__package__"))
        # `__lazy_import__` must be called at module level, and takes `__import__` from the calling frame.
        namespace = {"__builtins__": self.builtins, "module": builtins, "name": module_name, "names": fromlist}
        return eval("module.__lazy_import__(name, globals(), None, names, 0)", namespace)

    def _import_dynamically(self, name: str, package: str | None = None) -> ModuleType:
        """Replace `importlib.import_module`. The sources count as data, because no fingerprint covers them."""
        module = importlib.import_module(module_name := self.resolve_name(name, package))
        for observation in _list_observations(module_name, ()):
            record_files(observation.files, {})
        return module


class _Helper(NamedTuple):
    spec: ModuleSpec
    importer: Importer


_helpers: dict[str, _Helper] = {}
"""The top-level helpers, keyed by their names in `sys.modules`. Some may not be imported yet."""


class _HelperFinder:
    @staticmethod
    def find_spec(fullname: str, path: Sequence[str] | None, target: Any = None, /) -> ModuleSpec | None:
        # `importlib.reload` passes `target`, and must read the file instead of its snapshot.
        return None if target else find_helper_spec(fullname, path)


def find_helper_spec(module_name: str, directories: Iterable[str] | None = None) -> ModuleSpec | None:
    """Return the spec of the helper with the resolved name `module_name`, or None. Nothing is imported.

    `directories` is the search path of its parent package, which defaults to that of the parent's spec.
    """
    if (helper := _helpers.get(module_name.partition(".")[0])) is None:
        return None
    spec: ModuleSpec | None = helper.spec
    if parent_name := module_name.rpartition(".")[0]:
        if directories is None and (parent_spec := find_helper_spec(parent_name)):
            directories = parent_spec.submodule_search_locations
        spec = _find_spec_in(module_name, directories or [])
    if spec is None or not _has_python_source(spec):
        return spec
    loader = SnapshotLoader(module_name, Path(spec.origin), helper.importer) if spec.origin else None
    helper_spec = ModuleSpec(module_name, loader, origin=spec.origin)
    helper_spec.has_location = spec.has_location
    if spec.submodule_search_locations is not None:
        helper_spec.submodule_search_locations = list(spec.submodule_search_locations)
    return helper_spec


def remove_helper_prefix(module_name: str) -> str:
    """Return `module_name` as users' code writes it, without the prefix that resolves a name conflict."""
    return _PREFIX_PATTERN.sub("", module_name)


def get_snapshot_loader(module_name: str) -> SnapshotLoader | None:
    """Return the loader of the imported module `module_name`, or None if it was not loaded from a snapshot."""
    loader = getattr(sys.modules.get(module_name), "__dict__", {}).get("__loader__")
    return loader if isinstance(loader, SnapshotLoader) else None


def _list_observations(module_name: str, attribute_names: Iterable[str]) -> list[Observation]:
    """Return the observations of the helpers that an import of `attribute_names` from `module_name` uses."""
    components = module_name.split(".")
    if components[0] not in _helpers:
        return []
    names = [".".join(components[: index + 1]) for index in range(len(components))]
    names += [f"{module_name}.{name}" for name in attribute_names]
    return [loader.observation for name in names if (loader := get_snapshot_loader(name))]


def _find_default_spec(name: str) -> ModuleSpec | None:
    """Return the spec that Python would use for the top-level `name` if no helper were registered."""
    if name in sys.modules and name not in _helpers:
        return getattr(sys.modules[name], "__spec__", None) or ModuleSpec(name, None)
    specs = (finder.find_spec(name, None) for finder in list(sys.meta_path) if finder is not _HelperFinder)
    return next(filter(None, specs), None)


def _find_spec_in(module_name: str, directories: Iterable[str]) -> ModuleSpec | None:
    finders = filter(None, map(pkgutil.get_importer, directories))
    return next(filter(None, (finder.find_spec(module_name) for finder in finders)), None)


def _list_locations(spec: ModuleSpec) -> tuple[str, ...]:
    """Return the package directories or the module file of `spec`, with links in their parents resolved."""
    paths = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return tuple(str(Path(path).parent.resolve() / Path(path).name) for path in paths)


def _has_python_source(spec: ModuleSpec) -> bool:
    """Return whether `spec` describes a source file or a namespace package."""
    return spec.origin is None or (spec.origin.endswith(".py") and Path(spec.origin).is_file())


def _is_helper(spec: ModuleSpec) -> bool:
    locations = _list_locations(spec)
    return bool(locations) and all(map(is_user_path, locations)) and _has_python_source(spec)


def _track_imported_modules(snapshot: Snapshot, directory: Path) -> bool:
    """Add the user modules that the program itself imported from `directory` to `snapshot`, to share them.

    Return False instead if one was modified after this module's import, because its loaded text is unknown.
    """
    paths = [
        Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and get_snapshot_loader(name) is None
        and file.endswith(".py")
        and is_user_path(file)
        and Path(file).resolve().is_relative_to(directory)
    ]
    with suppress(OSError):
        if all(path.stat().st_ctime_ns < _START_TIME_NS for path in paths):
            for path in paths:
                snapshot.read_source(path)
            return True
    return False
