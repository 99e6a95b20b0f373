"""Exceptions that stop a run or one of its methods, and error message formatting."""

from collections.abc import Iterable
from difflib import get_close_matches

lazy from pydantic import ValidationError


class InputError(Exception):
    """An argument or input is invalid. The message is shown to the user, and the exit status is 2."""


class StorageError(Exception):
    """A write to the cache or the run directory failed. No plugin is the cause, so the run is aborted."""


class PluginError(Exception):
    """A plugin violated its contract. Only the result cells of that plugin fail."""


class Skip(Exception):
    """Raised by a plugin that does not support the dataset or classifier. The message is the reason."""


def format_unknown_name(category: str, name: str, known_names: Iterable[str]) -> str:
    """Return a message that `name` is not among the `known_names` of `category`, with the closest match."""
    names = sorted(known_names)
    close_matches = get_close_matches(name, names, n=1)
    hint = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    name_list = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return f"unknown {category} '{name}'.{hint} Known: {name_list or 'none'}"


def format_exception(error: BaseException) -> str:
    """Return the message of `error`, prefixed with its type unless it is an input, plugin or skip error."""
    is_user_facing = isinstance(error, InputError | PluginError | Skip)
    return str(error) if is_user_facing else f"{type(error).__name__}: {error}"


def format_validation_error(error: ValidationError) -> str:
    """Return one line with the field path, message and input value of each failure in `error`."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        + ("" if detail["type"] == "missing" else f", got {detail['input']!r}")
        for detail in error.errors()
    )
