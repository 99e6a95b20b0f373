"""Fits plugins and their parts. A fitted plugin is always loaded from the cache before it is used."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ..api.context import Attacked, Context
from ..api.interfaces import Fittable
from ..api.plugin_loading import build_plugin, restore_state
from ..api.training import CHECKPOINT_KIND, Trainer
from ..cache import serialization
from ..cache.cache_store import CacheEntry
from ..core.errors import PluginError, Skip, StorageError, format_exception
from ..core.file_io import read_json, write_json
from ..core.hashing import hash_values
from ..core.seeding import derive_seed, use_seed
from ..core.task import Task
from ..data.dataset_splits import DatasetSplits
from ..data.split import Split
from .attack_runner import AttackRunner
from .execution_context import ExecutionContext, Step
from .fit_probe import probe_fit
from .local_executor import run_stage
from .probing import list_user_classes, resolve_behavior
from .target_model import TargetModel
from .task_graph import Stage, gather_results, request_entry

_PARTS_FILE = "parts.json"


@dataclass(frozen=True)
class FittedPlugin[F: Fittable]:
    """A reference to a plugin's fitted state in the cache, with what is needed to load it."""

    unfitted_plugin: F
    seed: int
    task: Task
    entry: CacheEntry
    parts: dict[str, FittedPlugin[Fittable]]
    """The parts that the plugin retained; `fit` may delete a part that it no longer needs."""
    supervised: frozenset[str]
    """The labels of the attacks that the plugin or any of its parts was fitted on."""
    seconds: float
    """The total fitting time of the plugin and all its parts."""
    behavior_key: str
    """The behavior of the plugin's code, or "" if the plugin and its parts are built in."""

    @property
    def cache_key(self) -> str:
        """The identity of the plugin in cache keys. Unlike `digest`, it is specific to one cache."""
        return hash_values(self.digest, self.behavior_key)

    @property
    def digest(self) -> str:
        parts = {name: part.digest for name, part in self.parts.items()}
        return hash_values(
            self.unfitted_plugin.compute_cache_key(),
            self.seed,
            self.task.model_dump(),
            self.entry.digest,
            parts,
        )

    def load(self, device: torch.device) -> F:
        """Return a new instance of the plugin on `device`, with its fitted state restored."""
        return restore_state(self.build_plugin(device), self.entry.directory, device)

    def build_plugin(self, device: torch.device) -> F:
        """Return a new instance of the plugin on `device`, with its parts loaded but no fitted state."""
        return build_plugin(self.unfitted_plugin, self.seed, self.task, _load_parts(self.parts, device), device)

    def list_entries(self) -> list[CacheEntry]:
        """Return the cache entries of the plugin and, recursively, of its parts."""
        return [self.entry, *(entry for part in self.parts.values() for entry in part.list_entries())]


def _load_parts(parts: dict[str, FittedPlugin[Fittable]], device: torch.device) -> dict[str, Fittable]:
    return {name: part.load(device) for name, part in parts.items()}


