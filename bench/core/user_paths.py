"""Expansion of the paths that users pass."""

from pathlib import Path

from .errors import InputError


def expand_user_path(path: str | Path) -> Path:
    """Return `path` with a leading `~` or `~USER` expanded.

    If there is no such user, return the absolute path if it exists literally, and otherwise raise `InputError`.
    """
    try:
        return Path(path).expanduser()
    except RuntimeError:
        if Path(path).exists():
            return Path(path).absolute()
        raise InputError(f"cannot expand {path}: {Path(path).parts[0]} is not a known home directory") from None
