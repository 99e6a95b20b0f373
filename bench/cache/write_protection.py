"""Prevents a probe from replacing a user's file with results that it computed from a small sample."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch

from ..core.errors import PluginError
from .observation import is_incidental_access
from .path_ownership import is_user_path

_NATIVE_WRITERS = (
    (torch._C, "PyTorchFileWriter", 0),
    (safetensors.torch, "serialize_file", 1),
    (safetensors.numpy, "serialize_file", 1),
)
"""The module, the name and the index of the path argument of each writer that raises no audit event."""


class RefusedWriteError(PluginError):
    """Code tried to create or replace a file within `refuse_writes`."""


class _ThreadState(threading.local):
    temporary_paths: list[str] | None = None
    """The paths that `tempfile` has created within `refuse_writes`, or None outside it."""


_thread_state = _ThreadState()


@contextmanager
def refuse_writes() -> Iterator[None]:
    """Raise `RefusedWriteError` when this thread writes to a user's path, unless `tempfile` created it.

    Appending to an existing file is allowed. Of the writes by native code, only those of `torch.save`,
    safetensors and SQLite are detected.
    """
    _install_audit_hook()
    tempfile.gettempdir()  # The first call creates a file without a `tempfile` audit event.
    with ExitStack() as stack:
        for module, name, path_index in _NATIVE_WRITERS:
            stack.callback(setattr, module, name, writer := getattr(module, name))
            setattr(module, name, partial(_call_native_writer, writer, path_index))
        _thread_state.temporary_paths = []
        try:
            yield
        finally:
            _thread_state.temporary_paths = None


def _call_native_writer(
    writer: Callable[..., Any], path_index: int, /, *arguments: Any, **keywords: Any
) -> Any:
    _check_write(arguments[path_index])
    return writer(*arguments, **keywords)


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _thread_state.temporary_paths is None:
        return
    match event:
        case "open" if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _check_write(arguments[0], may_exist=bool(arguments[2] & os.O_APPEND))
        case "os.mkdir":
            _check_write(arguments[0], may_exist=True)
        case "os.rename" | "os.link" | "os.symlink":
            _check_write(arguments[1])
        case "sqlite3.connect" if arguments[0] != ":memory:":
            _check_write(arguments[0])
        case "tempfile.mkstemp" | "tempfile.mkdtemp":
            _thread_state.temporary_paths.append(os.fsdecode(arguments[0]))


def _check_write(file: Any, may_exist: bool = False) -> None:
    """Raise `RefusedWriteError` if `file` is a user's path, unless it exists and `may_exist` is true."""
    if _thread_state.temporary_paths is not None and isinstance(file, str | bytes | os.PathLike):
        path = Path(os.fsdecode(file))
        if not (
            path.is_dir()  # `tempfile.NamedTemporaryFile` passes its directory to `open`.
            or (may_exist and path.exists())
            or "__pycache__" in path.parts
            or str(path).startswith(tuple(_thread_state.temporary_paths))
            or not is_user_path(path)
            or is_incidental_access()
        ):
            raise RefusedWriteError(f"it would write the file {path}")
