"""Published results, which reports show next to a suite's measured results."""

import math
import tomllib
from importlib.resources import files
from typing import Any

from ..core.errors import InputError, format_unknown_name


def load_reference_results(name: str) -> dict[str, Any]:
    """Return the published results for `name`, which has the form `PAPER:DATA`.

    They hold the paper's citation, its tables for that dataset, and the differences from this protocol. Raise
    `InputError` if `name` is unknown.
    """
    results_by_name: dict[str, dict[str, Any]] = {}
    for file in (files("bench_baselines") / "published").iterdir():
        paper = tomllib.loads(file.read_text())
        for table in paper.pop("tables"):
            reference = results_by_name.setdefault(
                f"{file.name.removesuffix('.toml')}:{table['data']}", paper | {"tables": []}
            )
            for method, values in table["rows"].items():
                table["rows"][method] = [None if math.isnan(value) else value for value in values]
            reference["tables"].append(table)
    if name not in results_by_name:
        raise InputError(format_unknown_name("set of published results", name, results_by_name))
    return results_by_name[name]
