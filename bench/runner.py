"""Implements `bench run` and `bench.run`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache as memoize
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from .api.component import Component
from .api.registry import Registry
from .cache.cache_store import CacheStore
from .cache.pruning import get_cache_directory, lock_against_pruning
from .config.inputs import resolve_inputs
from .config.plan import Plan
from .config.suite import Suite, load_suite, nest_settings
from .core import precision, storage
from .core.errors import InputError, format_unknown_name
from .core.progress import Progress
from .core.user_paths import expand_user_path
from .pipeline.execution_context import ExecutionContext
from .pipeline.experiment import Experiment
from .pipeline.grid_search import GridSearch
from .pipeline.guard_checks import compute_guard_checks
from .pipeline.local_executor import execute_locally, run_stage
from .pipeline.result_assembly import build_run_result
from .pipeline.result_writer import write_fitted
from .pipeline.task_graph import TaskGraph
from .report import render_report
from .results.run_directory import replace_atomically, validate_output_directory
from .results.run_result import FITTED_DIRECTORY, REPORT_FILE, RunResult

# Lazy, because Dask is an optional dependency.
lazy from .cluster.client import connect_client, execute_on_cluster

type _Executor = Callable[[Experiment, TaskGraph[Any]], object]
"""Computes the pending steps of an experiment's task graph."""


def _resolve_plugins(plugins: Iterable[Any]) -> list[Path | type[Component]]:
    """Return `plugins` with their paths expanded. Raise `InputError` unless each is a path or a class."""
    if isinstance(plugins, str) or not isinstance(plugins, Iterable):
        raise InputError(f"plugins must be a list of file paths and plugin classes, got {plugins!r}")
    resolved_plugins: list[Path | type[Component]] = []
    for plugin in plugins:
        if isinstance(plugin, Component):
            raise InputError(
                f"plugins contains an instance of {type(plugin).__name__}; pass the class, and its options as "
                f"settings={{'{plugin.kind}.{getattr(plugin, 'name', 'NAME')}.OPTION': VALUE}}"
            )
        if not isinstance(plugin, str | os.PathLike | type):
            raise InputError(f"plugins must contain only file paths and plugin classes, got {plugin!r}")
        resolved_plugins.append(plugin if isinstance(plugin, type) else expand_user_path(Path(plugin)))
    return resolved_plugins


def prepare_experiment(
    suite: str | Path = "leaderboard",
    *,
    data: Any = None,
    model: str | nn.Module | None = None,
    plugins: Iterable[Any] = (),
    settings: Mapping[str, Any] | None = None,
    grid: Mapping[str, Any] | None = None,
    cache: str | Path | None = None,
    device: str = "cpu",
    quiet: bool = False,
    **suite_overrides: Any,
) -> Experiment:
    """Validate everything that needs no computation, and return the experiment without running it.

    `run` documents the parameters.
    """
    for key in suite_overrides.keys() - Suite.model_fields.keys():
        raise InputError(format_unknown_name("argument", key, Suite.model_fields))
    dataset = None if isinstance(data, str | Path | None) else data
    module = model if isinstance(model, nn.Module) else None
    input_names = {
        "data": data and str(data) if dataset is None else type(dataset).__name__,
        "model": model if module is None else f"module:{type(module).__name__}",
    }
    loaded_suite, progress = (
        load_suite(suite, suite_overrides | input_names | {"grid": nest_settings(grid) if grid else None}),
        Progress(quiet),
    )
    registry = Registry(_resolve_plugins(plugins))
    for origin, reason in (registry.package_errors | registry.file_errors).items():
        progress.log(f"the plugin {origin} did not load: {reason}", "yellow")
    plan = Plan(loaded_suite, registry, nest_settings(settings or {}))
    plan.check_settings()
    store = CacheStore(get_cache_directory(cache or os.environ.get("BENCH_CACHE")))
    execution_context = ExecutionContext(store, precision.select_device(device), progress, loaded_suite.seed)
    return Experiment(
        plan,
        execution_context,
        memoize(partial(resolve_inputs, loaded_suite, store.root / "downloads", dataset, module)),
    )


@contextmanager
def _open_executor(scheduler: str | None, workers: int | None) -> Iterator[_Executor]:
    """Yield the Dask executor, or the local one if both arguments are None."""
    if scheduler is None and workers is None:
        yield lambda _, graph: execute_locally(graph)
        return
    if scheduler is not None and workers is not None:
        raise InputError(
            "pass --scheduler to use existing workers or --workers to start local ones, but not both; "
            f"got {scheduler} and {workers}"
        )
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, got {workers}")
    if find_spec("distributed") is None:
        raise InputError("--scheduler and --workers need Dask: install the project with its [dask] extra")
    with connect_client(scheduler, workers) as client:
        yield partial(execute_on_cluster, client)


