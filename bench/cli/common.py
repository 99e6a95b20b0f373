"""Options, argument parsing and error handling that the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import InputError, PluginError, StorageError
from ..core.user_paths import expand_user_path


def make_option(metavar: str, help_text: str, *flags: str, **options: Any) -> object:
    """Return a typer option with the command-line `flags`, whose default value is not shown in the help."""
    return typer.Option(*flags, metavar=metavar, help=help_text, show_default=False, **options)


def expand_path_argument(value: Any) -> Any:
    """Return the path, string or list `value` with a leading `~` expanded. It is a typer callback."""
    if isinstance(value, list | tuple):
        return [expand_path_argument(item) for item in value]
    try:
        return type(value)(expand_user_path(value)) if str(value).startswith("~") else value
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def make_path_option(metavar: str, help_text: str, *flags: str, **options: Any) -> object:
    """Return an option like `make_option`, in whose value a leading `~` is expanded."""
    return make_option(metavar, help_text, *flags, callback=expand_path_argument, **options)


SuiteName = Annotated[str, typer.Argument(help="A suite's name or TOML file.", callback=expand_path_argument)]
Plugins = Annotated[
    list[Path] | None, make_path_option("FILE.py", "Load plugins from a file. Repeatable.", "--plugin")
]
Data = Annotated[
    str | None,
    make_path_option("NAME|PATH", "A dataset name, class directories, an npz file or Parquet files.", "--data"),
]
Model = Annotated[
    str | None,
    make_path_option(
        "MODEL", "The classifier: NAME, timm:NAME, torchvision:NAME or FILE.py:FACTORY.", "--model"
    ),
]
Weights = Annotated[
    Path | None, make_path_option("FILE", "The weights of --model: safetensors, or a state_dict.", "--weights")
]
Size = Annotated[str | None, make_option("N|HxW", "Resize and crop the images to this size.", "--size")]
Settings = Annotated[
    list[str] | None, make_option("KIND.NAME.OPTION=VALUE", "Set an option. Repeatable.", "--set")
]
Cache = Annotated[
    Path | None,
    make_path_option(
        "DIR", "The cache directory. Default: the user's cache directory.", "--cache", envvar="BENCH_CACHE"
    ),
]
Device = Annotated[str, make_option("DEVICE", "A torch device. Default: cpu.", "--device")]


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Print expected errors to stderr and exit.

    The exit code is 1 for `PluginError`, 2 for `InputError` and `StorageError`, and 130 for
    `KeyboardInterrupt`.
    """
    try:
        yield
    except (InputError, StorageError, PluginError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1 if isinstance(error, PluginError) else 2) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. Completed steps are cached; run the same command to resume.", err=True)
        raise typer.Exit(130) from None


def parse_name_list(values: list[str] | str | None) -> list[str] | None:
    """Return the comma-separated names in `values` except `none`, or None if `values` is empty."""
    if not values:
        return None
    tokens = ",".join([values] if isinstance(values, str) else values).split(",")
    return [name for token in tokens if (name := token.strip()) not in ("", "none")]


def parse_image_size(size: str | None) -> str | list[str] | None:
    """Return `size` as one string if it has the form `N`, or as a list if it has the form `HxW`."""
    tokens = parse_name_list(size and size.lower().replace("x", ","))
    return tokens[0] if tokens and len(tokens) == 1 else tokens