class Fitter:
    """Fits plugins on one dataset, and caches their state."""

    def __init__(
        self,
        execution_context: ExecutionContext,
        data: DatasetSplits,
        target_model: TargetModel | None = None,
        attack_runner: AttackRunner | None = None,
    ) -> None:
        """Create a fitter for `data`. Without `target_model`, it fits only plugins that need no classifier."""
        self._execution_context, self._data, self._target_model, self._attack_runner = (
            execution_context,
            data,
            target_model,
            attack_runner,
        )

    def _fit_part(self, part: Fittable) -> Stage[FittedPlugin[Fittable]]:
        try:
            return (yield from self.fit(part))
        except Skip, StorageError:
            raise
        except Exception as error:
            raise PluginError(f"required {part.title} failed: {format_exception(error)}") from error

    def fit_parts(self, unfitted_plugin: Fittable) -> Stage[dict[str, FittedPlugin[Fittable]]]:
        """Fit the parts of `unfitted_plugin`, and return them by field name."""
        parts = unfitted_plugin.get_parts()
        return dict(zip(parts, (yield from gather_results(map(self._fit_part, parts.values()))), strict=True))

    def fit[F: Fittable](self, unfitted_plugin: F) -> Stage[FittedPlugin[F]]:
        """Fit the parts of `unfitted_plugin` and then the plugin itself."""
        execution_context = self._execution_context
        parts = yield from self.fit_parts(unfitted_plugin)
        target_model = self._target_model if unfitted_plugin.needs_classifier else None
        if unfitted_plugin.needs_classifier and target_model is None:
            raise PluginError(
                f"{unfitted_plugin.title} is fitted against a classifier (needs_classifier is true), "
                "so it cannot be that classifier"
            )
        task = target_model.task if target_model else self._data.task
        seed = derive_seed(execution_context.seed, unfitted_plugin.kind, unfitted_plugin.name)
        inputs = (
            self._data.digest,
            target_model and target_model.cache_key,
            {name: part.cache_key for name, part in parts.items()},
        )
        key = execution_context.compute_key(Fitter, unfitted_plugin.compute_cache_key(), seed, *inputs)

        def build_instance() -> F:
            device = execution_context.device
            return build_plugin(unfitted_plugin, seed, task, _load_parts(parts, device), device)

        def write_entry(key: str, directory: Path) -> dict[str, Any]:
            return self.fit_and_save(build_instance(), task, key, directory)

        behavior_key = ""
        if user_classes := list_user_classes(unfitted_plugin):
            run_probe = partial(
                probe_fit, execution_context, build_instance, partial(self._create_context, task)
            )
            behavior_key = yield from resolve_behavior(
                execution_context, key, f"the fit of {unfitted_plugin.title}", run_probe, user_classes
            )
            key = hash_values(key, behavior_key)

        # The attacks that a plugin requests are known only after fitting. If their cache keys have changed
        # since, the entry is stale, and the next key is derived from its key and the current attack keys.
        while True:
            entry = yield from request_entry(
                Step(
                    unfitted_plugin.kind,
                    key,
                    partial(write_entry, key),
                    f"fit {unfitted_plugin.title}",
                    after_commit=partial(execution_context.store.delete_entries, CHECKPOINT_KIND, key),
                    behavior_key=behavior_key,
                )
            )
            current_attack_keys = {}
            for label in entry.info["attacks"]:
                current_attack_keys[label] = yield from self._resolve_attack_key(label)
            if current_attack_keys == entry.info["attacks"]:
                break
            key = hash_values(key, current_attack_keys)
        supervised = frozenset(unfitted_plugin.fitted_on).union(
            current_attack_keys, *(part.supervised for part in parts.values())
        )
        retained_parts = {name: parts[name] for name in read_json(entry.directory / _PARTS_FILE)}
        seconds = entry.info["seconds"] + sum(part.seconds for part in parts.values())
        return FittedPlugin(
            unfitted_plugin, seed, task, entry, retained_parts, supervised, seconds, behavior_key
        )

    def _resolve_attack_key(self, label: str) -> Stage[str]:
        if self._attack_runner is None:
            raise PluginError(
                f"the part of an attack cannot be fitted on attacked images; it requested '{label}'"
            )
        return self._attack_runner.resolve_cache_key(label)

    def _create_context(
        self,
        task: Task,
        plugin: Fittable,
        attack_split: Callable[[str, Split], Iterator[Attacked]],
        create_trainer: Callable[[], Trainer],
    ) -> Context:
        target_model = self._target_model if plugin.needs_classifier else None
        return Context(
            task.model_copy(deep=True),
            self._data.training[:],
            self._data.tuning[:],
            plugin.seed,
            self._execution_context.device,
            target_model.create_classifier() if target_model else None,
            attack_split,
            create_trainer,
        )

    def fit_and_save(self, plugin: Fittable, task: Task, key: str, directory: Path) -> dict[str, Any]:
        """Fit `plugin`, save its state in `directory`, and return the cache entry's metadata."""
        execution_context, attack_keys, loop_indices = self._execution_context, dict[str, str](), count()

        def attack_split(label: str, split: Split) -> Iterator[Attacked]:
            attack_keys[label] = run_stage(execution_context, self._resolve_attack_key(label))
            assert self._attack_runner is not None
            batches = run_stage(execution_context, self._attack_runner.attack_split(label, split))
            return (batch.load_attacked() for batch in batches)

        def create_trainer() -> Trainer:
            loop_index = next(loop_indices)
            name, seed = (
                f"{key}-{hash_values(loop_index, attack_keys)[:16]}",
                derive_seed(plugin.seed, "loop", loop_index),
            )
            return Trainer(
                execution_context.store,
                name,
                seed,
                execution_context.device,
                execution_context.progress,
                f"train {plugin.title}",
            )

        context = self._create_context(task, plugin, attack_split, create_trainer)
        start_time = time.perf_counter()
        with use_seed(plugin.seed), torch.enable_grad():
            plugin.fit(context)
        if context._classifier:
            context._classifier.check_unchanged()
        serialization.save_state(directory, plugin.get_state())
        write_json(directory / _PARTS_FILE, list(plugin.get_parts()))
        return {"seconds": time.perf_counter() - start_time, "attacks": attack_keys}
