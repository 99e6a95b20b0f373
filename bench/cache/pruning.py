"""Listing and pruning of cache entries, for `bench cache`."""

import math
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ..core import storage
from ..core.errors import InputError, StorageError
from ..core.file_io import MANIFEST_FILE, read_manifest
from ..core.user_paths import expand_user_path

LOCK_DIRECTORY, INFO_FILE = ".locks", "info.json"
_MARKER_FILE = ".evasion-bench-cache"
ENTRY_KINDS = (
    *("data", "model", "anatomy", "decisions", "attack", "part", "detector", "corrector"),
    *("scores", "gradients", "pictures", "checkpoint", "behavior", "contract", "digests", "reference"),
)
_KEY_PATTERN = re.compile(r"[0-9a-f]{64}(-[0-9a-f]+)*")
_LOCK_PATTERN = re.compile(rf"run-[0-9a-f]{{32}}|({'|'.join(ENTRY_KINDS)})-{_KEY_PATTERN.pattern}")


class CacheEntryInfo(NamedTuple):
    """The kind, directory, size in bytes and last-use timestamp of a cache entry."""

    kind: str
    """One of `ENTRY_KINDS`, or `leftover` for the temporary directory of a killed run."""
    directory: Path
    size: int
    last_used: float


def get_cache_directory(path: str | Path | None) -> Path:
    """Return `path` with `~` expanded, or the platform's user cache directory if `path` is None or empty."""
    return expand_user_path(path) if path else user_cache_path("evasion-bench")


def mark_cache_directory(root: Path) -> None:
    """Create the file by which `validate_cache_directory` recognizes `root`, unless `root` is read-only."""
    if not (root / _MARKER_FILE).exists():
        with suppress(StorageError):
            storage.write_file(root / _MARKER_FILE, b"")


def validate_cache_directory(root: Path) -> None:
    """Raise `InputError` unless `root` is missing or empty, or has a cache marker, lock or entry."""
    try:
        if (root / _MARKER_FILE).is_file() or storage.is_empty_directory(root) or _list_locks(root):
            return
        if any(entry.kind != "leftover" for entry in list_entries(root)):
            return
    except OSError as error:
        raise InputError(f"cannot read the cache directory {root}: {error.strerror}") from None
    raise InputError(f"{root} is not a cache directory: it has no {_MARKER_FILE} file and no cache entry")


@contextmanager
def lock_against_pruning(root: Path) -> Iterator[None]:
    """Hold a lock that prevents pruning of the cache at `root`. A read-only cache needs no lock."""
    mark_cache_directory(root)
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(root / LOCK_DIRECTORY / f"run-{uuid.uuid4().hex}"))
        yield


def _list_locks(root: Path) -> list[Path]:
    paths = (root / LOCK_DIRECTORY).glob("*")
    return [path for path in paths if _LOCK_PATTERN.fullmatch(path.name) and not path.is_symlink()]


def _list_entry_files(directory: Path) -> list[str]:
    """Return the files in the manifest of `directory` and then the manifest, or [] if it is not an entry."""
    manifest = {} if directory.is_symlink() else read_manifest(directory)
    return [*manifest, MANIFEST_FILE] if INFO_FILE in manifest else []


def delete_entry(directory: Path) -> None:
    """Delete the files of the cache entry in `directory`, and the directory unless it contains other files."""
    storage.delete_files(
        directory.parent, [f"{directory.name}/{name}" for name in _list_entry_files(directory)]
    )


def list_entries(root: Path) -> list[CacheEntryInfo]:
    """Return the directories that the cache created under `root`, least recently used first."""
    entries = []
    kind_directories = (root / kind for kind in ENTRY_KINDS if not (root / kind).is_symlink())
    for directory in (path for kind_directory in kind_directories for path in kind_directory.glob("*")):
        if storage.is_partial_directory(directory):
            kind, names = "leftover", storage.list_files(directory)
        elif _KEY_PATTERN.fullmatch(directory.name) and (names := _list_entry_files(directory)):
            kind = directory.parent.name
        else:
            continue
        with suppress(FileNotFoundError):  # A concurrent run may rename or delete the directory.
            size = sum((directory / name).stat().st_size for name in names if (directory / name).is_file())
            entries.append(CacheEntryInfo(kind, directory, size, directory.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.last_used)


def prune_cache(root: Path, max_age_days: float | None, max_gigabytes: float | None) -> list[CacheEntryInfo]:
    """Delete entries from the cache at `root` and return them.

    Partial entries are deleted first, then entries unused for `max_age_days`, then the least recently used
    entries until the total size is at most `max_gigabytes`. Raise `InputError` if a limit is invalid, if `root`
    is not a cache, or if a run holds a lock.
    """
    for option, limit in (("--older-than", max_age_days), ("--max-size", max_gigabytes)):
        if limit is not None and not 0 <= limit < math.inf:
            raise InputError(f"{option} must be finite and at least 0, got {limit:g}")
    validate_cache_directory(root)
    if storage.is_empty_directory(root):
        return []
    mark_cache_directory(root)
    with storage.wrap_write_errors(root):
        _delete_unused_locks(root)
        entries = sorted(list_entries(root), key=lambda entry: entry.kind != "leftover")
        total_bytes, deleted_entries = sum(entry.size for entry in entries), []
        for entry in entries:
            is_expired = max_age_days is not None and entry.last_used <= time.time() - max_age_days * 86_400
            exceeds_max_size = max_gigabytes is not None and total_bytes > max_gigabytes * 1e9
            if entry.kind == "leftover" or is_expired or exceeds_max_size:
                (storage.delete_partial_directory if entry.kind == "leftover" else delete_entry)(
                    entry.directory
                )
                total_bytes -= entry.size
                deleted_entries.append(entry)
    return deleted_entries


def _delete_unused_locks(root: Path) -> None:
    """Delete the lock files of the cache at `root`. Raise `InputError` if a process holds one."""
    for lock_path in _list_locks(root):
        try:
            with FileLock(lock_path, timeout=0):
                storage.delete_files(root, [f"{LOCK_DIRECTORY}/{lock_path.name}"])
        except Timeout:
            raise InputError(f"a run is using the cache directory {root}; prune after the run exits") from None
