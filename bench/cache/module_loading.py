"""Importing a user's Python file, and listing the local modules that it uses."""

import importlib
import sys
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_loader
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ..core.hashing import hash_values
from ..core.user_paths import expand_user_path
from .fingerprint import compute_fingerprint, is_local_package
from .helper_imports import (
    Snapshot,
    SnapshotLoader,
    find_helper_spec,
    get_snapshot_loader,
    remove_helper_prefix,
)
from .observation import find_changed_files
from .path_ownership import PROJECT_PACKAGES

_MODULE_NAME_PREFIX = "_bench_file_"
_snapshot = Snapshot()
_snapshots_by_directory: dict[Path, Snapshot] = {}
"""The snapshot from which a file in each directory was last imported."""


def import_file(path: Path) -> ModuleType:
    """Execute the Python file at `path` and return its module. It can import modules in the same directory.

    Its helpers are shared with earlier calls, unless a file that those imported or read has changed since.
    """
    global _snapshot
    path = expand_user_path(path).resolve()
    importlib.invalidate_caches()
    if find_changed_files(_snapshot.files.copy()):
        _snapshot.unload_helpers()
        _snapshot = Snapshot()
    _snapshots_by_directory[path.parent] = _snapshot
    module_name = f"{_MODULE_NAME_PREFIX}{hash_values(str(path))[:16]}"
    loader = SnapshotLoader(module_name, path, _snapshot.get_importer(path.parent))
    spec = spec_from_loader(module_name, loader)  # type: ignore[arg-type]
    assert spec is not None
    module = sys.modules[module_name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:  # `pickle` and child processes import helpers through `sys.path`.
        sys.path.append(str(path.parent))
    loader.exec_module(module)
    return module


def is_imported_file(module: ModuleType) -> bool:
    """Return whether `module` was created by `import_file`."""
    return module.__name__.startswith(_MODULE_NAME_PREFIX)


def get_portable_module_name(module_name: str) -> str:
    """Return a name for the module `module_name` that is valid in other processes, or "" for a user's file."""
    is_file = module_name.startswith(_MODULE_NAME_PREFIX) or module_name == "__main__"
    return "" if is_file else remove_helper_prefix(module_name)


def find_definition(owner: type, module_name: str, qualified_name: str) -> Any:
    """Return `qualified_name` from the portable `module_name`, as the code of `owner` sees it, or None.

    The names come from a stored file, so only a helper that users' code refers to is ever imported for them.
    """
    for base in owner.__mro__:
        resolved_name = module_name
        if module_name and (loader := get_snapshot_loader(base.__module__)):
            compute_fingerprint(base)  # resolves the imports inside its methods
            if module_name.partition(".")[0] in loader.importer.resolved_names:
                resolved_name = loader.importer.resolve_name(module_name)
                if find_helper_spec(resolved_name):
                    importlib.import_module(resolved_name)
        # The second module covers a definition that has moved between a file and an installed package.
        for name in (resolved_name, base.__module__):
            with suppress(KeyError, AttributeError):
                return attrgetter(qualified_name)(sys.modules[name])
    return None


def _is_user_module(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package not in (*PROJECT_PACKAGES, "__main__", "__mp_main__") and is_local_package(package)


def list_local_modules() -> list[ModuleType]:
    """Return the imported modules that belong to neither this project nor an installed library."""
    return [
        module
        for name, module in list(sys.modules.items())
        if getattr(module, "__name__", None) == name and _is_user_module(name)
    ]


def read_local_sources(directory: Path) -> dict[str, bytes]:
    """Return the files in `directory` that its imported files depend on, by relative path.

    These are the source files, with the text that was fingerprinted, and the files read during their import.
    """
    snapshot = _snapshots_by_directory.get(directory, _snapshot)
    paths = (Path(file) for file, state in snapshot.files.copy().items() if state.digest)
    return {
        path.relative_to(directory).as_posix(): (
            snapshot.sources[path] if path in snapshot.sources else path.read_bytes()
        )
        for path in paths
        if path.is_relative_to(directory) and ".." not in path.parts
    }
