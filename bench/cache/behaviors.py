"""Distinguishes the behaviors that users' code shows under one cache key.

Code can depend on values that no fingerprint covers, such as globals, environment variables and files. A
behavior is what was observed of it: the outputs of a probe, and the files that the probe and the later steps
read. Its key is part of the key of every result, so the results of several behaviors coexist in the cache.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import StorageError, format_exception
from ..core.file_io import TENSORS_FILE, write_tensors
from ..core.hashing import hash_values
from .cache_store import CacheEntry, CacheStore
from .observation import FileState, find_changed_files, observe_files
from .probe_outputs import ProbeOutputs

BEHAVIOR_KIND = "behavior"
"""The kind of the entries that hold a probe's outputs, or the files that the steps of a behavior read."""


@dataclass(frozen=True)
class _ProbeResult:
    outputs: ProbeOutputs
    files: dict[str, FileState]


@contextmanager
def record_read_files(store: CacheStore, behavior_key: str, excluded_directories: list[Path]) -> Iterator[None]:
    """Add the files that are read within the context, outside `excluded_directories`, to `behavior_key`."""
    with observe_files(excluded_directories) as observation:
        try:
            yield
        finally:  # An interrupted step may leave a checkpoint that depends on the files.
            files = dict(observation.data_files)
            digests = {path: state.digest for path, state in files.items()}
            key = f"{hash_values(behavior_key)}-{hash_values(digests)}"
            if files and not store.get(BEHAVIOR_KIND, key):
                store.put(BEHAVIOR_KIND, key, lambda _: {"files": files})


class BehaviorSearch:
    """Finds or creates the behavior of `key` that matches the current behavior of `run_probe`."""

    def __init__(
        self, store: CacheStore, key: str, run_probe: Callable[[], ProbeOutputs], log: Callable[[str], None]
    ) -> None:
        """Create a search in `store`. `log` receives the reason for which no stored behavior is used."""
        self._store, self._key, self._run_probe, self._log = store, key, run_probe, log
        self._mismatches: dict[str, str] = {}
        """The reason for each stored behavior that does not match, by its key."""

    def _observe_probe(self) -> _ProbeResult | str:
        """Return the result of the probe, or the reason for which it has none."""
        try:
            with observe_files([self._store.root]) as observation:
                return _ProbeResult(self._run_probe(), observation.data_files)
        except StorageError:
            raise
        except (Exception, SystemExit) as error:
            return f"its probe cannot run ({format_exception(error)})"

    @cached_property
    def _result(self) -> _ProbeResult | str:
        return self._observe_probe()

    def find_behavior(self) -> CacheEntry | None:
        """Return the stored behavior that matches, or None. The probe runs once, if any behavior is stored."""
        for entry in self._store.iter_entries(BEHAVIOR_KIND, f"{self._key}-"):
            if (key := entry.directory.name) not in self._mismatches:
                if not (reason := self._find_mismatch(entry)):
                    return entry
                self._mismatches[key] = reason
        return None

    def _find_mismatch(self, entry: CacheEntry) -> str | None:
        """Return the reason for which the behavior `entry` does not match, or None if it does."""
        records = [entry, *self._store.iter_entries(BEHAVIOR_KIND, f"{hash_values(entry.directory.name)}-")]
        for record in records:
            for path, change in find_changed_files(record.info["files"]).items():
                return f"the file {path} {change}"
        if isinstance(result := self._result, str):
            return result
        known_digests = {digest for record in records for digest, _ in record.info["files"].values()}
        for path, state in result.files.items():
            if state.digest not in known_digests:
                return f"it now reads the file {path}"
        stored_outputs = ProbeOutputs(entry.load_tensors(), entry.info["texts"], entry.info["platform"])
        name = stored_outputs.find_difference(result.outputs)
        return name and f"its probe differs in {name}"

    def get_or_create_behavior(self) -> CacheEntry:
        """Return the behavior that matches, and store a new one if there is none."""
        with self._store.acquire_lock(BEHAVIOR_KIND, self._key):
            if entry := self.find_behavior():
                return entry
            result = self._result
            if self._mismatches and isinstance(result, _ProbeResult):
                result = self._verify_repeatability(result)
            if isinstance(result, str):
                self._log(f"{result}, so its results are computed in every run")
                return self._store.put(BEHAVIOR_KIND, hash_values(uuid.uuid4().hex), lambda _: None)
            if reasons := sorted(set(self._mismatches.values())):
                self._log(f"{'; '.join(reasons[:3])}, so its results are computed again")

            def write_entry(directory: Path) -> dict[str, Any]:
                outputs = result.outputs
                write_tensors(directory / TENSORS_FILE, outputs.tensors)
                return {"texts": outputs.texts, "platform": outputs.platform, "files": result.files}

            # The key is random, so results cannot outlive a pruned record of their files.
            return self._store.put(BEHAVIOR_KIND, f"{self._key}-{uuid.uuid4().hex}", write_entry)

    def _verify_repeatability(self, result: _ProbeResult) -> _ProbeResult | str:
        """Return `result` if the probe gives it again, and otherwise the reason."""
        if isinstance(repeated_result := self._observe_probe(), str):
            return repeated_result
        name = result.outputs.find_difference(repeated_result.outputs)
        return f"it is nondeterministic: two probes with one seed differ in {name}" if name else result
