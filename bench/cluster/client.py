"""Computes the uncached steps of a task graph on Dask workers that share the cache.

The client submits the cache keys of steps as soon as their dependencies are done. Results are exchanged only
through the cache.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import dask
import torch
from distributed import Client, Future, LocalCluster, as_completed

from ..core.errors import InputError, StorageError, format_exception
from ..pipeline.execution_context import Step
from ..pipeline.experiment import Experiment
from ..pipeline.sample_selection import open_dataset
from ..pipeline.task_graph import TaskGraph
from .worker_plugin import ExperimentWorkerPlugin, TaskResult, compute_steps

_FIT_KINDS = ("model", "part", "detector", "corrector")
"""The kinds of steps that get priority, because they are slow and cannot be split."""
_WORKER_TIMEOUT_SECONDS = 60
"""The timeout for the first worker to connect."""
_DASK_CONFIG = {
    # By default, the profiler and the tick wake each process 100 times per second, which slows computation.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    # One task per worker, so that a short task is not queued behind a long one.
    "distributed.scheduler.worker-saturation": 1.0,
}


@contextmanager
def connect_client(scheduler: str | None, workers: int | None) -> Iterator[Client]:
    """Yield a client of a new local cluster of `workers` processes if set, otherwise of `scheduler`."""
    with ExitStack() as stack:
        address: Any = scheduler
        if workers:
            stack.enter_context(dask.config.set(_DASK_CONFIG))
            thread_count = str(max(1, torch.get_num_threads() // workers))
            local_cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
                env=dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), thread_count),
            )
            address = stack.enter_context(local_cluster)
        try:
            client = stack.enter_context(Client(address, timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot connect to scheduler {scheduler}: {error}") from None
        yield client


def execute_on_cluster(client: Client, experiment: Experiment, graph: TaskGraph[Any]) -> None:
    """Complete `graph`, the task graph of `experiment`, on the workers of `client`."""
    if live_classes := experiment.plan.registry.live_classes:
        raise InputError(
            f"plugin class {live_classes[0].__name__} cannot be sent to workers; pass its file path in plugins"
        )
    open_dataset(experiment.execution_context, experiment.get_inputs())  # Workers cannot read the user's files.
    graph.synchronize_steps()
    if graph.root.is_done:
        return
    with closing(graph.progress), _register_experiment(client, experiment) as plugin_name:
        running_tasks: dict[Future, list[Step]] = {}
        unsubmitted_steps, completed_tasks = defaultdict[str, list[Step]](list), as_completed(loop=client.loop)
        try:
            while not graph.root.is_done:
                while steps := graph.pop_group():
                    if steps[0].behavior_search:  # Probes run here, so that all workers use one behavior.
                        graph.complete_step(steps[0])
                    else:
                        unsubmitted_steps[steps[0].group] += steps
                if graph.root.is_done:
                    break
                # A group has one task at a time. The steps that become ready meanwhile share the next one.
                running_groups = {steps[0].group for steps in running_tasks.values()}
                for group in [group for group in unsubmitted_steps if group not in running_groups]:
                    steps = [
                        step for step in unsubmitted_steps.pop(group) if step.cache_key in graph.pending_steps
                    ]
                    if not steps:
                        continue
                    task = client.submit(
                        compute_steps,
                        plugin_name,
                        list(dict.fromkeys(step.cache_key for step in steps)),
                        frozenset(graph.failed_keys),
                        dict(experiment.execution_context.cache_index.behavior_keys),
                        pure=False,
                        priority=int(steps[0].kind in _FIT_KINDS),
                    )
                    running_tasks[task] = steps
                    completed_tasks.add(task)
                steps = running_tasks.pop(task := next(completed_tasks))
                result = _get_task_result(task, steps[0].title)
                experiment.execution_context.cache_index.computed |= result.computed_keys
                graph.progress.add_seconds(steps[0].title, result.seconds)
                for step in steps:  # A step that failed on the worker runs again here, which raises its error.
                    graph.complete_step(step)
        finally:
            with suppress(OSError):
                client.cancel(list(running_tasks))


@contextmanager
def _register_experiment(client: Client, experiment: Experiment) -> Iterator[str]:
    """Send `experiment` to the workers of `client`, and yield the name of its worker plugin."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise InputError(f"no worker connected to the scheduler within {_WORKER_TIMEOUT_SECONDS} s") from None
    client.register_plugin(worker_plugin := ExperimentWorkerPlugin(experiment))
    try:
        yield worker_plugin.name
    finally:
        with suppress(OSError):
            client.unregister_worker_plugin(worker_plugin.name)


def _get_task_result(future: Any, title: str) -> TaskResult:
    """Return the result of `future`. Wrap an unexpected exception in an `InputError` that names `title`."""
    try:
        return future.result()
    except InputError, StorageError:
        raise
    except Exception as error:
        raise InputError(f"task '{title}' failed on the workers: {format_exception(error)}") from error