def _run_with_grids(experiment: Experiment, execute: _Executor) -> tuple[Experiment, list[tuple[Any, ...]]]:
    """Search the grids of `experiment`, and run it with their best points, as far as `execute` computes.

    Return the experiment with those points, and the metric rows of all points.
    """
    rows: list[tuple[Any, ...]] = []
    if experiment.plan.suite.grid:
        grid_search, shared_arguments = (
            GridSearch(experiment.plan),
            (experiment.execution_context, experiment.get_inputs),
        )
        search_experiment = Experiment(grid_search.search_plan, *shared_arguments)
        execute(search_experiment, graph := search_experiment.create_graph(create_plots=False))
        failures = grid_search.relabel_failures(search_experiment.failures)
        if not graph.root.is_done:
            return Experiment(experiment.plan, *shared_arguments, failures), rows
        plan, rows, notes = grid_search.select_best_points(graph.root.value)
        experiment = Experiment(plan, *shared_arguments, failures)
        experiment.notes += notes
    execute(experiment, experiment.create_graph())
    return experiment, rows


def execute_experiment(
    experiment: Experiment, out: Path | None, scheduler: str | None = None, workers: int | None = None
) -> RunResult:
    """Run `experiment` and return its result. `run` documents `out`, `scheduler` and `workers`."""
    if out:
        validate_output_directory(out, experiment.plan.list_input_paths())
    with lock_against_pruning(experiment.execution_context.store.root):
        with _open_executor(scheduler, workers) as execute:
            experiment, grid_rows = _run_with_grids(experiment, execute)
        run_result = build_run_result(experiment, grid_rows)
        if out:
            context = experiment.execution_context
            guard_check_files = run_stage(
                context,
                compute_guard_checks(
                    context, experiment.data, experiment.target_model, experiment.fitted_plugins
                ),
            )
            with replace_atomically(out, experiment.plan.list_input_paths()) as staging_directory:
                run_result.write(staging_directory)
                write_fitted(
                    experiment.fitted_plugins,
                    experiment.raw_results.detectors,
                    guard_check_files,
                    staging_directory / FITTED_DIRECTORY,
                )
                storage.write_file(staging_directory / REPORT_FILE, render_report(run_result, "html").encode())
    return run_result


def plan_dry_run(experiment: Experiment) -> list[tuple[str, str, str]]:
    """Return the kind, label and status of each method of `experiment`, without computing any step."""
    experiment, _ = _run_with_grids(experiment, lambda experiment, graph: None)
    plan = experiment.plan
    method_ids = [
        ("model", plan.suite.model_label),
        *((plugin.kind, label) for label, plugin in plan.list_plugins()),
    ]
    states = {name: "cached" if experiment.has_results(*name) else "to compute" for name in method_ids}
    states |= {
        (failure.kind, failure.method): f"{failure.status}: {failure.reason}" for failure in experiment.failures
    }
    return [(*name, state) for name, state in states.items()]


def run(
    suite: str | Path = "leaderboard",
    *,
    out: str | Path | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    **arguments: Any,
) -> RunResult:
    """Run `suite` and return its results.

    Args:
        suite: The name of a built-in suite, or the path of a TOML suite file.
        out: The run directory to write. If None, only the cache is written.
        scheduler: The address of a Dask scheduler whose workers share the cache.
        workers: The number of local Dask workers to start. It cannot be combined with `scheduler`.
        **arguments: The following keywords, and any key of a suite file, such as `detectors`, `attacks`,
            `images` or `seed`. A suite key that is None keeps the suite's value.

    Keyword Args:
        data: A dataset name or path, a torch Dataset, or a (train, test) pair of Datasets.
        model: A model plugin's name, `FILE.py:FACTORY`, `timm:NAME`, `torchvision:NAME`, or an `nn.Module`.
        plugins: Additional plugin files or classes.
        settings: Plugin option values, by keys of the form `KIND.NAME.OPTION`.
        grid: Lists of option values to search on the tuning split, with keys as in `settings`.
        cache: The cache directory. If None, `BENCH_CACHE` or else the user's cache directory.
        device: The torch device to compute on; "cpu" by default.
        quiet: Whether to suppress progress output.

    Returns:
        The result tables and the run record. Failed plugins are listed in `record["failures"]`.

    Raises:
        InputError: If an argument, the dataset or the model is invalid.
    """
    experiment = prepare_experiment(suite, **arguments)
    return execute_experiment(experiment, expand_user_path(out) if out else None, scheduler, workers)
