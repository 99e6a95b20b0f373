"""Stores a method's options with the files that they name, so that run directories and guards can be shared."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..core import storage
from ..core.user_paths import expand_user_path
from .component import Component

OPTION_FILES_DIRECTORY = "option-files"
_MAX_COPY_BYTES = 256 * 2**20


def store_options(plugin: Component, method_directory: Path) -> dict[str, Any]:
    """Return the options of `plugin` as JSON values without absolute paths.

    The file or directory of each path is copied into `method_directory`. One that is missing or too large is
    named relative to the working directory. A default value whose paths are all absolute is omitted.
    """
    stored_paths: dict[str, str] = {}

    def store_path(text: str) -> str:
        if text not in stored_paths:
            copy_path = f"{OPTION_FILES_DIRECTORY}/{len(stored_paths)}/{Path(text).name}"
            stored_paths[text] = _copy_option_path(Path(text), method_directory, copy_path)
        return stored_paths[text]

    def convert_options(component: Component, options: dict[str, Any]) -> dict[str, Any]:
        parts, fields = component.get_parts(), component.get_option_schema().model_fields
        stored_options = {}
        for name, value in options.items():
            if name in parts:
                stored_options[name] = convert_options(parts[name], value)
            elif not (paths := set(_iter_paths(component.dump_options()[name]))):
                stored_options[name] = value
            elif getattr(component, name) != fields[name].default or not all(
                Path(p).is_absolute() for p in paths
            ):
                stored_options[name] = _replace_strings(value, paths.__contains__, store_path)
        return stored_options

    return convert_options(plugin, plugin.get_options())


def resolve_options(options: dict[str, Any], method_directory: Path) -> dict[str, Any]:
    """Return the stored `options` with the absolute path of each copy in `method_directory`."""

    def is_copy(text: str) -> bool:
        return (
            text.startswith(f"{OPTION_FILES_DIRECTORY}/")
            and ".." not in Path(text).parts
            and (method_directory / text).exists()
        )

    return _replace_strings(options, is_copy, lambda text: str(method_directory.absolute() / text))


def _iter_paths(value: Any) -> Iterator[str]:
    """Yield each `Path` in `value`, and each string that is the absolute path of a file."""
    if isinstance(value, Path | str):
        if isinstance(value, Path) or (Path(value).is_absolute() and Path(value).is_file()):
            yield str(value)
    elif isinstance(value, dict | frozendict | list | tuple | set | frozenset):
        for item in value.items() if isinstance(value, dict | frozendict) else value:
            yield from _iter_paths(item)


def _replace_strings(value: Any, is_match: Callable[[str], bool], replace: Callable[[str], str]) -> Any:
    """Return the JSON `value` with `replace` applied to each string for which `is_match` is true."""
    match value:
        case str() if is_match(value):
            return replace(value)
        case list():
            return [_replace_strings(item, is_match, replace) for item in value]
        case dict():
            return dict(_replace_strings(list(pair), is_match, replace) for pair in value.items())
    return value


def _copy_option_path(path: Path, method_directory: Path, copy_path: str) -> str:
    """Copy `path` to `copy_path` in `method_directory` if possible, and return the relative path to store."""
    source = expand_user_path(path)
    if Path.cwd().is_relative_to(source.resolve()):  # A copy would publish unrelated files.
        return (
            source.resolve().relative_to(Path.cwd(), walk_up=True) if path.is_absolute() else path
        ).as_posix()
    files = []
    # A directory that contains the output would be copied into itself, again in every run.
    if path.name != ".." and not method_directory.resolve().is_relative_to(source.resolve()):
        files = [file for file in (source.rglob("*") if source.is_dir() else [source]) if file.is_file()]
    if not files or sum(file.stat().st_size for file in files) > _MAX_COPY_BYTES:
        if not path.is_absolute():
            return path.as_posix()
        return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name
    for file in files:
        storage.write_file(method_directory / copy_path / file.relative_to(source), file.read_bytes())
    return copy_path
