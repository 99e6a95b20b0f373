"""Pickles objects together with the user code that they refer to, which workers cannot import."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, LazyImportType
from typing import Any, cast

import cloudpickle

from ..cache.helper_imports import Importer
from ..cache.module_loading import list_local_modules


def pickle_with_user_code(value: object) -> bytes:
    """Return the pickle of `value`, which contains the classes and functions of users' modules by value."""
    while True:
        with _pickle_local_modules_by_value() as module_count:
            _UserCodePickler(buffer := io.BytesIO()).dump(value)
        # A lazy import that the pickler resolved may have added a module, which was pickled by reference.
        if len(list_local_modules()) == module_count:
            return buffer.getvalue()


@contextmanager
def _pickle_local_modules_by_value() -> Iterator[int]:
    modules = list_local_modules()
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield len(modules)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Resolves lazy imports, and preserves the `Importer` that serves the imports inside a function."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is LazyImportType:
            try:
                return _return_argument, (value.resolve(),)
            except Exception:  # An import that is never used may fail.
                return _return_argument, (None,)
        reduction = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduction is not NotImplemented:
            function_builtins = cast(Any, value).__builtins__
            importer = getattr(function_builtins.get("__import__"), "__self__", None)
            if isinstance(importer, Importer):
                _, arguments, state, _, _, set_state = reduction
                arguments = importer, *arguments
                return _create_function, arguments, (set_state, state), None, None, _set_function_state
        return reduction


def _return_argument(value: Any) -> Any:
    return value


def _create_function(importer: Importer, code: Any, namespace: dict[str, Any], *arguments: Any) -> FunctionType:
    namespace["__builtins__"] = importer.builtins
    return FunctionType(code, namespace, *arguments)


def _set_function_state(function: Any, setter_and_state: tuple[Any, Any]) -> None:
    set_state, state = setter_and_state
    set_state(function, state)
    function.__globals__["__builtins__"] = function.__builtins__  # cloudpickle resets it
