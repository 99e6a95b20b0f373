"""The state that all steps share: the cache store, the device and the common inputs of every cache key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cache.behaviors import BehaviorSearch, record_read_files
from ..cache.cache_store import CacheEntry, CacheStore, EntryWriter
from ..cache.fingerprint import compute_fingerprint, get_library_version
from ..core import precision
from ..core.errors import PluginError
from ..core.hashing import hash_values
from ..core.progress import Progress
from ..data.split import Split

LIBRARIES = ("torch", "torchvision", "adversarial-robustness-toolbox", "numpy", "scikit-learn", "pillow")
CacheKey = tuple[str, str]
"""The kind and key of a cache entry."""


@dataclass(frozen=True)
class LazyBatch:
    """A batch of images that is loaded only if a step has to be computed."""

    digest: str
    load: Callable[[], Tensor]


def make_lazy_batches(split: Split) -> list[LazyBatch]:
    """Return one lazy batch of images per shard of `split`."""

    def make_batch(shard: Split) -> LazyBatch:
        return LazyBatch(shard.digest, lambda: shard.load()[0])

    return [make_batch(shard) for shard in split.split_into_shards()]


@dataclass(frozen=True)
class Step:
    """A computation whose inputs are cached, and whose result is the cache entry of `kind` and `key`."""

    kind: str
    key: str
    write_entry: EntryWriter
    title: str
    """The name of the step in progress bars and log lines."""
    batch_digest: str = ""
    """If set, the batch whose forward pass the step shares with other steps."""
    after_commit: Callable[[], None] | None = None
    """Called after the entry has been stored."""
    behavior_key: str = ""
    """If the step runs users' code, the behavior of that code, to which the files that it reads are added."""
    behavior_search: BehaviorSearch | None = None
    """If set, the step is a probe: its entry is the behavior that this search selects in each run."""

    @property
    def cache_key(self) -> CacheKey:
        return self.kind, self.key

    @property
    def group(self) -> str:
        """The identifier of the steps that an executor computes consecutively in one process."""
        return self.batch_digest or self.key


@dataclass
class CacheIndex:
    """The cache entries that a run has read, and the keys of those that it has computed."""

    entries: dict[CacheKey, CacheEntry] = field(default_factory=dict)
    computed: set[CacheKey] = field(default_factory=set)
    behavior_keys: dict[str, str] = field(default_factory=dict)
    """The behavior that each probe has selected, by the key of its step."""


@dataclass(frozen=True)
class ExecutionContext:
    """The cache store, device, progress reporter and seed with which steps are computed."""

    store: CacheStore
    device: torch.device
    progress: Progress
    seed: int = 0
    cache_index: CacheIndex = field(default_factory=CacheIndex)
    worker_directory: Path | None = None
    """On a worker, the directory with its copy of users' files. A worker uses the client's `behavior_keys`."""

    def compute_key(self, code: Any, *inputs: object) -> str:
        """Return the cache key for `inputs` of the step that the function or class `code` defines."""
        versions = [get_library_version(name) for name in LIBRARIES]
        return hash_values(
            compute_fingerprint(code),
            versions,
            self.device.type,
            precision.get_precision_name(self.device),
            inputs,
        )

    def find_entry(self, step: Step) -> CacheEntry | None:
        """Return the cache entry of `step`, or None if it must be computed.

        This is the only lookup of a step's entry, so every condition for trusting an entry belongs here.
        """
        entries = self.cache_index.entries
        if step.cache_key not in entries and (entry := self._read_entry(step)):
            self._index_entry(step, entry)
        return entries.get(step.cache_key)

    def _read_entry(self, step: Step) -> CacheEntry | None:
        if step.behavior_search is None:
            return self.store.get(*step.cache_key)
        if behavior_key := self.cache_index.behavior_keys.get(step.key):
            return self.store.get(step.kind, behavior_key)
        return None if self.worker_directory else step.behavior_search.find_behavior()

    def _index_entry(self, step: Step, entry: CacheEntry) -> CacheEntry:
        self.cache_index.entries[step.cache_key] = entry
        if step.behavior_search:
            self.cache_index.behavior_keys[step.key] = entry.directory.name
        return entry

    def _write_entry(self, step: Step, directory: Path) -> dict[str, Any] | None:
        if not step.behavior_key:
            return step.write_entry(directory)
        excluded_directories = [path for path in (self.store.root, self.worker_directory) if path]
        with record_read_files(self.store, step.behavior_key, excluded_directories):
            return step.write_entry(directory)

    def get_or_compute(self, step: Step) -> CacheEntry:
        """Return the cache entry of `step`. Compute it, unless a process that held its lock has done so."""
        if entry := self.find_entry(step):
            return entry
        if step.behavior_search:
            if self.worker_directory:  # The client then runs the step that needs this probe.
                raise PluginError(f"step '{step.title}' cannot run on a worker")
            return self._index_entry(step, step.behavior_search.get_or_create_behavior())
        with self.store.acquire_lock(*step.cache_key):
            if entry := self.find_entry(step):
                return entry
            entry = self._index_entry(step, self.store.put(*step.cache_key, partial(self._write_entry, step)))
            self.cache_index.computed.add(step.cache_key)
        if step.after_commit:
            step.after_commit()
        return entry

    def is_newly_computed(self, directory: Path) -> bool:
        """Return whether this run computed the entry in `directory`, and therefore measured its duration."""
        return (directory.parent.name, directory.name) in self.cache_index.computed
