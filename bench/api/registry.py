"""Discovers, through pluggy, the plugins of installed packages and of `--plugin` files."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from ..cache.module_loading import import_file
from ..core.errors import InputError, PluginError, format_exception, format_unknown_name
from ..core.names import NAME_PATTERN
from ..core.user_paths import expand_user_path
from .component import Component

PROJECT = "bench"
KINDS = ("model", "attack", "detector", "corrector", "part")
hookimpl = pluggy.HookimplMarker(PROJECT)
"""The pluggy decorator that marks a module's `bench_plugins` function as a hook implementation."""
_hookspec = pluggy.HookspecMarker(PROJECT)


class _HookSpec:
    @_hookspec
    def bench_plugins(self) -> Iterable[type[Component] | ModuleType]:
        """Return the plugin classes to register, or modules whose named plugin classes are all registered."""
        raise NotImplementedError


class _DefaultHookImpl:
    """The hook implementation for a plugin class, or for a module that defines none."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin

    @hookimpl
    def bench_plugins(self) -> list[Any]:
        return [self._plugin]


class Registry:
    """The available plugin classes, indexed by kind and name."""

    def __init__(self, plugins: Iterable[str | Path | type[Component]] = ()) -> None:
        """Register the plugins of installed packages and `plugins`, which are file paths or classes."""
        unique_plugins = list(dict.fromkeys(plugins))
        paths = _deduplicate_files(Path(item) for item in unique_plugins if not isinstance(item, type))
        self.files = [path.resolve() for path in paths]
        """The real paths of the plugin files that were passed, without duplicates."""
        self.live_classes = [item for item in unique_plugins if isinstance(item, type)]
        """The plugin classes that were passed directly."""
        self._classes: dict[str, dict[str, list[type[Component]]]] = {kind: defaultdict(list) for kind in KINDS}
        self.package_errors: dict[str, str] = {}
        """The error message of each entry point that failed to load."""
        self.file_errors: dict[str, str] = {}
        """The error message of each passed file or class that failed to load."""
        # Load entry points individually, because pluggy's loader stops at the first import error.
        for entry_point in sorted(entry_points(group=PROJECT), key=lambda entry_point: entry_point.value):
            self._load_plugins(entry_point.load, entry_point.value, self.package_errors)
        for plugin in self.live_classes:
            self._load_plugins(partial(_DefaultHookImpl, plugin), plugin.__name__, self.file_errors)
        for path in paths:
            self._load_plugins(partial(import_file, path), str(path), self.file_errors)

    def _load_plugins(self, load_plugin: Callable[[], Any], origin: str, errors: dict[str, str]) -> None:
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(_HookSpec)
        try:
            plugin = load_plugin()
            manager.register(plugin)
            manager.check_pending()  # otherwise, a misspelled hook name is ignored
            if not manager.hook.bench_plugins.get_hookimpls():
                manager.register(_DefaultHookImpl(plugin))
            classes = [
                candidate
                for result in manager.hook.bench_plugins()
                for item in result
                for candidate in _list_plugin_classes(item)
            ]
            if not classes:
                raise PluginError(
                    f"{origin} defines no subclass of Detector, Corrector, Attack or Model with a name"
                )
        except (Exception, SystemExit) as error:
            errors[origin] = format_exception(error)
            return
        for plugin_class in classes:
            try:
                self._register_plugin(plugin_class)
            except Exception as error:
                errors[f"{origin} ({plugin_class.__name__})"] = format_exception(error)

    def _register_plugin(self, plugin: type[Component]) -> None:
        name = getattr(plugin, "name", None)
        if not (isinstance(name, str) and NAME_PATTERN.fullmatch(name)) or name in (
            "none",
            "clean",
            "worst-case",
        ):
            raise PluginError(
                f"name must be letters, digits, _, + and -, and not none, clean or worst-case; got {name!r}"
            )
        if inspect.isabstract(plugin):
            abstract_methods = ", ".join(sorted(vars(plugin)["__abstractmethods__"]))
            raise PluginError(f"{plugin.__name__} does not define {abstract_methods}()")
        plugin.get_option_schema()
        for part in plugin.get_part_types().values():
            self._register_plugin(part)
        if plugin not in self._classes[plugin.kind][name]:
            self._classes[plugin.kind][name].append(plugin)

    def raise_load_errors(self) -> None:
        """Raise `InputError` if a passed file or class failed to load."""
        for origin, reason in self.file_errors.items():
            raise InputError(f"the plugin {origin} failed to load: {reason}")

    def list_names(self, kind: str) -> list[str]:
        """Return the sorted names of the plugins of `kind`."""
        return sorted(self._classes[kind])

    def list_plugins(self, kind: str) -> list[type[Component]]:
        """Return the plugin classes of `kind`, sorted by name."""
        return [plugin for name in self.list_names(kind) for plugin in self._classes[kind][name]]

    def get_plugin(self, kind: str, name: str) -> type[Component]:
        """Return the plugin class of `kind` and `name`. Raise `InputError` unless exactly one matches."""
        matches = self._classes[kind].get(name)
        if not matches:
            raise InputError(format_unknown_name(kind, name, self._classes[kind]))
        if len(matches) > 1:
            module_files = " and ".join(str(sys.modules[plugin.__module__].__file__) for plugin in matches)
            raise InputError(f"two plugins are the {kind} '{name}', in {module_files}; rename one")
        return matches[0]


def _deduplicate_files(paths: Iterable[Path]) -> list[Path]:
    """Return the first of `paths` that refers to each file. Raise `InputError` if one is not a file."""
    unique_paths: list[Path] = []
    for path in map(expand_user_path, paths):
        if not path.is_file():
            raise InputError(f"--plugin {path}: no such file")
        if not any(map(path.samefile, unique_paths)):
            unique_paths.append(path)
    return unique_paths


def _list_plugin_classes(item: Any) -> list[type[Component]]:
    if not isinstance(item, ModuleType):
        return [item]
    classes = (
        candidate
        for candidate in vars(item).values()
        if isinstance(candidate, type) and issubclass(candidate, Component)
    )
    return [
        candidate
        for candidate in classes
        if candidate.__module__ == item.__name__ and "name" in vars(candidate)
    ]
