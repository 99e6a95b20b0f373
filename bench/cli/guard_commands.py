"""`bench export`, `bench scan` and `bench recalibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import InputError
from . import common
from .common import expand_path_argument, handle_cli_errors, make_option, make_path_option
lazy from ..core.precision import select_device
lazy from ..core.storage import write_file
lazy from ..guard import scanning
lazy from ..guard.exporting import export
lazy from ..guard.guard_io import GuardMetadata
lazy from ..guard.runtime import Guard, load
lazy from ..models.user_model import is_model_file, load_user_model

GuardDirectory = Annotated[
    Path,
    typer.Argument(metavar="GUARD", help="The directory of an exported guard.", callback=expand_path_argument),
]
ImagePath = Annotated[
    Path,
    typer.Argument(
        metavar="IMAGES",
        help="An image file, or a directory that is searched recursively.",
        callback=expand_path_argument,
        readable=False,
    ),
]
OutputDirectory = Annotated[Path, make_path_option("GUARD", "The output directory.", "--to")]


def _make_fpr_option(default_text: str) -> object:
    return make_option("RATE", f"The false-positive rate. Default: {default_text}.", "--fpr")


def _list_model_inputs(model: str | None, weights: Path | None, plugin_files: list[Path] | None) -> list[Path]:
    model_file = Path(model.rpartition(":")[0] or model) if model and is_model_file(model) else None
    return [path for path in (model_file, weights, *(plugin_files or [])) if path]


def _load_guard(
    guard_directory: Path, model: str | None, weights: Path | None, plugin_files: list[Path] | None, device: str
) -> Guard:
    if weights and not model:
        raise InputError(f"--weights needs --model; got only --weights {weights}")
    select_device(device)  # A command owns its process, whereas `load` changes no process-wide setting.
    return load(
        guard_directory, load_user_model(model, weights).network if model else None, plugin_files or [], device
    )


def _print_guard_summary(metadata: GuardMetadata, guard_directory: Path) -> None:
    typer.echo(
        f"Written to {guard_directory}. The threshold is {metadata.threshold:.6g}; it flags "
        f"{metadata.fpr_reached:.2%} of {metadata.fpr_images:,} clean images."
    )


def export_guard(
    run_directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run directory.", callback=expand_path_argument)
    ],
    detector: Annotated[str, typer.Argument(metavar="DETECTOR", help="A detector of that run.")],
    output_directory: OutputDirectory,
    fpr: Annotated[float, _make_fpr_option("0.01")] = 0.01,
    corrector: Annotated[
        str | None, make_option("NAME", "A corrector for the flagged images.", "--corrector")
    ] = None,
    model: common.Model = None,
    weights: common.Weights = None,
) -> None:
    """Export the fitted DETECTOR of the run in DIR, with its threshold, as a guard."""
    with handle_cli_errors():
        _print_guard_summary(
            export(run_directory, detector, output_directory, fpr, corrector, model, weights), output_directory
        )


def scan_images(
    guard_directory: GuardDirectory,
    image_path: ImagePath,
    output_file: Annotated[
        Path | None, make_path_option("FILE", "The output CSV file. Default: standard output.", "--out")
    ] = None,
    model: common.Model = None,
    weights: common.Weights = None,
    plugin_files: common.Plugins = None,
    device: common.Device = "cpu",
) -> None:
    """Classify and score IMAGES with GUARD, and write the results as CSV."""
    with handle_cli_errors():
        inputs = scanning.list_scan_inputs(image_path, output_file)
        if output_file:
            image_files = [scan_input.path for scan_input in inputs if not scan_input.error]
            scanning.check_destination(
                output_file, image_files + _list_model_inputs(model, weights, plugin_files)
            )
        guard = _load_guard(guard_directory, model, weights, plugin_files, device)
        rows, failures = scanning.scan_files(guard, inputs)
        if output_file:
            write_file(output_file, scanning.format_csv(rows))
        else:
            typer.echo(scanning.format_csv(rows), nl=False)
        errors, flags = [row.error for row in rows if row.error], [row.flag for row in rows if not row.error]
        for error in errors + failures:
            typer.echo(f"error: {error}", err=True)
        error_summary = f" {len(errors):,} more files have an error and are flagged." if errors else ""
        typer.echo(f"{sum(flags):,} of {len(flags):,} images flagged.{error_summary}", err=True)
        raise typer.Exit(1 if failures else 2 if errors else 0)


def recalibrate_guard(
    guard_directory: GuardDirectory,
    image_path: ImagePath,
    output_directory: OutputDirectory,
    fpr: Annotated[float | None, _make_fpr_option("the guard's")] = None,
    model: common.Model = None,
    weights: common.Weights = None,
    plugin_files: common.Plugins = None,
    device: common.Device = "cpu",
) -> None:
    """Recompute the threshold of GUARD from the clean IMAGES."""
    with handle_cli_errors():
        files, guard = (
            scanning.list_calibration_files(image_path),
            _load_guard(guard_directory, model, weights, plugin_files, device),
        )
        guard.recalibrate(scanning.load_batches(guard, files), fpr)
        guard.save(output_directory, files + _list_model_inputs(model, weights, plugin_files))
        _print_guard_summary(guard.facts, output_directory)
