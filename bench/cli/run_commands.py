"""`bench run` and `bench report`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from . import common
from .common import expand_path_argument, handle_cli_errors, make_option, make_path_option, parse_name_list
lazy from .. import runner
lazy from ..config.suite import parse_assignments
lazy from ..report import render_report, terminal
lazy from ..report.leaderboard import build_leaderboard
lazy from ..results.merging import merge_runs
lazy from ..results.run_result import RunResult

_NAME_LIST_HELP = "Replace the suite's list; `none` empties it."


class ReportFormat(StrEnum):
    """The values of `bench report --format`."""

    html = "html"
    markdown = "markdown"
    latex = "latex"


@contextmanager
def _freeze_allocations() -> Iterator[None]:
    """Exclude the objects allocated in this context from garbage collection.

    Traversing torch's objects takes the collector about a second.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_suite(
    suite: common.SuiteName = "leaderboard",
    data: common.Data = None,
    model: common.Model = None,
    weights: common.Weights = None,
    mean: Annotated[
        str | None, make_option("R,G,B", "The per-channel mean for input normalization.", "--mean")
    ] = None,
    std: Annotated[
        str | None, make_option("R,G,B", "The per-channel standard deviation for input normalization.", "--std")
    ] = None,
    size: common.Size = None,
    outputs: Annotated[
        str | None, make_option("I,J", "The model's output index for each dataset class.", "--outputs")
    ] = None,
    min_accuracy: Annotated[
        float | None,
        make_option("SHARE", "Abort if clean accuracy is lower. Default: near chance.", "--min-accuracy"),
    ] = None,
    detectors: Annotated[list[str] | None, make_option("A,B", _NAME_LIST_HELP, "--detectors")] = None,
    correctors: Annotated[list[str] | None, make_option("A,B", _NAME_LIST_HELP, "--correctors")] = None,
    attacks: Annotated[list[str] | None, make_option("A,B", _NAME_LIST_HELP, "--attacks")] = None,
    defended: Annotated[
        list[str] | None, make_option("A,B", "Additional models to train and attack directly.", "--defended")
    ] = None,
    plugin_files: common.Plugins = None,
    image_count: Annotated[
        int | None, make_option("N", "The number of source images to attack.", "--images")
    ] = None,
    seed: Annotated[
        int | None, make_option("N", "The random seed for training, target classes and attacks.", "--seed")
    ] = None,
    seeds: Annotated[
        str | None, make_option("I,J", "Additional training seeds, to measure variation.", "--seeds")
    ] = None,
    settings: common.Settings = None,
    grid: Annotated[
        list[str] | None,
        make_option("KIND.NAME.OPTION=[A,B]", "Grid-search an option on tuning images. Repeatable.", "--grid"),
    ] = None,
    unrounded: Annotated[bool, typer.Option("--float", help="Do not round attacked images to 8 bits.")] = False,
    tune: Annotated[bool, typer.Option("--tune", help="Evaluate on tuning images, to select options.")] = False,
    output_directory: Annotated[
        Path | None, make_path_option("DIR", "The run directory. Default: runs/SUITE.", "--out")
    ] = None,
    cache_directory: common.Cache = None,
    device: common.Device = "cpu",
    scheduler: Annotated[
        str | None, make_option("ADDRESS", "A Dask scheduler whose workers share the cache.", "--scheduler")
    ] = None,
    worker_count: Annotated[
        int | None, make_option("N", "The number of local Dask workers to start.", "--workers")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show which steps are cached, without computing.")
    ] = False,
) -> None:
    """Run a suite and print its leaderboard."""
    with handle_cli_errors(), _freeze_allocations():
        experiment = runner.prepare_experiment(
            suite,
            data=data,
            model=model,
            weights=weights,
            mean=parse_name_list(mean),
            std=parse_name_list(std),
            size=common.parse_image_size(size),
            outputs=parse_name_list(outputs),
            min_accuracy=min_accuracy,
            detectors=parse_name_list(detectors),
            correctors=parse_name_list(correctors),
            attacks=parse_name_list(attacks),
            defended=parse_name_list(defended),
            plugins=plugin_files or [],
            images=image_count,
            seed=seed,
            seeds=parse_name_list(seeds),
            rounded=False if unrounded else None,
            tune=tune or None,
            settings=parse_assignments(settings or []),
            grid=parse_assignments(grid or []),
            cache=cache_directory,
            device=device,
        )
    with handle_cli_errors():
        if dry_run:
            terminal.print_rows("Dry run", ["kind", "name", "state"], rows := runner.plan_dry_run(experiment))
            raise typer.Exit(1 if any(state.startswith("failed") for *_, state in rows) else 0)
        output_directory = output_directory or Path("runs", experiment.plan.suite.name)
        run_result = runner.execute_experiment(experiment, output_directory, scheduler, worker_count)
        terminal.print_leaderboard(build_leaderboard(run_result))
        typer.echo(f"\nWritten to {output_directory}")
        raise typer.Exit(1 if run_result.metadata.failures else 0)


def print_report(
    run_directories: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR...", help="Run directories with the same protocol.", callback=expand_path_argument
        ),
    ],
    report_format: Annotated[ReportFormat, typer.Option("--format")] = ReportFormat.markdown,
) -> None:
    """Print the report of one finished run, or the merged report of several."""
    with handle_cli_errors():
        merged_run = merge_runs({str(directory): RunResult.load(directory) for directory in run_directories})
        typer.echo(render_report(merged_run, report_format.value).encode(), nl=False)
        raise typer.Exit(1 if merged_run.metadata.failures else 0)
