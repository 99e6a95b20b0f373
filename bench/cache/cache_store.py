"""The content-addressed cache.

An entry is a directory of files with a manifest of their digests. It is written to a staging directory next
to its final path and then renamed, and it is verified on every read, so a crash or a corrupt file only causes
a recomputation.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
from filelock import FileLock
from torch import Tensor

from ..core import storage
from ..core.errors import StorageError
from ..core.file_io import TENSORS_FILE, find_changed_file, read_json, read_manifest, write_json, write_manifest
from ..core.hashing import hash_values
from .pruning import INFO_FILE, LOCK_DIRECTORY, delete_entry, mark_cache_directory

EntryWriter = Callable[[Path], dict[str, Any] | None]
"""Writes an entry's files to a directory. It may return metadata, such as a duration, that is not content."""


@dataclass(frozen=True)
class CacheEntry:
    """A verified cache entry: its `directory`, content `digest` and metadata `info`."""

    directory: Path
    digest: str
    """The digest of the entry's files, excluding `info`."""
    info: dict[str, Any]

    def load_tensors(self, exclude: str = "") -> dict[str, Tensor]:
        """Return the entry's tensors by name, excluding the tensor named `exclude`."""
        with safetensors.safe_open(self.directory / TENSORS_FILE, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.offset_keys() if name != exclude}


class CacheStore:
    """Reads and writes cache entries at `root/KIND/KEY`."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def get(self, kind: str, key: str) -> CacheEntry | None:
        """Return the entry for `kind` and `key`, or None if it is missing or does not match its manifest."""
        directory = self.root / kind / key
        try:
            manifest = read_manifest(directory)
            if find_changed_file(directory, manifest):
                return None
            del manifest[INFO_FILE]
            storage.update_modification_time(directory)  # Pruning reads it as the time of last use.
            return CacheEntry(directory, hash_values(manifest), read_json(directory / INFO_FILE))
        except OSError, ValueError, KeyError:
            return None

    def iter_entries(self, kind: str, prefix: str) -> Iterator[CacheEntry]:
        """Yield the valid entries of `kind` whose keys start with `prefix`, in the order of their keys."""
        for directory in sorted((self.root / kind).glob(f"{prefix}*")):
            if entry := self.get(kind, directory.name):
                yield entry

    @contextmanager
    def acquire_lock(self, kind: str, key: str) -> Iterator[None]:
        """Hold the lock for `kind` and `key`, blocking while another process computes that entry.

        The lock of a killed process is released automatically.
        """
        with ExitStack() as stack:
            with storage.wrap_write_errors(self.root):
                stack.enter_context(FileLock(self.root / LOCK_DIRECTORY / f"{kind}-{key}"))
            yield

    def put(self, kind: str, key: str, write_entry: EntryWriter) -> CacheEntry:
        """Store the files from `write_entry` under `kind` and `key`, and return the entry.

        If `write_entry` raises, nothing is stored.
        """
        mark_cache_directory(self.root)
        with storage.stage_entry(self.root / kind / key, lambda: self.get(kind, key)) as staging_directory:
            write_json(staging_directory / INFO_FILE, write_entry(staging_directory) or {})
            write_manifest(staging_directory)
        if entry := self.get(kind, key):
            return entry
        raise StorageError(f"cache entry {self.root / kind / key} does not match its manifest after writing")

    def delete_entries(self, kind: str, prefix: str) -> None:
        """Delete the entries of `kind` whose keys start with `prefix`."""
        for directory in (self.root / kind).glob(f"{prefix}*"):
            with suppress(StorageError):  # A read-only cache is still usable.
                delete_entry(directory)
