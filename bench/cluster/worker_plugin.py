"""A Dask worker's copy of an experiment: the plan, the plugin files and the model, but no results.

A step holds closures over plugins and networks, so it is not sent. A worker builds the same task graph as the
client, advances it through the cache, and looks up each step in it by cache key.
"""

import importlib
import os
import sys
import threading
import time
import uuid
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from distributed import WorkerPlugin, get_worker

from ..api.registry import Registry
from ..cache.cache_store import CacheStore
from ..cache.module_loading import read_local_sources
from ..config.plan import Plan
from ..core import precision, storage
from ..core.errors import InputError, StorageError
from ..core.progress import Progress
from ..data.resolver import DatasetReference
from ..pipeline.execution_context import CacheKey, ExecutionContext, Step
from ..pipeline.experiment import Experiment
from ..pipeline.sample_selection import open_dataset
from ..pipeline.task_graph import TaskGraph
from .pickling import pickle_with_user_code

_STEP_LOCK = threading.Lock()
"""Serializes a worker's threads, because steps seed the process-wide random number generators."""


class TaskResult(NamedTuple):
    """The keys of the entries that a task computed, including those of nested steps, and its duration."""

    computed_keys: set[CacheKey]
    seconds: float


def find_step(graph: TaskGraph[Any], cache_key: CacheKey, failed_keys: Collection[CacheKey]) -> Step | None:
    """Advance `graph` until it has the step of `cache_key`, and return that, or None if it is done.

    `failed_keys` holds the steps that failed on the client.
    """
    while cache_key not in graph.step_futures:
        if not graph.synchronize_steps(failed_keys):
            raise InputError(
                f"a worker has no step for cache key {cache_key}. The client and the workers need the same "
                "versions of evasion-bench, its plugins and their libraries, and the same processor type"
            )
    return graph.pending_steps.get(cache_key)


class ExperimentWorkerPlugin(WorkerPlugin):  # type: ignore[misc]
    """Holds an experiment on a worker. Dask also sends it to workers that join or restart later."""

    def __init__(self, experiment: Experiment) -> None:
        plan, inputs = experiment.plan, experiment.get_inputs()
        self.name = f"bench-{uuid.uuid4().hex}"
        self._plan_arguments = plan.suite, plan.overrides, plan.selected_options
        self._plugin_files = [(file.name, str(file.resolve().parent)) for file in plan.registry.files]
        self._sources_by_directory = {
            directory: read_local_sources(Path(directory)) for _, directory in self._plugin_files
        }
        self._cache_root, self._device_name = (
            experiment.execution_context.store.root.resolve(),
            str(experiment.execution_context.device),
        )
        self._dataset_directory = open_dataset(experiment.execution_context, inputs).directory.resolve()
        self._pickled_inputs = pickle_with_user_code(
            replace(inputs, dataset=DatasetReference(inputs.dataset.digest, _raise_dataset_missing))
        )
        self._graph: TaskGraph[Any] | None = None
        self._exit_stack = ExitStack()

    def _load_experiment(self) -> Experiment:
        """Write the plugin sources to a temporary directory, and return the experiment."""
        if not self._dataset_directory.exists():
            raise InputError(
                f"a worker cannot access cache directory {self._cache_root}; it must be on a shared file system"
            )
        temporary_directory = self._exit_stack.enter_context(storage.create_temporary_directory())
        self._exit_stack.callback(_unload_modules, temporary_directory)
        local_directories = {
            directory: temporary_directory / str(index)
            for index, directory in enumerate(self._sources_by_directory)
        }
        for directory, sources in self._sources_by_directory.items():
            for name, source in sources.items():
                storage.write_file(local_directories[directory] / name, source)
        importlib.invalidate_caches()
        suite, overrides, selected_options = self._plan_arguments
        plan = Plan(
            suite,
            Registry(local_directories[directory] / name for name, directory in self._plugin_files),
            overrides,
            selected_options,
        )
        device, inputs = precision.select_device(self._device_name), cloudpickle.loads(self._pickled_inputs)
        execution_context = ExecutionContext(
            CacheStore(self._cache_root),
            device,
            Progress(quiet=True),
            suite.seed,
            worker_directory=temporary_directory,
        )
        return Experiment(plan, execution_context, lambda: inputs)

    def compute_steps(
        self, cache_keys: list[CacheKey], failed_keys: Collection[CacheKey], behavior_keys: dict[str, str]
    ) -> TaskResult:
        """Compute the steps of `cache_keys`.

        `failed_keys` holds the steps that failed on the client, and `behavior_keys` the results of its probes.
        """
        self._graph = graph = self._graph or self._load_experiment().create_graph()
        graph.execution_context.cache_index.behavior_keys |= behavior_keys
        start_time, computed_keys = time.perf_counter(), graph.execution_context.cache_index.computed
        computed_keys.clear()
        for cache_key in cache_keys:
            if step := find_step(graph, cache_key, failed_keys):
                try:
                    graph.execution_context.get_or_compute(step)
                except StorageError:
                    raise
                except Exception, SystemExit:
                    continue  # The client runs the step again, and reports its failure.
                graph.complete_step(step)
        return TaskResult(set(computed_keys), time.perf_counter() - start_time)

    def teardown(self, worker: Any) -> None:
        """Unload and delete the plugin files, because they may be edited before the next run."""
        self._exit_stack.close()


def _unload_modules(directory: Path) -> None:
    """Remove the modules in `directory` from `sys.modules`, and its subdirectories from `sys.path`."""
    prefix = f"{directory}{os.sep}"
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(prefix):
            del sys.modules[name]
    sys.path[:] = [path for path in sys.path if not path.startswith(prefix)]


def _raise_dataset_missing(_: Path) -> Any:
    raise InputError("the decoded dataset was deleted from the cache during the run")


def compute_steps(
    name: str, cache_keys: list[CacheKey], failed_keys: Collection[CacheKey], behavior_keys: dict[str, str]
) -> TaskResult:
    """Call `compute_steps` on the current worker's plugin `name`, holding `_STEP_LOCK`."""
    with _STEP_LOCK:
        worker_plugin: Any = get_worker().plugins[name]
        return worker_plugin.compute_steps(cache_keys, failed_keys, behavior_keys)
