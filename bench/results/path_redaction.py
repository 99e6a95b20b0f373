"""Replacement of absolute paths by their file names, for files that are shared."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath
from typing import Any

_ROOT = r"(?:(?:file://)?/|[A-Za-z]:[/\\]+|\\{2,})"
_WORD = r"""[^\s/\\"<>|:]+"""
# A space continues a directory name, unless it follows a file extension or precedes a fraction such as 4/255.
_DIRECTORY = rf"(?:(?!{_WORD}\.[a-z]\w*\W? ){_WORD} (?!\d+/\d+\b))*{_WORD}[/\\]+"
_PATH_PATTERN = re.compile(rf"{_ROOT}[^/\\\n][^\n]*")
_EMBEDDED_PATH_PATTERN = re.compile(
    rf"""(?<=(['"])){_ROOT}(?![/\\\s])(?:(?!\1).)+(?=\1)"""
    rf"|(?<![\w.~/\\<)\]}}*%]){_ROOT}(?!'|\w*\])(?:{_DIRECTORY})+(?:{_WORD})?"
)


def _get_file_name(path: str) -> str:
    return PureWindowsPath(path).name  # This class accepts both separators.


class PathRedactor:
    """Replaces absolute paths in JSON values by their last component."""

    def __init__(self, distinct_values: Iterable[Any] = ()) -> None:
        """Number the paths in `distinct_values` that share a file name, so that they remain distinct."""
        paths_by_name: dict[str, list[str]] = {}
        for path in dict.fromkeys(map(str, distinct_values)):
            paths_by_name.setdefault(_get_file_name(path), []).append(path)
        self._numbered_names = {
            path: f"{name}#{number}"
            for name, paths in paths_by_name.items()
            for number, path in enumerate(paths, 1)
            if len(paths) > 1
        }

    def _shorten_path(self, path: str) -> str:
        return self._numbered_names.get(path) or _get_file_name(path)

    def redact_text(self, text: str) -> str:
        """Return the message `text` with each absolute path in it shortened."""
        return _EMBEDDED_PATH_PATTERN.sub(lambda match: self._shorten_path(match[0]), text)

    def redact_value(self, value: Any) -> Any:
        """Return a copy of the JSON `value` in which each string is redacted as one path, or else as text."""
        match value:
            case str():
                return self._shorten_path(value) if _PATH_PATTERN.fullmatch(value) else self.redact_text(value)
            case Mapping():
                return {self.redact_value(key): self.redact_value(item) for key, item in value.items()}
            case list():
                return [self.redact_value(item) for item in value]
        return value
