"""Distinguishes users' files from those of Python, installed libraries, this project and the system."""

import os
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

PROJECT_PACKAGES = ("bench", "bench_plugins", "bench_baselines")
_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev")
_LIBRARY_DIRECTORY_SUFFIXES = ("site-packages", "dist-packages", ".dist-info", ".egg-info")


@cache
def _list_excluded_prefixes() -> tuple[str, ...]:
    directories = [*_SYSTEM_DIRECTORIES, sysconfig.get_path("stdlib")]
    for package in PROJECT_PACKAGES:
        if spec := find_spec(package):
            directories += spec.submodule_search_locations or []
    return tuple(
        path + os.sep for directory in directories for path in (directory, os.path.realpath(directory))
    )


def is_user_path(path: str | Path) -> bool:
    """Return whether `path` is outside the standard library, libraries, this project and system directories."""
    for resolve_path in (Path.absolute, os.path.realpath):
        resolved_path = f"{resolve_path(Path(path))}{os.sep}"
        if resolved_path.startswith(_list_excluded_prefixes()) or any(
            suffix + os.sep in resolved_path for suffix in _LIBRARY_DIRECTORY_SUFFIXES
        ):
            return False
    return True
