"""Restores the in-memory state of users' code, so that a probe leaves no memoized value behind."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .module_loading import list_local_modules

_MAX_TRAVERSED_LENGTH = 10_000
"""The maximum length of a container whose items are traversed. A longer one is assumed to hold data."""


@contextmanager
def preserve_user_state(classes: Iterable[type]) -> Iterator[None]:
    """On exit, restore the state that is reachable from `classes`, their modules and local modules.

    A local module that is first imported within the context is unloaded, so that its next import executes it
    again. Nothing is restored if `classes` is empty.
    """
    if not (classes := list(classes)):
        yield
        return
    modules = [*filter(None, (sys.modules.get(base.__module__) for base in classes)), *list_local_modules()]
    restorers = list(_iter_restorers([*classes, *modules], {module.__name__ for module in modules}))
    loaded_names = set(sys.modules)
    try:
        yield
    finally:
        for module in list_local_modules():
            if module.__name__ not in loaded_names:
                _unload_module(module)
        for restore in restorers:
            restore()


def _unload_module(module: ModuleType) -> None:
    if (vars(module).get("__file__") or "").endswith(".py"):  # An extension module cannot be executed twice.
        sys.modules.pop(module.__name__, None)
        parent_name, _, name = module.__name__.rpartition(".")
        if (namespace := getattr(sys.modules.get(parent_name), "__dict__", {})).get(name) is module:
            del namespace[name]


def _iter_restorers(roots: list[Any], module_names: set[str]) -> Iterator[Callable[[], None]]:
    """Yield a function that restores the current state of each mutable object that is reachable from `roots`.

    The traversal enters containers, closures, default arguments, and the classes and instances that the
    modules `module_names` define.
    """
    stack, visited, root_ids = list(roots), dict[int, Any](), set(map(id, roots))
    while stack:
        if id(value := stack.pop()) in visited:
            continue
        visited[id(value)], value_type = value, type(value)
        if issubclass(value_type, list | dict | set | deque):
            content = list(value.items() if isinstance(value, dict) else value)
            yield functools.partial(_restore_items, value, content)
            stack += content if len(content) <= _MAX_TRAVERSED_LENGTH else []
        elif issubclass(value_type, tuple):
            stack += value if len(value) <= _MAX_TRAVERSED_LENGTH else []
        elif value_type is CellType:
            with suppress(ValueError):  # The cell is empty.
                stack.append(value.cell_contents)
                yield functools.partial(setattr, value, "cell_contents", value.cell_contents)
        elif value_type in (staticmethod, classmethod):
            stack.append(value.__func__)
        elif value_type is functools._lru_cache_wrapper:
            if value.__module__ in module_names:
                yield functools.partial(_clear_changed_cache, value, value.cache_info().misses)
        elif (
            id(value) in root_ids
            or value_type is SimpleNamespace
            or (value if issubclass(value_type, type | FunctionType) else value_type).__module__ in module_names
        ) and hasattr(value, "__dict__"):
            namespace = dict(vars(value))
            yield functools.partial(_restore_attributes, value, namespace)
            stack += [item for name, item in namespace.items() if not name.startswith("__")]
            if value_type is FunctionType:
                stack += [value.__closure__, value.__defaults__, value.__kwdefaults__]


def _clear_changed_cache(function: Any, miss_count: int) -> None:
    if function.cache_info().misses != miss_count:
        function.cache_clear()


def _restore_items(container: Any, content: list[Any]) -> None:
    if isinstance(container, dict):
        if [(id(key), id(item)) for key, item in container.items()] != [(id(k), id(i)) for k, i in content]:
            container.clear()
            container.update(dict(content))
    elif list(map(id, container)) != list(map(id, content)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


def _restore_attributes(owner: Any, namespace: Mapping[str, Any]) -> None:
    # An instance's dict is modified directly, because its `__setattr__` may refuse, as in a frozen dataclass.
    for name, value in list(vars(owner).items()):
        # A package gains an attribute when one of its submodules is imported.
        is_loaded_module = type(value) is ModuleType and value.__name__ in sys.modules
        if name not in namespace and not name.startswith("__") and not is_loaded_module:
            delattr(owner, name) if isinstance(owner, type) else vars(owner).pop(name)
        elif namespace.get(name, value) is not value:
            if isinstance(owner, type):
                setattr(owner, name, namespace[name])
            else:
                vars(owner)[name] = namespace[name]
