"""`bench list`, `bench layers` and `bench cache`."""

from typing import Annotated, Any

import typer

from . import common
from .common import handle_cli_errors, make_option
lazy from .. import runner
lazy from ..cache import pruning
lazy from ..config.suite import parse_assignments
lazy from ..pipeline.layer_listing import list_layers
lazy from ..report.terminal import print_rows
lazy from .plugin_listing import print_plugin_listing


def list_plugins(plugin_files: common.Plugins = None) -> None:
    """List every suite and plugin, with its options and its citation."""
    with handle_cli_errors():
        raise typer.Exit(0 if print_plugin_listing(plugin_files or []) else 1)


def print_layers(
    suite: common.SuiteName = "leaderboard",
    data: common.Data = None,
    model: common.Model = None,
    weights: common.Weights = None,
    size: common.Size = None,
    plugin_files: common.Plugins = None,
    settings: common.Settings = None,
    cache_directory: common.Cache = None,
) -> None:
    """List the classifier's layers, by the names that layer options accept."""
    with handle_cli_errors():
        arguments: dict[str, Any] = {
            "data": data,
            "model": model,
            "weights": weights,
            "size": common.parse_image_size(size),
            "cache": cache_directory,
        }
        experiment = runner.prepare_experiment(
            suite, plugins=plugin_files or [], settings=parse_assignments(settings or []), **arguments
        )
        task = list_layers(experiment, read_data=data is not None or suite != "leaderboard")
        rows = [
            (
                name,
                " x ".join(map(str, shape)),
                f"stage {task.stages.index(name) + 1}" if name in task.stages else "",
            )
            for name, shape in task.layers.items()
        ]
        print_rows("Layers", ["name", "shape", ""], rows)


def manage_cache(
    cache_directory: common.Cache = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove files left by killed runs.")] = False,
    max_age_days: Annotated[
        float | None, make_option("DAYS", "Prune, and remove entries unused for DAYS days.", "--older-than")
    ] = None,
    max_size_gb: Annotated[
        float | None,
        make_option("GB", "Prune, and evict least recently used entries down to GB.", "--max-size"),
    ] = None,
) -> None:
    """Show the number and size of cache entries, or prune the cache."""
    with handle_cli_errors():
        cache_root = pruning.get_cache_directory(cache_directory)
        pruning.validate_cache_directory(cache_root)
        if prune or max_age_days is not None or max_size_gb is not None:
            removed_entries = pruning.prune_cache(cache_root, max_age_days, max_size_gb)
            typer.echo(
                f"Removed {len(removed_entries)} entries, "
                f"{sum(entry.size for entry in removed_entries) / 1e6:,.1f} MB."
            )
        entries = pruning.list_entries(cache_root)
        typer.echo(cache_root)
        for kind in [*sorted({entry.kind for entry in entries}), "total"]:
            sizes = [entry.size for entry in entries if kind in (entry.kind, "total")]
            typer.echo(f"{kind:12}{len(sizes):7,} entries {sum(sizes) / 1e6:11,.1f} MB")
