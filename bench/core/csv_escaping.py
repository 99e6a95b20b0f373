"""CSV cell escaping that prevents a spreadsheet from evaluating user-supplied text as a formula."""

import re

_FORMULA_PATTERN = re.compile(r"'*\s*(?![+-]?[\d.]+$)[=+\-@]")


def escape_cell(value: object) -> object:
    """Return `value`, prefixed with an apostrophe if it is a string that would parse as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def unescape_cell(value: object) -> object:
    """Return `value` without the apostrophe that `escape_cell` added."""
    return value.removeprefix("'") if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value
