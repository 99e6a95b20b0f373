"""Records the files that users' code reads or imports, and detects later changes to them.

Python's `open` audit event is the source. A native library that opens a file itself raises no event, and
neither does a directory listing or an existence test.
"""

import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..core.hashing import hash_file
from .path_ownership import is_user_path

_SECOND_NS = 10**9


class FileState(NamedTuple):
    """The content of a file at one time. As JSON, it is a list of two values."""

    digest: str | None
    """The digest of the content, or None if the path is not a readable regular file."""
    signature: str | None = None
    """The file's size, timestamps and inode, or None if they could remain equal after another write."""


class Observation:
    """The files that were read within `observe_files`, in their state at the first read.

    Each is keyed by its path as the code passed it, so a relative path follows the working directory.
    """

    def __init__(self, excluded_directories: Iterable[Path] = ()) -> None:
        self.data_files: dict[str, FileState] = {}
        """The files that were opened for reading, including those that did not exist."""
        self.source_files: dict[str, FileState] = {}
        """The helper modules that `import` statements named. Fingerprints cover their code."""
        self._excluded_directories = [os.path.realpath(directory) for directory in excluded_directories]
        self._written_paths: set[str] = set()
        self._earlier_threads = frozenset(threading.enumerate())

    @property
    def files(self) -> dict[str, FileState]:
        """All files, in the JSON-compatible form that `find_changed_files` accepts."""
        return self.source_files | self.data_files

    def list_data_digests(self) -> list[str]:
        """Return the name and the digest of each of `data_files`, without its directory, for a cache key."""
        return sorted(f"{Path(path).name} {state.digest}" for path, state in self.data_files.copy().items())

    def _is_input(self, real_path: str) -> bool:
        return real_path not in self._written_paths and not any(
            Path(real_path).is_relative_to(directory) for directory in self._excluded_directories
        )


class _ThreadState(threading.local):
    observations: tuple[Observation, ...] = ()
    is_suspended = False


_thread_state = _ThreadState()
_active_observations: list[Observation] = []
_HOOK_LOCK = threading.Lock()


@contextmanager
def observe_files(excluded_directories: Iterable[Path] = ()) -> Iterator[Observation]:
    """Yield an `Observation` of the user files that this thread, or a thread started meanwhile, reads.

    Files in `excluded_directories`, files that the observed code creates itself, and files that a library reads
    while it is imported are omitted. An enclosing observation also receives the files of a nested one.
    """
    with _HOOK_LOCK:
        _install_audit_hook()
    observation, enclosing_observations = Observation(excluded_directories), _thread_state.observations
    _thread_state.observations = (*enclosing_observations, observation)
    _active_observations.append(observation)
    try:
        yield observation
    finally:
        _active_observations.remove(observation)
        _thread_state.observations = enclosing_observations


@contextmanager
def suspend_observation() -> Iterator[None]:
    """Omit this thread's reads within the context from all observations."""
    was_suspended, _thread_state.is_suspended = _thread_state.is_suspended, True
    try:
        yield
    finally:
        _thread_state.is_suspended = was_suspended


def record_files(data_files: Mapping[str, FileState], source_files: Mapping[str, FileState]) -> None:
    """Add `data_files` and `source_files`, which were read earlier, to this thread's active observations."""
    for observation in _list_observations():
        for recorded_files, files in (
            (observation.data_files, data_files),
            (observation.source_files, source_files),
        ):
            for path, state in list(files.items()):
                recorded_files.setdefault(path, state)


def find_changed_files(files: Mapping[str, Sequence[str | None]]) -> dict[str, str]:
    """Return "changed", "appeared" or "vanished" for each path whose content differs from that in `files`.

    `files` is `Observation.files`, or its JSON round trip. A file with an unchanged signature is not read.
    """
    changes = {}
    for path, (digest, signature) in files.items():
        if (current_digest := _read_file_state(path, FileState(digest, signature)).digest) != digest:
            changes[path] = "vanished" if current_digest is None else "changed" if digest else "appeared"
    return changes


def _read_file_state(path: str, known_state: FileState | None = None) -> FileState:
    """Return the state of the file at `path`, which is `known_state` if that has the file's signature."""
    with suppress(OSError, ValueError), suspend_observation():
        status = Path(path).stat()
        if stat.S_ISREG(status.st_mode):
            signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
            if known_state and known_state.signature == signature:
                return known_state
            # Two writes within the file system's timestamp resolution can have one signature.
            resolution_ns = _SECOND_NS // 20 if status.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
            if time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) < resolution_ns:
                return FileState(hash_file(Path(path)))
            return FileState(_hash_file_version(os.path.realpath(path), signature), signature)
    return FileState(None)


@lru_cache(maxsize=2**16)
def _hash_file_version(real_path: str, signature: str) -> str:
    return hash_file(Path(real_path))


def _list_observations() -> Sequence[Observation]:
    """Return this thread's observations, and those that were active when the thread started."""
    thread = threading.current_thread()
    return _thread_state.observations or [
        observation for observation in list(_active_observations) if thread not in observation._earlier_threads
    ]


@cache
def _install_audit_hook() -> None:
    is_user_path(Path())  # The first call searches for packages, which must not happen inside the hook.
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _active_observations and event == "open" and not _thread_state.is_suspended:
        file, _, flags = arguments
        # An exception from the hook would abort the caller's `open`.
        with suppress(OSError, ValueError, TypeError), suspend_observation():
            _record_opened_file(os.fsdecode(file), flags)


def _record_opened_file(path: str, flags: int) -> None:
    if Path(path).parent.name == "__pycache__":
        path = source_from_cache(path)
    if not (observations := _list_observations()) or not is_user_path(path):
        return
    real_path = os.path.realpath(path)
    if flags & (os.O_TRUNC | os.O_EXCL):
        for observation in observations:
            observation._written_paths.add(real_path)
    elif not flags & os.O_WRONLY and not Path(path).is_dir() and not is_incidental_access():
        for observation in observations:
            if path not in observation.data_files and observation._is_input(real_path):
                observation.data_files.setdefault(path, _read_file_state(path))


def is_incidental_access() -> bool:
    """Return whether the current file access serves a library's import, a traceback or a warning.

    Such an access happens once per process, so it would make a cache key depend on what ran earlier.
    """
    frame: Any = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith("<"):
            if is_user_path(file):
                return False
            module_name = frame.f_globals.get("__name__")
            if module_name == "linecache" or (frame.f_code.co_name == "<module>" and module_name != "__main__"):
                return True
        frame = frame.f_back
    return False
