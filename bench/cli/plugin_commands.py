"""`bench new` and `bench check`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from . import common
from .common import expand_path_argument, handle_cli_errors, make_path_option
lazy from .. import testing
lazy from ..config.suite import parse_assignments
lazy from ..core.errors import Skip, format_exception
lazy from ..testing.scaffold import write_scaffold


class PluginKind(StrEnum):
    """The values of `bench new --kind`."""

    detector = "detector"
    corrector = "corrector"
    attack = "attack"


def create_plugin(
    name: Annotated[str, typer.Argument(help="The plugin's name, such as my-detector.")],
    kind: Annotated[PluginKind, typer.Option("--kind")] = PluginKind.detector,
    package: Annotated[
        bool, typer.Option("--package", help="Create an installable package with tests.")
    ] = False,
    output_directory: Annotated[
        Path, make_path_option("DIR", "The output directory. Default: the current directory.", "--to")
    ] = Path(),
) -> None:
    """Create a working plugin from a template."""
    with handle_cli_errors():
        typer.echo(write_scaffold(name, kind.value, package, output_directory))


def check_plugins(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE.py|NAME...", help="Plugin files or plugin names.", callback=expand_path_argument
        ),
    ] = None,
    plugin_files: common.Plugins = None,
    settings: common.Settings = None,
    cache_directory: common.Cache = None,
) -> None:
    """Run the contract checks on plugins, with a small MNIST classifier."""
    with handle_cli_errors():
        has_failed = False
        for contract_checks in testing.collect_contract_checks(
            targets or [], plugin_files or [], parse_assignments(settings or []), cache_directory
        ):
            typer.echo(contract_checks.unfitted_plugin.title)
            for check in contract_checks.list_checks():
                try:
                    check()
                    typer.echo(f"  ok      {check}")
                except Exception as error:
                    has_failed |= not isinstance(error, Skip)
                    typer.echo(
                        f"  {'skipped' if isinstance(error, Skip) else 'FAILED '} {check}: "
                        f"{format_exception(error)}"
                    )
                    if check.essential:
                        break
        raise typer.Exit(int(has_failed))
